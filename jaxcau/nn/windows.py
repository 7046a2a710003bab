"""Pooling over the spatial axes of one example: all axes but the last."""

import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxcau import Layer, static
from jaxcau.nn import checks


class _WindowPool(Layer):
    window: Any = static()
    stride: Any = static()
    padding: Any = static()

    def __init__(
        self,
        window: int | Sequence[int],
        *,
        stride: int | Sequence[int] | None = None,
        padding: checks.Padding = "VALID",
    ) -> None:
        self.window, self.padding = window, padding
        self.stride = window if stride is None else stride
        sizes = [
            value for value in (window, self.stride, padding) if isinstance(value, tuple | list)
        ]
        self._geometry(len(sizes[0]) if sizes else 1)  # Bad sizes raise now, not at the first call.

    def _geometry(self, ndim: int) -> tuple[tuple[int, ...], tuple[int, ...], Any]:
        padding = checks.padding(self, self.padding, ndim)
        return (
            (*checks.per_axis(self, "window", self.window, ndim), 1),
            (*checks.per_axis(self, "stride", self.stride, ndim), 1),
            padding if isinstance(padding, str) else (*padding, (0, 0)),
        )


def _spatial_rank(layer: Layer, x: jax.Array) -> int:
    checks.array(layer, x)
    if x.ndim < 2:
        raise ValueError(
            f"{type(layer).__name__} takes spatial axes and then features, but its input has shape "
            f"{x.shape}."
        )
    return x.ndim - 1


class MaxPool(_WindowPool):
    """The maximum of each window. `stride` defaults to `window`; `padding` is as for `Conv`."""

    def _call_and_update(self, x: jax.Array) -> tuple[jax.Array, Self]:
        geometry = self._geometry(_spatial_rank(self, x))
        return lax.reduce_window(x, _lowest(x.dtype), lax.max, *geometry), self


def _lowest(dtype: Any) -> np.ndarray:
    if dtype == jnp.bool_:
        return np.array(False)
    if jnp.issubdtype(dtype, jnp.integer):
        return np.array(jnp.iinfo(dtype).min, dtype)
    lowest = np.array(-np.inf).astype(dtype)
    return (
        lowest if np.isinf(lowest) else np.array(jnp.finfo(dtype).min)
    )  # As in most 8-bit floats.


class AvgPool(_WindowPool):
    """The mean of each window, with padding counted as zeros. Arguments are as for `MaxPool`."""

    def _call_and_update(self, x: jax.Array) -> tuple[jax.Array, Self]:
        geometry = self._geometry(_spatial_rank(self, x))
        dtype = x.dtype if jnp.issubdtype(x.dtype, jnp.inexact) else jnp.result_type(float)
        return (_window_sums(x, dtype, geometry) / math.prod(geometry[0])).astype(dtype), self


class SumPool(_WindowPool):
    """The sum of each window, in the dtype of `jnp.sum`. Arguments are as for `MaxPool`."""

    def _call_and_update(self, x: jax.Array) -> tuple[jax.Array, Self]:
        geometry = self._geometry(_spatial_rank(self, x))
        dtype = jax.eval_shape(jnp.sum, x).dtype
        return _window_sums(x, dtype, geometry).astype(dtype), self


def _window_sums(x: jax.Array, dtype: Any, geometry: tuple[Any, ...]) -> jax.Array:
    # A sum in 16 bits soon overflows, or stops growing.
    x = x.astype(jnp.float32 if dtype.itemsize < 4 else dtype)
    return lax.reduce_window(x, np.array(0, x.dtype), lax.add, *geometry)


class GlobalAvgPool(Layer):
    """The mean over all spatial axes."""

    def _call_and_update(self, x: jax.Array) -> tuple[jax.Array, Self]:
        return jnp.mean(x, tuple(range(_spatial_rank(self, x)))), self
