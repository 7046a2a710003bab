"""Which values outside control flow stand for which in its bodies.

Values that are the same array, or the same state at different times, share a *slot*. Operand `i`
has slot `i`. An output that is a carry shares the slot of its operand, and the other outputs get
the next numbers. For `last, ys = scan(body, first, xs)` with one constant `w`:

    slot      0    1                                  2           3
    outside   w    first, last                        xs          ys
    inside    w    the carry before and after a step  one of xs   one of ys
"""

from collections.abc import Iterator
from typing import NamedTuple

from jaxcau.interpreters.graph.nodes import Node, Value
from jaxcau.jaxprs import compat

PREDICATE = -1
"""The slot of what the test of a `while` returns."""


class Body(NamedTuple):
    """The slots of a body's inputs and outputs."""

    inputs: list[int]
    outputs: list[int]


class Slots(NamedTuple):
    outputs: list[int]
    bodies: list[Body]
    stacked: frozenset[int] = frozenset()
    """Those that have one more leading axis outside: what a scan slices or stacks."""


def slots_of(node: Node) -> Slots:
    inputs = list(range(len(node.inputs)))

    def with_new(carries: list[int]) -> list[int]:
        count = len(node.outputs) - len(carries)
        return [*carries, *range(len(inputs), len(inputs) + count)]

    if node.name == "while":
        count, carries = node.params["cond_nconsts"], inputs[len(inputs) - len(node.outputs) :]
        test = Body(inputs[:count] + carries, [PREDICATE])
        return Slots(carries, [test, Body(inputs[count:], carries)])
    if node.name == "scan":
        constants, count = compat.scan_counts(node.eqn)
        outputs = with_new(inputs[constants : constants + count])
        stacked = frozenset(slot for slot in (*inputs, *outputs) if slot >= constants + count)
        return Slots(outputs, [Body(inputs, outputs)], stacked)
    # The branches of a `cond` do not get its index.
    body = Body(inputs[1:] if node.name == "cond" else inputs, with_new([]))
    return Slots(body.outputs, [body] * len(node.bodies))


def invariant_operands(node: Node) -> list[int]:
    """The positions of those that a body gets unchanged whenever it runs."""
    slots = slots_of(node)
    passed = {slot for body in slots.bodies for slot in body.inputs}
    return sorted(passed - slots.stacked - set(slots.outputs))


def links_of(node: Node) -> Iterator[tuple[Value, Value, int]]:
    """Each `(outer, inner, extra)` of one slot, where `outer` has `extra` more leading axes."""
    if not node.bodies:
        return
    slots = slots_of(node)
    results = dict(zip(slots.outputs, node.outputs, strict=True))
    for body, own in zip(node.bodies, slots.bodies, strict=True):
        for value, slot in zip(body.inputs, own.inputs, strict=True):
            yield node.inputs[slot], value, int(slot in slots.stacked)
            yield from [(results[slot], value, 0)] if slot in results else ()
        for value, slot in zip(body.outputs, own.outputs, strict=True):
            if slot != PREDICATE:
                yield results[slot], value, int(slot in slots.stacked)
            elif value.ndim:  # `vmap` has given each row a predicate of its own.
                yield from ((result, value, 0) for result in node.outputs)
