"""`pool_p`: a reduction over the batch.

    totals = pool_p.bind(*parts, reduction=, axes=, spans=)

reduces the parts over their own `axes` and over every batch axis that it will be mapped on. It
stays in the jaxpr after each, because another may follow.

- `parts`: arrays of equal rank that broadcast together, but for the reduction's inner axes.
- `spans`: named axes that a collective after it reduces. It must not count them a second time.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxcau.jaxprs.caching import tracing_context
from jaxcau.jaxprs.shardings import on_active_mesh
from jaxcau.jaxprs.tracing import Aval, trace
from jaxcau.primitives.reducing import Axes, Names, Parts, Reduction, reduce_locally
from jaxcau.primitives.reductions import SUM

pool_p = core.Primitive("pool")
pool_p.multiple_results = True


def pool(
    reduction: Reduction, parts: Parts, axes: Axes = (), spans: Names = (), *, axis_name: Any = None
) -> list[Any]:
    """Reduce `parts` over `axes`, over the batch axes that an enclosing call finds, and over the
    mesh axes `axis_name`."""
    if names := names_in(axis_name):
        return list(reduction.across(pool(reduction, parts, axes, (*spans, *names)), names))
    if reduction == SUM and axes:
        # A sum without axes is its own transpose. Other reductions wait for all their axes, so
        # that XLA gets one reduction, as in hand-batched code.
        parts, axes = reduce_locally(reduction, parts, axes), ()
    return list(pool_p.bind(*parts, reduction=reduction, axes=axes, spans=spans))


def names_in(axis_name: Any) -> Names:
    if axis_name is None:
        return ()
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


@pool_p.def_abstract_eval
def _pool_type(*avals: Aval, reduction: Reduction, axes: Axes, **_: Any) -> Sequence[Aval]:
    avals = tuple(map(on_active_mesh, avals))
    if len(avals) == 1 and not (axes or reduction.inner_axes):
        return avals
    is_plain = all(aval.sharding.mesh.empty and not aval.weak_type for aval in avals)
    if is_plain and not reduction.inner_axes:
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
