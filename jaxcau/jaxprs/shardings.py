"""Reads and preserves the parts of an array's type that go beyond its shape and dtype.

These are its sharding over Explicit mesh axes (its *spec*), the manual axes of `shard_map` that it
varies over, and whether it is weakly typed. Without a mesh, most of these functions do nothing.
"""

from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import primitives

from jaxcau.jaxprs.tracing import Aval, types_of

MeshAxes: TypeAlias = Any
"""One entry of a `PartitionSpec`: the name of a mesh axis, a tuple of names, or None."""

Mesh: TypeAlias = Any
"""A `jax.sharding.AbstractMesh`, or None where there is no mesh."""


def spec_of(aval: Aval) -> list[MeshAxes]:
    """For each axis, the Explicit mesh axes that it is sharded over, or None."""
    spec = list(aval.sharding.spec)
    return spec + [None] * (aval.ndim - len(spec))


def mesh_of(values: Sequence[Any]) -> Mesh:
    """The active abstract mesh, or else the one in the type of a value, or else None."""
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in values)]
    return next((mesh for mesh in meshes if not mesh.empty), None)


def on_active_mesh(aval: Aval) -> Aval:
    """Put a type that has no mesh, such as a NumPy array's, on the active Explicit mesh.

    Without that, vmap could not add an explicitly sharded axis to it.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if not (mesh.explicit_axes and aval.sharding.mesh.empty):
        return aval
    return aval.update(sharding=jax.NamedSharding(mesh, aval.sharding.spec))


def with_a_mesh(x: Any, mesh: Mesh) -> Any:
    """`x`, put on an Explicit `mesh` if its type has none, as when it comes from a NumPy array.

    An update of a buffer needs that, and so does a loop's first carry if vmap may map it.
    """
    aval = jax.typeof(x)
    lacks_mesh = mesh.explicit_axes and aval.sharding.mesh.empty and aval.dtype != jax.dtypes.float0
    return jax.reshard(x, jax.NamedSharding(mesh, jax.P())) if lacks_mesh else x


def on_mesh_of(x: Any, original: Any) -> Any:
    """`x`, back on the mesh of `original` if that has other axis types.

    A residual from inside `auto_axes` is on such a mesh, and so are the equations that read it.
    """
    mesh, sharding = jax.typeof(original).sharding.mesh, jax.typeof(x).sharding
    if mesh.empty or mesh == sharding.mesh:
        return x
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.reshard(x, without_mesh_axes(sharding, mesh.auto_axes).spec)


def explicit_sharding(x: Any, spec: Sequence[MeshAxes] | None = None) -> Any:
    """An `out_sharding` with `spec`, or with the spec of `x`. None unless the mesh is Explicit."""
    mesh = mesh_of([x])
    spec = spec_of(jax.typeof(x)) if spec is None else spec
    return jax.NamedSharding(mesh, jax.P(*spec)) if mesh and mesh.explicit_axes else None


def with_length(aval: Aval, axis: int, length: int, like: Aval = None, its_axis: int = 0) -> Aval:
    """`aval` with another length along `axis`.

    That axis is sharded as axis `its_axis` of the type `like`, or replicated if none is given.
    """
    spec, entry = spec_of(aval), like and spec_of(like)[its_axis]
    spec[axis] = entry
    sharding = (like if entry else aval).sharding.update(spec=jax.P(*spec))
    return aval.update(
        shape=(*aval.shape[:axis], length, *aval.shape[axis + 1 :]), sharding=sharding
    )


def with_spec(x: Any, spec: list[MeshAxes], mesh: Mesh = None) -> Any:
    """`x`, resharded if its type has another spec."""
    if jax.P(*spec_of(jax.typeof(x))) == jax.P(*spec):
        return x
    mesh = mesh_of([x]) if mesh is None or mesh.empty else mesh
    return jax.reshard(x, jax.NamedSharding(mesh, jax.P(*spec)))


def shard_axis(x: Any, axis: int, mesh_axes: MeshAxes, mesh: Mesh = None) -> Any:
    """`x` with one axis sharded over Explicit `mesh_axes`, or replicated for None."""
    spec = spec_of(jax.typeof(x))
    spec[axis] = mesh_axes
    return with_spec(x, spec, mesh)


def without_mesh_axes(sharding: Any, names: Sequence[Hashable], axis: int | None = None) -> Any:
    """`sharding`, replicated over the mesh axes `names`, and not sharded at all along `axis`."""

    def rest(position: int, entry: MeshAxes) -> MeshAxes:
        mesh_axes = entry if isinstance(entry, tuple) else (entry,)
        kept = tuple(name for name in mesh_axes if name not in names)
        return kept if kept and position != axis else None

    entries = [
        entry if entry is None or entry is jax.P.UNCONSTRAINED else rest(position, entry)
        for position, entry in enumerate(sharding.spec)
    ]
    return sharding if entries == list(sharding.spec) else sharding.update(spec=jax.P(*entries))


def vary(x: Any, manual_axes: frozenset[Hashable]) -> Any:
    """`x`, varying over at least `manual_axes`."""
    missing = manual_axes - jax.typeof(x).manual_axis_type.varying
    return lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x


def varying_axes(avals: Sequence[Aval]) -> frozenset[Hashable]:
    """The manual mesh axes that any of these types varies over."""
    return frozenset().union(*(aval.manual_axis_type.varying for aval in avals))


def in_memory(x: Any, space: Any = jax.memory.Space.Device) -> Any:
    """`x`, moved between the device's memory and the host's if need be."""
    return x if jax.typeof(x).memory_space == space else jax.device_put(x, space)


def cast_like(x: Any, aval: Aval) -> Array:
    """`x` with the sharding of `aval`, and varying over at least its manual axes."""
    x = with_a_mesh(x, jax.sharding.get_abstract_mesh())
    return with_spec(vary(x, aval.manual_axis_type.varying), spec_of(aval), aval.sharding.mesh)


def as_type(x: Any, aval: Aval) -> Array:
    """`x` with the dtype, weak type and memory of `aval`, besides what `cast_like` gives it."""
    if not isinstance(aval, jax.core.ShapedArray) or aval.dtype == jax.dtypes.float0:
        return x
    current = jax.typeof(x)
    if current.dtype != aval.dtype or (current.weak_type and not aval.weak_type):
        x = lax.convert_element_type(x, aval.dtype)
    x = weakened(cast_like(x, aval)) if aval.weak_type else cast_like(x, aval)
    return in_memory(x, aval.memory_space)


def zeros_of(aval: Aval) -> Any:
    """Zeros of the type `aval`, with its sharding and varying axes. It may be a key's type."""
    sharding = aval.sharding if any(spec_of(aval)) else None
    return cast_like(lax.full(aval.shape, 0, aval.dtype, sharding=sharding), aval)


def weakened(x: Array) -> Array:
    """`x` with the weak type of a Python number."""
    if jax.typeof(x).weak_type:
        return x
    return primitives.convert_element_type_p.bind(
        x, new_dtype=x.dtype, weak_type=True, sharding=None
    )


def broadcast_together(arrays: Sequence[Array], inner_axes: int = 0) -> list[Array]:
    """Broadcast arrays of equal rank to one shape, one sharding and the same varying axes.

    The last `inner_axes` axes of each array keep their lengths, and are replicated.
    """
    avals = types_of(arrays)
    outer = avals[0].ndim - inner_axes
    shape = jnp.broadcast_shapes(*(aval.shape[:outer] for aval in avals))
    spec = [next(filter(None, entries), None) for entries in zip(*map(spec_of, avals), strict=True)]
    spec[outer:] = [None] * inner_axes
    mesh = mesh_of(arrays)
    sharding = jax.NamedSharding(mesh, jax.P(*spec)) if any(spec) else None
    varying = varying_axes(avals)

    def spread(x: Array) -> Array:
        if x.shape[:outer] == shape:
            return with_spec(x, spec, mesh)
        return lax.broadcast_in_dim(
            x, shape + x.shape[outer:], tuple(range(x.ndim)), out_sharding=sharding
        )

    return [vary(spread(x), varying) for x in arrays]


def stacked(arrays: Sequence[Array], axis: int = 0) -> Array:
    """`jnp.stack`, whose batching rule fails on an Explicit axis if only some arrays are mapped."""
    return lax.concatenate([lax.expand_dims(x, [axis]) for x in arrays], axis)
