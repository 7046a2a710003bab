"""Corrects a recomputed value, so that it attains a maximum or minimum that was taken from it.

The pass that takes the extreme also records which chunks attain it. In a later pass, the largest
element of those chunks is set to exactly the extreme, and no other reaches it. That protects a tie
(see `ties`) and stores nothing that grows with the batch.
"""

import numbers
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxcau.interpreters.graph.nodes import Node
from jaxcau.interpreters.ways.chunks import Chunk, largest_position
from jaxcau.interpreters.ways.way import Combined
from jaxcau.jaxprs.shardings import vary, varying_axes
from jaxcau.jaxprs.tracing import types_of
from jaxcau.primitives.reductions import Extreme, accumulator_dtype


def takes_largest(node: Node) -> bool | None:
    """True for a maximum over some axes, False for a minimum, and None for anything else."""
    if node.name == "pool" and isinstance(node.params["reduction"], Extreme):
        return node.params["reduction"].largest
    return {"reduce_max": True, "pmax": True, "reduce_min": False, "pmin": False}.get(node.name)


def _toward_largest(extreme: Node, x: Array) -> Array:
    """Negates `x` if `extreme` is a minimum, so that the code below deals only with maxima."""
    return x if takes_largest(extreme) else -x


def locate_extreme(extreme: Node, chunk: Chunk, best: Array) -> list[Array]:
    """One chunk's parts of `(extreme value, first chunk with it, last chunk with it, count)`.

    `best` is the extreme within this chunk. A chunk is identified by its start.
    """
    start = vary(jnp.broadcast_to(chunk.start, best.shape), varying_axes(types_of([best])))
    return [_toward_largest(extreme, best), start, start, jnp.ones_like(start)]


def _combine_locations(parts: Sequence[Array]) -> list[Array]:
    values, firsts, lasts, counts = parts
    attains = values == (best := values.max(0))
    first = jnp.where(attains, firsts, largest_position()).min(0)
    return [best, first, jnp.where(attains, lasts, -1).max(0), jnp.where(attains, counts, 0).sum(0)]


LOCATIONS = Combined(_combine_locations)

# Only the first and last chunk that attain the extreme are recorded. If there are more, those in
# between are recognised by a value this close to it.
_TOLERANCE_IN_ULPS = 16


def restore_extreme(extreme: Node, chunk: Chunk, x: Array, *location: Array) -> list[Array]:
    """Corrects a recomputed chunk `x`, so that it equals the extreme where it did at first.

    Everywhere else it is kept strictly short of the extreme. If `x` was rounded as it was the first
    time, it is returned unchanged. `location` holds the totals of `locate_extreme`.
    """
    # A `pmax` also has names, and `vmap` turns positions into NumPy integers.
    axes = tuple(int(axis) for axis in extreme.params["axes"] if isinstance(axis, numbers.Integral))
    best, first, last, count = (jnp.expand_dims(part, axes) for part in location)
    x, best = _toward_largest(extreme, lax.optimization_barrier(x)), best.astype(x.dtype)
    chunk_best = jnp.max(x, axes, keepdims=True)
    tolerance = _TOLERANCE_IN_ULPS * float(jnp.finfo(accumulator_dtype(x.dtype)).eps)
    is_close = (chunk_best == best) | (jnp.abs(chunk_best - best) < tolerance * jnp.abs(best))
    is_between = (count > 2) & (first < chunk.start) & (chunk.start < last)
    attains = (chunk.start == first) | (chunk.start == last) | (is_between & is_close)
    below = jnp.where(x >= best, jnp.nextafter(best, -jnp.inf), x)
    # Even here XLA may compute `x` twice, so the equality alone could find nothing.
    is_chunk_best = (x == chunk_best) | _is_argmax(x, axes)
    return [_toward_largest(extreme, jnp.where(attains & is_chunk_best, best, below))]


def restore_magnitude(extreme: Node, chunk: Chunk, x: Array, *location: Array) -> list[Array]:
    """The same, where `extreme` is the maximum of `abs(x)`."""
    (magnitude,) = restore_extreme(extreme, chunk, jnp.abs(x), *location)
    return [jnp.copysign(magnitude, x)]


def _is_argmax(x: Array, axes: tuple[int, ...]) -> Array:
    """True at the first largest entry over `axes`, which is found by position."""
    is_argmax = jnp.asarray(True)
    for axis in sorted(axes, reverse=True):
        position = lax.broadcasted_iota(int, x.shape, axis)
        is_argmax &= position == jnp.argmax(x, axis, keepdims=True)
        x = jnp.max(x, axis, keepdims=True)
    return is_argmax
