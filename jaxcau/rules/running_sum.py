"""The rules of `running_sum_p`. It is linear, so its JVP is itself."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad

from jaxcau.jaxprs.mapping import Axis, Dim, register_batching
from jaxcau.jaxprs.shardings import cast_like, shard_axis
from jaxcau.primitives.axes import pools_over
from jaxcau.primitives.reducing import Axes, Names
from jaxcau.primitives.running_sum import running_sum_p
from jaxcau.rules.lowering import implement


def run_running_sum(x: Array, *, axes: Axes, reverse: bool, spans: Names) -> Array:
    if not axes:
        return x
    front = tuple(range(len(axes)))
    rows = jnp.moveaxis(x, axes, front)
    for position in front:
        rows = shard_axis(rows, position, None)
    sums = lax.cumsum(lax.collapse(rows, 0, len(axes)), reverse=reverse)
    return cast_like(jnp.moveaxis(sums.reshape(rows.shape), front, axes), jax.typeof(x))


def batch_running_sum(
    axis: Axis, operands: Sequence[Array], dims: Sequence[Dim], *, axes: Axes, **params: Any
) -> tuple[Array, Dim]:
    """A batch axis goes before the axes to sum along. Any other passes through."""
    (x,), (dim,) = operands, dims
    pools = pools_over(axis, params["spans"])
    if dim is None and not pools:
        return running_sum_p.bind(x, axes=axes, **params), None
    axes = (0,) * pools + tuple(position + 1 for position in axes)
    return running_sum_p.bind(axis.to_front(x, dim), axes=axes, **params), 0


def running_sum_transpose(cotangent: Array, _: Any, *, reverse: bool, **params: Any) -> list[Array]:
    """An example reaches the sums of all that come after it, so its cotangent is theirs."""
    return [running_sum_p.bind(cotangent, reverse=not reverse, **params)]


implement(running_sum_p, run_running_sum)
register_batching(running_sum_p, batch_running_sum)
ad.deflinear2(running_sum_p, running_sum_transpose)
