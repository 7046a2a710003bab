"""Recurrent cells. A call is one step of one example, and the memory is in `carry` fields."""

from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxcau import Layer, carry
from jaxcau.nn import checks, initial_values
from jaxcau.nn.initial_values import Initializer


class _Cell(Layer):
    """The weights of all gates lie side by side on the last axis."""

    input_weight: jax.Array
    hidden_weight: jax.Array
    bias: jax.Array
    hidden: jax.Array = carry()

    @checks.mixes_dtypes
    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        num_gates: int,
        key: jax.Array,
        input_weight_init: Initializer | None,
        hidden_weight_init: Initializer | None,
        bias_init: Initializer | None,
        dtype: Any,
    ) -> None:
        size = checks.positive(self, "hidden_features", hidden_features)
        inputs, dtype = checks.positive(self, "in_features", in_features), jnp.result_type(dtype)
        input_key, hidden_key = jax.random.split(key)

        # A gate at a time, so that fans and orthogonality are those of one gate.
        def by_gate(name: str, init: Initializer, key: jax.Array, *shape: int) -> jax.Array:
            keys = jax.random.split(key, num_gates)
            gates = [initial_values.weight(self, name, init, k, shape, dtype) for k in keys]
            return jnp.concatenate(gates, axis=-1)

        if input_weight_init is None:
            shape = inputs, num_gates * size
            self.input_weight = jax.nn.initializers.lecun_normal()(input_key, shape, dtype)
        else:
            self.input_weight = by_gate(
                "input_weight_init", input_weight_init, input_key, inputs, size
            )
        if hidden_weight_init is None:
            # QR needs at least float32.
            blocks = jax.random.orthogonal(
                hidden_key, size, (num_gates,), jnp.promote_types(dtype, jnp.float32)
            )
            self.hidden_weight = jnp.concatenate(blocks, axis=1).astype(dtype)
        else:
            self.hidden_weight = by_gate(
                "hidden_weight_init", hidden_weight_init, hidden_key, size, size
            )
        if bias_init is None:
            self.bias = jnp.zeros(num_gates * size, dtype)
        else:  # Folding in 0 or 1 would give the two keys of the split.
            self.bias = by_gate("bias_init", bias_init, jax.random.fold_in(key, 2), size)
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

    Args:
        input_weight_init, hidden_weight_init, bias_init: Functions of `(key, shape, dtype)`, called
            for each gate. By default LeCun normal, orthogonal and zeros.
    """

    hidden_bias: jax.Array

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        key: jax.Array,
        input_weight_init: Initializer | None = None,
        hidden_weight_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        dtype: Any = float,
    ) -> None:
        inits = input_weight_init, hidden_weight_init, bias_init
        super().__init__(in_features, hidden_features, 3, key, *inits, dtype)
        self.hidden_bias = initial_values.bias(self, bias_init, key, hidden_features, dtype, 3)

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

    Args:
        input_weight_init, hidden_weight_init, bias_init: As for `GRUCell`.
    """

    cell: jax.Array = carry()

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        key: jax.Array,
        input_weight_init: Initializer | None = None,
        hidden_weight_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        dtype: Any = float,
    ) -> None:
        inits = input_weight_init, hidden_weight_init, bias_init
        super().__init__(in_features, hidden_features, 4, key, *inits, dtype)
        self.cell = jnp.zeros(hidden_features, dtype)

    def _call_and_update(self, x: jax.Array, *, mask: Any = None) -> tuple[jax.Array, Self]:
        from_input, from_hidden = self._project(x, mask)
        write, keep, candidate, read = jnp.split(from_input + from_hidden, 4)
        cell = jax.nn.sigmoid(keep) * self.cell + jax.nn.sigmoid(write) * jnp.tanh(candidate)
        return self._advance(mask, hidden=jax.nn.sigmoid(read) * jnp.tanh(cell), cell=cell)
