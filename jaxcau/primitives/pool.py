"""`pool_p`: a reduction over the batch.

    totals = pool_p.bind(*parts, reduction=, axes=, spans=)

reduces the parts over their own `axes` and over every batch axis that it will be mapped on. It
stays in the jaxpr after each, because another may follow.

- `parts`: arrays of equal rank that broadcast against each other.
- `spans`: named axes that a collective after it reduces. It must not count them a second time.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxcau.jaxprs.caching import tracing_context
from jaxcau.jaxprs.shardings import broadcast_together, on_active_mesh
from jaxcau.jaxprs.tracing import Aval, trace
from jaxcau.primitives.reductions import SUM, Axes, Parts, Reduction

pool_p = core.Primitive("pool")
pool_p.multiple_results = True


def pool(
    reduction: Reduction, parts: Parts, axes: Axes = (), spans: tuple[Hashable, ...] = ()
) -> list[Any]:
    """Reduce `parts` over `axes` and over the batch axes that an enclosing call finds."""
    if reduction == SUM and axes:
        # A sum without axes is its own transpose. Other reductions wait for all their axes, so
        # that XLA gets one reduction, as in hand-batched code.
        parts, axes = reduce_locally(reduction, parts, axes), ()
    return list(pool_p.bind(*parts, reduction=reduction, axes=axes, spans=spans))


def reduce_locally(reduction: Reduction, parts: Parts, axes: Axes) -> list[Any]:
    """Reduce over `axes` alone. This is what remains of `pool_p` when no batch axis is left."""
    broadcast = broadcast_together(parts)
    if not axes:
        return broadcast
    return [jnp.squeeze(total, axes) for total in reduction.reduce(broadcast, axes)]


def tangent_sums(
    reduction: Reduction, totals: Parts, parts: Parts, tangents: Parts, axes: Axes
) -> list[Any]:
    """What `parts` add to the tangent of each total, summed over `axes`; None for nothing."""
    kept = [jnp.expand_dims(total, axes) for total in totals]

    def add_up(term: Any) -> Any:
        return jnp.sum(broadcast_together([term, *parts])[0], axes)

    terms = reduction.tangent_terms(kept, parts, tangents)
    return [None if term is None else add_up(term) for term in terms]


@pool_p.def_abstract_eval
def _pool_type(*avals: Aval, reduction: Reduction, axes: Axes, **_: Any) -> Sequence[Aval]:
    avals = tuple(map(on_active_mesh, avals))
    if len(avals) == 1 and not axes:
        return avals
    if all(aval.sharding.mesh.empty and not aval.weak_type for aval in avals):
        shape = jnp.broadcast_shapes(*(aval.shape for aval in avals))
        kept = tuple(size for axis, size in enumerate(shape) if axis not in axes)
        return [jax.core.ShapedArray(kept, aval.dtype) for aval in avals]
    return _reduced_types(tracing_context(), reduction, avals, axes)


@functools.lru_cache(maxsize=1024)
def _reduced_types(
    context: Hashable, reduction: Reduction, avals: tuple[Aval, ...], axes: Axes
) -> Sequence[Aval]:
    jaxpr, _ = trace(lambda *parts: reduce_locally(reduction, parts, axes), avals, "pool")
    return jaxpr.out_avals
