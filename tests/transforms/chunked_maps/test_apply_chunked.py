import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from helpers import assert_close, normal
from jax import lax
from jax.extend.core import Primitive
from pooling_cases import KEY, normalise, with_gradients

import jaxcau
from jaxcau import apply_chunked, extend, nn

W, XS = normal(0, 3, 3), normal(1, 7, 3)


def dense(w, xs):
    return jnp.tanh(xs @ w)


@pytest.mark.parametrize("chunk_size", [1, 3, 7, None])
def test_value_and_gradients(chunk_size):
    chunked = apply_chunked(dense, (None, 0), chunk_size=chunk_size)
    assert_close(with_gradients(chunked)(W, XS), with_gradients(dense)(W, XS))


def test_an_integer_axis_is_for_the_first_argument_and_keywords_are_whole():
    def f(xs, others, *, weights):
        return xs @ others.T @ weights

    assert_close(apply_chunked(f, chunk_size=3)(XS, XS, weights=XS), XS @ XS.T @ XS)


def test_any_axis_in_and_out():
    def f(tree):
        return {"same": 2 * tree["a"], "moved": (tree["a"] * tree["b"]).T}

    tree = {"a": XS.T, "b": XS.T[:1]}
    assert_close(apply_chunked(f, -1, chunk_size=3)(tree), f(tree))


def test_a_layer_that_pools_over_another_axis_is_exact():
    per_task, tasks = jax.vmap(jax.vmap(nn.BatchNorm(3).call)), normal(0, 5, 2, 3)
    assert_close(apply_chunked(per_task, chunk_size=2)(tasks), jax.vmap(normalise)(tasks))


POOLING = {
    "BatchNorm": jax.vmap(nn.BatchNorm(3).call),
    "jitted": jax.jit(jax.vmap(jaxcau.batch_max)),
    "keys": jax.vmap(lambda x: nn.Dropout(0.5)(x, rng=KEY)),
    "whole_batch": jax.vmap(jaxcau.whole_batch(lambda xs: jnp.cumsum(xs, 0))),
    "pmean": jax.vmap(lambda x: x - lax.pmean(x, "i"), axis_name="i"),
    "batch_size": jax.vmap(lambda x: x * jaxcau.batch_size(x)),
    "chunked": jaxcau.vmap_chunked(jaxcau.batch_mean, chunk_size=1),
}


PLAIN_POOLING = {
    "mean": lambda xs: xs - xs.mean(0),
    "softmax": lambda xs: jax.nn.softmax(xs, 0),
    "cumsum": lambda xs: jnp.cumsum(xs, 0),
    "sort": lambda xs: jnp.sort(xs, 0),
    "attention": lambda xs: xs @ xs.T @ xs,
    "after a reshape": lambda xs: xs / jnp.linalg.norm(xs.ravel()),
    "the first row": lambda xs: xs - xs[0],
    "roll": lambda xs: jnp.roll(xs, 1, 0),
    "flip": lambda xs: xs[::-1],
    "a running state": lambda xs: lax.scan(lambda h, x: (h + x, h), xs.shape[1] * W[0], xs)[1],
    "noise": lambda xs: xs + jax.random.normal(KEY, xs.shape),
    "the number of rows": lambda xs: xs / len(xs),
    "a histogram": lambda xs: xs + jnp.bincount(xs.argmax(1), length=3),
    "Flax's BatchNorm": lambda xs: linen.BatchNorm(False).init_with_output(KEY, xs)[0],
    "all_gather": jax.vmap(lambda x: x - lax.all_gather(x, "i").mean(0), axis_name="i"),
    "QR": lambda xs: xs.at[:, :1].set(jnp.linalg.qr(xs[:, :1])[0]),
    "SVD": lambda xs: jnp.linalg.svd(xs[:, :1], full_matrices=False)[0],
    "a tridiagonal solve": lambda xs: lax.linalg.tridiagonal_solve(*xs.T, xs),
    "top_k": lambda xs: lax.top_k(xs[:, 0], len(xs))[0],
    "searchsorted": lambda xs: jnp.searchsorted(xs[:, 0], xs[:, 1]),
    "a split": lambda xs: jnp.concatenate(jnp.split(xs, [1])[::-1]),
    "a reshape behind a transpose": lambda xs: xs.T.reshape(-1, 3),
    "a reshape before a transpose": lambda xs: xs.reshape(3, -1).T,
    "a shift by padding": lambda xs: lax.pad(xs, 0.0, [(1, -1, 0), (0, 0, 0)]),
    "a NumPy ramp": lambda xs: xs * np.linspace(0, 1, len(xs))[:, None],
    "a NumPy fraction": lambda xs: xs * np.full(3, 1 / len(xs)),
    "an integer product": lambda xs: (xs > 0) * len(xs),
    "a table of positions": lambda xs: xs + jnp.arange(99.0)[: len(xs), None],
    "two copies side by side": lambda xs: jnp.concatenate([xs, -xs]).reshape(len(xs), 6),
    "tiles side by side": lambda xs: jnp.tile(xs, (2, 1)).reshape(len(xs), 6),
    "a power": lambda xs: xs ** len(xs),
    "groups of rows": lambda xs: lax.ragged_dot(xs, jnp.stack([W, -W]), jnp.array([1, 9])),
    "setting a row": lambda xs: xs.at[0].set(0),
    "neighbours": lambda xs: xs[xs.argmax(1)],
    "segments": lambda xs: jax.ops.segment_sum(xs, xs.argmax(1), len(xs)),
}


MIXING = (
    POOLING
    | PLAIN_POOLING
    | {
        "the row before": lambda xs: xs[jnp.arange(len(xs)) - 1],
        "an exported function": jax.export.export(jax.jit(lambda r: r - r.mean()))(XS).call,
        "poisson": lambda xs: jax.random.poisson(KEY, 9 + 0 * xs),
        "gamma": lambda xs: jax.random.gamma(KEY, 2 + 0 * xs),
        "a Python branch": lambda xs: xs * (1 if len(xs) < 5 else 2),
        "a total": lambda xs: (xs.sum(0), xs.ravel(), jnp.ones(3)),
        "around a callback": lambda xs: jax.pure_callback(np.sin, xs, xs - xs.mean(0)) / len(xs),
    }
)


@pytest.mark.parametrize("name", MIXING)
def test_a_function_that_mixes_its_rows_is_exact(name):
    f = MIXING[name]
    assert_close(jax.jit(apply_chunked(f, chunk_size=3))(XS), jax.jit(f)(XS))


INDEPENDENT_ROWS = {
    "indexing": lambda xs: xs[jnp.arange(len(xs)), xs.argmax(1)],
    "indexing with NumPy": lambda xs: xs[np.arange(len(xs)), xs.argmax(1)] + np.zeros(len(xs)),
    "take_along_axis": lambda xs: jnp.take_along_axis(xs, xs.argsort(1), 1),
    "an embedding": lambda xs: jnp.asarray(W)[xs.argmax(1)],
    "a scatter in each": jax.vmap(lambda x: x.at[x.argmax()].set(0)),
    "a decomposition of each": lambda xs: jnp.linalg.qr(xs[:, :, None] * W + jnp.eye(3))[1],
    "the mean of two views": lambda xs: (
        dense(W, jnp.concatenate([xs, -2 * xs])).reshape(2, len(xs), -1).mean(0)
    ),
    "a loop of a prime length": lambda xs: lax.fori_loop(0, 2, lambda _, h: jnp.sin(h), xs),
    "interpolation": lambda xs: jnp.interp(xs, jnp.linspace(-3, 3, 9), jnp.arange(9.0) ** 2),
    "time first": lambda xs: jnp.sin(xs.T.reshape(-1, 1)).reshape(3, -1).T,
    "a gradient for each": jax.vmap(jax.grad(lambda x: jnp.convolve(x, x) @ jnp.arange(5.0))),
    "attention in each": lambda xs: jax.nn.dot_product_attention(*[xs[..., None, None]] * 3),
    "merged axes": lambda xs: jnp.sin(xs.reshape(-1, 1)).reshape(-1, 3).cumsum(1),
    "two copies": lambda xs: jnp.add(*jnp.split(dense(W, jnp.concatenate([xs, -2 * xs])), 2)),
    "a gradient": jax.grad(lambda xs: jnp.sum(dense(W, xs) ** 2)),
    "lax.map": lambda xs: lax.map(jnp.sort, xs),
    "a while_loop": jax.vmap(lambda x: lax.while_loop(lambda h: h @ h < 9, lambda h: 2 * h, x)),
    "keys of their own": jax.vmap(lambda x: jax.random.normal(jax.random.key(x.argmax()), (2,))),
    "a determinant": lambda xs: jnp.linalg.slogdet(xs[:, :, None] * W + jnp.eye(3))[1],
    "a convolution": lambda xs: jax.vmap(nn.Conv(1, 2, (2,), key=KEY))(xs[..., None]),
    "chunked": jaxcau.vmap_chunked(jnp.sin, chunk_size=2),
}


@pytest.mark.parametrize("name", INDEPENDENT_ROWS)
def test_independent_rows(name):
    f = INDEPENDENT_ROWS[name]
    assert_close(jax.jit(apply_chunked(f, chunk_size=3))(XS), jax.jit(f)(XS))


def test_a_function_that_needs_an_even_number_of_rows():
    def f(xs):
        assert len(xs) % 2 == 0
        return jnp.sin(xs)

    assert_close(apply_chunked(f, chunk_size=4)(XS[:6]), jnp.sin(XS[:6]))


def test_halves_of_an_even_number_of_rows():
    def f(xs):
        halves = xs.reshape(2, len(xs) // 2, 3)
        return (halves - halves.mean(0)).reshape(-1, 3)

    assert_close(apply_chunked(f, chunk_size=2)(XS[:6]), f(XS[:6]))


def test_arguments_that_were_not_cut_are_pointed_out():
    assert_close(apply_chunked(lambda a, b: a + b, chunk_size=3)(XS, XS), 2 * XS)
    with pytest.raises(TypeError, match=r"give a tuple such as \(0, 0\)"):
        apply_chunked(lambda a, b: a + b, chunk_size=3, check_rows=False)(XS, XS)
    with pytest.raises(TypeError, match="pass the rows by position"):
        apply_chunked(lambda a: a, chunk_size=3)(a=XS)


def test_a_callback_is_trusted_with_a_chunk():
    def sine(xs):
        sizes.append(len(xs))
        return np.sin(xs)

    sizes = []
    f = apply_chunked(jax.jit(lambda xs: jax.pure_callback(sine, xs, 2 * xs)), chunk_size=3)
    assert_close(f(XS), np.sin(2 * XS))
    assert sorted(sizes) == [1, 3, 3]
    assert_close(jaxcau.chunked(f, chunk_size=2)(XS), np.sin(2 * XS))


@pytest.mark.parametrize("chunk_size", [2, 4])
def test_without_the_check_the_function_sees_each_chunk(chunk_size):
    def centred(w, xs):
        return (dense(w, xs) - dense(w, xs).mean(0)).T

    def by_hand(w, xs):
        return jnp.hstack([centred(w, xs[i : i + chunk_size]) for i in range(0, 6, chunk_size)])

    chunked = apply_chunked(centred, (None, 0), chunk_size=chunk_size, check_rows=False)
    assert_close(with_gradients(chunked)(W, XS[:6]), with_gradients(by_hand)(W, XS[:6]))
    members = jnp.stack([W, W.T]), XS[:6]
    assert_close(jax.vmap(chunked, (0, None))(*members), jax.vmap(by_hand, (0, None))(*members))


@pytest.mark.parametrize("f", [lambda xs: jnp.ones(3), lambda xs: xs.ravel()])
def test_without_the_check_each_result_needs_one_row_for_each(f):
    with pytest.raises(ValueError, match="cannot join result"):
        apply_chunked(f, chunk_size=3, check_rows=False)(XS)


def test_bad_sizes():
    with pytest.raises(ValueError, match="chunk_size must be"):
        apply_chunked(dense, chunk_size=0)
    with pytest.raises(ValueError, match=r"is 16, but .* is 17"):
        apply_chunked(jnp.add, (0, 0), chunk_size=4)(np.ones(16), np.ones(17))


def test_a_registered_pooling_primitive_is_not_trusted_with_a_chunk():
    running_p = Primitive("running")
    running_p.def_abstract_eval(lambda x: x)
    extend.implement(running_p, jnp.cumsum)
    extend.register_pooling_primitive(running_p)
    sums = jaxcau.apply_chunked(running_p.bind, chunk_size=2)(np.float32([1, 2, 3, 4]))
    assert sums.tolist() == [1, 3, 6, 10]
