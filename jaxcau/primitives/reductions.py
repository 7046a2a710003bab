"""The ways to combine values across examples.

A reduction takes a few arrays, its *parts*, to totals of the same kind, so totals can be reduced
again. That is what lets a further batch axis, another chunk or another group join in.
"""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

Parts = Sequence[Any]
Axes = tuple[int, ...]


class Reduction(abc.ABC):
    """An associative and commutative way to combine examples. Must be hashable."""

    @abc.abstractmethod
    def reduce(self, parts: Parts, axes: Axes) -> Parts:
        """Combine over `axes`, keeping them with length one, and keeping each part's dtype.

        The parts have equal shapes. Over an empty axis the result is the identity element.
        """

    @abc.abstractmethod
    def tangent_terms(self, totals: Parts, parts: Parts, tangents: Parts) -> Parts:
        """For each total, what these parts add to its tangent, or None for nothing.

        The arguments broadcast against each other. A zero tangent is None.
        """


@dataclasses.dataclass(frozen=True)
class Sum(Reduction):
    """Parts: `(value,)`."""

    def reduce(self, parts: Parts, axes: Axes) -> Parts:
        return [jnp.sum(part, axes, dtype=part.dtype, keepdims=True) for part in parts]

    def tangent_terms(self, totals: Parts, parts: Parts, tangents: Parts) -> Parts:
        return tangents


@dataclasses.dataclass(frozen=True)
class Extreme(Reduction):
    """Parts: `(value, ties)`. Ties share the derivative equally, as in `jnp.max`."""

    largest: bool

    def identity(self, dtype: Any) -> Any:
        if dtype == jnp.bool_:
            return jnp.asarray(not self.largest)
        if jnp.issubdtype(dtype, jnp.integer):
            limits = jnp.iinfo(dtype)
            return jnp.asarray(limits.min if self.largest else limits.max, dtype)
        return jnp.asarray(-jnp.inf if self.largest else jnp.inf, dtype)

    def reduce(self, parts: Parts, axes: Axes) -> Parts:
        value, ties = parts
        extreme = jnp.max if self.largest else jnp.min
        best = extreme(value, axes, keepdims=True, initial=self.identity(value.dtype))
        return best, jnp.sum(jnp.where(value == best, ties, 0), axes, keepdims=True)

    def tangent_terms(self, totals: Parts, parts: Parts, tangents: Parts) -> Parts:
        (best, all_ties), (value, ties), tangent = totals, parts, tangents[0]
        if tangent is None:
            return None, None
        return share_of(tangent, jnp.where(value == best, ties, 0), all_ties), None


@dataclasses.dataclass(frozen=True)
class Moments(Reduction):
    """Parts: `(count, mean, variance)`. A single value `x` is `(1, x, 0)`.

    By the law of total variance, with weights w = count / Σ count:

        mean = Σ w m        variance = Σ w (v + |m - mean|²)

    No square of a large mean is ever formed. As Σ w (m - mean) = 0, the tangent of `mean` drops
    out of that of `variance`, which is Σ w (dv + 2 Re(conj(m - mean) dm)).
    """

    def combine(self, parts: Parts, total: Callable[[Any], Any]) -> Parts:
        """Reduce with `total` as the sum, which may be over array axes or over devices."""
        counts, means, variances = parts
        count = total(counts)
        divisor = jnp.maximum(count, 1)
        weights = counts.astype(means.dtype)
        mean = total(weights * means) / divisor.astype(means.dtype)
        deviations = means - mean
        # Weighted before it is squared: the square may overflow for padding, and 0 * inf is NaN.
        spread = _inner(weights * deviations, deviations)
        return count, mean, total(counts * variances + spread) / divisor

    def reduce(self, parts: Parts, axes: Axes) -> Parts:
        return self.combine(parts, lambda x: jnp.sum(x, axes, keepdims=True))

    def tangent_terms(self, totals: Parts, parts: Parts, tangents: Parts) -> Parts:
        (count, mean, _), (counts, means, _), (_, d_means, d_variances) = totals, parts, tangents
        weights = counts / jnp.maximum(count, 1)
        d_mean = None
        d_variance = None if d_variances is None else weights * d_variances
        if d_means is not None:
            d_mean = weights.astype(means.dtype) * d_means
            spread = (2 * weights) * _inner(means - mean, d_means)
            d_variance = spread if d_variance is None else d_variance + spread
        return None, d_mean, d_variance


def share_of(x: jax.Array, count: jax.Array, total: jax.Array) -> jax.Array:
    """`x * count / total`, divided at no lower a precision than that of `x`."""
    dtype = accumulator_dtype(jnp.finfo(x.dtype).dtype)
    return x * (count.astype(dtype) / jnp.maximum(total, 1).astype(dtype)).astype(x.dtype)


def _inner(a: jax.Array, b: jax.Array) -> jax.Array:
    return a.real * b.real + a.imag * b.imag if jnp.iscomplexobj(a) else a * b


def accumulator_dtype(dtype: Any) -> Any:
    """The dtype to add up in: a long sum of 16-bit floats loses its small terms."""
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize < 4
    return jnp.dtype(jnp.float32 if is_narrow else dtype)


SUM = Sum()
MAX = Extreme(largest=True)
MIN = Extreme(largest=False)
MOMENTS = Moments()
