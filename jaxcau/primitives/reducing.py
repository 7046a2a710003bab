"""What a `Reduction` is, and how to apply one to arrays that are at hand.

A reduction takes a few arrays, its *parts*, to totals of the same kind, so totals can be reduced
again. That is what lets a further batch axis, another chunk or another device join in.
"""

import abc
import functools
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad

from jaxcau.jaxprs.shardings import broadcast_together

Parts = Sequence[Any]
"""One array for each part of a reduction. Among tangents, None stands for zero."""
Axes = tuple[int, ...]
Names = tuple[Hashable, ...]


class Reduction(abc.ABC):
    """An associative and commutative way to combine examples. Must be hashable."""

    inner_axes: ClassVar[int] = 0
    """How many trailing axes of the parts belong to the reduction. Along these the parts may have
    any lengths, the totals others, and `reduce` may mix entries. Along all other axes the parts
    have equal lengths, and entries are independent."""

    @abc.abstractmethod
    def reduce(self, parts: Parts, axes: Axes) -> Parts:
        """Combine over `axes`, keeping them with length one, and keeping each part's dtype.

        Over an empty axis the result is the identity element.
        """

    @abc.abstractmethod
    def tangent_terms(self, totals: Parts, parts: Parts, tangents: Parts) -> Parts:
        """For each total, what these parts add to its tangent, or None for nothing.

        Apart from their inner axes, the arguments broadcast together. A zero tangent is None.
        """

    def across(self, totals: Parts, names: Names) -> Parts:
        """Combine each device's totals over the named axes. Override it to send less."""
        return reduce_with_derivative(self, (0,), [gather(total, names) for total in totals])


def gather(x: Array, names: Names) -> Array:
    """The `x` of every device along the named axes, stacked in row-major order."""
    stacked = x[None]
    for name in reversed(names):
        if name in jax.sharding.get_abstract_mesh().manual_axes:
            # Unlike the result of an all_gather, that of a sum is known to be replicated.
            is_here = jnp.arange(lax.axis_size(name)) == lax.axis_index(name)
            placed = jnp.where(is_here.reshape(-1, *[1] * stacked.ndim), stacked, 0)
            stacked = lax.psum(placed, name).astype(x.dtype)
        else:
            stacked = lax.all_gather(stacked, name)
        stacked = lax.collapse(stacked, 0, 2)
    return stacked


def reduce_locally(reduction: Reduction, parts: Parts, axes: Axes) -> list[Array]:
    """Reduce over `axes` alone. This is what remains of `pool_p` when no batch axis is left."""
    parts = broadcast_together(parts, reduction.inner_axes)
    if not axes:
        if not reduction.inner_axes:
            return parts
        # A total may have another shape than a part, so reduce a batch of one.
        parts, axes = [part[None] for part in parts], (0,)
    totals = reduction.reduce(parts, axes)
    outer = parts[0].ndim - reduction.inner_axes
    kept = tuple(1 if axis in axes else n for axis, n in enumerate(parts[0].shape[:outer]))
    shapes = [(total.shape[:outer], total.ndim) for total in totals]
    if shapes != [(kept, parts[0].ndim)] * len(parts):
        raise ValueError(
            f"{type(reduction).__name__}.reduce gave shapes {[x.shape for x in totals]} for parts "
            f"of shapes {[x.shape for x in parts]} and axes {axes}. It must give a total for each "
            "part, and keep the axes with length one. To resize trailing axes, set inner_axes."
        )
    if [total.dtype for total in totals] != [part.dtype for part in parts]:
        raise TypeError(
            f"{type(reduction).__name__}.reduce must keep each part's dtype, but turned "
            f"{[str(x.dtype) for x in parts]} into {[str(x.dtype) for x in totals]}. Pass dtype= "
            "to the sum or product, or widen the parts before pool."
        )
    return [jnp.squeeze(total, axes) for total in totals]


def tangent_sums(
    reduction: Reduction, totals: Parts, parts: Parts, tangents: Parts, axes: Axes
) -> list[Array | None]:
    """What `parts` add to the tangent of each total, summed over `axes`; None for nothing."""
    kept = [jnp.expand_dims(total, axes) for total in totals]

    def add_up(term: Array) -> Array:
        return jnp.sum(broadcast_together([term, *parts], reduction.inner_axes)[0], axes)

    terms = reduction.tangent_terms(kept, parts, tangents)
    return [None if term is None else add_up(term) for term in terms]


def reduction_jvp(
    reduction: Reduction, totals: Parts, parts: Parts, tangents: Parts, axes: Axes
) -> list[Array | None]:
    """The tangent of each total of a reduction over `axes`, or None where it is zero.

        d total = Σ tangent_terms(totals, parts, d parts)

    This is `tangent_sums` for JVP rules: it takes JAX's symbolic zeros among the `tangents`, and
    gives no tangent to a total of integers.
    """
    zeros = ad.Zero, jax.custom_derivatives.SymbolicZero
    present = [
        None if isinstance(tangent, zeros) or not _is_inexact(tangent) else tangent
        for tangent in tangents
    ]
    sums = tangent_sums(reduction, totals, parts, present, axes)
    return [term if _is_inexact(total) else None for total, term in zip(totals, sums, strict=True)]


def _is_inexact(x: Array) -> bool:
    return jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def reduce_with_derivative(reduction: Reduction, axes: Axes, parts: Parts) -> list[Array]:
    """`reduce_locally`, differentiated by `tangent_terms` and not through the code of `reduce`."""
    return reduce_locally(reduction, parts, axes)


@functools.partial(reduce_with_derivative.defjvp, symbolic_zeros=True)
def _reduce_jvp(
    reduction: Reduction, axes: Axes, primals: tuple[Parts], tangents: tuple[Parts]
) -> tuple[list[Array], list[Any]]:
    (parts,), (part_tangents,) = primals, tangents
    totals = reduce_with_derivative(reduction, axes, parts)
    sums = reduction_jvp(reduction, totals, parts, part_tangents, axes)
    zero = jax.custom_derivatives.SymbolicZero
    return totals, [
        zero(jax.typeof(total).to_tangent_aval()) if term is None else term
        for total, term in zip(totals, sums, strict=True)
    ]
