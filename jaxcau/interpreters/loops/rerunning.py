"""Runs the body of a scan again, in place of stacking what it computes.

    _, hs = scan(lambda c, x: (f(c, x), wide(c, x)))        _, cs = scan(lambda c, x: (f(c, x), c))
    scan(lambda d, h: g(d, h), xs=hs)                  ->   scan(lambda d, (c, x): g(d, wide(c, x)))

That is `jax.checkpoint` on the body, made after differentiation. A body that already has one stacks
only its carries, and is left alone. The second scan computes *all* that it read from the first, so
that what was selected from a value comes from the same copy as the value.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from jax import Array, lax

from jaxcau.interpreters.cuts.ties.finding import Tie
from jaxcau.interpreters.graph.nodes import Graph, Node, Reader, Value
from jaxcau.interpreters.loops.copying import Rewritten, Scan, Ties, bytes_of, can_repeat, rewritten
from jaxcau.jaxprs.lists import split_at

# It must leave no more than this share of the stacked bytes.
_MOST_LEFT = 0.7


@dataclasses.dataclass(frozen=True)
class _Rerun:
    first: Scan
    replaced: list[Value]
    """The stacked outputs of the first scan that the second no longer reads."""
    again: Graph
    """Computes one step of those. It takes some of the body's inputs, and some of its values."""

    @property
    def stacked(self) -> list[Value]:
        """What the first scan stacks in their place."""
        at_hand = {*self.first.inner.constants, *self.first.inner.xs}
        return [value for value in self.again.inputs if value not in at_hand]


def run_bodies_again(graph: Graph, small: float) -> Rewritten | None:
    """For the scans that hand more than `small` bytes to another."""
    ties, readers = Ties(graph), graph.readers()
    reruns: dict[Node, list[_Rerun]] = {}
    more: dict[Node, dict[Value, None]] = {}
    for second in (Scan.of(node) for node in graph.nodes if node.name == "scan"):
        sources = (x.producer for x in second.outer.xs if x.producer and x.producer.name == "scan")
        for first in map(Scan.of, dict.fromkeys(sources)):
            replaced = [x for x in dict.fromkeys(second.outer.xs) if x in first.ys]
            freed = [x for x in replaced if all(own is second.node for own, _ in readers[x])]
            size = bytes_of(set(freed).difference(graph.outputs))
            # A second scan that is itself run again would need the first's values in a third.
            if size <= small or first.node in reruns:
                continue
            rerun = _plan(first, second, replaced, ties)
            xs = zip(first.outer.xs, first.inner.xs, strict=True)
            kept = [x for x, own in xs if x.producer and own in rerun.again.inputs]
            left = first.length * bytes_of(rerun.stacked) + bytes_of(set(kept) - {*second.outer.xs})
            if left <= _MOST_LEFT * size:
                reruns.setdefault(second.node, []).append(rerun)
                more.setdefault(first.node, {}).update(dict.fromkeys(rerun.stacked))
    stacks: dict[Value, Array] = {}
    instead = {
        node: functools.partial(
            _run, Scan.of(node), reruns.get(node, []), list(more.get(node, ())), stacks
        )
        for node in [*more, *reruns]
    }
    notes = [f"runs the body of scan at {node.user_line()} again, and stacks less" for node in more]
    return rewritten(graph, instead, notes)


def _plan(first: Scan, second: Scan, replaced: list[Value], ties: Ties) -> _Rerun:
    body = first.body
    inside = {value for node in body.nodes for value in (*node.outputs, *node.inner_values())}

    def is_safe(tie: Tie) -> bool:
        """Whether the second scan sees either nothing of the tie, or all of it in the new copy."""
        operands = {node.inputs[position] for node, position in tie.reads if node is second.node}
        leaving = tie.values.intersection(first.node.outputs)
        others = (node.inputs[i] for node, i in tie.reads if node is not second.node)
        is_contained = leaving <= {*replaced} and leaving.isdisjoint(others) and not tie.is_open
        return is_contained or operands.isdisjoint(replaced)

    forks = ties.broken_by(inside.union(replaced), is_safe)
    forks |= {first.ys[value] for value in forks if value in first.ys}

    given = [value for node in body.nodes if not can_repeat(node, forks) for value in node.outputs]
    nodes = [node for node in body.nodes if can_repeat(node, forks)]
    again = Graph([*body.inputs, *given], nodes, [first.ys[x] for x in replaced]).needed()
    return _Rerun(first, replaced, again.without_unused_inputs())


def _run(
    scan: Scan,
    reruns: Sequence[_Rerun],
    more: list[Value],
    stacks: dict[Value, Array],
    read: Reader,
) -> list[Array]:
    """Runs `scan` with its `reruns`. It stacks `more` values too, and puts those into `stacks`."""
    replaced = {value for rerun in reruns for value in rerun.replaced}
    xs = [None if x in replaced else read([x])[0] for x in scan.outer.xs]
    constants, sources = read(scan.outer.constants), []
    for rerun in reruns:
        outer, inner = rerun.first.outer, rerun.first.inner
        whole = dict(zip(inner.xs, read(outer.xs), strict=True)) | stacks
        sources.append([whole.get(value) for value in rerun.again.inputs])
    body = Graph(scan.body.inputs, scan.body.nodes, [*scan.body.outputs, *more])

    def step(carry: list[Array], slices: Any) -> tuple[list[Array], list[Array]]:
        computed: dict[Value, Array] = {}
        for rerun, own in zip(reruns, slices[1], strict=True):
            first = rerun.first
            given = dict(zip(rerun.again.inputs, own, strict=True))
            given |= zip(first.inner.constants, read(first.outer.constants), strict=True)
            results = rerun.again.run(*(given[value] for value in rerun.again.inputs))
            computed.update(zip(rerun.replaced, results, strict=True))
        now = (computed.get(value, x) for value, x in zip(scan.outer.xs, slices[0], strict=True))
        new, ys = split_at(body.run(*constants, *carry, *now), len(carry))
        return new, ys

    last, ys = lax.scan(step, read(scan.outer.carries), (xs, sources), *scan.options)
    stacks.update(zip(more, ys[len(scan.ys) :], strict=True))
    return [*last, *ys[: len(scan.ys)]]
