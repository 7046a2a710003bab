"""`segment_sum_p`: a table with one row for each segment, into which the examples are added.

    table = segment_sum_p.bind(x, ids, num_segments=, spans=)

`ids` starts as a scalar. It gains an axis, in front of those of `x` and of the table too, for each
vmap that is not the batch. On the first batch axis the primitive becomes a scatter into one table,
and a `pool_p` for the axes to come. A pool alone would need a table for each example.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core

from jaxcau.jaxprs.shardings import explicit_sharding, spec_of, varying_axes, zeros_of
from jaxcau.jaxprs.tracing import Aval, trace, types_of
from jaxcau.primitives.reducing import Names

segment_sum_p = core.Primitive("segment_sum")


def add_rows(rows: Array, ids: Array, num_segments: int) -> Array:
    """Add each of `rows` into the row of a new table that its id names. Ids out of range are
    dropped.

    The last axis of `ids` runs over the examples. Any axes before it index separate tables.
    """
    if ids.ndim > 1:
        return jax.vmap(functools.partial(add_rows, num_segments=num_segments))(rows, ids)
    aval = jax.typeof(rows)
    spec = [None, *spec_of(aval)[1:]]
    table = aval.update(
        shape=(num_segments, *rows.shape[1:]),
        sharding=aval.sharding.update(spec=jax.P(*spec)),
        manual_axis_type=jax.sharding.ManualAxisType(varying=varying_axes(types_of([rows, ids]))),
    )
    sharding = explicit_sharding(rows, spec)
    at = zeros_of(table).at[ids]
    return at.add(rows, mode="drop", wrap_negative_indices=False, out_sharding=sharding)


def look_up_rows(table: Array, ids: Array) -> Array:
    """The transpose for one example: its row of the table, or zeros."""
    if ids.ndim:
        return jax.vmap(look_up_rows)(table, ids)
    # JAX does not infer it once a vmap over an Explicit mesh axis has sharded the ids.
    sharding = explicit_sharding(table, spec_of(jax.typeof(table))[1:])
    at = table.at[ids]
    return at.get(mode="fill", fill_value=0, wrap_negative_indices=False, out_sharding=sharding)


def add_one_example(x: Array, ids: Array, *, num_segments: int, spans: Names) -> Array:
    """The table for a batch of one, which is what the primitive computes without a batch."""
    return add_rows(jnp.expand_dims(x, ids.ndim), ids[..., None], num_segments)


@segment_sum_p.def_abstract_eval
def _table_type(*avals: Aval, **params: Any) -> Aval:
    jaxpr, _ = trace(lambda *xs: [add_one_example(*xs, **params)], avals, "segment_sum")
    return jaxpr.out_avals[0]
