"""A table of vectors."""

from typing import Any, Self

import jax

from jaxcau import Layer
from jaxcau.nn import checks, initial_values
from jaxcau.nn.indexing import look_up
from jaxcau.nn.initial_values import Initializer


class Embedding(Layer):
    """`weight[indices]`, for integer indices of any shape.

    `weight` has shape `(num_embeddings, features)` and starts normal, with variance `1 / features`.
    An index that is negative or too large gives a row of NaN, since traced code cannot raise.

    Args:
        weight_init: As for `Linear`.
    """

    weight: jax.Array

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        *,
        key: jax.Array,
        weight_init: Initializer | None = None,
        dtype: Any = float,
    ) -> None:
        shape = (
            checks.positive(self, "num_embeddings", num_embeddings),
            checks.positive(self, "features", features),
        )
        if weight_init is None:
            self.weight = jax.random.normal(key, shape, dtype) * shape[1] ** -0.5
        else:
            self.weight = initial_values.weight(self, "weight_init", weight_init, key, shape, dtype)

    def _call_and_update(self, indices: jax.Array) -> tuple[jax.Array, Self]:
        return look_up(self, self.weight, indices), self
