"""Convolution and its transpose, in one to three dimensions."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxcau import Layer, static
from jaxcau.nn import checks, initial_values
from jaxcau.nn.initial_values import Initializer


class _Convolution(Layer):
    weight: jax.Array
    bias: jax.Array | None
    stride: tuple[int, ...] = static()
    padding: Any = static()
    dilation: tuple[int, ...] = static()

    def _set_geometry(
        self, kernel_size: Any, ndim: int | None, stride: Any, padding: Any, dilation: Any
    ) -> tuple[int, ...]:
        """Returns the spatial shape of the kernel."""
        if ndim is None:
            ndim = len(kernel_size) if isinstance(kernel_size, Sequence) else 2
        if ndim not in (1, 2, 3):
            raise ValueError(f"{type(self).__name__} has 1, 2 or 3 spatial axes, not {ndim}.")
        kernel = checks.per_axis(self, "kernel_size", kernel_size, ndim)
        self.stride = checks.per_axis(self, "stride", stride, ndim)
        self.padding = checks.padding(self, padding, ndim)
        self.dilation = checks.per_axis(self, "dilation", dilation, ndim)
        return kernel

    def _apply(self, convolve: Any, x: jax.Array, in_features: int, **options: Any) -> jax.Array:
        checks.array(self, x)
        ndim = len(self.stride)
        if x.ndim != ndim + 1:
            raise ValueError(
                f"{type(self).__name__} takes one example with {ndim} spatial axes and then "
                f"features, but its input has shape {x.shape}. Map over a batch with vmap, or "
                "build it with another ndim."
            )
        checks.features(self, x, in_features)
        dtype, spatial = jnp.result_type(x, self.weight), "DHW"[-ndim:]
        y = convolve(
            x[None].astype(dtype),
            self.weight.astype(dtype),
            self.stride,
            self.padding,
            rhs_dilation=self.dilation,
            dimension_numbers=(f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
            **options,
        ).squeeze(0)
        return y if self.bias is None else y + checks.on_last_axis(self.bias, y)


class Conv(_Convolution):
    """Cross-correlation of one example of shape `(*spatial, in_features)`.

    `weight` has shape `(*kernel_size, in_features // groups, out_features)`.

    Args:
        kernel_size: One size for each spatial axis, or one integer for all `ndim` of them.
        ndim: The number of spatial axes, 1 to 3. By default that of `kernel_size`, or else 2.
        padding: `"SAME"`, `"VALID"`, a size, or for each axis a size or `(before, after)`.
        weight_init, bias_init: As for `Linear`.
    """

    groups: int = static()

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: int | Sequence[int],
        *,
        key: jax.Array,
        ndim: int | None = None,
        stride: int | Sequence[int] = 1,
        padding: checks.Padding = "SAME",
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        use_bias: bool = True,
        weight_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        dtype: Any = float,
    ) -> None:
        kernel = self._set_geometry(kernel_size, ndim, stride, padding, dilation)
        self.groups = checks.positive(self, "groups", groups)
        for name, count in ("in_features", in_features), ("out_features", out_features):
            if checks.positive(self, name, count) % groups:
                raise ValueError(
                    f"{name} of Conv is {count}, which groups={groups} does not divide."
                )
        shape = (*kernel, in_features // groups, out_features)
        self.weight = initial_values.weight(self, "weight_init", weight_init, key, shape, dtype)
        self.bias = (
            initial_values.bias(self, bias_init, key, shape[-1], dtype) if use_bias else None
        )

    def _call_and_update(self, x: jax.Array) -> tuple[jax.Array, Self]:
        features, groups = self.weight.shape[-2] * self.groups, self.groups
        return self._apply(lax.conv_general_dilated, x, features, feature_group_count=groups), self


class ConvTranspose(_Convolution):
    """Puts `stride - 1` zeros between the positions of one example, pads it, and cross-correlates.

    `weight` has shape `(*kernel_size, in_features, out_features)` and is not flipped, as in Flax.
    The other arguments are those of `Conv`.

    Args:
        padding: `"SAME"` multiplies each length by the stride. `"VALID"` makes it longer still, by
            as much as the dilated kernel exceeds the stride. Sizes are zeros around the spread
            input, as in Flax: PyTorch's `padding=p` is `dilation * (kernel_size - 1) - p` here.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: int | Sequence[int],
        *,
        key: jax.Array,
        ndim: int | None = None,
        stride: int | Sequence[int] = 1,
        padding: checks.Padding = "SAME",
        dilation: int | Sequence[int] = 1,
        use_bias: bool = True,
        weight_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        dtype: Any = float,
    ) -> None:
        shape = (
            *self._set_geometry(kernel_size, ndim, stride, padding, dilation),
            checks.positive(self, "in_features", in_features),
            checks.positive(self, "out_features", out_features),
        )
        self.weight = initial_values.weight(self, "weight_init", weight_init, key, shape, dtype)
        self.bias = (
            initial_values.bias(self, bias_init, key, shape[-1], dtype) if use_bias else None
        )

    def _call_and_update(self, x: jax.Array) -> tuple[jax.Array, Self]:
        return self._apply(lax.conv_transpose, x, self.weight.shape[-2]), self
