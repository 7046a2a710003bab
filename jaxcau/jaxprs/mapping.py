"""A `vmap` for flat functions that leaves unmapped outputs unmapped and says which they are."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax import Array
from jax.extend import core
from jax.interpreters import batching
from jax.typing import ArrayLike

from jaxcau.jaxprs.lists import reject, scatter, select, substitute
from jaxcau.jaxprs.shardings import Mesh, MeshAxes, mesh_of, on_mesh_of, shard_axis
from jaxcau.jaxprs.tracing import Aval, FlatFunction, trace

Dim = int | None
"""The position of a vmap's axis in an array, or None if the array is not mapped."""

Size: TypeAlias = Any
"""The length of an axis: an int, or a symbolic dimension under `jax.export`."""


@dataclasses.dataclass(frozen=True)
class Axis:
    """An axis of `vmap`: the axis data that batching rules receive, and the mesh that it is on."""

    name: Hashable
    size: Size
    spmd_name: MeshAxes = None
    """The `spmd_axis_name` of the vmap."""
    explicit_mesh_axis: MeshAxes = None
    """The Explicit mesh axes that this axis is sharded over, if any."""
    mesh: Mesh = None
    """The abstract mesh that `explicit_mesh_axis` belongs to."""

    def named(self, name: Hashable) -> "Axis":
        return dataclasses.replace(self, name=name)

    def add_to(self, aval: Aval) -> Aval:
        """The type of a value that has this axis in front."""
        if self.mesh is not None and aval.sharding.mesh.empty:
            aval = aval.update(sharding=jax.NamedSharding(self.mesh, aval.sharding.spec))
        return core.unmapped_aval(self.size, 0, aval, self.explicit_mesh_axis)

    def broadcast(self, x: ArrayLike, position: int = 0) -> Array:
        """`x`, repeated along this axis."""
        return self.shard(
            batching.broadcast(x, self.size, position, self.explicit_mesh_axis), position
        )

    def shard(self, x: Array, position: int) -> Array:
        """`x`, which has this axis at `position`, with the axis's explicit sharding."""
        if self.mesh is None:
            return x
        return shard_axis(x, position, self.explicit_mesh_axis, self.mesh)

    def to_front(self, x: Array, dim: Dim) -> Array:
        """`x` with this axis first, broadcast if it has none."""
        return self.broadcast(x) if dim is None else batching.bdim_at_front(x, dim, self.size)


def register_batching(primitive: core.Primitive, rule: Callable[..., Any]) -> None:
    """Register `rule(axis, operands, dims, **params) -> (outputs, output dims)`.

    It gets an `Axis`, and is called even when no operand is mapped, with every dim None.
    """

    def batcher(data: Any, operands: Sequence[Array], dims: Sequence[Dim], **params: Any) -> Any:
        mesh = None if data.explicit_mesh_axis is None else mesh_of(operands)
        axis = Axis(data.name, data.size, data.spmd_name, data.explicit_mesh_axis, mesh)
        return rule(axis, operands, dims, **params)

    batching.fancy_primitive_batchers[primitive] = batcher


def dims_of(mapped: Sequence[bool]) -> list[Dim]:
    """The dims of values that have the axis in front where they are `mapped`."""
    return [0 if flag else None for flag in mapped]


def moved_by_vmap(position: Dim, new: Dim) -> Dim:
    """Where the axis at `position` is once vmap has put its own at `new`."""
    return position if position is None or new is None else position + (new <= position)


# JAX has no public way to ask whether a value is mapped, but it tells a batching rule. This
# primitive is not in `jaxcau.primitives` because it is only that question: it is bound directly
# under the vmap of `vmap_flat`, where its rule returns a constant, so it never enters a jaxpr.
_is_mapped_p = core.Primitive("is_mapped")
batching.fancy_primitive_batchers[_is_mapped_p] = lambda axis, values, dims: (
    np.array([dim is not None for dim in dims]),
    None,
)


def vmap_flat(
    function: FlatFunction, axis: Axis, args: Sequence[Array], dims: Sequence[Dim]
) -> tuple[list[Array], list[bool]]:
    """Map `function` over `axis`, and return its outputs and which of them are mapped.

    A mapped output has the axis in front. Unlike `jax.vmap`, this does not broadcast the others.
    """
    mapped: list[bool] = []
    given = args

    def one_example(_: Any, *example: Array) -> tuple[list[Array], list[Array]]:
        outputs = function(*(map(on_mesh_of, example, given) if axis.mesh else example))
        mapped.extend(_is_mapped_p.bind(*outputs).tolist())
        return select(outputs, mapped), reject(outputs, mapped)

    # vmap reads the axis's explicit sharding from its mapped arguments, which must agree. An
    # empty extra argument supplies it even when no other is mapped.
    sharded_dummy = None
    if axis.mesh is not None:
        sharded_dummy = axis.broadcast(np.zeros(0, bool))
        args = [x if dim is None else axis.shard(x, dim) for x, dim in zip(args, dims, strict=True)]
    with_axis, without_axis = jax.vmap(
        one_example,
        in_axes=(0, *dims),
        out_axes=(0, None),
        axis_name=axis.name,
        axis_size=axis.size,
        spmd_axis_name=axis.spmd_name,
    )(sharded_dummy, *args)
    outputs = scatter(mapped, with_axis)
    return substitute(outputs, [not flag for flag in mapped], without_axis), mapped


def mapped_outputs(
    function: FlatFunction, axis: Axis, avals: Sequence[Aval], mapped: Sequence[bool]
) -> list[bool]:
    """Find which outputs of `function` are mapped when the `mapped` inputs are, by tracing it.

    `avals` are the types of the inputs without the axis.
    """
    answer: list[bool] = []

    def batched(*args: Array) -> list[Array]:
        answer.extend(vmap_flat(function, axis, args, dims_of(mapped))[1])
        return []

    batched_avals = [
        axis.add_to(aval) if flag else aval for aval, flag in zip(avals, mapped, strict=True)
    ]
    trace(batched, batched_avals, "batching")
    return answer
