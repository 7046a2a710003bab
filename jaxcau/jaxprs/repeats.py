"""Makes JAX transform an operation only once, however often a jaxpr repeats it.

`jnp.tanh` is a jitted function, so JAX batches and differentiates it once for each type. Binding
the `tanh` equation of a jaxpr has no such cache, and would pay again for every activation of a deep
network. So an operation that occurs often is bound through one inlined `jit`.
"""

import collections
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend import core

from jaxcau.jaxprs.tracing import bind_equation, source_of

Bind = Callable[[core.JaxprEqn, Sequence[Array]], list[Array]]

# With fewer uses, tracing the jit costs more than it saves.
_LEAST_REPEATS = 4


def binder_for(jaxpr: core.Jaxpr) -> Bind:
    """A function like `bind_equation`, for one evaluation of `jaxpr`, that jits what repeats."""
    if len(jaxpr.eqns) < _LEAST_REPEATS:
        return bind_equation
    keys = {id(eqn): _key(eqn) for eqn in jaxpr.eqns}
    counts = collections.Counter(keys.values())
    jitted: dict[Hashable, Callable[..., Any]] = {}

    def bind(eqn: core.JaxprEqn, operands: Sequence[Array]) -> list[Array]:
        key = keys[id(eqn)]
        is_traced = any(isinstance(x, jax.core.Tracer) for x in operands)
        if key is None or counts[key] < _LEAST_REPEATS or not is_traced:
            return bind_equation(eqn, operands)
        if key not in jitted:
            jitted[key] = jax.jit(lambda *xs: eqn.primitive.bind(*xs, **eqn.params), inline=True)
        with source_of(eqn), eqn.ctx.manager:
            return [jitted[key](*operands)]

    return bind


def _key(eqn: core.JaxprEqn) -> Hashable | None:
    """Equal for equations that can share a jit. None for any but the simplest operations."""
    has_params = any(param is not None for param in eqn.params.values())
    if eqn.primitive.multiple_results or eqn.effects or has_params:
        return None
    return eqn.primitive, tuple(eqn.params.items()), tuple(atom.aval for atom in eqn.invars)
