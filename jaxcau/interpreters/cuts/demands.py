"""Deciding, from the outputs backward, under which options each node runs.

Mostly that is just the chosen one. There are two exceptions:

- An N × N value that one reader wants by rows and another by columns is computed both ways, which
  is far cheaper than storing it.
- Light work on a total, whose result is wanted whole, runs whole. Cutting it would save no memory,
  and would cost a pass.
"""

import collections
from collections.abc import Container

from jaxcau.interpreters.cuts.choosing import Choices
from jaxcau.interpreters.cuts.chunks import Cut
from jaxcau.interpreters.cuts.costs import is_light
from jaxcau.interpreters.cuts.graph import Graph, Node, Value
from jaxcau.interpreters.cuts.propagation import Candidates, Option
from jaxcau.jaxprs.lists import select

Runs = dict[Node, list[Option | None]]
"""For each node, the options that it runs under. None is on whole arrays."""


def decide_runs(
    graph: Graph,
    candidates: Candidates,
    chosen: Choices,
    exact: Container[Value],
    may_run_whole: Container[Node],
    is_on_device: bool,
) -> Runs:
    """`exact` values are computed in one way only. `is_on_device`: whole inputs are at hand."""
    wanted: dict[Value, set[Cut | None]] = collections.defaultdict(set)
    outputs, runs = set(graph.outputs), {}
    for node in reversed(graph.nodes):
        first = chosen.get(node)
        if first and is_on_device and _picks_from_an_input(node, first):
            first = None
        if first and node in may_run_whole and _is_wanted_whole(node, first, wanted):
            first = None
        own: dict[Option | None, None] = {}
        for position, value in enumerate(node.outputs):
            can_repeat = first and len(candidates.of(value)) > 1 and value not in exact
            options = [first, *candidates.options[node]] if can_repeat else []
            for cut in sorted(wanted[value], key=lambda cut: cut or ()):
                matching = (o for o in options if o and cut and o.outputs[position] == cut)
                own[next(matching, first)] = None
            own |= {first: None} if value in outputs else {}
        runs[node] = sorted(own, key=lambda option: option is not first) or [first]
        for option in runs[node]:
            for position, value in enumerate(node.inputs):
                wanted[value].add(option.operands[position] if option else None)
    return runs


def _cut_operands(node: Node, option: Option) -> list[Value]:
    return select(node.inputs, option.operands)


def _picks_from_an_input(node: Node, option: Option) -> bool:
    return option.way.picks_rows and not any(x.producer for x in _cut_operands(node, option))


def _is_wanted_whole(node: Node, option: Option, wanted: dict[Value, set[Cut | None]]) -> bool:
    """And its operands are no larger, so that they may as well be whole too."""
    pairs = zip(node.outputs, option.outputs, strict=True)
    size = max(option.cut.rows, *(value.size for value in node.outputs))
    return any(not isinstance(cut, Cut) or None in wanted[value] for value, cut in pairs) and all(
        value.size <= size for value in _cut_operands(node, option)
    )


def starting_from_whole(graph: Graph, chosen: Choices, batch: Container[Value]) -> set[Node]:
    """The light nodes that the `batch`, and heavy cut values, reach only through totals."""
    rows: set[Value] = set()
    made_up: set[Value] = set()  # From no array at all, as an iota is.
    found = set()
    for node, option in ((node, chosen[node]) for node in graph.nodes if node in chosen):
        operands = _cut_operands(node, option)
        pairs = zip(node.outputs, option.outputs, strict=True)
        results = [value for value, cut in pairs if isinstance(cut, Cut)]
        if not is_light(node) or any(value in rows or value in batch for value in operands):
            rows.update(results)
        elif not made_up.issuperset(operands):
            found.add(node)
        elif results:
            made_up.update(results)
            found.add(node)
    return found
