"""Lays out the arrays of a pass that runs on a mesh.

Every array in the loop gets an axis for the devices: on 4 of them, `(1000, 32)` becomes
`(4, 250, 32)`. Each device then slices and accumulates by itself, and their totals are combined
once, when the pass ends.
"""

from collections.abc import Callable, Sequence

import jax
from jax import Array, lax

from jaxcau.interpreters.ways.chunks import Cut
from jaxcau.jaxprs.mapping import Dim, vmap_flat
from jaxcau.jaxprs.shardings import shard_axis, spec_of
from jaxcau.jaxprs.tracing import FlatFunction
from jaxcau.primitives.shards import Shards


def on_mesh_of(buffer: Array, piece: Array) -> Array:
    """`piece`, ready to be written into `buffer`.

    What comes from a NumPy array has no mesh in its type, and an update needs one.
    """
    mesh = jax.typeof(buffer).sharding.mesh
    lacks_mesh = mesh.explicit_axes and jax.typeof(piece).sharding.mesh.empty
    return jax.reshard(piece, jax.NamedSharding(mesh, jax.P())) if lacks_mesh else piece


def by_device(x: Array, cut: Cut, shards: Shards) -> Array:
    """`x`, reshaped so that one axis holds just the rows. On a mesh the devices come before it."""
    if not shards.names:
        return shard_axis(cut.split(x), cut.row_axis, None)
    if shards.are_explicit and (cut.outer > 1 or not spec_of(jax.typeof(x))[cut.axis]):
        x = shards.replicate(x)
    return shards.regroup(cut.split(x), 1, (shards.count, cut.rows.local_length), cut.row_axis)


def from_devices(x: Array, cut: Cut, shards: Shards) -> Array:
    """The inverse of `by_device`."""
    return cut.merge(shards.regroup(x, 2, (cut.rows.length,), cut.row_axis) if shards.names else x)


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


def _moved(ndim: int, position: int) -> list[int]:
    """The permutation that moves the first axis to `position`."""
    return [*range(1, position + 1), 0, *range(position + 1, ndim)]
