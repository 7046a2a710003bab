"""Dropout."""

from typing import Self

import jax
import jax.numpy as jnp

from jaxcau import Layer, static
from jaxcau.nn import checks


class Dropout(Layer):
    """In training, zeroes each value with probability `rate` and scales up the rest."""

    rate: float = static()

    def __init__(self, rate: float) -> None:
        self.rate = checks.fraction(self, "rate", rate)

    def _call_and_update(
        self, x: jax.Array, *, rng: jax.Array | None = None
    ) -> tuple[jax.Array, Self]:
        checks.array(self, x)
        if not self.training or self.rate == 0:
            return x, self
        if rng is None:
            raise ValueError(
                "Dropout needs a key in training mode. Pass rng=key to the call (a layer that "
                "holds it must name rng and pass it on), or switch to eval()."
            )
        keep = jax.random.bernoulli(rng, 1 - self.rate, x.shape)
        return jnp.where(keep, x if self.rate == 1 else x / (1 - self.rate), 0), self
