"""Splits a `scan` or a `cond` in two, so that the work on its totals follows the work on its rows.

    scan:  s = sum(x * h, 0)          scan:  s = sum(x * h, 0), which is stacked
           c = c + s * exp(k)    ->   scan:  c = c + s * exp(k)

The product must wait for the total `s`, so no chunk could run the loop on the left by itself. But
no row needs `c`. On the right, chunks go through the first loop, and the second one has no rows.

Stacking a large total at each of many steps takes much memory. If the second loop only adds up
multiples of the totals, by factors that are the same at every step, the first loop adds up the
totals instead and the second has one step: `c + sum(s) * exp(k)`. That is a sum in another order.

A value is *late* if it belongs to the second half. The first half *hands* it what it reads.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence

from jax import Array, lax

from jaxcau.interpreters.cuts import sums
from jaxcau.interpreters.cuts.options.propagation import Candidates
from jaxcau.interpreters.graph.nodes import Graph, Node, Value
from jaxcau.jaxprs import compat
from jaxcau.jaxprs.control_flow import with_other_bodies
from jaxcau.jaxprs.lists import reject, scatter, select, split_at, substitute
from jaxcau.jaxprs.shardings import zeros_of
from jaxcau.jaxprs.tracing import FlatFunction

_SMALL = 2**20


@dataclasses.dataclass(frozen=True)
class _TwoScans:
    """A scan as two scans. Calling it computes the outputs of `scan` from its operands."""

    scan: Node
    late: set[Value]
    """The values of the body that belong to the second loop. A late carry is so at both ends."""
    handed: list[Value]
    """The values that the first loop stacks for the second."""
    adds_up: bool
    """Whether it adds them up instead."""

    def __call__(self, *operands: Array) -> list[Array]:
        (body,), (num_consts, num_carry) = self.scan.bodies, compat.scan_counts(self.scan.eqn)
        constants, carries, xs = split_at(body.inputs, num_consts, num_carry)
        given = dict(zip(body.inputs, operands, strict=True))
        is_late = [value in self.late for value in (*carries, *body.outputs[num_carry:])]

        def run(arguments: dict[Value, Array], outputs: list[Value]) -> list[Array]:
            arguments = {value: given[value] for value in constants} | arguments
            return Graph(list(arguments), body.nodes, outputs).needed().run(*arguments.values())

        def loop(
            state: list[Value],
            stacked: dict[Value, Array],
            outputs: list[Value],
            summed: list[Value],
        ) -> list[Array]:
            """The final `state`, the other `outputs` stacked, and the sums of `summed`."""

            def step(carry: list[Array], x: list[Array]) -> tuple[list[Array], list[Array]]:
                old, totals = split_at(carry, len(state))
                arguments = dict(zip([*state, *stacked], [*old, *x], strict=True))
                results = run(arguments, [*outputs, *summed])
                new, ys, terms = split_at(results, len(state), len(outputs) - len(state))
                return [*new, *map(lax.add, totals, terms)], ys

            first = [*(given[value] for value in state), *(zeros_of(x.aval) for x in summed)]
            options = (self.scan.params[key] for key in ("length", "reverse", "unroll"))
            last, ys = lax.scan(step, first, list(stacked.values()), *options)
            return [*last[: len(state)], *ys, *last[len(state) :]]

        stacked = {x: given[x] for x in xs}
        early, late = reject(body.outputs, is_late), select(body.outputs, is_late)
        early_state, late_state = (f(carries, is_late[:num_carry]) for f in (reject, select))
        more, summed = ([], self.handed) if self.adds_up else (self.handed, [])
        first = loop(early_state, stacked, [*early, *more], summed)
        handed = dict(zip(self.handed, first[len(early) :], strict=True))
        if self.adds_up:
            second = run({value: given[value] for value in late_state} | handed, late)
        else:
            second = loop(late_state, stacked | handed, late, [])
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
    split = (_two_conds if node.name == "cond" else _two_scans)(node, late, candidates)
    nodes = (inner for body in node.bodies for inner in _late_nodes(body, late))
    return None if any(map(candidates.has_rows, nodes)) else split


def _two_conds(cond: Node, late: set[Value], candidates: Candidates) -> _TwoConds | None:
    results = zip(*(body.outputs for body in cond.bodies), strict=True)
    is_late = [not late.isdisjoint(values) for values in results]
    handed = [_read(body, late, select(body.outputs, is_late), body.inputs) for body in cond.bodies]
    has_rows = any(map(candidates.of, select(cond.outputs, is_late)))
    return None if has_rows else _TwoConds(cond, is_late, handed)


def _two_scans(scan: Node, late: set[Value], candidates: Candidates) -> _TwoScans | None:
    """This adds to `late` what follows from it through the carries."""
    (body,), (num_consts, num_carry) = scan.bodies, compat.scan_counts(scan.eqn)
    _, carries, xs = split_at(body.inputs, num_consts, num_carry)
    pairs = list(zip(carries, body.outputs, strict=False))
    while new := [old for old, result in pairs if result in late and old not in late]:
        late |= body.reached_from(new)
    # What is the same at every step, and has no rows, the second loop computes by itself.
    values = [*body.inputs, *(value for node in body.nodes for value in node.outputs)]
    varying = body.reached_from([*carries, *xs, *filter(candidates.of, values)])
    handed = _read(body, late, [], [*xs, *(value for value in values if value not in varying)])
    stacked = scan.params["length"] * _bytes(handed)
    if stacked > _SMALL and _only_adds_multiples(scan, late, handed, varying):
        return _TwoScans(scan, late, handed, adds_up=True)
    is_cheap = stacked <= max(_SMALL, _bytes([*scan.inputs, *scan.outputs]))
    return _TwoScans(scan, late, handed, adds_up=False) if is_cheap else None


def _only_adds_multiples(
    scan: Node, late: set[Value], handed: list[Value], varying: set[Value]
) -> bool:
    """Whether each step's late work is `carry + L(handed)`, with one linear `L` for all steps."""
    (body,), (num_consts, num_carry) = scan.bodies, compat.scan_counts(scan.eqn)
    readers, terms = body.readers(), {*late, *handed}
    for old, new in zip(body.inputs[num_consts:], body.outputs[:num_carry], strict=False):
        while old in late and old is not new:
            uses = [node for node, _ in readers.get(old, ())]
            if [node.name for node in uses] not in (["add"], ["add_any"]) or old in body.outputs:
                return False
            (old,) = uses[0].outputs
        if new in late and (new in readers or body.outputs.count(new) > 1):
            return False

    def is_linear(node: Node) -> bool:
        is_term = [value in terms or bool(value.number() == 0) for value in node.inputs]
        if not varying.isdisjoint(reject(node.inputs, is_term)):
            return False
        is_product = node.name in ("mul", "dot_general") and sum(is_term) == 1
        is_quotient = node.name == "div" and is_term == [True, False]
        return is_product or is_quotient or sums.linear_operands(node, is_term) == is_term

    is_wide = all(sums.has_range_of_its_parts(value.aval.dtype) for value in terms)
    has_no_stack = late.isdisjoint(body.outputs[num_carry:])
    return is_wide and has_no_stack and all(map(is_linear, _late_nodes(body, late)))


def _late_nodes(body: Graph, late: set[Value]) -> list[Node]:
    return [node for node in body.nodes if not late.isdisjoint(node.outputs)]


def _read(body: Graph, late: set[Value], results: list[Value], at_hand: list[Value]) -> list[Value]:
    """What the late nodes of `body`, and its late `results`, need from the first half."""
    read = dict.fromkeys(
        [*(value for node in _late_nodes(body, late) for value in node.inputs), *results]
    )
    known = {*late, *at_hand}
    return [value for value in read if value not in known and value.constant is None]


def _bytes(values: Sequence[Value]) -> int:
    return sum(value.nbytes for value in values)
