"""The dense layer."""

from typing import Any, Self

import jax

from jaxcau import Layer
from jaxcau.nn import checks, initial_values
from jaxcau.nn.initial_values import Initializer


class Linear(Layer):
    """`x @ weight + bias`, over the last axis of `x`.

    `weight` has shape `(in_features, out_features)` and starts LeCun normal; `bias` starts at zero.

    Args:
        weight_init, bias_init: Other initial values: functions of `(key, shape, dtype)`, such as
            those of `jax.nn.initializers`.
    """

    weight: jax.Array
    bias: jax.Array | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        key: jax.Array,
        use_bias: bool = True,
        weight_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        dtype: Any = float,
    ) -> None:
        shape = (
            checks.positive(self, "in_features", in_features),
            checks.positive(self, "out_features", out_features),
        )
        self.weight = initial_values.weight(self, "weight_init", weight_init, key, shape, dtype)
        self.bias = initial_values.bias(self, bias_init, key, shape[1], dtype) if use_bias else None

    def _call_and_update(self, x: jax.Array) -> tuple[jax.Array, Self]:
        if self.weight.ndim != 2:
            raise ValueError(
                f"Linear has a weight of shape {self.weight.shape}. Layers that were built with "
                "vmap must be called under vmap or scan."
            )
        checks.features(self, x, self.weight.shape[0])
        y = x @ self.weight
        return y if self.bias is None else y + checks.on_last_axis(self.bias, y), self
