"""Convolution in one to three dimensions."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxcau import Layer, static
from jaxcau.nn import checks


class Conv(Layer):
    """Cross-correlation of one example of shape `(*spatial, in_features)`.

    `weight` has shape `(*kernel_size, in_features // groups, out_features)`.

    Args:
        kernel_size: One size for each spatial axis, or one integer for all `ndim` of them.
        ndim: The number of spatial axes, 1 to 3. By default that of `kernel_size`, or else 2.
        padding: `"SAME"`, `"VALID"`, a size, or for each axis a size or `(before, after)`.
    """

    weight: jax.Array
    bias: jax.Array | None
    stride: tuple[int, ...] = static()
    padding: Any = static()
    dilation: tuple[int, ...] = static()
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
        dtype: Any = float,
    ) -> None:
        if ndim is None:
            ndim = len(kernel_size) if isinstance(kernel_size, Sequence) else 2
        if ndim not in (1, 2, 3):
            raise ValueError(f"Conv has 1, 2 or 3 spatial axes, not {ndim}.")
        self.groups = checks.positive(self, "groups", groups)
        for name, count in ("in_features", in_features), ("out_features", out_features):
            if checks.positive(self, name, count) % groups:
                raise ValueError(
                    f"{name} of Conv is {count}, which groups={groups} does not divide."
                )
        kernel = checks.per_axis(self, "kernel_size", kernel_size, ndim)
        shape = (*kernel, in_features // groups, out_features)
        self.weight = jax.nn.initializers.lecun_normal()(key, shape, jnp.result_type(dtype))
        self.bias = jnp.zeros(out_features, dtype) if use_bias else None
        self.stride = checks.per_axis(self, "stride", stride, ndim)
        self.padding = checks.padding(self, padding, ndim)
        self.dilation = checks.per_axis(self, "dilation", dilation, ndim)

    def _call_and_update(self, x: jax.Array) -> tuple[jax.Array, Self]:
        checks.array(self, x)
        ndim = len(self.stride)
        if x.ndim != ndim + 1:
            raise ValueError(
                f"Conv takes one example with {ndim} spatial axes and then features, but its input "
                f"has shape {x.shape}. Map over a batch with vmap, or build it with another ndim."
            )
        checks.features(self, x, self.weight.shape[-2] * self.groups)
        dtype, spatial = jnp.result_type(x, self.weight), "DHW"[-ndim:]
        y = lax.conv_general_dilated(
            x[None].astype(dtype),
            self.weight.astype(dtype),
            self.stride,
            self.padding,
            rhs_dilation=self.dilation,
            dimension_numbers=(f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
            feature_group_count=self.groups,
        ).squeeze(0)
        return y if self.bias is None else y + checks.on_last_axis(self.bias, y), self
