"""The built-in ways to combine values across examples."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxcau.jaxprs.shardings import shard_axis
from jaxcau.primitives.reducing import Axes, Names, Parts, Reduction


@dataclasses.dataclass(frozen=True)
class Sum(Reduction):
    """Parts: `(value,)`."""

    def reduce(self, parts: Parts, axes: Axes) -> Parts:
        return [jnp.sum(part, axes, dtype=part.dtype, keepdims=True) for part in parts]

    def tangent_terms(self, totals: Parts, parts: Parts, tangents: Parts) -> Parts:
        return tangents

    def across(self, totals: Parts, names: Names) -> Parts:
        return [lax.psum(total, names) for total in totals]


@dataclasses.dataclass(frozen=True)
class Extreme(Reduction):
    """The maximum or minimum. Parts: `(value, ties)`, where `ties` counts the entries with it.

    Tied entries share the derivative equally, as in `jnp.max`.
    """

    largest: bool

    def identity(self, dtype: DTypeLike) -> Array:
        if dtype == jnp.bool_:
            return jnp.asarray(not self.largest)
        if jnp.issubdtype(dtype, jnp.integer):
            limits = jnp.iinfo(dtype)
            return jnp.asarray(limits.min if self.largest else limits.max, dtype)
        end = np.float32(-np.inf if self.largest else np.inf)
        if not np.isinf(end.astype(dtype)):  # Most 8-bit floats have no infinity.
            end = jnp.finfo(dtype).min if self.largest else jnp.finfo(dtype).max
        return jnp.asarray(end, dtype)

    def reduce(self, parts: Parts, axes: Axes) -> Parts:
        value, ties = parts
        extreme = jnp.max if self.largest else jnp.min
        best = extreme(value, axes, keepdims=True, initial=self.identity(value.dtype))
        best = with_nans_of(value, axes, best)
        return best, jnp.sum(jnp.where(value == best, ties, 0), axes, keepdims=True)

    def tangent_terms(self, totals: Parts, parts: Parts, tangents: Parts) -> Parts:
        (best, all_ties), (value, ties), tangent = totals, parts, tangents[0]
        if tangent is None:
            return None, None
        return share_of(tangent, jnp.where(value == best, ties, 0), all_ties), None

    def across(self, totals: Parts, names: Names) -> Parts:
        best, ties = totals
        overall = (lax.pmax if self.largest else lax.pmin)(lax.stop_gradient(best), names)
        all_ties = lax.psum(jnp.where(best == overall, ties, 0), names)
        if not jnp.issubdtype(best.dtype, jnp.floating):
            return overall, all_ties
        overall = jnp.where(lax.pmax(jnp.isnan(best), names), np.nan, overall)
        # pmax has no derivative. `change` is zero, and carries the tangent of `best`.
        change = jnp.where(jnp.isfinite(best), best - lax.stop_gradient(best), 0)
        term, _ = self.tangent_terms((overall, all_ties), totals, (change, None))
        return overall + lax.psum(term, names), all_ties


@dataclasses.dataclass(frozen=True)
class Moments(Reduction):
    """Parts: `(count, mean, variance)`. A single value `x` is `(1, x, 0)`.

    By the law of total variance, with weights w = count / Σ count:

        mean = Σ w m        variance = Σ w (v + |m - mean|²)

    No square of a large mean is ever formed. As Σ w (m - mean) = 0, the tangent of `mean` drops
    out of that of `variance`, which is Σ w (dv + 2 Re(conj(m - mean) dm)).
    """

    def combine(self, parts: Parts, total: Callable[[Array], Array]) -> Parts:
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

    def across(self, totals: Parts, names: Names) -> Parts:
        return self.combine(totals, lambda part: lax.psum(part, names))


@dataclasses.dataclass(frozen=True)
class LogSumExp(Reduction):
    """Parts: `(value,)`. The tangent is the mean of the values' tangents under their softmax."""

    def reduce(self, parts: Parts, axes: Axes) -> Parts:
        return [jax.nn.logsumexp(parts[0], axes, keepdims=True)]

    def tangent_terms(self, totals: Parts, parts: Parts, tangents: Parts) -> Parts:
        (total,), (value,), (tangent,) = totals, parts, tangents
        if tangent is None:
            return [None]
        # Where nothing counts both are -inf, and their difference would be NaN.
        return [tangent * jnp.exp(value - jnp.where(total == -jnp.inf, 0, total))]


@dataclasses.dataclass(frozen=True)
class TopK(Reduction):
    """Parts: `(values, indices)`, with any number of entries on the last axis. A total has `k`.

    An index of -1 marks an entry that is missing. The derivative finds an entry by its index, so
    it does not matter if a value rounds differently when it is computed again.
    """

    k: int
    inner_axes: ClassVar[int] = 1

    def reduce(self, parts: Parts, axes: Axes) -> Parts:
        def entries(part: Array, missing: ArrayLike) -> Array:
            for axis in axes:
                part = shard_axis(part, axis, None)
            moved = jnp.moveaxis(part, axes, range(-len(axes), 0))
            merged = lax.collapse(moved, part.ndim - len(axes) - 1, part.ndim)
            widths = [(0, 0)] * (merged.ndim - 1) + [(0, max(self.k - merged.shape[-1], 0))]
            return jnp.pad(merged, widths, constant_values=missing)

        values, indices = entries(parts[0], MAX.identity(parts[0].dtype)), entries(parts[1], -1)
        best = largest_entries(values, indices, indices < 0, self.k, values.ndim - 1)
        return [jnp.expand_dims(part, axes) for part in best]

    def tangent_terms(self, totals: Parts, parts: Parts, tangents: Parts) -> Parts:
        if tangents[0] is None:
            return None, None
        is_chosen = totals[1][..., None] == parts[1][..., None, :]
        return jnp.where(is_chosen, tangents[0][..., None, :], 0).sum(-1), None


def with_nans_of(x: Array, axes: Axes, extreme: Array) -> Array:
    """The `extreme` of `x` over `axes`, with the NaNs that XLA drops if those span devices."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return extreme
    return jnp.where(jnp.isnan(x).any(axes, keepdims=extreme.ndim == x.ndim), np.nan, extreme)


def largest_entries(
    values: Array, indices: Array, is_missing: Array, k: int, axis: int
) -> list[Array]:
    """The first `k` values and indices in the order of `lax.top_k`: of equals, the lowest index."""
    *_, indices, values = lax.sort((is_missing, ~_rank(values), indices, values), axis, num_keys=3)
    return [lax.slice_in_dim(x, 0, k, 1, axis) for x in (values, indices)]


def _rank(x: Array) -> Array:
    """Integers in the order of `top_k`. Unlike `sort`, it tells the signs of NaN and 0 apart."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    wide = x.astype(accumulator_dtype(x.dtype))
    bits = wide.view(f"int{8 * wide.itemsize}")
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)


def share_of(x: Array, count: Array, total: Array) -> Array:
    """`x * count / total`, divided at no lower a precision than that of `x`."""
    dtype = accumulator_dtype(jnp.finfo(x.dtype).dtype)
    return x * (count.astype(dtype) / jnp.maximum(total, 1).astype(dtype)).astype(x.dtype)


def _inner(a: Array, b: Array) -> Array:
    """`Re(conj(a) * b)`, entry by entry."""
    return a.real * b.real + a.imag * b.imag if jnp.iscomplexobj(a) else a * b


def accumulator_dtype(dtype: DTypeLike) -> Any:
    """The dtype to add up in: a long sum of 16-bit floats loses its small terms."""
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize < 4
    return jnp.dtype(jnp.float32 if is_narrow else dtype)


SUM = Sum()
MAX = Extreme(largest=True)
MIN = Extreme(largest=False)
MOMENTS = Moments()
LOG_SUM_EXP = LogSumExp()
