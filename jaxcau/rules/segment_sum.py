"""The rules of `segment_sum_p`. It is linear in the values, so its JVP is itself."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad

from jaxcau.jaxprs.mapping import Axis, Dim, register_batching
from jaxcau.primitives.axes import pools_over
from jaxcau.primitives.pool import pool
from jaxcau.primitives.reducing import Names
from jaxcau.primitives.reductions import SUM
from jaxcau.primitives.segment_sum import add_one_example, add_rows, look_up_rows, segment_sum_p
from jaxcau.rules.lowering import implement


def batch_segment_sum(
    axis: Axis, operands: Sequence[Array], dims: Sequence[Dim], *, num_segments: int, spans: Names
) -> tuple[Array, Dim]:
    """On a batch axis, add its rows into one table and pool that. Any other axis passes through."""
    pools = pools_over(axis, spans)
    if not pools and all(dim is None for dim in dims):
        return segment_sum_p.bind(*operands, num_segments=num_segments, spans=spans), None
    x, ids = map(axis.to_front, operands, dims)
    if not pools:
        return segment_sum_p.bind(x, ids, num_segments=num_segments, spans=spans), 0
    table = add_rows(jnp.moveaxis(x, 0, ids.ndim - 1), jnp.moveaxis(ids, 0, -1), num_segments)
    return pool(SUM, [table], spans=spans)[0], None


def segment_sum_jvp(tangent: Array, _: Array, ids: Array, **params: Any) -> Array:
    return segment_sum_p.bind(tangent, ids, **params)


def segment_sum_transpose(
    cotangent: Any, _: Any, ids: Array, *, num_segments: int, spans: Names
) -> list[Array | None]:
    """Every example receives the table, so each takes its row of the sum of their cotangents."""
    if isinstance(cotangent, ad.Zero):
        return [None, None]
    return [look_up_rows(pool(SUM, [cotangent], spans=spans)[0], ids), None]


implement(segment_sum_p, add_one_example)
register_batching(segment_sum_p, batch_segment_sum)
ad.defjvp(segment_sum_p, segment_sum_jvp, None)
ad.primitive_transposes[segment_sum_p] = segment_sum_transpose
