"""Slicing, padding and reversing.

The axes that these leave alone are cut as usual. Along an axis that they move, rows of the result
come from other rows of the operand. There are four cases, and each rule names its functions so:

- `blocks`: whole blocks of rows move, as in `x[:N]` of 2N rows, and each chunk does the same to its
  share of each block. An axis that is left alone is one block.
- `moved`: the rows move by a known distance, and each piece gets those that are `Near`.
- `picked`: the result has few rows, as in `x[0]`, and each chunk supplies those that it holds.
- `taken`: the distance is not known, so each chunk takes its rows from the whole operand.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxcau.interpreters.graph.constants import exact_indices_in
from jaxcau.interpreters.graph.nodes import Node, Value
from jaxcau.interpreters.ways.chunks import Piece, along_axis, are_few, take
from jaxcau.interpreters.ways.families.sliding import Sliding
from jaxcau.interpreters.ways.way import (
    Along,
    Combined,
    Near,
    Way,
    other_axes,
    replaced,
    rule_for,
    same_axis,
)
from jaxcau.jaxprs.shardings import shard_axis


def _first_found(parts: Sequence[Array]) -> list[Array]:
    candidates, is_found = (shard_axis(part, 0, None) for part in parts)
    value = candidates[0]
    for other, flag in zip(candidates[1:], is_found[1:], strict=True):
        value = jnp.where(flag, other, value)
    return [value, is_found.any(0)]


PICKED = Combined(_first_found)
"""Parts: `(value, is_found)`. Exactly one chunk finds each element."""


def picking(operands: Sequence[int | None], apply: Callable[..., list[Array]]) -> Way:
    """A way whose `apply` returns `[value, is_found]`, each for the whole result."""
    return Way(operands, [PICKED, PICKED], apply, lambda totals, *_: totals[:1], picks_rows=True)


def has_few_rows(few: Value, whole: Value, axis: int) -> bool:
    """Whether every chunk of `whole` can afford to go through all of `few`."""
    length = whole.shape[axis]
    return are_few(few.size * length / max(whole.size, 1), length)


def _pick(piece: Piece, x: Array, positions: Array, axis: int) -> list[Array]:
    local, is_found = piece.locate(positions)
    rows = take(x, local, axis)
    return [rows, along_axis(is_found, axis, rows)]


@rule_for("slice")
def slice_(node: Node) -> Iterable[Way]:
    (source,), (result,) = node.inputs, node.outputs
    starts, limits = node.params["start_indices"], node.params["limit_indices"]
    strides = node.params["strides"] or (1,) * source.ndim

    def sliced(x: Array, axis: int, start: int = 0, limit: int | None = None) -> Array:
        """The slice along the other axes, and from `start` to `limit` along this one."""
        x = lax.slice_in_dim(x, start, limit, 1, axis)
        bounds = replaced(starts, axis, 0), replaced(limits, axis, x.shape[axis])
        return lax.slice(x, *bounds, replaced(strides, axis, 1))

    def blocks(axis: int, block: int, piece: Piece, x: Array) -> list[Array]:
        return [sliced(x, axis, *(end[axis] // block * piece.size for end in (starts, limits)))]

    def picked(axis: int, piece: Piece, x: Array) -> list[Array]:
        positions = jnp.arange(starts[axis], limits[axis], strides[axis])
        return _pick(piece, sliced(x, axis), positions, axis)

    def moved(axis: int, piece: Piece, x: Array) -> list[Array]:
        return [sliced(lax.slice_in_dim(x, 0, None, strides[axis], axis), axis)]

    for axis, length in enumerate(source.shape):
        if strides[axis] == 1 and result.shape[axis]:
            block = math.gcd(starts[axis], limits[axis], length)
            along = Along(axis, length // block), Along(axis, result.shape[axis] // block)
            yield Way(along[:1], along[1:], functools.partial(blocks, axis, block))
        if 0 < result.shape[axis] < length:
            near = Sliding(axis, -starts[axis], stride=strides[axis]).near()
            yield Way([near], [axis], functools.partial(moved, axis))
        if result.shape[axis] < length and has_few_rows(result, source, axis):
            yield picking([axis], functools.partial(picked, axis))


@rule_for("pad")
def pad(node: Node) -> Iterable[Way]:
    config, source = node.params["padding_config"], node.inputs[0]

    def blocks(axis: int, block: int, piece: Piece, x: Array, fill: Array) -> list[Array]:
        low, high = (width // block * piece.size for width in config[axis][:2])
        return piece.bind(x, fill, padding_config=replaced(config, axis, (low, high, 0)))

    def moved(sliding: Sliding, piece: Piece, x: Array, fill: Array) -> list[Array]:
        rows = sliding.padded(piece, x, source.shape[sliding.axis], jnp.asarray(fill, x.dtype))
        return piece.bind(rows, fill, padding_config=replaced(config, sliding.axis, (0, 0, 0)))

    for axis, (low, high, interior) in enumerate(config):
        length, padded = source.shape[axis], node.outputs[0].shape[axis]
        if length and padded and not interior:
            block = math.gcd(low, high, length)
            along = Along(axis, length // block), Along(axis, padded // block)
            yield Way([along[0], None], [along[1]], functools.partial(blocks, axis, block))
        if length and (low or high or interior):
            sliding = Sliding(axis, int(low), dilation=int(interior) + 1)
            yield Way([sliding.near(), None], [axis], functools.partial(moved, sliding))


@rule_for("rev")
def reverse(node: Node) -> Iterable[Way]:
    axes, shape = node.params["dimensions"], node.inputs[0].shape

    yield from same_axis(node, other_axes(len(shape), axes))
    for axis in axes:
        yield Way([Near(axis, shape[axis], shape[axis], -1, None)], [axis])


def _clamped(start: Array, length: int, size: int) -> Array:
    """Moves `start` so that a slice of `size` fits, as XLA does."""
    most = min(length - size, jnp.iinfo(start.dtype).max)
    return jnp.clip(start, 0, most).astype(int)


def known_start(indices: Value, column: int, length: int, size: int) -> int | None:
    """Where one slice of `size` begins, if that is a constant and the slice is in range."""
    numbers = exact_indices_in(indices) if indices.ndim < 2 and size else None
    start = -1 if numbers is None else int(numbers.reshape(-1)[column])
    return start if 0 <= start <= length - size else None


def shifted(axis: int, distance: int) -> Near:
    return Near(axis, distance, distance, fill=None)


def between(piece: Piece, axis: int, start: int, size: int, inside: Array, outside: Array) -> Array:
    """`inside` for the `size` rows from `start`, and `outside` for the others."""
    is_inside = (piece.positions >= start) & (piece.positions < start + size)
    return jnp.where(along_axis(is_inside, axis, inside), inside, outside)


def _from_zero(starts: Sequence[Array], axis: int) -> tuple[Array, ...]:
    return replaced(starts, axis, jnp.zeros_like(starts[axis]))


@rule_for("dynamic_slice")
def dynamic_slice(node: Node) -> Iterable[Way]:
    source, sizes = node.inputs[0], node.params["slice_sizes"]
    whole = [None] * source.ndim

    def others(axis: int, piece: Piece, x: Array, *starts: Array) -> list[Array]:
        piece_sizes = replaced(sizes, axis, x.shape[axis])
        return piece.bind(x, *_from_zero(starts, axis), slice_sizes=piece_sizes)

    def picked(axis: int, piece: Piece, x: Array, *starts: Array) -> list[Array]:
        start = _clamped(starts[axis], source.shape[axis], sizes[axis])
        (rows,) = others(axis, piece, x, *starts)
        return _pick(piece, rows, start + jnp.arange(sizes[axis]), axis)

    def taken(axis: int, piece: Piece, x: Array, *starts: Array) -> list[Array]:
        start = _clamped(starts[axis], source.shape[axis], sizes[axis])
        return others(axis, piece, take(x, start + piece.positions, axis), *starts)

    for axis, length in enumerate(source.shape):
        if sizes[axis] == length:
            yield Way([axis, *whole], [axis], functools.partial(others, axis))
            continue
        if (start := known_start(node.inputs[1 + axis], 0, length, sizes[axis])) is None:
            yield Way([None, *whole], [axis], functools.partial(taken, axis))
        else:
            yield Way([shifted(axis, start), *whole], [axis], functools.partial(others, axis))
        if has_few_rows(node.outputs[0], source, axis):
            yield picking([axis, *whole], functools.partial(picked, axis))


@rule_for("dynamic_update_slice")
def dynamic_update_slice(node: Node) -> Iterable[Way]:
    target, update, *starts = node.inputs
    whole = [None] * target.ndim

    def taken(axis: int, piece: Piece, x: Array, new: Array, *starts: Array) -> list[Array]:
        positions = piece.positions - _clamped(starts[axis], target.shape[axis], new.shape[axis])
        is_updated = (positions >= 0) & (positions < new.shape[axis])
        (updated,) = piece.bind(x, take(new, positions, axis), *_from_zero(starts, axis))
        return [jnp.where(along_axis(is_updated, axis, x), updated, x)]

    def moved(
        axis: int, at: int, piece: Piece, x: Array, new: Array, *starts: Array
    ) -> list[Array]:
        (updated,) = piece.bind(x, new, *_from_zero(starts, axis))
        return [between(piece, axis, at, update.shape[axis], updated, x)]

    for axis, (length, size) in enumerate(zip(target.shape, update.shape, strict=True)):
        if size == length:
            yield Way([axis, axis, *whole], [axis])
        elif 2 * size > length and (at := known_start(starts[axis], 0, length, size)) is not None:
            yield Way(
                [axis, shifted(axis, -at), *whole], [axis], functools.partial(moved, axis, at)
            )
        elif size:
            yield Way([axis, None, *whole], [axis], functools.partial(taken, axis))
