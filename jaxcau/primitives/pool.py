"""`pool_p`: a reduction over the batch.

    totals = pool_p.bind(*parts, reduction=, axes=, spans=)

reduces the parts over the array axes `axes`. Its batching rule adds each batch axis to those, and
binds it again, because an outer vmap may be a batch axis too. With no axes it is the identity, so
it is harmless when it stays in the jaxpr.

- `parts`: arrays of equal rank that broadcast together, but for the reduction's inner axes.
- `reduction`: a `Reduction`, which says how to combine them.
- `spans`: the names of axes that a collective after it reduces. It must not count those too.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core

from jaxcau.jaxprs.caching import tracing_context
from jaxcau.jaxprs.shardings import on_active_mesh
from jaxcau.jaxprs.tracing import Aval, trace
from jaxcau.primitives.reducing import Axes, Names, Parts, Reduction, reduce_locally
from jaxcau.primitives.reductions import SUM

AxisName: TypeAlias = Hashable | list[Hashable]
"""What a user may pass as `axis_name`: None, one name, or a tuple or list of names."""

pool_p = core.Primitive("pool")
pool_p.multiple_results = True


def pool(
    reduction: Reduction,
    parts: Parts,
    axes: Axes = (),
    spans: Names = (),
    *,
    axis_name: AxisName = None,
) -> list[Array]:
    """Reduce `parts` over the batch, and return one total for each part.

    The batch is the one that the enclosing call finds. The array axes `axes` and the mesh axes
    `axis_name` are reduced as well. `spans` names axes that the caller will reduce by a collective.
    """
    if names := names_in(axis_name):
        return list(reduction.across(pool(reduction, parts, axes, (*spans, *names)), names))
    if reduction == SUM and axes:
        # A sum without axes is its own transpose. Other reductions wait for all their axes, so
        # that XLA gets one reduction, as in hand-batched code.
        parts, axes = reduce_locally(reduction, parts, axes), ()
    return list(pool_p.bind(*parts, reduction=reduction, axes=axes, spans=spans))


def names_in(axis_name: AxisName) -> Names:
    if axis_name is None:
        return ()
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


@pool_p.def_abstract_eval
def _pool_type(*avals: Aval, reduction: Reduction, axes: Axes, **_: Any) -> Sequence[Aval]:
    avals = tuple(map(on_active_mesh, avals))
    if len(avals) == 1 and not (axes or reduction.inner_axes):
        return avals
    # Tracing the reduction gives the types in general, but is slow, and simple cases do without.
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
