"""Decides under which options each node runs, given how its outputs are read.

Mostly a node runs once, under its chosen option. There are four exceptions:

- An N × N value that one reader wants by rows and another by columns is computed both ways, which
  is far cheaper than storing it.
- Light work on a total, whose result is wanted whole, runs whole. Cutting it would save no memory,
  and would cost a pass.
- A few rows of an argument that is on the device, as in `x[0]`, are read from it directly.
- A value whose rows are wanted along a cut that was not followed is *pulled*: it is computed along
  that cut too. So a chunk gets its share of an uneven split, or the `edges` for a `roll`.

The nodes are visited from last to first. Invariant: when a node is visited, `wanted[value]` holds
every cut along which a later node reads its output `value`, with None for a read of all of it.
"""

import collections
from collections.abc import Container

from jaxcau.interpreters.cuts.options.choosing import Choices
from jaxcau.interpreters.cuts.options.edges import find_edges
from jaxcau.interpreters.cuts.options.overlaps import OptionsTaken, can_overlap
from jaxcau.interpreters.cuts.options.propagation import Candidates, Option, option_giving
from jaxcau.interpreters.graph.costs import is_light
from jaxcau.interpreters.graph.nodes import Graph, Node, Value
from jaxcau.interpreters.ways.chunks import Cut
from jaxcau.jaxprs.lists import select


def options_taken(
    graph: Graph,
    candidates: Candidates,
    chosen: Choices,
    exact: Container[Value],
    may_run_whole: Container[Node],
    is_on_device: bool,
    small: float,
    may_pull: bool = True,
) -> OptionsTaken:
    """The options that each node runs under, with the chosen one first.

    Values in `exact` must not be computed twice (see `protections`). `may_run_whole` comes from
    `starting_from_whole`. `is_on_device` says whether the whole arguments are on the device. A
    value of at most `small` bytes is computed in one way only.
    """
    wanted: dict[Value, set[Cut | None]] = collections.defaultdict(set)
    outputs, edges, taken = set(graph.outputs), find_edges(graph, chosen), {}
    for node in reversed(graph.nodes):
        preferred = chosen.get(node)
        if preferred and is_on_device and _picks_from_an_input(node, preferred):
            preferred = None
        if preferred and node in may_run_whole and _is_wanted_whole(node, preferred, wanted):
            preferred = None
        needed: dict[Option | None, None] = {}  # A set that keeps its order.
        may_add = may_pull and not any(value in exact for value in node.outputs)
        for position, value in enumerate(node.outputs):
            is_rows = preferred and isinstance(preferred.outputs[position], Cut)
            can_repeat = is_rows and value.nbytes > small and value not in exact
            options = [preferred, *candidates.options.get(node, ())] if can_repeat else []
            for cut in sorted(wanted[value], key=lambda cut: cut or ()):
                matching = (o for o in options if o and cut and o.outputs[position] == cut)
                option = next(matching, None)
                is_new = may_add and cut and cut not in candidates.of(value)
                if cut and is_new and cut.is_all:
                    option = edges.get((node, cut.rows))
                elif (
                    cut
                    and is_new
                    and value.nbytes > small
                    and (is_rows or None not in wanted[value])
                ):
                    option = _pulled(node, position, cut)
                needed[option or preferred] = None
            if value in outputs:
                needed[preferred] = None
        taken[node] = sorted(needed, key=lambda option: option is not preferred) or [preferred]
        for option in taken[node]:
            for position, value in enumerate(node.inputs):
                cut = option.operands[position] if option else None
                if node.bodies and not (option or is_on_device):  # It reads rows from the host.
                    cut = next(iter(candidates.of(value)), None)
                is_whole = cut and cut.is_all and (value.producer, cut.rows) not in edges
                wanted[value].add(None if is_whole else cut)
    return taken


def _pulled(node: Node, position: int, cut: Cut) -> Option | None:
    option = option_giving(node, position, cut)
    return option if option and can_overlap(node, option) else None


def _cut_operands(node: Node, option: Option) -> list[Value]:
    return select(node.inputs, option.operands)


def _picks_from_an_input(node: Node, option: Option) -> bool:
    return option.way.picks_rows and not any(x.producer for x in _cut_operands(node, option))


def _is_wanted_whole(node: Node, option: Option, wanted: dict[Value, set[Cut | None]]) -> bool:
    """Whether an output is needed whole anyway, and the cut operands are no larger than that."""
    pairs = zip(node.outputs, option.outputs, strict=True)
    size = max(option.cut.rows.length, *(value.size for value in node.outputs))
    return any(not isinstance(cut, Cut) or None in wanted[value] for value, cut in pairs) and all(
        value.size <= size for value in _cut_operands(node, option)
    )


def starting_from_whole(graph: Graph, chosen: Choices, batch: Container[Value]) -> set[Node]:
    """The light nodes that could run whole without forcing any large array to be stored.

    These are the ones whose cut operands come neither from the `batch` nor from a heavy node,
    except by way of a total. The log of the column sums of N × N scores is an example.
    """
    rows: set[Value] = set()
    generated: set[Value] = set()  # Computed from no cut array, as an iota is.
    found = set()
    for node, option in ((node, chosen[node]) for node in graph.nodes if node in chosen):
        operands = _cut_operands(node, option)
        pairs = zip(node.outputs, option.outputs, strict=True)
        results = [value for value, cut in pairs if isinstance(cut, Cut)]
        if not is_light(node) or any(value in rows or value in batch for value in operands):
            rows.update(results)
        elif not generated.issuperset(operands):
            found.add(node)
        elif results:
            generated.update(results)
            found.add(node)
    return found
