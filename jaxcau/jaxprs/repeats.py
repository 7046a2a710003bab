"""Transforming an operation once, however often a jaxpr repeats it.

`jnp.tanh` is a jitted function, so JAX batches and differentiates it once for each type. Its
equation in a jaxpr is not, and a replay would pay for each of a deep network's activations anew.
"""

import collections
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.extend import core

from jaxcau.jaxprs.tracing import bind_equation, source_of

Bind = Callable[[core.JaxprEqn, Sequence[Any]], list[Any]]

# With fewer uses, tracing the jit costs more than it saves.
_LEAST_REPEATS = 4


def binder_for(jaxpr: core.Jaxpr) -> Bind:
    """`bind_equation` for one replay of `jaxpr`."""
    if len(jaxpr.eqns) < _LEAST_REPEATS:
        return bind_equation
    keys = {id(eqn): _key(eqn) for eqn in jaxpr.eqns}
    counts = collections.Counter(keys.values())
    jitted: dict[Hashable, Callable[..., Any]] = {}

    def bind(eqn: core.JaxprEqn, operands: Sequence[Any]) -> list[Any]:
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
    has_params = any(param is not None for param in eqn.params.values())
    if eqn.primitive.multiple_results or eqn.effects or has_params:
        return None
    return eqn.primitive, tuple(eqn.params.items()), tuple(atom.aval for atom in eqn.invars)
