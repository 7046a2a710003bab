"""Lets each chunk compute the few rows at an edge for itself, in place of waiting for a pass.

`roll(h, 1)` is `concatenate([h[-1:], h[:-1]])`, and padding by reflection joins a few rows in
reverse. A pass could pick `h[-1:]`, but a stencil would then take a pass for each of its steps. So
the slice reads a window that is the same for every chunk, and the small operations after it run in
every chunk too. Such values are *edges*, and their cut is `Cut.all_in(rows)`.
"""

from jax import Array

from jaxcau.interpreters.cuts.options.choosing import Choices
from jaxcau.interpreters.cuts.options.propagation import Option, takes_any_rows
from jaxcau.interpreters.graph.nodes import Graph, Node, Value
from jaxcau.interpreters.ways.chunks import Cut, Piece, Rows
from jaxcau.interpreters.ways.way import Near, Way, replaced

# An edge may be broadcast to this many times its size.
_MOST_GROWTH = 64


def find_edges(graph: Graph, chosen: Choices) -> dict[tuple[Node, Rows], Option]:
    """For each node that could give an edge along some rows, the option with which it does."""
    edges: dict[Value, Rows] = {}
    options = {}
    for node in graph.nodes:
        option, sources = chosen.get(node), [x for x in node.inputs if x in edges]
        if option and option.way.picks_rows and node.name == "slice":
            new = _picking(node, option) if takes_any_rows(node) else None
        elif sources and not option and not node.bodies and takes_any_rows(node):
            most = _MOST_GROWTH * max(value.size for value in sources)
            is_small = all(value.nbytes and value.size <= most for value in node.outputs)
            new = _following(node, edges[sources[0]], edges) if is_small else None
        else:
            continue
        if new:
            options[node, new.cut.rows] = new
            edges.update(dict.fromkeys(node.outputs, new.cut.rows))
    return options


def _picking(node: Node, picks: Option) -> Option | None:
    (cut,), starts, limits = (
        picks.operands,
        node.params["start_indices"],
        node.params["limit_indices"],
    )
    if not cut or cut.outer > 1 or not node.outputs[0].size:
        return None
    axis, everywhere = cut.axis, Cut.all_in(cut.rows)

    def apply(piece: Piece, x: Array) -> list[Array]:
        ends = replaced(starts, axis, 0), replaced(limits, axis, x.shape[axis])
        return piece.chunk.bind(node, x, start_indices=ends[0], limit_indices=ends[1])

    way = Way([Near(axis, int(starts[axis]), int(limits[axis]), 0, None)], (), apply)
    return Option(way, everywhere, [cut], [everywhere], [everywhere])


def _following(node: Node, rows: Rows, edges: dict[Value, Rows]) -> Option:
    everywhere = Cut.all_in(rows)
    operands = [everywhere if edges.get(value) is rows else None for value in node.inputs]
    results = [everywhere] * len(node.outputs)
    way = Way((), (), lambda piece, *xs: piece.chunk.bind(node, *xs))
    return Option(way, everywhere, operands, results, results)
