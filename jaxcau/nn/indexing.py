"""Reading and writing rows by traced indices, without clamping, and on explicit meshes too."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxcau import Layer


def look_up(layer: Layer, table: jax.Array, indices: Any) -> jax.Array:
    """The rows of `table`, with NaN where plain indexing would clamp or wrap around."""
    name, indices = type(layer).__name__, jnp.asarray(indices)
    if not jnp.issubdtype(indices.dtype, jnp.integer):
        raise TypeError(f"{name} takes integer indices, but got dtype {indices.dtype}.")
    if table.ndim != 2:
        raise ValueError(
            f"{name} has a table of shape {table.shape}. Layers that were built with vmap must be "
            "called under vmap or scan."
        )
    last = min(len(table) - 1, jnp.iinfo(indices.dtype).max)
    is_valid = (indices >= 0) & (indices <= last)
    rows = jnp.where(is_valid, indices.astype(int), len(table))
    sharding = _sharding_like(rows[..., None])
    if sharding is None:
        return _gather(table, rows)
    # With the gather's own out_sharding, JAX 0.12 cannot transpose it for sharded indices.
    axes = jax.sharding.get_abstract_mesh().explicit_axes
    return jax.sharding.auto_axes(_gather, axes=axes, out_sharding=sharding)(table, rows)


def _gather(table: jax.Array, rows: jax.Array) -> jax.Array:
    return jnp.asarray(table).at[rows].get(mode="fill", fill_value=jnp.nan)


def set_rows(table: jax.Array, indices: jax.Array, rows: jax.Array) -> jax.Array:
    """`table` with `rows` at `indices`. Those in range must differ; the rest write nothing."""
    # Unique indices have a far simpler derivative.
    indices = jnp.where(indices < len(table), indices, len(table) + jnp.arange(len(indices)))
    return table.at[indices].set(
        rows.astype(table.dtype),
        mode="drop",
        unique_indices=True,
        out_sharding=_sharding_like(table),
    )


def sum_rows(count: int, indices: jax.Array, rows: jax.Array) -> jax.Array:
    """For each index below `count`, the sum of the rows that have it. -1 is left out."""
    totals = jnp.zeros((count, *rows.shape[indices.ndim :]), rows.dtype)
    return totals.at[indices].add(
        rows, mode="drop", wrap_negative_indices=False, out_sharding=_sharding_like(totals)
    )


def _sharding_like(x: jax.Array) -> Any:
    """On an explicit mesh, JAX will not guess the sharding of an indexed result."""
    sharding = jax.typeof(x).sharding
    return sharding.spec if jax.sharding.get_abstract_mesh().explicit_axes else None
