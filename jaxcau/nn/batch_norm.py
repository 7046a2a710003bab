"""Batch normalisation."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxcau import Layer, batch_moments, batch_sum, state, static
from jaxcau.nn import checks, initial_values
from jaxcau.nn.initial_values import Initializer


class BatchNorm(Layer):
    """`(x - mean) / sqrt(var + eps) * scale + bias`, for each feature on the last axis.

    In training, `mean` and the biased `var` are taken over the batch and over the other axes of
    each example. In evaluation, or with fewer than two values for a feature, the running statistics
    are used and left alone. A call takes `mask=`, true for real data, which describes the leading
    axes of `x`; what it leaves out may be NaN.

    Args:
        momentum: The share of the old running statistics that an update keeps.
        axis_name: Mesh axes to pool over as well, inside `shard_map` or `pmap`.
        unbiased: Track the unbiased variance, as PyTorch does. Training outputs do not change.
        scale_init, bias_init: In place of ones and zeros: functions of `(key, shape, dtype)`. Only
            random ones need `key`.
        dtype: Of the parameters. The statistics are at least float32.
    """

    scale: jax.Array | None
    bias: jax.Array | None
    mean: jax.Array = state()
    var: jax.Array = state()
    momentum: float = static()
    eps: float = static()
    axis_name: Any = static()
    unbiased: bool = static()

    def __init__(
        self,
        num_features: int,
        *,
        momentum: float = 0.9,
        eps: float = 1e-5,
        axis_name: Any = None,
        unbiased: bool = False,
        use_scale: bool = True,
        use_bias: bool = True,
        scale_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        key: jax.Array | None = None,
        dtype: Any = float,
    ) -> None:
        count = checks.positive(self, "num_features", num_features)
        self.scale = (
            initial_values.scale(self, scale_init, key, count, dtype) if use_scale else None
        )
        self.bias = initial_values.bias(self, bias_init, key, count, dtype) if use_bias else None
        self.mean = jnp.zeros(count, _at_least_float32(jnp.result_type(dtype)))
        self.var = jnp.ones(count, self.mean.real.dtype)
        self.momentum = checks.fraction(self, "momentum", momentum)
        self.eps = checks.non_negative(self, "eps", eps)
        self.axis_name, self.unbiased = axis_name, unbiased

    @checks.mixes_dtypes
    def _call_and_update(self, x: jax.Array, *, mask: Any = None) -> tuple[jax.Array, Self]:
        checks.shared_state(self, self.mean, 1)
        checks.features(self, x, self.mean.shape[-1])
        if jnp.iscomplexobj(x) and not jnp.iscomplexobj(self.mean):
            raise TypeError("BatchNorm got a complex input. Build it with a complex dtype.")
        is_inexact = jnp.issubdtype(x.dtype, jnp.inexact)
        out_dtype = x.dtype if is_inexact else self.mean.dtype
        x = x.astype(_at_least_float32(out_dtype))
        if mask is not None:
            mask = checks.mask_for(self, mask, x)
            # NaN padding would reach the gradient of `scale`, even with a zero cotangent.
            x = jnp.where(mask | jnp.isfinite(x), x, 0)

        mean, var, layer = (
            self._statistics(x, mask) if self.training else (self.mean, self.var, self)
        )
        gain = lax.rsqrt(var + self.eps)
        gain = gain if self.scale is None else gain * self.scale
        y = (x - checks.on_last_axis(mean, x)) * checks.on_last_axis(gain, x)
        y = y if self.bias is None else y + checks.on_last_axis(self.bias, x)
        if jnp.iscomplexobj(y):
            out_dtype = jnp.promote_types(out_dtype, y.dtype)
        return y.astype(out_dtype), layer

    def _statistics(self, x: jax.Array, mask: Any) -> tuple[jax.Array, jax.Array, Self]:
        axes = tuple(range(x.ndim - 1))
        mean, var = batch_moments(x, axes, where=mask, axis_name=self.axis_name)
        if mask is None:
            own_count = jnp.asarray(math.prod(x.shape[:-1]), var.dtype)
        else:
            own_count = jnp.broadcast_to(mask, x.shape[:-1] + mask.shape[-1:]).sum(axes, var.dtype)
        count = batch_sum(own_count, axis_name=self.axis_name)
        is_enough = count > 1

        def blend(old: jax.Array, new: jax.Array) -> jax.Array:
            blended = self.momentum * old + (1 - self.momentum) * new.astype(old.dtype)
            return jnp.where(is_enough, blended, old)

        tracked_var = var * (count / jnp.maximum(count - 1, 1)) if self.unbiased else var
        layer = self.replace(mean=blend(self.mean, mean), var=blend(self.var, tracked_var))
        return jnp.where(is_enough, mean, self.mean), jnp.where(is_enough, var, self.var), layer


def _at_least_float32(dtype: Any) -> Any:
    return jnp.float32 if jnp.dtype(dtype).itemsize < 4 else dtype
