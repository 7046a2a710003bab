"""The rewrites of a graph's loops that are worth planning, those that add least work first."""

from collections.abc import Callable

from jaxcau.interpreters.cuts.options.propagation import Seeds
from jaxcau.interpreters.graph.nodes import Graph
from jaxcau.interpreters.loops.copying import Rewritten
from jaxcau.interpreters.loops.lookups import scan_over_tables
from jaxcau.interpreters.loops.rerunning import run_bodies_again
from jaxcau.interpreters.loops.sinking import compute_inside


def with_loops_rewritten(graph: Graph, small: float) -> list[Rewritten]:
    """Other graphs for the same function, whose loops hold fewer values above `small` bytes."""

    def then(
        old: Rewritten | None, rewrite: Callable[[Graph, float], Rewritten | None]
    ) -> Rewritten | None:
        new = old and rewrite(old.graph, small)
        return Rewritten(new.graph, [*old.notes, *new.notes]) if old and new else None

    if not any(node.bodies for node in graph.nodes):
        return []
    scanned = scan_over_tables(graph, small)
    start = scanned or Rewritten(graph, [])
    again = then(start, run_bodies_again)
    found = scanned, then(start, compute_inside), again, then(again, compute_inside)
    return list(filter(None, found))


def seeds_in(new: Graph, old: Graph, seeds: Seeds) -> Seeds:
    """The `seeds` of `old`, for a rewrite of it. Only its inputs and outputs are still known."""
    pairs = zip([*old.inputs, *old.outputs], [*new.inputs, *new.outputs], strict=True)
    return seeds.moved(dict(pairs))
