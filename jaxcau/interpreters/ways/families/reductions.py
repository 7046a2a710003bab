"""Reductions. The axes that remain are cut as usual, and a piece of a reduced one gives a part."""

import functools
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcau.interpreters.graph.nodes import Node
from jaxcau.interpreters.ways.chunks import Piece
from jaxcau.interpreters.ways.way import (
    SUMMED,
    Carried,
    Carry,
    Combined,
    Way,
    other_axes,
    rule_for,
)
from jaxcau.jaxprs.shardings import cast_like
from jaxcau.jaxprs.tracing import run
from jaxcau.primitives.reductions import SUM, accumulator_dtype, with_nans_of


def widened(x: Array) -> Array:
    """`x` in the dtype to add up in. The total is rounded to the result's dtype only once."""
    return x.astype(accumulator_dtype(x.dtype))


LARGEST = Combined.each(lambda x, axes: with_nans_of(x, axes, lax.reduce_max(x, axes)))
SMALLEST = Combined.each(lambda x, axes: with_nans_of(x, axes, lax.reduce_min(x, axes)))
MULTIPLIED = Combined.each(lax.reduce_prod)

COMBINED = {
    "reduce_sum": SUMMED,
    "reduce_prod": MULTIPLIED,
    "reduce_max": LARGEST,
    "reduce_min": SMALLEST,
    "reduce_and": Combined.each(lax.reduce_and),
    "reduce_or": Combined.each(lax.reduce_or),
    "reduce_xor": Combined.each(lax.reduce_xor),
}
_COLLECTIVES: dict[str, tuple[Callable[..., Array], Combined]] = {
    "psum": (jnp.sum, SUMMED),
    "psum_invariant": (jnp.sum, SUMMED),
    "pmax": (lax.reduce_max, LARGEST),
    "pmin": (lax.reduce_min, SMALLEST),
}


def _remaining_axes(node: Node, reduced: Iterable[int], count: int = 1) -> Iterable[Way]:
    """For a primitive whose first `count` operands are reduced, and whose others are scalars."""
    rest = [None] * (len(node.inputs) - count)
    for axis, source in enumerate(other_axes(node.inputs[0].ndim, reduced)):
        yield Way([source] * count + rest, [axis] * len(node.outputs))


@rule_for(*COMBINED)
def reduce_by_name(node: Node) -> Iterable[Way]:
    combined = COMBINED[node.name]

    def apply(piece: Piece, x: Array) -> list[Array]:
        if combined in (LARGEST, SMALLEST) and piece.spans_devices:
            return [with_nans_of(x, node.params["axes"], *piece.bind(x))]
        return piece.bind(widened(x) if combined in (SUMMED, MULTIPLIED) else x)

    yield from _remaining_axes(node, node.params["axes"])
    yield from (Way([axis], [combined], apply) for axis in node.params["axes"])


@rule_for(*_COLLECTIVES)
def collective(node: Node) -> Iterable[Way]:
    """`vmap` has turned its axis name into a position, which is reduced like any other axis.

    The names that remain are those of mesh axes. They are reduced once, on the total.
    """
    positions = tuple(axis for axis in node.params["axes"] if isinstance(axis, int))
    names = tuple(axis for axis in node.params["axes"] if axis not in positions)
    reducer, combined = _COLLECTIVES[node.name]

    def apply(piece: Piece, x: Array) -> list[Array]:
        part = reducer(widened(x), positions).astype(accumulator_dtype(x.dtype))
        may_drop_nans = combined is not SUMMED and piece.spans_devices
        return [with_nans_of(x, positions, part) if may_drop_nans else part]

    def finish(totals: Sequence[Array], _: None) -> list[Array]:
        return node.bind(*totals, axes=names)

    if len(node.inputs) == 1:
        yield from _remaining_axes(node, positions)
        yield from (Way([axis], [combined], apply, finish if names else None) for axis in positions)


@rule_for("pool")
def pool(node: Node) -> Iterable[Way]:
    """The parts combine by the pooling's own `Reduction`. Its inner axes are never cut."""
    reduction, axes = node.params["reduction"], node.params["axes"]
    outer = node.inputs[0].ndim - reduction.inner_axes
    shape = jnp.broadcast_shapes(*(part.shape[:outer] for part in node.inputs))
    kept = other_axes(len(shape), axes)

    def apply(piece: Piece, *parts: Array) -> list[Array]:
        return piece.bind(*(map(widened, parts) if reduction == SUM else parts))

    for axis, length in enumerate(shape):
        operands = [axis if part.shape[axis] == length else None for part in node.inputs]
        if axis in kept:
            yield Way(operands, [kept.index(axis)] * len(node.outputs))
        else:
            yield Way(operands, [Combined.by(reduction)] * len(node.outputs), apply)


@rule_for("argmax", "argmin")
def argmax(node: Node) -> Iterable[Way]:
    """Along the reduced axis, each piece gives its best value and that value's position.

    As in the primitive, the first NaN is taken if there is one, and else the first of equal values.
    """
    (axis,) = node.params["axes"]
    extreme = lax.reduce_max if node.name == "argmax" else lax.reduce_min

    def best_of(values: Array, positions: Array, axis: int) -> list[Array]:
        best = with_nans_of(values, (axis,), extreme(values, (axis,)))
        is_nan = values != values
        is_best = jnp.where(
            is_nan.any(axis, keepdims=True), is_nan, values == jnp.expand_dims(best, axis)
        )
        return [best, jnp.min(jnp.where(is_best, positions, jnp.iinfo(positions.dtype).max), axis)]

    def apply(piece: Piece, x: Array) -> list[Array]:
        return best_of(x, jnp.expand_dims(piece.positions, other_axes(x.ndim, [axis])), axis)

    combined = Combined(lambda parts: best_of(parts[0], parts[1], 0))
    yield from _remaining_axes(node, [axis])
    yield Way([axis], [combined, combined], apply, lambda totals, _: totals[1:])


@rule_for("reduce")
def reduce_by_function(node: Node) -> Iterable[Way]:
    """The function is associative, but need not commute, so the chunks go in order.

    The initial value enters once, so it need not be an identity either.
    """
    count, axes = len(node.outputs), sorted(node.params["dimensions"])
    shape = node.outputs[0].shape

    def start(*operands: Array) -> list[Array]:
        firsts = zip(operands[count:], node.outputs, strict=True)
        return [cast_like(jnp.broadcast_to(x, shape), result.aval) for x, result in firsts]

    def combine(left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        function = functools.partial(run, node.params["jaxpr"])
        for _ in left[0].shape:
            function = jax.vmap(function)
        return function(*left, *right)

    def apply(piece: Piece, totals: Sequence[Array], *operands: Array) -> Carried:
        rows = [jnp.moveaxis(x, axes, range(len(axes))) for x in operands[:count]]
        prefixes = lax.associative_scan(combine, [x.reshape(-1, *shape) for x in rows])
        return combine(totals, [x[-1] for x in prefixes]), []

    yield from _remaining_axes(node, axes, count)
    if axes:
        yield Way([axes[0]] * count + [None] * count, [], apply, carry=Carry(start, is_result=True))
