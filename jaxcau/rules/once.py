"""The rules of `once_p`. Only its lowering does anything: a tangent is never compared."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad, batching

from jaxcau.jaxprs import compat
from jaxcau.jaxprs.shardings import zeros_of
from jaxcau.primitives.once import once_p


def run_once(x: Array, is_stored: bool = False) -> Array:
    return lax.optimization_barrier(x)


def run_once_on_cpu(x: Array, is_stored: bool = False) -> Array:
    """XLA for JAX 0.10 drops a barrier before it fuses, but it never copies a division.

    This divides by a one that XLA cannot fold. Nothing at all is fused across a branch.
    """
    if is_stored:
        return lax.cond(run_once(jnp.array(True)), lambda: x, lambda: zeros_of(jax.typeof(x)))
    return run_once(x / jnp.where(jnp.isnan(x), 2, 1).astype(x.dtype))


once_p.def_impl(lambda x, **_: x)
compat.register_lowering(once_p, run_once)
compat.register_lowering(once_p, run_once_on_cpu, "cpu")
batching.defvectorized(once_p)
ad.defjvp(once_p, lambda tangent, x, **_: tangent)
ad.primitive_transposes[once_p] = lambda cotangent, x, **_: [cotangent]
