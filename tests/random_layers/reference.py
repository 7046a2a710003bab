"""The right answer, without jaxcau.

Every map is a named `jax.vmap`. To pool is to gather the whole batch and apply `jax.numpy` to it.
Loops are Python's, and what must change nothing (jit, checkpoint, chunks, shards) is left out.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from . import evaluation
from .evaluation import EPS, MOMENTUM, MOST_TOKENS, SEGMENTS, Evaluator, Inputs, Outputs, mix
from .programs import STEPS


def position(axes):
    index = np.int32(0)
    for axis in axes:
        index = index * np.int32(axis.size) + lax.axis_index(axis.name)
    return index


def is_own_row(axes, ndim):
    rows = np.arange(math.prod(axis.size for axis in axes), dtype=np.int32)
    return rows.reshape(-1, *[1] * ndim) == position(axes)


def gather(x, axes):
    """The `x` of every example, in row-major order."""
    if not axes:
        return x[None]
    if x.dtype == bool:
        return gather(x.astype(np.int32), axes) > 0
    rows = jnp.where(is_own_row(axes, x.ndim), x, np.zeros((), x.dtype))
    for axis in axes:
        rows = lax.psum(rows, axis.name)
    return rows


def own_row(rows, axes):
    return jnp.sum(jnp.where(is_own_row(axes, rows.ndim - 1), rows, 0), 0)


def fold_shared_key(key, axes):
    shared = [axis for axis in axes if not axis.has_keys]
    return jax.random.fold_in(key, position(shared)) if shared and key is not None else key


def reduce_rows(fn, rows, where, axis=0):
    """`rows` is the whole batch. `where` is None, or has its shape."""
    if fn in ("max", "min"):
        is_integer = jnp.issubdtype(rows.dtype, jnp.integer)
        lowest, highest = (-(2**31), 2**31 - 1) if is_integer else (-np.inf, np.inf)
        if where is not None:
            rows = jnp.where(where, rows, lowest if fn == "max" else highest)
        return getattr(jnp, fn)(rows, axis)
    keep = (lambda x: x) if where is None else (lambda x: jnp.where(where, x, 0))
    rows = keep(rows)
    if fn == "sum":
        return jnp.sum(rows, axis)
    rows = rows if jnp.issubdtype(rows.dtype, jnp.inexact) else rows.astype(np.float32)
    if fn == "logsumexp":
        total = jnp.sum(keep(lax.exp(rows)), axis)
        return jnp.where(total > 0, lax.log(jnp.where(total > 0, total, 1)), -np.inf)
    counts = np.ones(rows.shape, np.int32) if where is None else where
    count = jnp.maximum(counts.sum(axis), 1).astype(rows.dtype)
    mean = jnp.sum(rows, axis) / count
    if fn == "mean":
        return mean
    deviations = keep(rows - mean)
    return mean, jnp.sum((deviations * deviations.conj()).real, axis) / count.real


def sum_chosen(is_chosen, rows, where):
    """Entry `i` is the sum of the rows `j` that count, and for which `is_chosen[i, j]`."""
    return jnp.sum(jnp.where(is_chosen if where is None else is_chosen & where, rows, 0), 1)


def top_rows(k, rows, where):
    """A row's place is the number of rows that are larger, or are equal and come before it."""
    order = np.arange(len(rows), dtype=np.int32)[:, None]
    own = rows[:, None]
    is_ahead = (rows > own) | ((rows == own) & (order < order[:, None]))
    is_chosen = sum_chosen(is_ahead, 1, where) == np.arange(k)[:, None, None]
    indices = sum_chosen(is_chosen, order + 1, where) - 1
    lowest = -(2**31) if jnp.issubdtype(rows.dtype, jnp.integer) else -np.inf
    return jnp.where(indices < 0, lowest, sum_chosen(is_chosen, rows, where)), indices


def scale_derivative(y, gain):
    return lax.stop_gradient(y) + gain * (y - lax.stop_gradient(y))


class Reference(Evaluator):
    # Pooling

    def pool(self, node, value, where, ids):
        fn, axes = node.options.fn, node.span
        if fn == "size":
            return jnp.int32(math.prod(axis.size for axis in axes))
        if fn == "index":
            return jnp.asarray(position(axes))
        leaves = jax.tree.leaves(value)
        if where is not None:
            where = gather(jnp.broadcast_to(where, leaves[0].shape), axes)

        def pool_leaf(leaf):
            is_narrow = leaf.dtype.itemsize == 2
            rows = gather(leaf.astype(np.float32) if is_narrow else leaf, axes)
            if fn == "top_k":
                return top_rows(node.options.k, rows, where)
            if fn == "cumsum":
                is_before = np.arange(len(rows), dtype=np.int32)[None, :, None] <= position(axes)
                pooled = sum_chosen(is_before, rows, where)[0]
            elif fn == "segment_sum":
                segments = np.arange(SEGMENTS, dtype=np.int32)[:, None, None]
                pooled = sum_chosen(segments == gather(ids, axes)[:, None], rows, where)
            else:
                pooled = reduce_rows(fn, rows, where, None if fn == "moments_of_all" else 0)
            return pooled.astype(leaf.dtype) if is_narrow and "moments" not in fn else pooled

        pooled = list(map(pool_leaf, leaves))
        return list(zip(*pooled, strict=True)) if "moments" in fn or fn == "top_k" else pooled

    def example_key(self, node, key, x):
        if node.devices:
            return jax.random.fold_in(key, position(node.span))
        return fold_shared_key(key, node.batch)

    def whole(self, node, x, *operands):
        own, shared = evaluation.whole_function(node.options.fn, gather(x, node.batch), *operands)
        return own_row(own, node.batch), shared

    def batch_norm(self, node, x, where, scale, old_mean, old_var):
        mean, var = old = lax.stop_gradient((old_mean, old_var))
        new = old
        if not node.options.eval:
            where = gather(jnp.broadcast_to(True if where is None else where, x.shape), node.span)
            moments = reduce_rows("moments", gather(x, node.span), where)
            mean, var = (
                jnp.where(where.sum(0) >= 2, a, b) for a, b in zip(moments, old, strict=True)
            )
            new = [MOMENTUM * a + (1 - MOMENTUM) * b for a, b in zip(old, (mean, var), strict=True)]
            new = lax.stop_gradient(new)
        else:
            new = old_mean, old_var
        return (x - mean) * lax.rsqrt(var + EPS) * scale + scale / 2, *new

    def collective(self, node, axis, value):
        fn, rows = node.options.fn, gather(value, [axis])
        if fn == "axis_index":
            return position([axis]).astype(value.dtype)
        if fn == "all_gather":
            return evaluation.average_rows(rows)
        if fn == "ppermute":
            return own_row(jnp.roll(rows, 1, 0), [axis])
        if fn == "psum_scatter":
            return rows.sum(0) * (1 + position([axis])).astype(value.dtype) / axis.size
        if fn == "pmax":
            return lax.stop_gradient(rows).max(0)
        return rows.sum(0) if fn == "psum" else rows.mean(0)

    def run_pool_in_rule(self, node, inputs):
        value = lax.sin(inputs.x * inputs.w[node.path])
        gain = lax.stop_gradient(gather(value, node.span).mean(0))
        return inputs.unchanged(mix(inputs.x, scale_derivative(value, gain)))

    # Layers

    def run_layer(self, node, inputs):
        key = fold_shared_key(inputs.key, node.batch)
        outputs = self.inner(node, inputs._replace(state=lax.stop_gradient(inputs.state), key=key))
        return outputs._replace(state=lax.stop_gradient(evaluation.decay(outputs.state)))

    def run_hook(self, node, inputs):
        path, axes = node.path, node.batch
        w, state, carry = inputs.w[path], inputs.state[path], inputs.carry.get(path)
        state, key = lax.stop_gradient(state), fold_shared_key(inputs.key, axes)
        if node.options.plain and not axes:
            y, state, carry = evaluation.plain_hook(w, state, carry, inputs.x, key)
        else:
            if key is not None and key.dtype != np.uint32:
                key = jax.random.key_data(key)
            rows = jax.tree.map(lambda x: gather(x, axes), (carry, inputs.x, key))
            y, state, carry = evaluation.batched_hook(w, state, *rows)
            y, carry = jax.tree.map(lambda rows: own_row(rows, axes), (y, carry))
        return Outputs(y, {path: lax.stop_gradient(state)}, {} if carry is None else {path: carry})

    # Transformations

    run_jit = run_checkpoint = Evaluator.inner

    def run_while(self, node, inputs):
        for _ in range(STEPS):
            outputs = self.inner(node, inputs)
            inputs = inputs.after(outputs)
        return outputs

    def run_scan(self, node, inputs):
        if not node.options.stacked:
            return self.run_while(node, inputs)
        x, updates = inputs.x, [None] * STEPS
        for step in range(STEPS)[:: -1 if node.options.reverse else 1]:
            w, state, carry = jax.tree.map(lambda a, step=step: a[step], inputs[:3])
            x, *updates[step] = self.inner(node, Inputs(w, state, carry, x, *inputs[4:]))
        return Outputs(x, *jax.tree.map(lambda *steps: jnp.stack(steps), *updates))

    def run_cond(self, node, inputs):
        return self.run(node.children[node.options.take], inputs)

    def run_example_cond(self, node, inputs):
        return inputs.unchanged(jnp.where(inputs.x.sum() > 0, self.inner(node, inputs).y, inputs.x))

    def run_custom_jvp(self, node, inputs):
        y = self.inner(node, inputs._replace(state=lax.stop_gradient(inputs.state))).y
        y = scale_derivative(y, self.rule_gain(node))
        return inputs.unchanged(evaluation.with_rule(node.flag("rule"), y))

    run_custom_vjp = run_custom_jvp

    # Maps

    def map(self, node, inputs, is_mapped):
        in_axes = Inputs(*(0 if flag else None for flag in is_mapped))
        if node.flag("via") != "objects":
            return jax.vmap(lambda own: self.inner(node, own), (in_axes,), 0, node.path)(inputs)

        def on_object(own, is_token):
            tokens = jnp.where(is_token, evaluation.make_tokens(own.x, MOST_TOKENS), 0)
            term = tokens.sum() + self._pool_tokens(node, tokens, is_token)
            return self.inner(node, own._replace(x=own.x + lax.sin(term) / 2))

        is_token = np.arange(MOST_TOKENS) <= np.array(evaluation.object_kinds(node))[:, None]
        return jax.vmap(on_object, (in_axes, 0), 0, node.path)(inputs, is_token)

    def _pool_tokens(self, node, tokens, is_token):
        fn = node.options.ragged
        if fn is None:
            return 0
        where = gather(is_token, node.batch)
        if fn == "index":
            indices = (jnp.cumsum(where) - 1).reshape(where.shape)
            return jnp.sum(tokens * own_row(indices, node.batch).astype(tokens.dtype))
        return sum(jax.tree.leaves(reduce_rows(fn, gather(tokens, node.batch), where, None)))
