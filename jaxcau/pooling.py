"""What a hook, or any function, calls to see the rest of the batch.

Without a batch, each of these sees a batch of one. All take pytrees, leaf by leaf, and:

- `where`: a boolean array that broadcasts to each leaf, false for padding. Padding may be NaN; it
  reaches neither values nor gradients.
- `axis_name`: mesh axes to pool over as well, inside `shard_map` or `pmap`.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from numpy.lib.array_utils import normalize_axis_tuple

from jaxcau import calls
from jaxcau.primitives.index import example_index
from jaxcau.primitives.pool import pool
from jaxcau.primitives.reductions import MAX, MIN, MOMENTS, SUM, Extreme, accumulator_dtype
from jaxcau.statics import is_array, is_number

Names = tuple[Hashable, ...]


def batch_sum(x: Any, *, where: Any = None, axis_name: Any = None) -> Any:
    """The sum of `x` over the examples, with the dtype that `jnp.sum` would give."""
    return _pool_leaves("batch_sum", _sum, x, where, axis_name)


def batch_mean(x: Any, *, where: Any = None, axis_name: Any = None) -> Any:
    """The mean of `x` over the examples that count. It is zero where none does."""
    return _pool_leaves("batch_mean", _mean, x, where, axis_name)


def batch_max(x: Any, *, where: Any = None, axis_name: Any = None) -> Any:
    """The maximum of `x` over the examples, or the dtype's lowest value where none counts."""
    return _pool_leaves("batch_max", _extreme, x, where, axis_name, MAX)


def batch_min(x: Any, *, where: Any = None, axis_name: Any = None) -> Any:
    """The minimum of `x` over the examples, or the dtype's highest value where none counts."""
    return _pool_leaves("batch_min", _extreme, x, where, axis_name, MIN)


def batch_moments(
    x: Any, axis: int | Sequence[int] | None = (), *, where: Any = None, axis_name: Any = None
) -> tuple[Any, Any]:
    """`(mean, variance)` of `x` over the examples and over `axis` of each (None for all axes).

    The variance is the mean of `abs(x - mean) ** 2`, and stays accurate when the mean dwarfs the
    spread. Both are at least float32, and zero where no value counts.
    """
    axis = tuple(axis) if isinstance(axis, Sequence) else axis
    pairs = _pool_leaves("batch_moments", _moments, x, where, axis_name, axis)
    means, variances = (jax.tree.map(lambda _, pair, i=i: pair[i], x, pairs) for i in (0, 1))
    return means, variances


def batch_size(x: Any, *, axis_name: Any = None) -> jax.Array:
    """The number of examples in the batch that the value `x` belongs to."""
    return _call("batch_size", _size, _leaves("batch_size", x), _names(axis_name))


def batch_index(x: Any, *, axis_name: Any = None) -> jax.Array:
    """The position of the example that `x` belongs to, row-major through the batch axes."""
    return _call("batch_index", _index, _leaves("batch_index", x), _names(axis_name))


# From pytrees to a call


def _names(axis_name: Any) -> Names:
    if axis_name is None:
        return ()
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


def _leaves(name: str, x: Any) -> list[Any]:
    leaves = jax.tree.leaves(x)
    for leaf in leaves:
        if not (is_array(leaf) or is_number(leaf)):
            raise TypeError(f"{name} takes arrays, or pytrees of them, but got {leaf!r}.")
    return [jnp.asarray(leaf) if isinstance(leaf, bool) else leaf for leaf in leaves]


def _call(name: str, function: Callable[..., Any], data: list[Any], *statics: Hashable) -> Any:
    """`function(*statics, data)`, as a call with inputs and no parameters."""
    body = functools.partial(function, *statics)
    return calls.call(name, body, (data,), calls.all_inputs, identity=(function, statics))


def _pool_leaves(
    name: str, function: Callable[..., Any], x: Any, where: Any, axis_name: Any, *options: Hashable
) -> Any:
    if where is not None:
        where = where if is_array(where) else jnp.asarray(where)
        if where.dtype != jnp.bool_:
            raise TypeError(f"where of {name} must be boolean, but has dtype {where.dtype}.")
    data = [_leaves(name, x), where]
    pooled = _call(name, _each_leaf, data, name, function, _names(axis_name), options)
    return jax.tree.structure(x).unflatten(pooled)


def _each_leaf(
    name: str, function: Callable[..., Any], names: Names, options: Any, data: list[Any]
) -> list[Any]:
    leaves, where = data
    return [function(leaf, _mask_for(name, leaf, where), names, *options) for leaf in leaves]


def _mask_for(name: str, leaf: jax.Array, where: Any) -> jax.Array | None:
    """`where` with the rank of `leaf`."""
    if where is None:
        return None
    shape = (1,) * (leaf.ndim - where.ndim) + where.shape
    if len(shape) > leaf.ndim or any(
        a not in (1, b) for a, b in zip(shape, leaf.shape, strict=True)
    ):
        raise ValueError(
            f"where of {name} has shape {where.shape}, which does not broadcast to one example's "
            f"shape {leaf.shape}. Add trailing axes to mask whole rows: where[..., None]."
        )
    return where.reshape(shape)


# One leaf


def _total(x: jax.Array, names: Names) -> jax.Array:
    (total,) = pool(SUM, [x], spans=names)
    return lax.psum(total, names) if names else total


def _fill(x: jax.Array, mask: jax.Array | None, value: Any) -> jax.Array:
    return x if mask is None else jnp.where(mask, x, value)


def _sum(x: jax.Array, mask: jax.Array | None, names: Names) -> jax.Array:
    dtype = jax.eval_shape(jnp.sum, x).dtype
    return _total(_fill(x.astype(accumulator_dtype(dtype)), mask, 0), names).astype(dtype)


def _mean(x: jax.Array, mask: jax.Array | None, names: Names) -> jax.Array:
    dtype = jax.eval_shape(jnp.mean, x).dtype
    total = _sum(x.astype(accumulator_dtype(dtype)), mask, names)
    count = _total(jnp.int32(1) if mask is None else mask.astype(jnp.int32), names)
    return (total / jnp.maximum(count, 1).astype(total.dtype)).astype(dtype)


def _counts(x: jax.Array, mask: jax.Array | None, dtype: Any) -> jax.Array:
    return jnp.ones((1,) * x.ndim, dtype) if mask is None else mask.astype(dtype)


def _extreme(x: jax.Array, mask: jax.Array | None, names: Names, reduction: Extreme) -> jax.Array:
    if jnp.iscomplexobj(x):
        raise TypeError("batch_max and batch_min take real values. Pool abs(x) or x.real.")
    if jnp.issubdtype(x.dtype, jnp.floating):
        # The derivative looks for `x == best`, so XLA must not compute `x` twice, in two ways.
        x = lax.optimization_barrier(x)
    parts = _fill(x, mask, reduction.identity(x.dtype)), _counts(x, mask, jnp.float32)
    best, ties = pool(reduction, parts, spans=names)
    if not names:
        return best
    overall = (lax.pmax if reduction.largest else lax.pmin)(lax.stop_gradient(best), names)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return overall
    # pmax has no derivative. `change` is zero, and carries the tangent of `best`.
    change = jnp.where(jnp.isfinite(best), best - lax.stop_gradient(best), 0)
    all_ties = lax.psum(jnp.where(best == overall, ties, 0), names)
    term, _ = reduction.tangent_terms((overall, all_ties), (best, ties), (change, None))
    return overall + lax.psum(term, names)


def _moments(x: jax.Array, mask: jax.Array | None, names: Names, axis: Any) -> tuple[Any, Any]:
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim, "axis")
    x = _fill(x.astype(accumulator_dtype(jax.eval_shape(jnp.mean, x).dtype)), mask, 0)
    real = jnp.finfo(x.dtype).dtype
    parts = _counts(x, mask, real), x, jnp.zeros((1,) * x.ndim, real)
    totals: Sequence[Any] = pool(MOMENTS, parts, tuple(sorted(axes)), names)
    if names:
        totals = MOMENTS.combine(totals, lambda part: lax.psum(part, names))
    return totals[1], totals[2]


def _size(names: Names, _: Any) -> jax.Array:
    return _total(jnp.int32(1), names)


def _index(names: Names, _: Any) -> jax.Array:
    if not names:
        return example_index()
    # A name may be that of a vmap, whose axis must not be counted twice.
    device = lax.axis_index(names)
    (count,) = pool(SUM, [jnp.int32(1)], spans=names)
    return device * count + example_index(device)
