"""A `vmap` for flat functions that leaves unmapped outputs unmapped and says which they are."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import batching

from jaxcau.jaxprs.lists import reject, select, substitute
from jaxcau.jaxprs.shardings import mesh_of, shard_axis
from jaxcau.jaxprs.tracing import Aval, FlatFunction, trace

Dim = int | None


@dataclasses.dataclass(frozen=True)
class Axis:
    """An axis of `vmap`: the axis data that batching rules receive, and the mesh that it is on."""

    name: Hashable
    size: Any
    spmd_name: Any = None
    explicit_mesh_axis: Any = None
    mesh: Any = None

    def named(self, name: Hashable) -> "Axis":
        return dataclasses.replace(self, name=name)

    def add_to(self, aval: Aval) -> Aval:
        """The type of a value that has this axis in front."""
        if self.mesh is not None and aval.sharding.mesh.empty:
            aval = aval.update(sharding=jax.NamedSharding(self.mesh, aval.sharding.spec))
        return core.unmapped_aval(self.size, 0, aval, self.explicit_mesh_axis)

    def broadcast(self, x: Any, position: int = 0) -> Any:
        """`x`, repeated along this axis."""
        return self.shard(
            batching.broadcast(x, self.size, position, self.explicit_mesh_axis), position
        )

    def shard(self, x: Any, position: int) -> Any:
        """`x`, which has this axis at `position`, with the axis's explicit sharding."""
        return (
            x if self.mesh is None else shard_axis(x, position, self.explicit_mesh_axis, self.mesh)
        )

    def to_front(self, x: Any, dim: Dim) -> Any:
        """`x` with this axis first, broadcast if it has none."""
        return self.broadcast(x) if dim is None else batching.bdim_at_front(x, dim, self.size)


def register_batching(primitive: core.Primitive, rule: Callable[..., Any]) -> None:
    """Register `rule(axis, operands, dims, **params) -> (outputs, output dims)`.

    It gets an `Axis`, and is called even when no operand is mapped, with every dim None.
    """

    def batcher(data: Any, operands: Sequence[Any], dims: Sequence[Dim], **params: Any) -> Any:
        mesh = None if data.explicit_mesh_axis is None else mesh_of(operands)
        axis = Axis(data.name, data.size, data.spmd_name, data.explicit_mesh_axis, mesh)
        return rule(axis, operands, dims, **params)

    batching.fancy_primitive_batchers[primitive] = batcher


def dims_of(mapped: Sequence[bool]) -> list[Dim]:
    return [0 if flag else None for flag in mapped]


def moved_by_vmap(position: Dim, new: Dim) -> Dim:
    """Where the axis at `position` is once vmap has put its own at `new`."""
    return position if position is None or new is None else position + (new <= position)


# Only ever bound directly under a vmap, whose rule answers with a constant.
_is_mapped_p = core.Primitive("is_mapped")
batching.fancy_primitive_batchers[_is_mapped_p] = lambda axis, values, dims: (
    np.array([dim is not None for dim in dims]),
    None,
)


def vmap_flat(
    function: FlatFunction, axis: Axis, args: Sequence[Any], dims: Sequence[Dim]
) -> tuple[list[Any], list[bool]]:
    """Map `function` over `axis`. Returns its outputs and which have the axis, in front."""
    mapped: list[bool] = []

    def one_example(_: Any, *example: Any) -> tuple[list[Any], list[Any]]:
        outputs = function(*example)
        mapped.extend(_is_mapped_p.bind(*outputs).tolist())
        return select(outputs, mapped), reject(outputs, mapped)

    # vmap reads the axis's explicit sharding from its arguments, which must agree.
    marker = None
    if axis.mesh is not None:
        marker = axis.broadcast(np.zeros(0, bool))
        args = [x if dim is None else axis.shard(x, dim) for x, dim in zip(args, dims, strict=True)]
    with_axis, without_axis = jax.vmap(
        one_example,
        in_axes=(0, *dims),
        out_axes=(0, None),
        axis_name=axis.name,
        axis_size=axis.size,
        spmd_axis_name=axis.spmd_name,
    )(marker, *args)
    outputs = substitute(mapped, mapped, with_axis)
    return substitute(outputs, [not flag for flag in mapped], without_axis), mapped


def mapped_outputs(
    function: FlatFunction, axis: Axis, avals: Sequence[Aval], mapped: Sequence[bool]
) -> list[bool]:
    """Ask JAX's batching which outputs have the axis, given one example's types."""
    answer: list[bool] = []

    def batched(*args: Any) -> list[Any]:
        answer.extend(vmap_flat(function, axis, args, dims_of(mapped))[1])
        return []

    whole = [axis.add_to(aval) if flag else aval for aval, flag in zip(avals, mapped, strict=True)]
    trace(batched, whole, "batching")
    return answer
