"""Recurrent cells. A call is one step of one example, and the memory is in `carry` fields."""

from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxcau import Layer, carry
from jaxcau.nn import checks


class _Cell(Layer):
    """The weights of all gates lie side by side on the last axis."""

    input_weight: jax.Array
    hidden_weight: jax.Array
    bias: jax.Array
    hidden: jax.Array = carry()

    def __init__(
        self, in_features: int, hidden_features: int, num_gates: int, key: jax.Array, dtype: Any
    ) -> None:
        size = checks.positive(self, "hidden_features", hidden_features)
        dtype = jnp.result_type(dtype)
        shape = checks.positive(self, "in_features", in_features), num_gates * size
        input_key, hidden_key = jax.random.split(key)
        self.input_weight = jax.nn.initializers.lecun_normal()(input_key, shape, dtype)
        # QR needs at least float32.
        blocks = jax.random.orthogonal(
            hidden_key, size, (num_gates,), jnp.promote_types(dtype, jnp.float32)
        )
        self.hidden_weight = jnp.concatenate(blocks, axis=1).astype(dtype)
        self.bias = jnp.zeros(num_gates * size, dtype)
        self.hidden = jnp.zeros(size, dtype)

    def _project(self, x: jax.Array, mask: Any) -> tuple[jax.Array, jax.Array]:
        """What the input and the hidden vector each add to the gates."""
        name = type(self).__name__
        if x.ndim != 1:
            raise ValueError(
                f"{name} takes one step of one example, but its input has shape {x.shape}. Use "
                "scan over time and vmap over a batch."
            )
        if self.hidden.ndim != 1:
            raise ValueError(
                f"{name} has a hidden vector of shape {self.hidden.shape}, but a call is for one "
                "example. Map over the layer too, with in_axes=jaxcau.axes(layer)."
            )
        checks.features(self, x, len(self.input_weight))
        if mask is not None:
            if jnp.ndim(mask):
                raise ValueError(
                    f"mask of {name} is one flag for the step, but has shape {jnp.shape(mask)}."
                )
            x = jnp.where(checks.mask_for(self, mask, x), x, 0)
        return x @ self.input_weight + self.bias, self.hidden @ self.hidden_weight

    def _advance(self, mask: Any, **carries: jax.Array) -> tuple[jax.Array, Self]:
        for name, new in carries.items():
            old = getattr(self, name)
            new = new.astype(old.dtype)
            carries[name] = new if mask is None else jnp.where(mask, new, old)
        return carries["hidden"], self.replace(**carries)


class GRUCell(_Cell):
    """A gated recurrent unit. The output is the new `hidden`, which starts at zero.

        r = sigmoid(x Wr + br + h Ur)
        z = sigmoid(x Wz + bz + h Uz)
        n = tanh(x Wn + bn + r (h Un + hidden_bias))
        h = (1 - z) n + z h

    `input_weight` (W), `hidden_weight` (U) and `bias` (b) hold the gates in the order r, z, n. A
    step with `mask=False` is padding: it leaves `hidden` alone, and `x` may be NaN.
    """

    hidden_bias: jax.Array

    def __init__(
        self, in_features: int, hidden_features: int, *, key: jax.Array, dtype: Any = float
    ) -> None:
        super().__init__(in_features, hidden_features, 3, key, dtype)
        self.hidden_bias = jnp.zeros(hidden_features, dtype)

    def _call_and_update(self, x: jax.Array, *, mask: Any = None) -> tuple[jax.Array, Self]:
        (xr, xz, xn), (hr, hz, hn) = (jnp.split(part, 3) for part in self._project(x, mask))
        reset, keep = jax.nn.sigmoid(xr + hr), jax.nn.sigmoid(xz + hz)
        candidate = jnp.tanh(xn + reset * (hn + self.hidden_bias))
        return self._advance(mask, hidden=(1 - keep) * candidate + keep * self.hidden)


class LSTMCell(_Cell):
    """A long short-term memory. The output is the new `hidden`; it and `cell` start at zero.

        i, f, g, o = x W + b + h U
        c = sigmoid(f) c + sigmoid(i) tanh(g)
        h = sigmoid(o) tanh(c)

    `input_weight` (W), `hidden_weight` (U) and `bias` (b) hold the gates in the order i, f, g, o. A
    step with `mask=False` is padding: it leaves `hidden` and `cell` alone, and `x` may be NaN.
    """

    cell: jax.Array = carry()

    def __init__(
        self, in_features: int, hidden_features: int, *, key: jax.Array, dtype: Any = float
    ) -> None:
        super().__init__(in_features, hidden_features, 4, key, dtype)
        self.cell = jnp.zeros(hidden_features, dtype)

    def _call_and_update(self, x: jax.Array, *, mask: Any = None) -> tuple[jax.Array, Self]:
        from_input, from_hidden = self._project(x, mask)
        write, keep, candidate, read = jnp.split(from_input + from_hidden, 4)
        cell = jax.nn.sigmoid(keep) * self.cell + jax.nn.sigmoid(write) * jnp.tanh(candidate)
        return self._advance(mask, hidden=jax.nn.sigmoid(read) * jnp.tanh(cell), cell=cell)
