"""A chunk on a mesh runs under a vmap over the devices, which a few primitives do not survive."""

import functools
from collections.abc import Sequence

import jax
from jax import Array
from jax.extend import core

from jaxcau.jaxprs import traits
from jaxcau.jaxprs.known import rule_name
from jaxcau.jaxprs.shardings import explicit_sharding, spec_of, stacked, without_mesh_axes
from jaxcau.jaxprs.tracing import bind_equation
from jaxcau.primitives.shards import Shards

# The batching rules of these primitives hide the axis of the devices from XLA's partitioner, which
# would then gather every chunk onto every device.
_MIXED_BY_VMAP = {"conv_general_dilated", "ragged_dot_general", "top_k", "approx_top_k", "fft"}
_MIXED_BY_VMAP |= {"ffi_call", *traits.FUSED_ATTENTION}


def is_hard_to_map(eqn: core.JaxprEqn) -> bool:
    name = rule_name(eqn)
    return name in _MIXED_BY_VMAP or name == "stack" or name.startswith(("gather", "scatter"))


def bind_on_device(
    shards: Shards, eqn: core.JaxprEqn, operands: Sequence[Array], axis: int | None = None
) -> list[Array]:
    """Applies an equation that `is_hard_to_map`. Its result may be cut along `axis`."""
    if rule_name(eqn) in _MIXED_BY_VMAP:
        return shards.on_own_device(eqn.primitive, operands, eqn.params)
    if rule_name(eqn) == "stack":
        return [stacked(operands, eqn.params["axis"])]
    # With indices that differ between devices, JAX cannot infer an Explicit sharding.
    with eqn.ctx.manager:
        sharding = explicit_sharding(operands[0], spec_of(eqn.outvars[0].aval))
    if not sharding or eqn.params.get("out_sharding"):
        return bind_equation(eqn, operands)
    bind = functools.partial(eqn.primitive.bind, **eqn.params)
    sharding = without_mesh_axes(sharding, shards.names, axis)
    return [jax.sharding.auto_axes(bind, out_sharding=sharding)(*operands)]
