"""Splits a scan in two, so that the work on its totals follows the work on its rows.

    scan:  s = sum(x * h, 0)          scan:  s = sum(x * h, 0), which is stacked
           c = c + s * exp(k)    ->   scan:  c = c + s * exp(k)

The product must wait for the total `s`, so no chunk could run the loop on the left by itself. But
no row needs `c`. On the right, chunks go through the first loop, and the second one has no rows.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence

from jax import Array, lax

from jaxcau.interpreters.cuts.graph import Graph, Node, Value
from jaxcau.jaxprs import compat
from jaxcau.jaxprs.lists import reject, scatter, select, split_at, substitute


@dataclasses.dataclass(frozen=True)
class Fission:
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
        return substitute(scatter(is_late, second), [not flag for flag in is_late], first)


def find(scan: Node, waiting: Iterable[Node], has_rows: Callable[[Node], bool]) -> Fission | None:
    """How to move the `waiting` nodes of the body, and all that follows them, to a second loop.

    None if rows depend on them, or if that would stack more than the loop reads and writes anyway.
    """
    (body,), (num_consts, num_carry) = scan.bodies, compat.scan_counts(scan.eqn)
    constants, carries, xs = split_at(body.inputs, num_consts, num_carry)
    pairs = list(zip(carries, body.outputs, strict=False))
    late = body.reached_from(value for node in waiting for value in node.outputs)
    while new := [old for old, result in pairs if result in late and old not in late]:
        late = body.reached_from([*late, *new])
    nodes = [node for node in body.nodes if not late.isdisjoint(node.outputs)]
    if not nodes or scan.has_effects or any(map(has_rows, nodes)):
        return None
    known = {*late, *constants, *xs}
    read = dict.fromkeys(value for node in nodes for value in node.inputs)
    handed = [value for value in read if value not in known and value.constant is None]
    is_cheap = scan.params["length"] * _bytes(handed) <= _bytes([*scan.inputs, *scan.outputs])
    return Fission(scan, late, handed) if is_cheap else None


def _bytes(values: Sequence[Value]) -> int:
    return sum(value.nbytes for value in values)
