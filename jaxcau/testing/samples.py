"""Making more examples from one. NumPy draws them, so that nothing is compiled."""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

AnyArray: TypeAlias = Any
"""A JAX or NumPy array, or a `jax.ShapeDtypeStruct` where only its type is read."""


def is_array(value: object) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic)


def is_key(array: AnyArray) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def is_inexact(array: AnyArray) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)


def noise(random: np.random.Generator, like: AnyArray) -> np.ndarray:
    """Normal values of the shape and dtype of `like`."""
    values = random.standard_normal(like.shape)
    if jnp.issubdtype(like.dtype, jnp.complexfloating):
        values = values + 1j * random.standard_normal(like.shape)
    return np.asarray(values).astype(like.dtype)


def shrunk(random: np.random.Generator, array: AnyArray, least: float) -> AnyArray:
    """Scale each float by a random factor in [least, 1), which keeps signs and NaN padding."""
    if not is_inexact(array):
        return array
    return np.asarray(np.asarray(array) * random.uniform(least, 1, array.shape), array.dtype)


def examples_like(random: np.random.Generator, example: AnyArray, count: int) -> AnyArray:
    """`count` different examples, each as likely to be a valid input as `example` is."""
    if is_key(example):
        return jax.vmap(lambda i: _fold_into_each(example, i))(np.arange(count))
    rows = np.broadcast_to(example, (count, *example.shape))
    if example.size == 0:
        return rows
    if is_inexact(example):
        return np.where(rows == 0, noise(random, rows), shrunk(random, rows, 0.25))
    if example.dtype != np.bool_:
        return random.choice(np.ravel(example), rows.shape)
    # A mask only loses entries, so that padding stays out, and never loses all of them.
    kept = random.uniform(size=(count, example.size)) < 0.75
    kept[:, np.argmax(np.asarray(example))] = True
    return rows & kept.reshape(rows.shape)


def carries_like(random: np.random.Generator, carry: AnyArray, count: int) -> AnyArray:
    """As `examples_like`, but integers and flags are bookkeeping, and stay as they are."""
    if is_inexact(carry) or is_key(carry):
        return examples_like(random, carry, count)
    return np.broadcast_to(carry, (count, *carry.shape))


def _fold_into_each(keys: jax.Array, number: jax.Array) -> jax.Array:
    return jax.vmap(jax.random.fold_in, (0, None))(keys.ravel(), number).reshape(keys.shape)
