"""Argument checks that the layers share. Each error names the layer."""

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

F = TypeVar("F", bound=Callable[..., Any])
Padding = str | int | Sequence[int | tuple[int, int]]


def positive(layer: Any, name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(
            f"{name} of {type(layer).__name__} must be a positive integer, but is {value!r}."
        )
    return int(value)


def fraction(layer: Any, name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise ValueError(
            f"{name} of {type(layer).__name__} must be a number from 0 to 1, but is {value!r}."
        )
    return float(value)


def non_negative(layer: Any, name: str, value: Any) -> float:
    if not (isinstance(value, numbers.Real) and float(value) >= 0):
        raise ValueError(
            f"{name} of {type(layer).__name__} must be a number, zero or more, but is {value!r}."
        )
    return float(value)


def array(layer: Any, x: Any) -> None:
    if not isinstance(x, jax.Array | np.ndarray):
        raise TypeError(
            f"{type(layer).__name__} takes an array, but its input is a {type(x).__name__}. Pass "
            "one array, made with jnp.asarray if need be."
        )


def features(layer: Any, x: Any, count: int) -> None:
    array(layer, x)
    if jnp.shape(x)[-1:] != (count,):
        raise ValueError(
            f"{type(layer).__name__} expects {count} features on the last axis, but its input has "
            f"shape {jnp.shape(x)}."
        )


def shared_state(layer: Any, state: Any, ndim: int) -> None:
    if state.ndim != ndim:
        raise ValueError(
            f"The state of {type(layer).__name__} has shape {state.shape}, with an axis too many. "
            "Return an updated layer from vmap with out_axes=None, and call an ensemble under vmap."
        )


def per_axis(layer: Any, name: str, value: int | Sequence[int], ndim: int) -> tuple[int, ...]:
    """A positive integer for each spatial axis."""
    values = tuple(value) if isinstance(value, Sequence) else (value,) * ndim
    _check_length(layer, name, values, ndim)
    return tuple(positive(layer, name, entry) for entry in values)


def padding(layer: Any, value: Padding, ndim: int) -> str | tuple[tuple[int, int], ...]:
    """`"SAME"`, `"VALID"`, or `(before, after)` for each spatial axis."""
    if isinstance(value, str) and value.upper() in ("SAME", "VALID"):
        return value.upper()
    values: Any = tuple(value) if isinstance(value, Sequence) else (value,) * ndim
    pairs: Any = tuple(tuple(v) if isinstance(v, Sequence) else (v, v) for v in values)
    if not all(len(p) == 2 and all(isinstance(n, numbers.Integral) for n in p) for p in pairs):
        raise ValueError(
            f'padding of {type(layer).__name__} must be "SAME", "VALID" or sizes, but is {value!r}.'
        )
    _check_length(layer, "padding", values, ndim)
    return pairs


def _check_length(layer: Any, name: str, values: Sequence[Any], ndim: int) -> None:
    if len(values) != ndim:
        raise ValueError(
            f"{name} of {type(layer).__name__} needs one entry for each of {ndim} spatial axes, "
            f"but is {values}."
        )


def mask_for(layer: Any, mask: Any, x: Any) -> Any:
    """`mask`, which describes the leading axes of `x`, with the rank of `x`."""
    name, mask = type(layer).__name__, jnp.asarray(mask)
    if mask.dtype != jnp.bool_:
        raise TypeError(f"mask of {name} must be boolean, but has dtype {mask.dtype}.")
    shape = mask.shape + (1,) * (x.ndim - mask.ndim)
    if len(shape) > x.ndim or any(a not in (1, b) for a, b in zip(shape, x.shape, strict=True)):
        raise ValueError(
            f"mask of {name} has shape {mask.shape}, which does not fit the leading axes of its "
            f"input, of shape {x.shape}."
        )
    return mask.reshape(shape)


def on_last_axis(values: Any, x: Any) -> Any:
    """One value for each feature, with the rank of `x`, for `jax_numpy_rank_promotion="raise"`."""
    return jnp.expand_dims(values, range(x.ndim - 1))


def mixes_dtypes(function: F) -> F:
    """For code that works in a wider dtype than it is given, whatever JAX's promotion is set to."""

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with jax.numpy_dtype_promotion("standard"):
            return function(*args, **kwargs)

    return cast(F, wrapped)
