"""Primitives from other libraries: those with a registered rule, and the default for the rest."""

import dataclasses
from collections.abc import Callable, Iterable
from fractions import Fraction
from numbers import Rational
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend import core
from jax.interpreters import batching

from jaxcau.interpreters.graph.nodes import Node, Value
from jaxcau.interpreters.ways.chunks import Piece
from jaxcau.interpreters.ways.families.elementwise import elementwise
from jaxcau.interpreters.ways.families.reductions import COMBINED
from jaxcau.interpreters.ways.way import Along, Combined, Entry, Near, Rule, Way, replaced, rule_for
from jaxcau.jaxprs import fingerprint
from jaxcau.jaxprs.tracing import trace
from jaxcau.primitives.reducing import Reduction

RULES: dict[core.Primitive, Rule] = {}
"""The rules from `register_cuts`. They take precedence over the built-in ones."""


def register_cuts(primitive: core.Primitive, rule: Callable[..., Iterable[Way]]) -> None:
    """Teaches `chunked` and the other chunked transformations to cut `primitive`.

    Without a rule a primitive runs on whole arrays, unless its batching rule shows that it is
    elementwise. That gives the right result, but saves no memory. For one that sums each row of a
    matrix:

        def row_sum_ways(x):
            return [
                Way([0], [0]),  # Some rows give the same entries of the result.
                Way([1], ["sum"]),  # Some columns give a part of a sum.
            ]

        register_cuts(row_sum_p, row_sum_ways)

    The axes of each way are checked, and the types of its pieces. Their values are taken on trust,
    so test them against the uncut primitive. Register the rule before the first call that uses the
    primitive, since plans are cached.

    Args:
        primitive: A `jax.extend.core.Primitive`. On a mesh it is cut only if it has a batching
            rule.
        rule: `rule(*avals, **params)` gets the abstract values of the whole operands and the
            equation's parameters. It returns a `Way` for each axis along which the primitive can be
            computed in pieces, the better ones first. It need not know which axis is the batch.
    """
    if not isinstance(primitive, core.Primitive) or not callable(rule):
        raise TypeError(
            f"register_cuts takes a Primitive and a function, not {primitive!r} and {rule!r}."
        )

    def checked(node: Node) -> list[Way]:
        ways = rule(*(value.aval for value in node.inputs), **node.params)
        if not isinstance(ways, Iterable):
            raise TypeError(
                f"The rule for cutting {node.title} must return a list of Ways, even if there is "
                f"only one or none, and not a {type(ways).__name__}."
            )
        return [_checked(node, way) for way in ways]

    RULES[primitive] = checked


def _checked(node: Node, way: Way) -> Way:
    """`way`, with its axes counted from the front and its names of reductions looked up."""

    def fail(reason: str) -> ValueError:
        types = ", ".join(value.aval.str_short() for value in node.inputs)
        shown = f"Way({way.operands}, {way.results}, ...)" if isinstance(way, Way) else repr(way)
        return ValueError(f"The rule for cutting {node.title}({types}) gave {shown}, but {reason}.")

    if not isinstance(way, Way):
        raise fail("it must give instances of jaxcau.extend.Way")
    skipped = len(node.outputs) - len(way.results)
    may_differ = way.finish or (way.carry and way.carry.is_result and skipped >= 0)
    if len(way.operands) != len(node.inputs) or (skipped and not may_differ):
        raise fail(f"there are {len(node.inputs)} operands and {len(node.outputs)} results")
    lengths = set()

    def axis(entry: Any, value: Value) -> Along:
        along = entry if isinstance(entry, Along) else Along(entry)
        if not (
            isinstance(along.axis, int | np.integer) and -value.ndim <= along.axis < value.ndim
        ):
            raise fail(f"{entry!r} is not an axis of shape {value.shape}")
        lengths.add(value.shape[along.axis] / (along.outer * along.inner))
        return along._replace(axis=along.axis % value.ndim)

    def near(entry: Near, value: Value) -> Near:
        numbers = entry.axis, entry.low, entry.high
        if not all(isinstance(n, int | np.integer) for n in numbers) or entry.high < entry.low:
            raise fail(f"{entry!r} needs integers, with low <= high. Spare rows do no harm")
        if not -value.ndim <= entry.axis < value.ndim:
            raise fail(f"{entry.axis} is not an axis of shape {value.shape}")
        if not isinstance(entry.stride, Rational) or not (entry.stride > 0 or entry.stride == -1):
            raise fail("a stride must be a positive integer or Fraction, or -1")
        if entry.fill is not None and (np.ndim(entry.fill) or isinstance(entry.fill, str)):
            raise fail("a fill must be one number, or None")
        if way.carry or way.finish or not way.apply:
            raise fail("Near needs an apply(piece, *operands), and cannot have a carry or a finish")
        stride = Fraction(int(entry.stride.numerator), int(entry.stride.denominator))
        return Near(entry.axis % value.ndim, int(entry.low), int(entry.high), stride, entry.fill)

    def operand(entry: Any, value: Value) -> Along | Near | None:
        if isinstance(entry, Near):
            return near(entry, value)
        return None if entry is None else axis(entry, value)

    def result(position: int, entry: Entry) -> Along | Combined | Reduction:
        if isinstance(entry, str) and f"reduce_{entry}" in COMBINED:
            return COMBINED[f"reduce_{entry}"]
        if isinstance(entry, Reduction | Combined):
            return entry
        if way.finish:
            raise fail("with finish, every result must be combined")
        return axis(entry, node.outputs[skipped + position])

    operands = list(map(operand, way.operands, node.inputs))
    results = [result(position, entry) for position, entry in enumerate(way.results)]
    if len(lengths) != 1:
        raise fail("it must name one or more axes besides those that are Near, all of one length")
    if way.carry and not way.apply:
        raise fail("a carry needs an apply(piece, state, *operands)")

    def as_list(arrays: Any, what: str) -> list[Array]:
        if not isinstance(arrays, list | tuple):
            raise fail(f"{what} must be a list of arrays, even if there is only one")
        return list(arrays)

    def apply(piece: Piece, *arguments: Any) -> Any:
        """A piece of the wrong type would be written into the result without an error."""
        returned = as_list((way.apply or Piece.bind)(piece, *arguments), "the result of apply")
        if way.carry and len(returned) != 2:
            raise fail("with a carry, apply must return (state, results)")
        state = as_list(returned[0], "the state") if way.carry else None
        arrays = as_list(returned[1], "the results") if way.carry else returned
        if len(arrays) != len(results):
            raise fail(f"apply returned {len(arrays)} results")
        for x, entry, value in zip(arrays, results, node.outputs[skipped:], strict=False):
            if not way.finish and (complaint := _wrong_type(x, entry, value, piece.size)):
                who = "apply" if way.apply else "with no apply, the primitive"
                raise fail(f"{who} returned {complaint}")
        return (state, arrays) if way.carry else arrays

    def start(*whole: Array | None) -> list[Array]:
        assert way.carry
        return as_list(way.carry.start(*whole), "the result of the carry's start")

    needs_one_device = (
        way.needs_one_device or node.eqn.primitive not in batching.fancy_primitive_batchers
    )
    return dataclasses.replace(
        way,
        operands=operands,
        results=results,
        needs_one_device=needs_one_device,
        apply=apply,
        carry=way.carry and way.carry._replace(start=start),
    )


def _wrong_type(x: Array, entry: Entry, whole: Value, rows: int) -> str | None:
    """How `x` differs from a piece of `rows` of `whole`, if it does. A part may be wider."""
    shape, dtype, own = whole.shape, whole.aval.dtype, jax.typeof(x)
    if isinstance(entry, Along):
        shape = replaced(shape, entry.axis, entry.outer * rows * entry.inner)
        has_right_dtype = own.dtype == dtype
    else:
        has_right_dtype = own.dtype == dtype or np.can_cast(dtype, own.dtype)
    if own.shape != shape:
        return f"shape {own.shape} where {shape} was expected, for a piece of {rows} rows"
    return None if has_right_dtype else f"{own.dtype} where {dtype} was expected"


EQUINOX_REDUCTIONS = {
    "unvmap_any": "reduce_or",
    "unvmap_all": "reduce_and",
    "unvmap_max": "reduce_max",
}


@rule_for(*EQUINOX_REDUCTIONS)
def over_all_axes(node: Node) -> Iterable[Way]:
    """Equinox's run-time checks and loops ask these about the whole batch."""
    combined = COMBINED[EQUINOX_REDUCTIONS[node.name]]
    return (Way([axis], [combined]) for axis in range(node.inputs[0].ndim))


def if_batching_says_so(node: Node) -> Iterable[Way]:
    """The default: a primitive is elementwise if its batching rule maps it along any axis in place.

    A rule that first moves the axis to the front proves nothing. `x - x.mean(-1)` has such a rule,
    and must not be cut along its last axis.
    """
    values = [*(value for value in node.inputs if value.ndim), *node.outputs]
    if node.bodies or len(values) == len(node.outputs) or len({x.shape for x in values}) > 1:
        return ()
    is_elementwise = all(_is_mapped_in_place(node, axis) for axis in range(values[0].ndim + 1))
    return elementwise(node) if is_elementwise else ()


def _is_mapped_in_place(node: Node, axis: int) -> bool:
    """Whether `vmap` over a new `axis` gives just the same equation, with nothing around it."""
    dims = [axis if value.ndim else None for value in node.inputs]
    avals = [core.unmapped_aval(2, d, x.aval) for x, d in zip(node.inputs, dims, strict=True)]

    def mapped(*xs: jax.Array) -> list[jax.Array]:
        return jax.vmap(node.bind, tuple(dims), axis)(*xs)

    try:
        jaxpr, _ = trace(mapped, avals, "batching")
    except Exception:  # Most have no batching rule, and each refuses differently.
        return False
    operations = [fingerprint.of_operation(eqn)[:2] for eqn in jaxpr.eqns]
    return operations == [fingerprint.of_operation(node.eqn)[:2]]
