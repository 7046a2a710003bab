"""A table of vectors."""

from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxcau import Layer
from jaxcau.nn import checks


class Embedding(Layer):
    """`weight[indices]`, for integer indices of any shape.

    `weight` has shape `(num_embeddings, features)` and starts normal, with variance `1 / features`.
    An index that is negative or too large gives a row of NaN, since traced code cannot raise.
    """

    weight: jax.Array

    def __init__(
        self, num_embeddings: int, features: int, *, key: jax.Array, dtype: Any = float
    ) -> None:
        shape = (
            checks.positive(self, "num_embeddings", num_embeddings),
            checks.positive(self, "features", features),
        )
        self.weight = jax.random.normal(key, shape, dtype) * shape[1] ** -0.5

    def _call_and_update(self, indices: jax.Array) -> tuple[jax.Array, Self]:
        return look_up(self, self.weight, indices), self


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
    return jnp.take(table, rows, axis=0, mode="fill", fill_value=jnp.nan)
