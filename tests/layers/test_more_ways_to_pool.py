"""`batch_logsumexp`, `batch_top_k`, `batch_cumsum`, `batch_segment_sum`, and a user's reductions.

Chunks and kinds of object also run `more_pooling`, as one of the shared cases.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, assert_equal, normal, shaped, temporary_bytes
from jax import lax
from pooling_cases import more_pooling, more_pooling_batch, with_gradients

import jaxcau
from jaxcau import BATCH, extend, vmap_chunked

W, XS = normal(0, 3, 3) / 2, normal(1, 12, 3)


def over_rows(f, vmap=jax.vmap, **options):
    return vmap(f, (None, 0), **options)


def on_grid(f, outer, inner=None):
    mapped = over_rows(over_rows(f, axis_name=inner), axis_name=outer)
    return lambda w, xs: mapped(w, xs.reshape(3, 4, 3)).reshape(12, 3)


def in_shard_map(f, vmap=jax.vmap):
    def function(w, xs):
        mesh = jax.make_mesh((2, 2), ("a", "b"), (jax.sharding.AxisType.Auto,) * 2)
        local, rows = over_rows(functools.partial(f, axis_name=("a", "b")), vmap), jax.P(("a", "b"))
        return jax.shard_map(local, mesh=mesh, in_specs=(jax.P(), rows), out_specs=rows)(w, xs)

    return function


WAYS = {
    "two batch axes": on_grid(more_pooling, BATCH),
    "a vmap's own name": on_grid(functools.partial(more_pooling, axis_name="i"), "i"),
    "shard_map": in_shard_map(more_pooling),
    "chunks in shard_map": in_shard_map(
        more_pooling, functools.partial(vmap_chunked, chunk_size=2)
    ),
}


@functools.cache
def expected():
    return with_gradients(more_pooling_batch)(W, XS)


@pytest.mark.parametrize("name", WAYS)
def test_value_and_gradients_are_those_of_the_whole_batch(name):
    assert_close(with_gradients(WAYS[name])(W, XS), expected(), atol=1e-4)


@pytest.mark.parametrize("vmap", [jax.vmap, functools.partial(vmap_chunked, chunk_size=2)])
def test_on_an_explicit_mesh(vmap):
    reference = expected()
    with jax.set_mesh(jax.make_mesh((4,), ("data",))):
        args = jax.device_put((W, XS), (jax.P(), jax.P("data")))
        assert_close(with_gradients(over_rows(more_pooling, vmap))(*args), reference, atol=1e-4)


def test_an_ensemble_inside_the_batch_and_tasks_outside():
    ws, grid = jnp.stack([W, -W]), XS.reshape(2, 6, 3)
    members = jax.vmap(more_pooling, (0, None), axis_name=jaxcau.INDEPENDENT)
    reference = jax.vmap(more_pooling_batch, (0, None), 1)
    actual, wanted = (
        with_gradients(over_rows(f))(ws, grid) for f in (over_rows(members), reference)
    )
    assert_close(actual, wanted, atol=1e-4)


def test_shares_and_their_derivatives():
    def loss(f):
        return lambda w, x: jnp.sin(f(w, x)).sum()

    shares, gradient = jax.grad(loss(more_pooling), 1), jax.grad(loss(more_pooling_batch), 1)
    actual, wanted = (
        jax.jit(lambda *args, f=f: jax.jvp(f, args, args))(W, XS)
        for f in (over_rows(shares), gradient)
    )
    assert_close(actual, wanted, atol=1e-4)


def all_four(x, segment, where):
    return (
        jaxcau.batch_logsumexp(x, where=where),
        jaxcau.batch_top_k(x, 3, where=where),
        jaxcau.batch_cumsum(x, where=where),
        jaxcau.batch_segment_sum(x, segment, 2, where=where),
    )


def test_padding_ties_and_too_few_examples():
    xs, segments = np.float32([1000, np.nan, 1000]), np.int32([1, 0, -1])
    mapped = jax.vmap(all_four, out_axes=(None, None, 0, None))

    def loss(xs, where):
        results = mapped(xs, segments, where)
        return results[0] + results[1][0][0] + results[2].sum() + results[3].sum(), results

    run = jax.jit(jax.grad(loss, has_aux=True))
    gradient, (total, best, sums, table) = run(xs, ~np.isnan(xs))
    assert_close((total, gradient), (1000 + np.log(2), np.float32([5.5, 0, 1.5])))
    assert_equal(best, (np.float32([1000, 1000, -np.inf]), np.int32([0, 2, -1])))
    assert (sums.tolist(), table.tolist()) == ([1000, 1000, 2000], [0, 1000])
    gradient, (total, (_, indices), *_) = run(xs, np.zeros(3, bool))
    assert (gradient.tolist(), total, indices.tolist()) == ([0] * 3, -np.inf, [-1] * 3)


def test_a_batch_of_one_and_the_types():
    total, (values, indices), own, table = jax.jit(all_four)(np.int8(5), 1, True)
    assert (total, own, table.tolist()) == (5, 5, [0, 5])
    assert (values.tolist(), indices.tolist()) == ([5, -128, -128], [0, -1, -1])
    results = jax.eval_shape(all_four, shaped(4, dtype=jnp.bfloat16), 0, True)
    assert [x.str_short() for x in map(jax.typeof, jax.tree.leaves(results))] == [
        "bfloat16[4]",
        "bfloat16[3,4]",
        "int32[3,4]",
        "bfloat16[4]",
        "bfloat16[2,4]",
    ]


def test_chunks_take_one_pass_and_no_array_of_the_whole_batch():
    def example(w, x):
        return all_four(jnp.tanh(x @ w), (x[0] > 0).astype(int), x[1] > 0)

    mapped = over_rows(example, vmap_chunked, out_axes=(None, None, 0, None), chunk_size=64)
    xs = shaped(2**20, 3)
    assert "\n  1 pass," in jaxcau.explain(mapped, W, xs)
    assert temporary_bytes(mapped, W, xs) < 2**16


def test_segments_need_one_table_under_vmap():
    table = jax.vmap(lambda x, i: jaxcau.batch_segment_sum(x, i, 1000), out_axes=None)
    gradient = jax.grad(lambda *args: jnp.sum(table(*args) ** 2))
    assert temporary_bytes(gradient, shaped(4096, 8), shaped(4096, dtype=np.int32)) < 2**20


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jaxcau.batch_top_k(1.0, -1), ValueError, "k of batch_top_k sets a shape"),
        (lambda: jaxcau.batch_top_k(1j, 1), TypeError, "real values"),
        (lambda: jaxcau.batch_segment_sum(1.0, 0, 2.0), ValueError, "num_segments sets a shape"),
        (lambda: jaxcau.batch_segment_sum(1.0, 0.0, 2), TypeError, "one integer for each example"),
        (lambda: jaxcau.batch_segment_sum(1.0, [0, 1], 2), TypeError, "vmap over them"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@dataclasses.dataclass(frozen=True)
class TopTwo(extend.Reduction):
    """An example has one entry and a total two. The derivative looks for equal values."""

    inner_axes = 1

    def reduce(self, parts, axes):
        moved = jnp.moveaxis(parts[0], axes, range(-len(axes), 0))
        entries = lax.collapse(moved, moved.ndim - len(axes) - 1, moved.ndim)
        padded = jnp.concatenate([entries, jnp.full((*entries.shape[:-1], 2), -jnp.inf)], -1)
        return [jnp.expand_dims(lax.top_k(padded, 2)[0], axes)]

    def tangent_terms(self, totals, parts, tangents):
        is_chosen = totals[0][..., None] == parts[0][..., None, :]
        return [jnp.where(is_chosen, tangents[0][..., None, :], 0).sum(-1)]


@extend.pooling_function
def top_two(x, axis_name=None, reduction=TopTwo()):
    return extend.pool(reduction, [x[..., None]], axis_name=axis_name)[0]


def with_top_two(w, x, **options):
    return jnp.sin(top_two(x @ w, **options)) @ x[:2]


def over_two_kinds(w, xs):
    stack = jaxcau.ObjectStack(*({f"kind {i % 2}": x} for i, x in enumerate(xs)))
    return stack.vmap(lambda own: with_top_two(w, *own.values()))()


@functools.cache
def expected_top_two():
    return with_gradients(lambda w, xs: xs[:, :2] @ jnp.sin(lax.top_k(xs @ w, 2, axis=0)[0]))(W, XS)


@pytest.mark.parametrize(
    "batched",
    [
        over_rows(with_top_two),
        over_rows(with_top_two, vmap_chunked, chunk_size=1),
        in_shard_map(with_top_two),
        over_two_kinds,
    ],
)
def test_a_users_total_of_another_shape(batched):
    assert_close(with_gradients(batched)(W, XS), expected_top_two())


def test_a_users_selection_survives_a_value_that_rounds_differently():
    calls = []

    def drifting(x):
        calls.append(None)
        return x * np.float32(1 + 1e-6 * len(calls))

    def example(x):
        drift = jax.pure_callback(
            drifting, jax.typeof(x), lax.stop_gradient(x), vmap_method="expand_dims"
        )
        return top_two(drift + (x - lax.stop_gradient(x)))

    mapped = vmap_chunked(example, out_axes=None, chunk_size=2, recompute=True)
    gradient = jax.jit(jax.grad(lambda xs: mapped(xs) @ np.float32([10, 1])))
    assert gradient(np.float32([1, 4, 2, 3, 0])).tolist() == [0, 10, 0, 1, 0]


def test_a_total_of_another_shape_must_be_declared():
    class Undeclared(TopTwo):
        inner_axes = 0

    with pytest.raises(ValueError, match=r"Undeclared\.reduce gave shapes .* set inner_axes"):
        jax.vmap(lambda x: top_two(x, reduction=Undeclared()))(XS)


def test_a_reduction_must_keep_the_dtype():
    class Product(TopTwo):
        def reduce(self, parts, axes):
            return [jnp.prod(parts[0], axes, keepdims=True)]

    with pytest.raises(TypeError, match=r"keep each part's dtype, but turned \['int8'\] into"):
        jax.vmap(lambda x: top_two(x, reduction=Product()))(np.int8([1, 2]))
