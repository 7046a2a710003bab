"""Lays out the arrays of a pass that runs on a mesh.

Every array in the loop gets an axis for the devices: on 4 of them, `(1000, 32)` becomes
`(4, 250, 32)`. Each device then slices and accumulates by itself, and their totals are combined
once, when the pass ends.
"""

import functools
from collections.abc import Callable, Sequence
from fractions import Fraction

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcau.aliases import PyTree
from jaxcau.interpreters.ways.chunks import Chunk, Cut, Window, along_axis, padded_slice, take
from jaxcau.interpreters.ways.device_vmap import bind_on_device, is_hard_to_map
from jaxcau.jaxprs.mapping import Dim, vmap_flat
from jaxcau.jaxprs.replaying import interpret, reaching
from jaxcau.jaxprs.shardings import (
    shard_axis,
    spec_of,
)
from jaxcau.jaxprs.tracing import FlatFunction
from jaxcau.primitives.shards import Shards


def by_device(x: Array, cut: Cut, shards: Shards) -> Array:
    """`x`, reshaped so that one axis holds just the rows. On a mesh the devices come before it."""
    if not shards.names:
        return shard_axis(cut.split(x), cut.row_axis, None)
    if shards.are_explicit and (cut.outer > 1 or not spec_of(jax.typeof(x))[cut.axis]):
        x = shards.replicate(x)
    return shards.regroup(cut.split(x), 1, (shards.count, cut.rows.local_length), cut.row_axis)


def from_devices(x: Array, cut: Cut, shards: Shards) -> Array:
    """The inverse of `by_device`."""
    if shards.names:
        x = shards.regroup(x, 2, (cut.rows.length * cut.unit,), cut.row_axis)
    return cut.merge(x)


def window_reader(
    x: Array, cut: Cut, window: Window, shards: Shards
) -> Callable[[Array | int, int], Array]:
    """A function from a chunk's start on its device, and its size, to its window of `x`.

    On a mesh each device first gets from the others just the rows that its chunks will need.
    """
    form = cut.in_entries
    if not shards.names:
        return lambda start, size: form.split(Chunk(start, size, window=window).take_from(x, cut))
    axis, inner = form.row_axis, cut.inner
    whole = form.split(shards.replicate(x) if shards.are_explicit else jnp.asarray(x))
    low, high = int(window.low * inner), int(window.high * inner)
    if not window.sign:
        rows = shards.device_axis().broadcast(padded_slice(whole, low, high - low, axis))
        return lambda *_: jnp.moveaxis(shards.place(rows), 0, axis)
    if window.sign < 0:
        length = Fraction(cut.entries, inner)
        mirrored = Window(length - window.high, length - window.low)
        read = window_reader(form.merge(lax.rev(whole, [axis])), cut, mirrored, shards)
        return lambda start, size: lax.rev(read(start, size), [axis + 1])

    # Device `d` needs, of the rows of device `d + step`, those from `first` on.
    local, parts = cut.rows.local_length * inner, []
    for step in range(low // local, (local + high - 1) // local + 1):
        first, end = max(low - step * local, 0), min(high + (1 - step) * local, local)
        parts.append((step * local + first, _from_neighbour(whole, cut, step, first, end)))

    def read_parts(start: Array | int, size: int) -> Array:
        positions = start * inner + low + jnp.arange(size * inner + high - low)
        rows = take(parts[0][1], positions - parts[0][0], axis + 1)
        for first, part in parts[1:]:
            is_here = along_axis(positions >= first, axis + 1, rows)
            rows = jnp.where(is_here, take(part, positions - first, axis + 1), rows)
        return rows

    return read_parts


def _from_neighbour(x: Array, cut: Cut, step: int, first: int, end: int) -> Array:
    """For each device `d`, the entries from `first` to `end` of the share of device `d + step`."""
    shards, axis, local = cut.rows.shards, cut.row_axis, cut.rows.local_length * cut.inner
    # Shares beyond the last device exist only if the array is longer than the rows.
    offset = step * local if cut.extra > 0 else 0
    shares = padded_slice(x, offset, shards.count * local, axis)
    shares = lax.slice_in_dim(
        shards.regroup(shares, 1, (shards.count, local), axis), first, end, 1, axis + 1
    )
    if step and not offset:
        shares = jnp.roll(shards.replicate(shares) if shards.are_explicit else shares, -step, axis)
    return shards.place(shares, axis)


def on_each_device(
    function: FlatFunction,
    shards: Shards,
    args: Sequence[Array],
    in_dims: Sequence[Dim],
    out_dims: Callable[[int], int] = lambda _: 0,
) -> list[Array]:
    """`function(*args)`, mapped over the devices if there is a mesh.

    The devices are axis `in_dims[i]` of argument `i`, and become axis `out_dims(i)` of result `i`.
    """
    if not shards.names:
        return list(function(*args))
    axis = shards.device_axis()
    outputs, mapped = vmap_flat(function, axis, args, in_dims)
    placed = [
        shards.place(y if flag else axis.broadcast(y))
        for y, flag in zip(outputs, mapped, strict=True)
    ]
    return [lax.transpose(y, _moved(y.ndim, out_dims(i))) for i, y in enumerate(placed)]


def fit_for_each_device(shards: Shards, function: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """`function(*args)` under `on_each_device`, for code that was planned without the mesh."""
    apply = reaching(is_hard_to_map, functools.partial(bind_on_device, shards))
    jaxpr, results = jax.make_jaxpr(function, return_shape=True)(*args)
    return jax.tree.structure(results).unflatten(interpret(jaxpr, apply, *jax.tree.leaves(args)))


def _moved(ndim: int, position: int) -> list[int]:
    """The permutation that moves the first axis to `position`."""
    return [*range(1, position + 1), 0, *range(position + 1, ndim)]
