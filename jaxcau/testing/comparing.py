"""Telling a real difference from rounding, and saying where it is."""

from collections.abc import Collection
from typing import SupportsInt

import jax
import jax.numpy as jnp
import numpy as np

from jaxcau.testing.samples import AnyArray, is_inexact, is_key
from jaxcau.testing.subject import Arrays, Result


class Violation(Exception):
    """A law does not hold."""


class NotApplicable(Exception):
    """The layer has nothing that this check could find fault with."""


def to_numpy(array: AnyArray) -> np.ndarray:
    """A NumPy array with floats widened, so that arithmetic on them adds no rounding."""
    if is_key(array):
        return np.asarray(jax.random.key_data(array))
    if not is_inexact(array):
        return np.asarray(array)
    return np.asarray(array).astype(np.complex128 if jnp.iscomplexobj(array) else np.float64)


def groups_of(result: Result) -> list[Arrays]:
    """Return the values and the gradients as two groups, since their scales are unrelated."""
    gradients = {f"the gradient for {name}": x for name, x in result.gradients.items()}
    return [
        {name: to_numpy(x) for name, x in group.items()}
        for group in (result.per_example | result.shared, gradients)
    ]


def entry(name: str, index: Collection[SupportsInt]) -> str:
    return f"{name} at {list(map(int, index))}" if len(index) else name


def compare(result: Result, expected: Result, tolerance: float, how: str, reference: str) -> None:
    """Raise at the first entry that differs. `how` and `reference` describe the two results."""
    for found, wanted in zip(groups_of(result), groups_of(expected), strict=True):
        # An array that is zero in theory, such as the gradient of a bias before a BatchNorm, holds
        # the rounding errors of the others.
        floor = tolerance**1.5 * max(map(_largest, filter(is_inexact, wanted.values())), default=0)
        for name, want in wanted.items():
            value = found[name]
            if value.shape != want.shape:
                raise Violation(
                    f"{name} has shape {value.shape} {how}, but {want.shape} {reference}."
                )
            is_wrong = value != want
            if is_inexact(want):
                allowed = tolerance * _largest(want) + floor
                is_wrong = ~np.isclose(value, want, rtol=0, atol=allowed, equal_nan=True)
            if is_wrong.any():
                index = tuple(np.argwhere(is_wrong)[0])
                raise Violation(
                    f"{entry(name, index)} is {value[index]:.6g} {how}, but {want[index]:.6g} "
                    f"{reference}. {is_wrong.sum()} of its {is_wrong.size} entries differ."
                )


def _largest(array: np.ndarray) -> float:
    return float(np.max(np.abs(array), initial=0, where=np.isfinite(array)))
