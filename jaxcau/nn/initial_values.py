"""The first values of parameters. Each `*_init` argument is None or `init(key, shape, dtype)`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Initializer = Callable[..., Any]

_CURE = "Pass a function of (key, shape, dtype), such as jax.nn.initializers.he_normal()."


def weight(
    layer: Any, name: str, init: Initializer | None, key: Any, shape: tuple[int, ...], dtype: Any
) -> jax.Array:
    """What `init` draws, which by default is LeCun normal. `name` is its argument, for errors."""
    dtype, owner = jnp.result_type(dtype), f"{name} of {type(layer).__name__}"
    if init is None:
        return jax.nn.initializers.lecun_normal()(key, shape, dtype)
    try:
        values = init(key, shape, dtype)
    except TypeError as error:
        cure = "If it is random, give the layer key=. " * (key is None) + _CURE
        raise TypeError(f"{owner} failed: {error}. {cure}") from error
    if not isinstance(values, jax.Array | np.ndarray):
        raise TypeError(f"{owner} returned a {type(values).__name__}, not an array. {_CURE}")
    if values.shape != shape:
        raise ValueError(f"{owner} must return the shape {shape}, but returned {values.shape}.")
    return jnp.array(values, dtype)  # A copy, since one buffer cannot be donated twice.


def bias(
    layer: Any, init: Initializer | None, key: Any, size: int, dtype: Any, stream: int = 1
) -> jax.Array:
    """By default zeros. It draws from `fold_in(key, stream)`, so that it changes no weight."""
    if init is None:
        return jnp.zeros(size, dtype)
    return weight(layer, "bias_init", init, _folded(key, stream), (size,), dtype)


def scale(layer: Any, init: Initializer | None, key: Any, size: int, dtype: Any) -> jax.Array:
    """By default ones."""
    if init is None:
        return jnp.ones(size, dtype)
    return weight(layer, "scale_init", init, _folded(key, 0), (size,), dtype)


def _folded(key: Any, stream: int) -> Any:
    return None if key is None else jax.random.fold_in(key, stream)
