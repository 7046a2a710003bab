"""Keeping the sharding, the varying axes and the weakness in an array's type."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import primitives

from jaxcau.jaxprs.tracing import Aval, types_of


def spec_of(aval: Aval) -> list[Any]:
    """For each axis, the Explicit mesh axes that it is sharded over, or None."""
    spec = list(aval.sharding.spec)
    return spec + [None] * (aval.ndim - len(spec))


def mesh_of(values: Sequence[Any]) -> Any:
    """The active abstract mesh, or else the one in the type of a value, or else None."""
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in values)]
    return next((mesh for mesh in meshes if not mesh.empty), None)


def on_active_mesh(aval: Aval) -> Aval:
    """A type with no mesh, as a NumPy array's, cannot take on an explicitly sharded axis."""
    mesh = jax.sharding.get_abstract_mesh()
    if not (mesh.explicit_axes and aval.sharding.mesh.empty):
        return aval
    return aval.update(sharding=jax.NamedSharding(mesh, aval.sharding.spec))


def explicit_sharding(x: Any, spec: Sequence[Any] | None = None) -> Any:
    """Under an Explicit mesh: the sharding of `x`, or `spec`, for an `out_sharding`. Else None."""
    mesh = mesh_of([x])
    spec = spec_of(jax.typeof(x)) if spec is None else spec
    return jax.NamedSharding(mesh, jax.P(*spec)) if mesh and mesh.explicit_axes else None


def with_length(aval: Aval, axis: int, length: int, like: Aval = None, its_axis: int = 0) -> Aval:
    """`aval` with another length along `axis`, sharded there as an axis of `like`, if given."""
    spec, entry = spec_of(aval), like and spec_of(like)[its_axis]
    spec[axis] = entry
    sharding = (like if entry else aval).sharding.update(spec=jax.P(*spec))
    return aval.update(
        shape=(*aval.shape[:axis], length, *aval.shape[axis + 1 :]), sharding=sharding
    )


def with_spec(x: Any, spec: list[Any], mesh: Any = None) -> Any:
    """`x`, resharded if its type has another spec."""
    if jax.P(*spec_of(jax.typeof(x))) == jax.P(*spec):
        return x
    mesh = mesh_of([x]) if mesh is None or mesh.empty else mesh
    return jax.reshard(x, jax.NamedSharding(mesh, jax.P(*spec)))


def shard_axis(x: Any, axis: int, mesh_axes: Any, mesh: Any = None) -> Any:
    """`x` with one axis sharded over Explicit `mesh_axes`, or replicated for None."""
    spec = spec_of(jax.typeof(x))
    spec[axis] = mesh_axes
    return with_spec(x, spec, mesh)


def without_mesh_axes(sharding: Any, names: Sequence[Hashable], axis: int | None = None) -> Any:
    """`sharding`, replicated over the mesh axes `names`, and not sharded at all along `axis`."""

    def rest(position: int, entry: Any) -> Any:
        own = entry if isinstance(entry, tuple) else (entry,)
        return None if position == axis else tuple(n for n in own if n not in names) or None

    entries = [
        entry if entry is None or entry is jax.P.UNCONSTRAINED else rest(position, entry)
        for position, entry in enumerate(sharding.spec)
    ]
    return sharding if entries == list(sharding.spec) else sharding.update(spec=jax.P(*entries))


def vary(x: Any, manual_axes: frozenset[Any]) -> Any:
    """`x`, varying over at least `manual_axes`."""
    missing = manual_axes - jax.typeof(x).manual_axis_type.varying
    return lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x


def varying_axes(avals: Sequence[Aval]) -> frozenset[Any]:
    return frozenset().union(*(aval.manual_axis_type.varying for aval in avals))


def cast_like(x: Any, aval: Aval) -> Any:
    """`x` with the sharding of `aval`, and varying over at least its manual axes."""
    return with_spec(vary(x, aval.manual_axis_type.varying), spec_of(aval), aval.sharding.mesh)


def as_type(x: Any, aval: Aval) -> Any:
    """`cast_like`, and the dtype and weakness of `aval` too."""
    if not isinstance(aval, jax.core.ShapedArray) or aval.dtype == jax.dtypes.float0:
        return x
    own = jax.typeof(x)
    if own.dtype != aval.dtype or (own.weak_type and not aval.weak_type):
        x = lax.convert_element_type(x, aval.dtype)
    return weakened(cast_like(x, aval)) if aval.weak_type else cast_like(x, aval)


def zeros_of(aval: Aval) -> Any:
    """Zeros of exactly this type. Unlike a zero tangent, also for keys."""
    sharding = aval.sharding if any(spec_of(aval)) else None
    return cast_like(lax.full(aval.shape, 0, aval.dtype, sharding=sharding), aval)


def weakened(x: Any) -> Any:
    """`x` with the weak type of a Python number."""
    if jax.typeof(x).weak_type:
        return x
    return primitives.convert_element_type_p.bind(
        x, new_dtype=x.dtype, weak_type=True, sharding=None
    )


def broadcast_together(arrays: Sequence[Any], inner_axes: int = 0) -> list[Any]:
    """Arrays of equal rank, with one shape, one sharding and the same varying axes. Each keeps its
    own last `inner_axes`, replicated."""
    avals = types_of(arrays)
    outer = avals[0].ndim - inner_axes
    shape = jnp.broadcast_shapes(*(aval.shape[:outer] for aval in avals))
    spec = [next(filter(None, entries), None) for entries in zip(*map(spec_of, avals), strict=True)]
    spec[outer:] = [None] * inner_axes
    mesh = mesh_of(arrays)
    sharding = jax.NamedSharding(mesh, jax.P(*spec)) if any(spec) else None
    varying = varying_axes(avals)

    def spread(x: Any) -> Any:
        if x.shape[:outer] == shape:
            return with_spec(x, spec, mesh)
        return lax.broadcast_in_dim(
            x, shape + x.shape[outer:], tuple(range(x.ndim)), out_sharding=sharding
        )

    return [vary(spread(x), varying) for x in arrays]
