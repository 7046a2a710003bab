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
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike
from numpy.lib.array_utils import normalize_axis_tuple

from jaxcau import calls
from jaxcau.aliases import PyTree
from jaxcau.jaxprs.shardings import vary, varying_axes
from jaxcau.jaxprs.tracing import types_of
from jaxcau.primitives.index import example_index
from jaxcau.primitives.once import once_p
from jaxcau.primitives.pool import AxisName, names_in, pool
from jaxcau.primitives.reducing import Names, gather
from jaxcau.primitives.reductions import (
    LOG_SUM_EXP,
    MAX,
    MIN,
    MOMENTS,
    SUM,
    Extreme,
    TopK,
    accumulator_dtype,
)
from jaxcau.primitives.running_sum import running_sum_p
from jaxcau.primitives.segment_sum import segment_sum_p
from jaxcau.pytrees.statics import check_integer, is_array, is_number


def batch_sum(x: PyTree, *, where: ArrayLike | None = None, axis_name: AxisName = None) -> PyTree:
    """The sum of `x` over the examples, with the dtype that `jnp.sum` would give."""
    return _pool_leaves("batch_sum", _sum, x, where, axis_name)


def batch_mean(x: PyTree, *, where: ArrayLike | None = None, axis_name: AxisName = None) -> PyTree:
    """The mean of `x` over the examples that count. It is zero where none does."""
    return _pool_leaves("batch_mean", _mean, x, where, axis_name)


def batch_max(x: PyTree, *, where: ArrayLike | None = None, axis_name: AxisName = None) -> PyTree:
    """The maximum of `x` over the examples, or the dtype's lowest value where none counts."""
    return _pool_leaves("batch_max", _extreme, x, where, axis_name, MAX)


def batch_min(x: PyTree, *, where: ArrayLike | None = None, axis_name: AxisName = None) -> PyTree:
    """The minimum of `x` over the examples, or the dtype's highest value where none counts."""
    return _pool_leaves("batch_min", _extreme, x, where, axis_name, MIN)


def batch_moments(
    x: PyTree,
    axis: int | Sequence[int] | None = (),
    *,
    where: ArrayLike | None = None,
    axis_name: AxisName = None,
) -> tuple[PyTree, PyTree]:
    """`(mean, variance)` of `x` over the examples and over `axis` of each (None for all axes).

    The variance is the mean of `abs(x - mean) ** 2`, and stays accurate when the mean dwarfs the
    spread. Both are at least float32, and zero where no value counts.
    """
    axis = tuple(axis) if isinstance(axis, Sequence) else axis
    return _unzip(x, _pool_leaves("batch_moments", _moments, x, where, axis_name, axis))


def batch_logsumexp(
    x: PyTree, *, where: ArrayLike | None = None, axis_name: AxisName = None
) -> PyTree:
    """`log(sum(exp(x)))` over the examples, without overflow. It is -inf where none counts."""
    return _pool_leaves("batch_logsumexp", _logsumexp, x, where, axis_name)


def batch_top_k(
    x: PyTree, k: int, *, where: ArrayLike | None = None, axis_name: AxisName = None
) -> tuple[PyTree, PyTree]:
    """`(values, indices)`: the `k` largest `x`, and the `batch_index` of the examples with them.

    As for `lax.top_k` over the batch, the largest comes first, and of equals the earliest. Both
    have a new leading axis. If fewer than `k` count, the rest have the dtype's lowest value and
    index -1.
    """
    k = _count("k of batch_top_k", k)
    return _unzip(x, _pool_leaves("batch_top_k", _top_k, x, where, axis_name, k))


def batch_cumsum(
    x: PyTree, *, where: ArrayLike | None = None, axis_name: AxisName = None
) -> PyTree:
    """The sum of `x` over this example and those before it, in the order of `batch_index`."""
    return _pool_leaves("batch_cumsum", _cumsum, x, where, axis_name)


def batch_segment_sum(
    x: PyTree,
    segment_id: ArrayLike,
    num_segments: int,
    *,
    where: ArrayLike | None = None,
    axis_name: AxisName = None,
) -> PyTree:
    """For each of `num_segments`, on a new leading axis, the sum of `x` over its examples.

    `segment_id` is this example's segment. As in `jax.ops.segment_sum`, one that is negative or too
    large leaves the example out.
    """
    count, segment_id = _count("num_segments", num_segments), jnp.asarray(segment_id)
    if segment_id.ndim or not jnp.issubdtype(segment_id.dtype, jnp.integer):
        raise TypeError(
            "segment_id of batch_segment_sum must be one integer for each example, but has type "
            f"{jax.typeof(segment_id)}. If an example has several, vmap over them."
        )
    name = "batch_segment_sum"
    return _pool_leaves(name, _segment_sum, x, where, axis_name, count, others=(segment_id,))


def batch_size(x: PyTree, *, axis_name: AxisName = None) -> Array:
    """The number of examples in the batch that the value `x` belongs to."""
    return _call("batch_size", _size, _leaves("batch_size", x), names_in(axis_name))


def batch_index(x: PyTree, *, axis_name: AxisName = None) -> Array:
    """The position of the example that `x` belongs to, row-major through the batch axes."""
    return _call("batch_index", _index, _leaves("batch_index", x), names_in(axis_name))


# From pytrees to a call


def _count(name: str, value: Any) -> int:
    requirement = f"{name} sets a shape, so it must be a Python integer of 0 or more"
    return check_integer(value, requirement, least=0, wrong_type=ValueError)


def _unzip(x: PyTree, pairs: PyTree) -> tuple[PyTree, PyTree]:
    """From a tree like `x` with a pair at each leaf, make a pair of trees like `x`."""
    first, second = (jax.tree.map(lambda _, pair, i=i: pair[i], x, pairs) for i in (0, 1))
    return first, second


def _leaves(name: str, x: PyTree) -> list[Any]:
    leaves = jax.tree.leaves(x)
    for leaf in leaves:
        if not (is_array(leaf) or is_number(leaf)):
            raise TypeError(f"{name} takes arrays, or pytrees of them, but got {leaf!r}.")
    return [jnp.asarray(leaf) if isinstance(leaf, bool) else leaf for leaf in leaves]


def _call(name: str, function: Callable[..., Any], data: list[PyTree], *statics: Hashable) -> Any:
    """`function(*statics, data)`, as a call with inputs and no parameters."""
    body = functools.partial(function, *statics)
    return calls.call(name, body, (data,), calls.all_inputs, identity=(function, statics))


def _pool_leaves(
    name: str,
    function: Callable[..., Any],
    x: PyTree,
    where: Any,
    axis_name: AxisName,
    *options: Hashable,
    others: tuple[Array, ...] = (),
) -> PyTree:
    """`function(leaf, mask, names, *options, *others)` for each leaf of `x`, in one call."""
    if where is not None:
        where = where if is_array(where) else jnp.asarray(where)
        if where.dtype != jnp.bool_:
            raise TypeError(f"where of {name} must be boolean, but has dtype {where.dtype}.")
    data = [_leaves(name, x), where, *others]
    pooled = _call(name, _each_leaf, data, name, function, names_in(axis_name), options)
    return jax.tree.structure(x).unflatten(pooled)


def _each_leaf(
    name: str,
    function: Callable[..., Any],
    names: Names,
    options: tuple[Hashable, ...],
    data: list[PyTree],
) -> list[Any]:
    leaves, where, *others = data
    return [
        function(leaf, _mask_for(name, leaf, where), names, *options, *others) for leaf in leaves
    ]


def _mask_for(name: str, leaf: Array, where: Array | None) -> Array | None:
    """`where` with the rank of `leaf`."""
    if where is None:
        return None
    shape = (1,) * (leaf.ndim - where.ndim) + where.shape
    broadcasts = len(shape) == leaf.ndim and all(
        length in (1, full) for length, full in zip(shape, leaf.shape, strict=True)
    )
    if not broadcasts:
        raise ValueError(
            f"where of {name} has shape {where.shape}, which does not broadcast to one example's "
            f"shape {leaf.shape}. Add trailing axes to mask whole rows: where[..., None]."
        )
    return where.reshape(shape)


# One leaf


def _total(x: Array, names: Names) -> Array:
    return pool(SUM, [x], axis_name=names)[0]


def _fill(x: Array, mask: Array | None, value: ArrayLike) -> Array:
    """`x` with `value` in place of its padding."""
    return x if mask is None else jnp.where(mask, x, value)


def _sum(x: Array, mask: Array | None, names: Names) -> Array:
    dtype = jax.eval_shape(jnp.sum, x).dtype
    return _total(_fill(x.astype(accumulator_dtype(dtype)), mask, 0), names).astype(dtype)


def _mean(x: Array, mask: Array | None, names: Names) -> Array:
    dtype = jax.eval_shape(jnp.mean, x).dtype
    total = _sum(x.astype(accumulator_dtype(dtype)), mask, names)
    real = jnp.finfo(total.dtype).dtype  # An int32 count would wrap around.
    count = _total(jnp.ones((), real) if mask is None else mask.astype(real), names)
    return (total / jnp.maximum(count, 1).astype(total.dtype)).astype(dtype)


def _counts(x: Array, mask: Array | None, dtype: DTypeLike) -> Array:
    """How often each entry of `x` counts, one or zero, in a shape that broadcasts to it."""
    return jnp.ones((1,) * x.ndim, dtype) if mask is None else mask.astype(dtype)


def _extreme(x: Array, mask: Array | None, names: Names, reduction: Extreme) -> Array:
    if jnp.iscomplexobj(x):
        raise TypeError("batch_max and batch_min take real values. Pool abs(x) or x.real.")
    if jnp.issubdtype(x.dtype, jnp.floating):
        x = once_p.bind(x)
    parts = _fill(x, mask, reduction.identity(x.dtype)), _counts(x, mask, jnp.float32)
    return pool(reduction, parts, axis_name=names)[0]


def _moments(
    x: Array, mask: Array | None, names: Names, axis: int | tuple[int, ...] | None
) -> tuple[Array, Array]:
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim, "axis")
    x = _fill(x.astype(accumulator_dtype(jax.eval_shape(jnp.mean, x).dtype)), mask, 0)
    real = jnp.finfo(x.dtype).dtype
    parts = _counts(x, mask, real), x, jnp.zeros((1,) * x.ndim, real)
    _, mean, variance = pool(MOMENTS, parts, tuple(sorted(axes)), axis_name=names)
    return mean, variance


def _logsumexp(x: Array, mask: Array | None, names: Names) -> Array:
    dtype = jax.eval_shape(jnp.mean, x).dtype
    x = _fill(x.astype(accumulator_dtype(dtype)), mask, -jnp.inf)
    return pool(LOG_SUM_EXP, [x], axis_name=names)[0].astype(dtype)


def _top_k(x: Array, mask: Array | None, names: Names, k: int) -> tuple[Array, Array]:
    if jnp.iscomplexobj(x):
        raise TypeError("batch_top_k takes real values. Pool abs(x) or x.real.")
    index = _fill(jnp.expand_dims(_index(names, None), range(x.ndim)), mask, -1)
    parts = _fill(x, mask, MAX.identity(x.dtype))[..., None], index[..., None]
    values, indices = pool(TopK(k), parts, axis_name=names)
    return jnp.moveaxis(values, -1, 0), jnp.moveaxis(indices, -1, 0)


def _cumsum(x: Array, mask: Array | None, names: Names) -> Array:
    dtype = jax.eval_shape(lambda x: jnp.cumsum(x.ravel()), x).dtype
    x = _fill(x.astype(accumulator_dtype(dtype)), mask, 0)
    sums = running_sum_p.bind(x, axes=(), reverse=False, spans=names)
    if names:  # Add the totals of the devices before this one.
        totals = gather(pool(SUM, [x], spans=names)[0], names)
        is_before = jnp.arange(len(totals)) < lax.axis_index(names)
        sums += jnp.where(is_before.reshape(-1, *[1] * x.ndim), totals, 0).sum(0, x.dtype)
    return sums.astype(dtype)


def _segment_sum(
    x: Array, mask: Array | None, names: Names, num_segments: int, segment_id: jax.Array
) -> Array:
    dtype = jax.eval_shape(jnp.sum, x).dtype
    x = _fill(x.astype(accumulator_dtype(dtype)), mask, 0)
    # On a mesh, the table varies from device to device if either of them does.
    x = vary(x, varying_axes(types_of([segment_id])))
    table = segment_sum_p.bind(x, segment_id, num_segments=num_segments, spans=names)
    return (lax.psum(table, names) if names else table).astype(dtype)


def _size(names: Names, _: PyTree) -> Array:
    _local_index(names)  # Its batching rule refuses a batch that int32 cannot count.
    return _total(jnp.int32(1), names)


def _index(names: Names, _: PyTree) -> Array:
    if not names:
        return example_index()
    (count,) = pool(SUM, [jnp.int32(1)], spans=names)
    return lax.axis_index(names) * count + _local_index(names)


def _local_index(names: Names) -> Array:
    """The position among the examples on this device."""
    if not names:
        return example_index()
    # A name may be that of a vmap, whose axis must not be counted twice.
    return example_index(lax.axis_index(names), devices=lax.axis_size(names))
