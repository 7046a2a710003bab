"""Transposes a jaxpr that is linear in some of its inputs."""

from collections.abc import Sequence

import jax
from jax import Array

from jaxcau.jaxprs.caching import cached_per_jaxpr
from jaxcau.jaxprs.compat import Jaxpr
from jaxcau.jaxprs.lists import scatter, select, split_at, substitute
from jaxcau.jaxprs.tracing import Aval, Evaluate, trace


@cached_per_jaxpr
def transpose_body(
    body: Jaxpr,
    name: str,
    avals: Sequence[Aval],
    linear: Sequence[bool],
    nonzero: Sequence[bool],
    evaluate: Evaluate,
) -> tuple[Jaxpr, list[Array]]:
    """`(*other operands, *nonzero cotangents) -> cotangents of the linear operands`."""

    def transposed(*args: Array) -> Sequence[Array]:
        known, cotangents = split_at(args, len(linear) - sum(linear))
        operands = scatter([not flag for flag in linear], known)

        def linear_function(*xs: Array) -> list[Array]:
            return select(evaluate(body, substitute(operands, linear, xs)), nonzero)

        return jax.linear_transpose(linear_function, *select(body.in_avals, linear))(cotangents)

    return trace(transposed, avals, name)
