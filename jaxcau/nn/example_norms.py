"""Normalisation within one example. Nothing here depends on the batch or on the mode."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxcau import Layer, static
from jaxcau.nn import checks, initial_values
from jaxcau.nn.initial_values import Initializer


class _ExampleNorm(Layer):
    scale: jax.Array | None
    bias: jax.Array | None
    num_features: int = static()
    eps: float = static()

    def __init__(
        self,
        num_features: int,
        *,
        eps: float = 1e-5,
        use_scale: bool = True,
        use_bias: bool = True,
        scale_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        key: jax.Array | None = None,
        dtype: Any = float,
    ) -> None:
        self.num_features = count = checks.positive(self, "num_features", num_features)
        self.scale = (
            initial_values.scale(self, scale_init, key, count, dtype) if use_scale else None
        )
        self.bias = initial_values.bias(self, bias_init, key, count, dtype) if use_bias else None
        self.eps = eps

    def _standardize(self, x: jax.Array, axes: tuple[int, ...], mask: Any = None) -> jax.Array:
        x = x.astype(jnp.result_type(x, jnp.float32))

        def mean(values: jax.Array) -> jax.Array:
            if mask is None:
                return values.mean(axes, keepdims=True)
            count = mask.sum(axes, values.real.dtype, keepdims=True)
            return values.sum(axes, keepdims=True, where=mask) / jnp.maximum(count, 1)

        deviations = x - mean(x)
        return deviations * lax.rsqrt(mean((deviations * deviations.conj()).real) + self.eps)

    def _scale_and_shift(self, y: jax.Array, x: jax.Array) -> jax.Array:
        """The output, in the precision of the input `x`."""
        y = y if self.scale is None else y * checks.on_last_axis(self.scale, y)
        y = y if self.bias is None else y + checks.on_last_axis(self.bias, y)
        is_real = jnp.issubdtype(x.dtype, jnp.floating) and not jnp.iscomplexobj(y)
        return y.astype(x.dtype) if is_real else y


class LayerNorm(_ExampleNorm):
    """`(x - mean) / sqrt(var + eps) * scale + bias`, with statistics over the last axis.

    The statistics are taken in at least float32, and the output has the dtype of the input.

    Args:
        scale_init, bias_init: In place of ones and zeros: functions of `(key, shape, dtype)`. Only
            random ones need `key`.
    """

    @checks.mixes_dtypes
    def _call_and_update(self, x: jax.Array) -> tuple[jax.Array, Self]:
        checks.features(self, x, self.num_features)
        return self._scale_and_shift(self._standardize(x, (x.ndim - 1,)), x), self


class GroupNorm(_ExampleNorm):
    """As `LayerNorm`, with statistics over each group of adjacent features and all other axes.

    `groups=num_features` is instance normalisation. A call takes `mask=`, true for real data, which
    describes the leading axes of `x`; what it leaves out may be NaN.
    """

    groups: int = static()

    def __init__(
        self,
        num_features: int,
        *,
        groups: int,
        eps: float = 1e-5,
        use_scale: bool = True,
        use_bias: bool = True,
        scale_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        key: jax.Array | None = None,
        dtype: Any = float,
    ) -> None:
        super().__init__(
            num_features,
            eps=eps,
            use_scale=use_scale,
            use_bias=use_bias,
            scale_init=scale_init,
            bias_init=bias_init,
            key=key,
            dtype=dtype,
        )
        self.groups = checks.positive(self, "groups", groups)
        if num_features % groups:
            raise ValueError(
                f"num_features of GroupNorm is {num_features}, which groups={groups} does not "
                "divide."
            )

    @checks.mixes_dtypes
    def _call_and_update(self, x: jax.Array, *, mask: Any = None) -> tuple[jax.Array, Self]:
        checks.features(self, x, self.num_features)
        shape = (*x.shape[:-1], self.groups, self.num_features // self.groups)
        if mask is not None:
            mask = jnp.broadcast_to(checks.mask_for(self, mask, x), x.shape)
            x = jnp.where(mask | jnp.isfinite(x), x, 0)
            mask = mask.reshape(shape)
        y = self._standardize(x.reshape(shape), (*range(x.ndim - 1), x.ndim), mask)
        return self._scale_and_shift(y.reshape(x.shape), x), self
