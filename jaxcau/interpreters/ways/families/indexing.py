"""Gathers and scatters.

The last axis of the indices holds index vectors, and each *column* of it points into one axis of
the operand. A gather's result, and a scatter's updates, have a *window* of the operand for each
index vector. There are five kinds of axes to cut:

- A *batching* axis pairs each index vector with its own slice of the operand, so all are cut
  together. `x[arange(N), labels]` has one in effect, though its parameters do not say so.
- Any other axis of the indices *lists* the windows, as in `table[tokens]`. The operand is read, or
  added into, whole.
- An axis of the operand that every window spans, like the features of that table, is cut together
  with the windows.
- Along an axis that a column points into, each chunk of the operand serves the indices that fall in
  it. Every chunk goes through all the indices, so there must be few.
- If the indices are constants, such an axis may just be moved, as in `x.at[1:-1].set(y)`, or
  stretched, as in resizing to the nearest pixel. A piece then needs only the rows that are `Near`.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from fractions import Fraction

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcau.interpreters.graph.constants import indices_in
from jaxcau.interpreters.graph.nodes import Node, Value
from jaxcau.interpreters.ways.chunks import Piece, largest_position
from jaxcau.interpreters.ways.families.reductions import LARGEST, MULTIPLIED, SMALLEST
from jaxcau.interpreters.ways.families.slices import (
    between,
    has_few_rows,
    known_start,
    picking,
    shifted,
)
from jaxcau.interpreters.ways.way import (
    SUMMED,
    Carried,
    Carry,
    Combined,
    Near,
    Way,
    other_axes,
    replaced,
    rule_for,
)
from jaxcau.primitives.reductions import MAX, MIN

Mode = lax.GatherScatterMode

_MOST_STRETCH, _WIDEST_BAND = 16, 32


@rule_for("gather")
def gather(node: Node) -> Iterable[Way]:
    (source, indices), (result,) = node.inputs, node.outputs
    numbers, sizes = node.params["dimension_numbers"], node.params["slice_sizes"]
    listing = other_axes(result.ndim, numbers.offset_dims)
    batching = dict(
        zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    dropped = [*numbers.collapsed_slice_dims, *numbers.operand_batching_dims]

    def row_by_row(column: int, axis: int, piece: Piece, x: Array, at: Array) -> list[Array]:
        return piece.bind(x, _with_local_positions(at, column, axis))

    def window(axis: int, piece: Piece, x: Array, at: Array) -> list[Array]:
        if axis in numbers.start_index_map and node.params["mode"] != Mode.FILL_OR_DROP:
            at = _with_column(at, numbers.start_index_map.index(axis), jnp.zeros_like(at[..., 0]))
        return piece.bind(x, at, slice_sizes=replaced(sizes, axis, piece.size))

    def picked(column: int, piece: Piece, x: Array, at: Array) -> list[Array]:
        at, length = _signed(at), source.shape[numbers.start_index_map[column]]
        clipped = jnp.clip(at[..., column], 0, length - 1)
        local, is_found = piece.locate(clipped)
        if node.params["mode"] == Mode.FILL_OR_DROP:
            local = jnp.where(clipped == at[..., column], local, -1)
        mode = Mode.FILL_OR_DROP if node.params["mode"] == Mode.FILL_OR_DROP else Mode.CLIP
        (rows,) = piece.bind(x, _with_column(at, column, local), mode=mode, **_NO_PROMISES)
        return [rows, jnp.expand_dims(is_found, numbers.offset_dims)]

    def moved(column: int, piece: Piece, x: Array, at: Array) -> list[Array]:
        own = replaced(sizes, numbers.start_index_map[column], piece.size)
        return piece.bind(x, at.at[column].set(0), slice_sizes=own)

    def stretched(near: Near, piece: Piece, x: Array, at: Array) -> list[Array]:
        return piece.bind(x, _signed(at) - piece.first_of(near), mode=Mode.CLIP, **_NO_PROMISES)

    single_row_columns = [c for c, axis in enumerate(numbers.start_index_map) if sizes[axis] == 1]
    for column, axis in _counting_columns(
        source, indices, numbers.start_index_map, single_row_columns
    ):
        if axis not in batching:
            apply = functools.partial(row_by_row, column, axis)
            yield Way([numbers.start_index_map[column], axis], [listing[axis]], apply)
    if single_row_columns and (band := _band(source, indices, numbers.start_index_map, batching)):
        near = _near(numbers.start_index_map[0], *band)
        yield Way([near, 0], [listing[0]], functools.partial(stretched, near))
    yield from (Way([batching.get(axis), axis], [out]) for axis, out in enumerate(listing))
    for axis, out in zip(other_axes(source.ndim, dropped), numbers.offset_dims, strict=True):
        if sizes[axis] == source.shape[axis]:
            yield Way([axis, None], [out], functools.partial(window, axis))
        elif found := _moved_by(source, indices, numbers.start_index_map, axis, sizes[axis]):
            yield Way([shifted(axis, found[1]), None], [out], functools.partial(moved, found[0]))
    for column in single_row_columns:
        if has_few_rows(result, source, axis := numbers.start_index_map[column]):
            yield picking([axis, None], functools.partial(picked, column))


# How the parts combine, how their total joins the operand, and the identity for a dtype.
_ACCUMULATING: dict[str, tuple[Combined, Callable[..., Array], Callable[..., ArrayLike]]] = {
    "scatter-add": (SUMMED, lax.add, lambda dtype: 0),
    "scatter-sub": (SUMMED, lax.add, lambda dtype: 0),
    "scatter-mul": (MULTIPLIED, lax.mul, lambda dtype: 1),
    "scatter-max": (LARGEST, lax.max, MAX.identity),
    "scatter-min": (SMALLEST, lax.min, MIN.identity),
}
_NO_PROMISES = {"unique_indices": False, "indices_are_sorted": False}


@rule_for("scatter", *_ACCUMULATING)
def scatter(node: Node) -> Iterable[Way]:
    (target, indices, updates), numbers = node.inputs, node.params["dimension_numbers"]
    pointed = numbers.scatter_dims_to_operand_dims
    listing = other_axes(updates.ndim, numbers.update_window_dims)
    batching = dict(
        zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    dropped = [*numbers.inserted_window_dims, *numbers.operand_batching_dims]
    windows = dict(zip(other_axes(target.ndim, dropped), numbers.update_window_dims, strict=True))
    sizes = [updates.shape[windows[axis]] if axis in windows else 1 for axis in range(target.ndim)]

    def row_by_row(
        column: int, axis: int, piece: Piece, x: Array, at: Array, new: Array
    ) -> list[Array]:
        return piece.bind(x, _with_local_positions(at, column, axis), new)

    def into_piece(column: int, piece: Piece, x: Array, at: Array, new: Array) -> list[Array]:
        at = _signed(at)
        if node.params["mode"] == Mode.CLIP:  # To the whole axis, and not to the chunk.
            at = jnp.clip(at, 0, jnp.array([target.shape[i] - sizes[i] for i in pointed], at.dtype))
        local, is_inside = piece.locate(at[..., column])
        # Updates for other chunks go to a spare row. If they were left out of range, XLA could read
        # from outside the chunk: it merges two slices, and clamps only the sum of their starts.
        at = _with_column(at, column, jnp.where(is_inside, local, piece.size))
        axis = pointed[column]
        x = lax.concatenate([x, lax.slice_in_dim(x, 0, 1, 1, axis)], axis)
        (result,) = piece.bind(x, at, new, mode=Mode.FILL_OR_DROP, **_NO_PROMISES)
        return [lax.slice_in_dim(result, 0, piece.size, 1, axis)]

    def moved(
        column: int, start: int, piece: Piece, x: Array, at: Array, new: Array
    ) -> list[Array]:
        (updated,), axis = piece.bind(x, at.at[column].set(0), new), pointed[column]
        return [between(piece, axis, start, sizes[axis], updated, x)]

    single_row_columns = [column for column, axis in enumerate(pointed) if sizes[axis] == 1]
    for column, axis in _counting_columns(target, indices, pointed, single_row_columns):
        if axis not in batching:
            operands: list[int | Near | None] = [pointed[column], axis, listing[axis]]
            yield Way(operands, [pointed[column]], functools.partial(row_by_row, column, axis))
    for axis, target_axis in batching.items():
        yield Way([target_axis, axis, listing[axis]], [target_axis])
    for axis, window in windows.items():
        if sizes[axis] == target.shape[axis] and axis not in pointed:
            yield Way([axis, None, window], [axis])
        elif found := _moved_by(target, indices, pointed, axis, sizes[axis]):
            operands = [axis, None, shifted(window, -found[1])]
            yield Way(operands, [axis], functools.partial(moved, *found))
    is_sum = node.name == "scatter-add" and single_row_columns
    if is_sum and (band := _band(target, indices, pointed, batching)):
        # Beyond the ends there are zeros, which add nothing to the first row.
        near = _near(0, 1 / band[0], band[2], band[1])._replace(fill=0)
        operands = [pointed[0], near, near._replace(axis=listing[0])]
        yield Way(operands, [pointed[0]], functools.partial(into_piece, 0))
    for column in single_row_columns:
        if has_few_rows(updates, target, axis := pointed[column]):
            yield Way([axis, None, None], [axis], functools.partial(into_piece, column))
    for axis, updates_axis in enumerate(listing):
        if axis not in batching:
            yield from _into_the_whole_operand(node, [None, axis, updates_axis])


def _into_the_whole_operand(node: Node, operands: Sequence[int | None]) -> Iterator[Way]:
    """The way, if any, in which each chunk scatters its updates into all of the operand."""
    dtype = node.outputs[0].aval.dtype

    def in_order(piece: Piece, state: Sequence[Array], _: Array, at: Array, new: Array) -> Carried:
        return piece.bind(*state, at, new), []

    def accumulate(piece: Piece, total: Array, at: Array, new: Array) -> list[Array]:
        new = new.astype(total.dtype)
        if total.dtype == dtype:
            return piece.bind(total, at, new)
        # The equation's own function for combining two elements is for 16 bits.
        function = getattr(lax, node.name.replace("-", "_"))
        return [
            function(total, at, new, node.params["dimension_numbers"], mode=node.params["mode"])
        ]

    def accumulate_with_nans(piece: Piece, total: Array, at: Array, new: Array) -> list[Array]:
        (result,) = accumulate(piece, total, at, new)
        if not (piece.spans_devices and jnp.issubdtype(dtype, jnp.floating)):
            return [result]
        # The same scatter of a flag that wins marks where a NaN has landed.
        flag = np.array(1 if node.name == "scatter-max" else -1, total.dtype)
        (marks,) = accumulate(piece, flag * jnp.isnan(total), at, flag * jnp.isnan(new))
        return [jnp.where(marks == flag, np.nan, result)]

    if node.name in _ACCUMULATING and dtype != jnp.bool_:
        combined, combine, identity = _ACCUMULATING[node.name]

        def finish(totals: Sequence[Array], first: Array, *_: None) -> list[Array]:
            return [combine(first.astype(totals[0].dtype), totals[0])]

        apply = accumulate_with_nans if combined in (LARGEST, SMALLEST) else accumulate
        yield Way(operands, [combined], apply, finish, identity=identity(dtype))
    elif operands[1] == 0 or node.params["unique_indices"]:
        # Of two writes to one place the later wins, so the chunks must keep their order.
        yield Way(operands, [], in_order, carry=Carry(lambda first, *_: [first], is_result=True))


def _moved_by(
    operand: Value, indices: Value, pointed: Sequence[int], axis: int, size: int
) -> tuple[int, int] | None:
    """The column and its constant, if there is one window, and it has most of `axis`."""
    if axis not in pointed or 2 * size <= operand.shape[axis]:
        return None
    start = known_start(indices, column := pointed.index(axis), operand.shape[axis], size)
    return None if start is None else (column, start)


def _band(
    operand: Value, indices: Value, pointed: Sequence[int], batching: Sized
) -> tuple[Fraction, np.ndarray, np.ndarray] | None:
    """For a list of constant indices near a rising line: its slope, their places, and they."""
    numbers = indices_in(indices) if indices.shape[1:] == (1,) and not batching else None
    if numbers is None or numbers.min() < 0 or numbers.max() >= operand.shape[pointed[0]]:
        return None
    places, numbers = np.arange(len(numbers)), numbers[:, 0].astype(np.int64)
    slope = Fraction(operand.shape[pointed[0]], len(numbers)).limit_denominator(_MOST_STRETCH)
    is_near = slope and np.ptp(numbers - float(slope) * places) <= _WIDEST_BAND
    return (slope, places, numbers) if is_near and slope <= _MOST_STRETCH else None


def _near(axis: int, stride: Fraction, own: np.ndarray, needed: np.ndarray) -> Near:
    """With this, each row in `own` gets its row in `needed`, even if an index is off by one."""
    offsets, margin = needed - float(stride) * own, math.ceil(stride)
    low, high = math.floor(offsets.min()), math.floor(offsets.max() - stride) + 1
    return Near(axis, low - margin, high + margin, stride, None)


def _signed(indices: Array) -> Array:
    """`indices` in a type that holds any position, and -1. What is out of range stays so."""
    if jnp.iinfo(indices.dtype).max > largest_position():
        indices = jnp.minimum(indices, largest_position())
    return indices.astype(int)


def _with_column(indices: Array, column: int, new: Array) -> Array:
    return jnp.where(jnp.arange(indices.shape[-1]) == column, new[..., None], indices)


def _with_local_positions(indices: Array, column: int, axis: int) -> Array:
    """Replaces a column that counts along `axis` by one that counts from zero within the piece."""
    local = lax.broadcasted_iota(indices.dtype, indices.shape[:-1], axis)
    return _with_column(indices, column, local)


def _counting_columns(
    operand: Value, indices: Value, pointed: Sequence[int], columns: Iterable[int]
) -> Iterator[tuple[int, int]]:
    """Each `(column, axis)` such that this column of the indices counts along that axis of them.

    That is a batching axis in disguise: `logits[arange(N), labels]` treats each row by itself.
    """
    producer = indices.producer
    is_joined = producer and producer.name == "concatenate"
    parts = producer.inputs if producer and is_joined else [indices]
    if [part.shape for part in parts] == [(*indices.shape[:-1], 1)] * len(pointed):
        for column in columns:
            axis = _counted_axis(parts[column])
            length = operand.shape[pointed[column]]
            if axis is not None and indices.shape[:-1][axis : axis + 1] == (length,):
                yield column, axis


def _counted_axis(value: Value) -> int | None:
    """The axis along which `value` is 0, 1, 2, ..., if it can be seen to be."""
    node, dtype = value.producer, value.aval.dtype
    if node is None or not jnp.issubdtype(dtype, jnp.integer):
        return None
    if max(value.shape, default=0) > jnp.iinfo(dtype).max:
        return None
    if node.name == "iota":
        return node.params["dimension"]
    if node.name == "select_n" and _is_never_true(node.inputs[0], node.inputs[1]):
        return _counted_axis(node.inputs[1])  # This is how `x[i]` wraps negative indices.
    if node.name in ("convert_element_type", "optimization_barrier", "pvary"):
        return _counted_axis(node.inputs[0])
    if node.name == "broadcast_in_dim" and (axis := _counted_axis(node.inputs[0])) is not None:
        new = node.params["broadcast_dimensions"][axis]
        return new if value.shape[new] == node.inputs[0].shape[axis] else None
    return None


def _is_never_true(predicate: Value, counting: Value) -> bool:
    """Whether `predicate` is a constant False, or `counting < 0` where that is 0, 1, 2, ..."""
    node = predicate.producer
    if not node or not (
        node.name == "broadcast_in_dim" or (node.name, node.inputs[0]) == ("lt", counting)
    ):
        return False
    return node.inputs[-1].number() == 0
