"""Splits a `scan` or a `cond` in two, so that the work on its totals follows the work on its rows.

    scan:  s = sum(x * h, 0)          scan:  s = sum(x * h, 0), which is stacked
           c = c + s * exp(k)    ->   scan:  c = c + s * exp(k)

The product must wait for the total `s`, so no chunk could run the loop on the left by itself. But
no row needs `c`. On the right, chunks go through the first loop, and the second one has no rows.

A value is *late* if it belongs to the second half. The first half *hands* it what it reads.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence

from jax import Array, lax

from jaxcau.interpreters.cuts.graph import Graph, Node, Value
from jaxcau.interpreters.cuts.propagation import Candidates
from jaxcau.jaxprs import compat
from jaxcau.jaxprs.control_flow import with_other_bodies
from jaxcau.jaxprs.lists import reject, scatter, select, split_at, substitute
from jaxcau.jaxprs.shardings import zeros_of
from jaxcau.jaxprs.tracing import FlatFunction


@dataclasses.dataclass(frozen=True)
class _TwoScans:
    """A scan as two scans. Calling it computes the outputs of `scan` from its operands."""

    scan: Node
    late: set[Value]
    """The values of the body that belong to the second loop. A late carry is so at both ends."""
    handed: list[Value]
    """The values that the first loop stacks for the second."""

    def __call__(self, *operands: Array) -> list[Array]:
        (body,), (num_consts, num_carry) = self.scan.bodies, compat.scan_counts(self.scan.eqn)
        constants, carries, xs = split_at(body.inputs, num_consts, num_carry)
        given = dict(zip(body.inputs, operands, strict=True))
        is_late = [value in self.late for value in (*carries, *body.outputs[num_carry:])]

        def loop(
            state: list[Value], stacked: dict[Value, Array], outputs: list[Value]
        ) -> list[Array]:
            part = Graph([*constants, *state, *stacked], body.nodes, outputs).needed()

            def step(carry: list[Array], x: list[Array]) -> tuple[list[Array], list[Array]]:
                results = part.run(*(given[value] for value in constants), *carry, *x)
                return results[: len(state)], results[len(state) :]

            options = (self.scan.params[key] for key in ("length", "reverse", "unroll"))
            last, ys = lax.scan(step, [given[v] for v in state], list(stacked.values()), *options)
            return [*last, *ys]

        stacked, early = {x: given[x] for x in xs}, reject(body.outputs, is_late)
        first = loop(reject(carries, is_late[:num_carry]), stacked, [*early, *self.handed])
        stacked |= dict(zip(self.handed, first[len(early) :], strict=True))
        second = loop(select(carries, is_late[:num_carry]), stacked, select(body.outputs, is_late))
        return _merged(is_late, first, second)


@dataclasses.dataclass(frozen=True)
class _TwoConds:
    """A `cond` as two. In the first, each branch gives zeros for what the others hand on."""

    cond: Node
    is_late: list[bool]
    """For each output."""
    handed: list[list[Value]]
    """For each branch."""

    def __call__(self, index: Array, *operands: Array) -> list[Array]:
        bodies, count = self.cond.bodies, self.is_late.count(False)

        def first(number: int, xs: Sequence[Array]) -> list[Array]:
            body = bodies[number]
            outputs = [*reject(body.outputs, self.is_late), *self.handed[number]]
            results = Graph(body.inputs, body.nodes, outputs).needed().run(*xs)
            slots = [[zeros_of(value.aval) for value in own] for own in self.handed]
            slots[number] = results[count:]
            return [*results[:count], *itertools.chain(*slots)]

        early, *slots, _ = split_at(
            with_other_bodies(self.cond.eqn, first, [index, *operands]),
            count,
            *map(len, self.handed),
        )

        def second(number: int, xs: Sequence[Array]) -> list[Array]:
            body = bodies[number]
            inputs, outputs = (
                [*body.inputs, *self.handed[number]],
                select(body.outputs, self.is_late),
            )
            return Graph(inputs, body.nodes, outputs).needed().run(*xs, *slots[number])

        late = with_other_bodies(self.cond.eqn, second, [index, *operands])
        return _merged(self.is_late, early, late)


def _merged(is_late: list[bool], early: Sequence[Array], late: Sequence[Array]) -> list[Array]:
    return substitute(scatter(is_late, late), [not flag for flag in is_late], early)


def find(node: Node, waiting: Iterable[Node], candidates: Candidates) -> FlatFunction | None:
    """`node` in two halves, of which the second has the `waiting` nodes and all that follows them.

    None if rows depend on those, or if a scan would stack more than it reads and writes anyway.
    """
    late = {value for inner in waiting for value in inner.outputs}
    if node.name not in ("scan", "cond") or node.has_effects or not late:
        return None
    for body in node.bodies:
        late = body.reached_from(late)
    if node.name == "cond":
        results = zip(*(body.outputs for body in node.bodies), strict=True)
        is_late = [not late.isdisjoint(values) for values in results]
        handed = [
            _read(body, late, select(body.outputs, is_late), body.inputs) for body in node.bodies
        ]
        split: FlatFunction = _TwoConds(node, is_late, handed)
    else:
        (body,), (num_consts, num_carry) = node.bodies, compat.scan_counts(node.eqn)
        constants, carries, xs = split_at(body.inputs, num_consts, num_carry)
        pairs = list(zip(carries, body.outputs, strict=False))
        while new := [old for old, result in pairs if result in late and old not in late]:
            late = body.reached_from([*late, *new])
        handed = [_read(body, late, [], [*constants, *xs])]
        if node.params["length"] * _bytes(handed[0]) > _bytes([*node.inputs, *node.outputs]):
            return None
        split = _TwoScans(node, late, handed[0])
    nodes = [
        inner for body in node.bodies for inner in body.nodes if not late.isdisjoint(inner.outputs)
    ]
    has_rows = any(map(candidates.has_rows, nodes)) or any(
        map(candidates.of, itertools.chain(*handed))
    )
    return None if has_rows else split


def _read(body: Graph, late: set[Value], results: list[Value], at_hand: list[Value]) -> list[Value]:
    """What the late nodes of `body`, and its late `results`, need from the first half."""
    nodes = (node for node in body.nodes if not late.isdisjoint(node.outputs))
    read = dict.fromkeys([*(value for node in nodes for value in node.inputs), *results])
    known = {*late, *at_hand}
    return [value for value in read if value not in known and value.constant is None]


def _bytes(values: Sequence[Value]) -> int:
    return sum(value.nbytes for value in values)
