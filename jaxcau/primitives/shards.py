"""How the rows of a batch are spread over devices. Each device cuts its rows into chunks.

A mesh axis is either Explicit, and then shardings are part of JAX's types, or Auto, and then they
can only be asked for with constraints. The methods of `Shards` hide that difference.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from jaxcau.jaxprs.mapping import Axis
from jaxcau.jaxprs.shardings import (
    Mesh,
    MeshAxes,
    mesh_of,
    shard_axis,
    spec_of,
    with_spec,
    without_mesh_axes,
)
from jaxcau.jaxprs.tracing import is_tracer
from jaxcau.primitives.axes import INDEPENDENT


@dataclasses.dataclass(frozen=True)
class Shards:
    """The mesh axes that the examples are spread over. By default there are none."""

    names: tuple[Hashable, ...] = ()
    mesh: Mesh = None

    def __repr__(self) -> str:
        return repr(self.names)

    @property
    def count(self) -> int:
        """The number of shards, which is 1 without a mesh."""
        return math.prod(self.mesh.shape[name] for name in self.names)

    @property
    def are_explicit(self) -> bool:
        return bool(self.names) and self.names[0] in self.mesh.explicit_axes

    def axis(self, name: Hashable, size: int) -> Axis:
        """A vmap axis over examples that lie on these shards."""
        if self.are_explicit:
            return Axis(name, size, explicit_mesh_axis=self.names, mesh=self.mesh)
        return Axis(name, size)

    def device_axis(self) -> Axis:
        """A vmap axis with one entry for each shard."""
        axis = self.axis(INDEPENDENT, self.count)
        return axis if self.are_explicit else dataclasses.replace(axis, spmd_name=self.names)

    def place(self, x: Array, axis: int = 0) -> Array:
        """`x`, with one axis spread over the shards."""
        if not self.names:
            return x
        if self.are_explicit:
            return shard_axis(x, axis, self.names, self.mesh)
        spec: list[MeshAxes] = [jax.P.UNCONSTRAINED if is_tracer(x) else None] * x.ndim
        spec[axis] = self.names
        return lax.with_sharding_constraint(x, jax.NamedSharding(self.mesh, jax.P(*spec)))

    def regroup(self, x: Array, old: int, new: tuple[int, ...], axis: int = 0) -> Array:
        """Reshape `old` axes of `x`, from `axis` on, to `new`, leaving each row on its device.

        On 4 devices, `regroup(x, 1, (4, 250))` turns the shape (1000, 32) into (4, 250, 32).
        """
        x, sharding = self.place(x, axis), None
        if self.are_explicit:
            spec = spec_of(jax.typeof(x))
            spec[axis + 1 : axis + old] = [None] * (len(new) - 1)
            sharding = jax.NamedSharding(self.mesh, jax.P(*spec))
        shape = *x.shape[:axis], *new, *x.shape[axis + old :]
        return self.place(lax.reshape(x, shape, out_sharding=sharding), axis)

    def on_own_device(
        self, primitive: core.Primitive, operands: Sequence[Array], params: dict[str, Any]
    ) -> list[Array]:
        """Bind `primitive` under a vmap over `device_axis`, without its batching rule.

        That vmap becomes a `shard_map`, so each device runs the primitive on the rows that it has.
        This is for primitives whose batching rule would make XLA gather the rows of all devices.
        """

        @jax.custom_batching.custom_vmap
        def bind(*xs: Array) -> list[Array]:
            local_params, mesh = dict(params), jax.sharding.get_abstract_mesh()
            if local_params.get("out_sharding") and mesh.manual_axes:
                local_params["out_sharding"] = jax.NamedSharding(
                    mesh, local_params["out_sharding"].spec
                )
            return jax.tree.leaves(primitive.bind(*xs, **local_params))

        @bind.def_vmap
        def on_each_device(
            _: int, is_mapped: Sequence[bool], *xs: Array
        ) -> tuple[list[Array], list[bool]]:
            def local(*blocks: Array) -> list[Array]:
                args = (x[0] if flag else x for x, flag in zip(blocks, is_mapped, strict=True))
                return [y[None] for y in bind.fun(*args)]

            specs = tuple(jax.P(self.names) if flag else jax.P() for flag in is_mapped)
            results = self._shard_map(local, specs, jax.P(self.names))(*xs)
            return results, [True] * len(results)

        return bind(*operands)

    def replicate(self, x: Array) -> Array:
        """`x`, whole on each of these devices, and spread as before over the rest of the mesh."""
        if not (self.names and jnp.ndim(x) and is_tracer(x)) or x.dtype == jax.dtypes.float0:
            return x
        if not self.are_explicit:  # No constraint can name some axes and leave the others free.
            return self._shard_map(lambda x: x, jax.P(), jax.P())(x)
        aval = jax.typeof(x)
        spec = list(without_mesh_axes(aval.sharding, self.names).spec)
        return with_spec(x, spec) if any(spec_of(aval)) else x

    def _shard_map(
        self, function: Callable[..., Any], in_specs: jax.P | tuple[jax.P, ...], out_specs: jax.P
    ) -> Callable[..., Any]:
        return jax.shard_map(
            function,
            mesh=self.mesh if jax.sharding.get_abstract_mesh().empty else None,
            in_specs=in_specs,
            out_specs=out_specs,
            axis_names=set(self.names),
            check_vma=False,
        )


def find_shards(
    rows: Sequence[Array], dims: Sequence[int], size: int, flag: bool | MeshAxes
) -> Shards:
    """How the mapped axis is sharded. It has length `size`, and is axis `dims[i]` of `rows[i]`.

    `flag` is the user's `axis_0_is_sharded`. The first of these that applies gives the answer: a
    sharding in the arrays' types, the mesh axes that `flag` names, the placement of concrete
    arrays, and, if `flag` is True, the first axis of the mesh.
    """
    # A sharding in the type cannot be ignored: JAX would refuse to slice the axis.
    shards = shards_in_types(rows, dims)
    if shards is None and flag is not False:
        shards = _named(rows, flag) if isinstance(flag, str | tuple) else _from_arrays(rows, dims)
    if shards is None and flag is True:
        shards = _named(rows, None)
    if shards is None or (shards.count == 1 and not shards.are_explicit):
        return Shards()
    if size % shards.count:
        raise ValueError(
            f"A batch of {size} does not divide among the {shards.count} devices of the mesh axes "
            f"{shards.names}. Pad the batch and mask the padding, or pass axis_0_is_sharded=False."
        )
    return shards


def unseen_shards(arrays: Sequence[Array]) -> Shards:
    """The Auto mesh axes that traced `arrays` may be spread over. Their types cannot show it."""
    mesh = mesh_of(arrays) if any(map(is_tracer, arrays)) else None
    names = tuple(name for name in mesh.auto_axes if mesh.shape[name] > 1) if mesh else ()
    return Shards(names, mesh) if names else Shards()


def as_names(entry: MeshAxes) -> tuple[Hashable, ...]:
    return entry if isinstance(entry, tuple) else (entry,)


def shards_in_types(rows: Sequence[Array], dims: Sequence[int]) -> Shards | None:
    """The Explicit mesh axes over which the type of some array spreads its mapped axis."""
    for x, dim in zip(rows, dims, strict=True):
        aval = jax.typeof(x)
        if entry := spec_of(aval)[dim]:
            return Shards(as_names(entry), aval.sharding.mesh)
    return None


def _from_arrays(rows: Sequence[Array], dims: Sequence[int]) -> Shards | None:
    """The mesh axes over which some concrete array has its mapped axis placed."""
    for x, dim in zip(rows, dims, strict=True):
        sharding = None if is_tracer(x) else getattr(x, "sharding", None)
        if isinstance(sharding, jax.NamedSharding) and any(sharding.spec[dim : dim + 1]):
            return Shards(as_names(sharding.spec[dim]), sharding.mesh)
    return None


def _named(rows: Sequence[Array], names: MeshAxes) -> Shards | None:
    """The axes `names` of the arrays' mesh, or else of the active one. None names the first."""
    shardings = [x.sharding for x in rows if isinstance(x, jax.Array) and not is_tracer(x)]
    meshes = [sharding.mesh for sharding in shardings if isinstance(sharding, jax.NamedSharding)]
    mesh = meshes[0] if meshes else mesh_of(rows)
    if mesh is None:
        if jax.device_count() == 1:
            return None
        raise ValueError(
            f"axis_0_is_sharded is set, but there is no mesh for the {jax.device_count()} devices. "
            "Enter one with jax.set_mesh, or place the batch with a NamedSharding."
        )
    free = tuple(name for name in mesh.axis_names if name not in mesh.manual_axes)
    names = free[:1] if names is None else as_names(names)
    if not set(names) <= set(free):
        raise ValueError(f"axis_0_is_sharded names {names}, but the mesh has the axes {free}.")
    return Shards(names, mesh) if names else None
