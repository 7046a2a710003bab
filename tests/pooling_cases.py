"""Functions of one example that pool, each beside its whole-batch twin in plain JAX.

Each takes a weight of shape (3, 3), and an example of shape (3,) or a batch of them.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import jaxcau
from jaxcau import batch_mean, nn

KEY = jax.random.key(7)


class Case(NamedTuple):
    example: Any
    batch: Any
    axis_name: Any = None


def normalise(xs, where=None):
    mean = jnp.mean(xs, 0, where=where)
    return (xs - mean) * lax.rsqrt(jnp.mean((xs - mean) ** 2, 0, where=where) + 1e-5)


def example_keys(key, count):
    return jax.vmap(lambda i: jax.random.fold_in(key, i))(jnp.arange(count))


def center(w, x):
    h = jnp.tanh(x @ w)
    return x * (h - batch_mean(h))


def center_batch(w, xs):
    h = jnp.tanh(xs @ w)
    return xs * (h - h.mean(0))


def twice(center):
    return lambda w, x: center(w, center(w, x) + x)


def in_scan(center):
    def function(w, x):
        def step(carry, scale):
            h, steps = carry
            return (h + center(w * scale, h) / (1 + steps), steps + 1), h

        (h, steps), hs = lax.scan(step, (x, 0.0), jnp.array([1.0, 0.5]), reverse=True)
        return h * steps + hs[0]

    return function


def in_cond(center):
    return lambda w, x: lax.cond(w[0, 0] > -100, center, lambda w, x: x, w, x)


def shared_scan_carry(mean):
    """A scan that does not pool, with one shared carry."""

    def function(w, x):
        (h, v), _ = lax.scan(
            lambda c, _: ((jnp.tanh(c[0] @ c[1]), c[1] * w), None), (x, w), length=2
        )
        return (h - mean(h)) @ v

    return function


def contrastive(a, b, temperature):
    return jnp.diag(jax.nn.log_softmax(a @ b.T * temperature))


class Ranked(jaxcau.Layer):
    weight: jax.Array

    def _call_and_update(self, x):
        return x @ self.weight, self

    def _call_and_update_batched(self, xs):
        return jnp.cumsum(jnp.tanh(xs @ self.weight), 0), self


def moments(w, x):
    mean, variance = jaxcau.batch_moments(x * w, 0, where=x[0] > -0.5)
    return (x - mean) * variance


def moments_batch(w, xs):
    values, where = xs[:, None] * w, xs[:, :1, None] > -0.5
    return (xs - values.mean((0, 1), where=where)) * values.var((0, 1), where=where)


def dropout_then_pooling(w, x):
    return center(w, nn.Dropout(0.3)(x @ w, rng=KEY))


def dropout_then_pooling_batch(w, xs):
    keep = jax.vmap(lambda key: jax.random.bernoulli(key, 0.7, (3,)))(example_keys(KEY, len(xs)))
    return center_batch(w, jnp.where(keep, xs @ w / 0.7, 0))


def ties(w, x):
    """The largest value is reached by several examples, whose tangents differ."""
    h = x @ w
    return jnp.sign(x) + (h - lax.stop_gradient(h))


def more_pooling(w, x, **options):
    """The first feature picks a segment, of which one is out of range, and the second a mask."""
    h, where = x @ w, x[1] > -0.8
    values, indices = jaxcau.batch_top_k(h, 2, where=where, **options)
    segment = jnp.floor(x[0]).astype(int) + 1
    table = jaxcau.batch_segment_sum(jnp.sin(h), segment, 2, where=where, **options)
    total = jaxcau.batch_logsumexp(h, where=where, **options)
    sums = jaxcau.batch_cumsum(jnp.cos(h), where=where, **options)
    return x * total + sums + x[:2] @ (values * (indices + 1) / 8 + table)


def more_pooling_batch(w, xs):
    h, where = xs @ w, xs[:, 1:2] > -0.8
    values, indices = lax.top_k(jnp.where(where, h, -jnp.inf), 2, axis=0)
    segments = jnp.floor(xs[:, 0]).astype(int) + 1
    table = jax.ops.segment_sum(jnp.sin(h) * where, segments, 2)
    total, sums = jax.nn.logsumexp(h, 0, where=where), jnp.cumsum(jnp.cos(h) * where, 0)
    return xs * total + sums + xs[:, :2] @ (values * (indices + 1) / 8 + table)


def shares(w, x):
    return jax.grad(lambda x: jnp.sum(jnp.sin(center(w, x))))(x)


def gathered(w, x):
    return jnp.tanh(lax.all_gather(x @ w, "i") @ x).sum()


def gathered_batch(w, xs):
    return jnp.tanh(xs @ (xs @ w).T).sum(1)


CASES = {
    "no pooling": Case(lambda w, x: jnp.tanh(x @ w), lambda w, xs: jnp.tanh(xs @ w)),
    "mean": Case(center, center_batch),
    "two in sequence": Case(twice(center), twice(center_batch)),
    "masked moments": Case(moments, moments_batch),
    "batch norm": Case(
        lambda w, x: x * nn.BatchNorm(3).call(x @ w), lambda w, xs: xs * normalise(xs @ w)
    ),
    "max and min with ties": Case(
        lambda w, x: x * jaxcau.batch_max(ties(w, x)) + jaxcau.batch_min(x @ w),
        lambda w, xs: xs * ties(w, xs).max(0) + (xs @ w).min(0),
    ),
    "size and index": Case(
        lambda w, x: jnp.sin(x @ w) * jaxcau.batch_index(x) / jaxcau.batch_size(x),
        lambda w, xs: jnp.sin(xs @ w) * jnp.arange(len(xs))[:, None] / len(xs),
    ),
    "logsumexp, top k, cumsum and segments": Case(more_pooling, more_pooling_batch),
    "keys": Case(dropout_then_pooling, dropout_then_pooling_batch),
    "whole batch": Case(
        lambda w, x: jaxcau.whole_batch(contrastive, (0, 0, None))(x @ w, x, w[0, 0]),
        lambda w, xs: contrastive(xs @ w, xs, w[0, 0]),
    ),
    "batched hook": Case(lambda w, x: Ranked(w)(x), lambda w, xs: jnp.cumsum(jnp.tanh(xs @ w), 0)),
    "in jit": Case(jax.jit(twice(center)), twice(center_batch)),
    "in checkpoint": Case(jax.checkpoint(twice(center)), twice(center_batch)),
    "in scan": Case(in_scan(center), in_scan(center_batch)),
    "in cond": Case(in_cond(center), in_cond(center_batch)),
    "shared scan carry": Case(
        shared_scan_carry(batch_mean), shared_scan_carry(lambda h: h.mean(0))
    ),
    "grad inside": Case(
        shares, lambda w, xs: jax.grad(lambda xs: jnp.sum(jnp.sin(center_batch(w, xs))))(xs)
    ),
    "pmean and axis_index": Case(
        lambda w, x: lax.pmean(jnp.sin(x @ w), "i") * x + lax.axis_index("i") / lax.axis_size("i"),
        lambda w, xs: jnp.sin(xs @ w).mean(0) * xs + jnp.arange(len(xs))[:, None] / len(xs),
        "i",
    ),
    "pmax in a layer that pools": Case(
        lambda w, x: nn.Sequential(lambda h: center(w, h) * lax.pmax(lax.stop_gradient(h), "i"))(x),
        lambda w, xs: center_batch(w, xs) * lax.stop_gradient(xs).max(0),
        "i",
    ),
    "all_gather": Case(gathered, gathered_batch, "i"),
    "transposed all_gather": Case(
        jax.grad(gathered, 1), jax.grad(lambda w, xs: gathered_batch(w, xs).sum(), 1), "i"
    ),
    "named batch, constant value": Case(
        lambda w, x: x @ jaxcau.batch_sum(w**2), lambda w, xs: len(xs) * xs @ w**2, jaxcau.BATCH
    ),
}


def with_gradients(function):
    """The value, and the gradients of an uneven loss with respect to both arguments."""

    def loss(w, xs):
        ys = function(w, xs)
        weights = jnp.cos(jnp.arange(ys.size, dtype=float)).reshape(ys.shape)
        return jnp.sum(weights * ys), ys

    return jax.jit(jax.grad(loss, (0, 1), has_aux=True))
