"""Normalisation by the statistics of everything seen so far."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxcau import Layer, batch_moments, batch_sum, state, static
from jaxcau.nn import checks


class RunningNorm(Layer):
    """`(x - mean) / sqrt(var + eps)`, by the mean and biased variance of all values seen so far.

    In training, a call first adds its batch to the statistics. Every value has the same weight,
    whatever the size of its batch. No gradient flows through the statistics. Before any data `mean`
    is 0 and `var` is 1. A call takes `mask=`, true for real data, which describes the leading axes
    of `x`; what it leaves out may be NaN.

    After millions of values, one more changes a float32 statistic by less than its spacing. So
    `remainders` keeps what rounding took from `count`, `mean` and `var`, for the next update.

    Args:
        shape: Of one observation: an integer, a tuple, or `()` for a scalar. Any axes of `x` before
            these count as more observations.
        clip: Limit the output to `[-clip, clip]`.
        axis_name: Mesh axes to pool over as well, inside `shard_map` or `pmap`.
        dtype: Of the statistics, which are at least float32.
    """

    count: jax.Array = state()
    mean: jax.Array = state()
    var: jax.Array = state()
    remainders: tuple[jax.Array, jax.Array, jax.Array] = state()
    eps: float = static()
    clip: float | None = static()
    axis_name: Any = static()

    @checks.mixes_dtypes
    def __init__(
        self,
        shape: int | Sequence[int],
        *,
        eps: float = 1e-8,
        clip: float | None = None,
        axis_name: Any = None,
        dtype: Any = float,
    ) -> None:
        sizes = shape if isinstance(shape, Sequence) else (shape,)
        shape = tuple(checks.positive(self, "shape", size) for size in sizes)
        if clip is not None and not clip > 0:
            raise ValueError(f"clip of RunningNorm must be positive or None, but is {clip!r}.")
        dtype = jnp.result_type(jnp.result_type(dtype), jnp.float32)
        # Separate arrays, since one buffer cannot be donated twice.
        self.count, self.mean, *remainders = (jnp.zeros(shape, dtype) for _ in range(5))
        self.var = jnp.ones(shape, dtype)
        self.remainders = remainders[0], remainders[1], remainders[2]
        self.eps, self.clip, self.axis_name = eps, clip, axis_name

    @checks.mixes_dtypes
    def _call_and_update(self, x: jax.Array, *, mask: Any = None) -> tuple[jax.Array, Self]:
        leading = tuple(range(x.ndim - self.mean.ndim))
        if x.shape[len(leading) :] != self.mean.shape:
            raise ValueError(
                f"RunningNorm expects observations of shape {self.mean.shape} on the last axes, "
                f"but its input has shape {x.shape}."
            )
        if jnp.iscomplexobj(x):
            raise TypeError("RunningNorm takes real values. Stack x.real and x.imag.")
        if mask is not None:
            mask = checks.mask_for(self, mask, x)
            x = jnp.where(mask | jnp.isfinite(x), x, 0)
        layer = self._observe(lax.stop_gradient(x), leading, mask) if self.training else self
        mean, var = (jnp.expand_dims(value, leading) for value in (layer.mean, layer.var))
        y = (x - mean) * lax.rsqrt(var + self.eps)
        y = y if self.clip is None else jnp.clip(y, -self.clip, self.clip)
        return y.astype(x.dtype) if jnp.issubdtype(x.dtype, jnp.floating) else y, layer

    def _observe(self, x: jax.Array, leading: tuple[int, ...], mask: Any) -> Self:
        """With w the batch's share of all values, and d its mean less the old one:

        mean += w d        var += w (batch variance - var + (1 - w) d²)
        """
        centered = (x - jnp.expand_dims(self.mean, leading)).astype(self.mean.dtype)
        shift, batch_var = batch_moments(centered, leading, where=mask, axis_name=self.axis_name)
        is_real = jnp.broadcast_to(True if mask is None else mask, x.shape)
        added = batch_sum(is_real.sum(leading), axis_name=self.axis_name).astype(self.count.dtype)

        count_left, mean_left, var_left = self.remainders
        count, count_left = _add(self.count, count_left, added)
        share, old_share = added / jnp.maximum(count, 1), self.count / jnp.maximum(count, 1)
        shift -= mean_left
        mean, mean_left = _add(self.mean, mean_left, share * shift)
        # The initial variance of 1 has no weight, and would swamp a tiny one.
        var = jnp.where(self.count > 0, self.var, 0)
        var, var_left = _add(var, var_left, share * (batch_var - var + old_share * shift * shift))
        new = self.replace(
            count=count, mean=mean, var=var, remainders=(count_left, mean_left, var_left)
        )
        return jax.tree.map(lambda new, old: jnp.where(added > 0, new, old), new, self)


def _add(total: jax.Array, remainder: jax.Array, term: jax.Array) -> tuple[jax.Array, jax.Array]:
    """One step of Kahan's compensated sum: the new total, and what it could not hold."""
    term = term + remainder
    new_total = total + term
    return new_total, term - (new_total - total)
