"""Stateful models in chunks: jaxcau's own, and unchanged ones from Flax and Equinox."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from helpers import assert_close, normal
from pooling_cases import KEY, contrastive, example_keys, normalise

import jaxcau
from jaxcau import nn, vmap_chunked


@pytest.mark.parametrize("chunk_size", [2, 3])
def test_batch_norm_makes_one_update(chunk_size):
    step = vmap_chunked(nn.BatchNorm(1).call_and_update, out_axes=(0, None), chunk_size=chunk_size)
    ys, layer = step(np.float32([[0], [0], [10], [10]]))
    assert_close((ys[:, 0], layer.mean, layer.var), (np.r_[-1, -1, 1, 1], np.r_[0.5], np.r_[3.4]))


def test_two_batch_norms_in_sequence():
    xs, weights = normal(0, 8, 3), (normal(1, 3, 4), normal(2, 4, 2))

    def chunked(weights):
        first, second = (nn.Linear(*w.shape, key=KEY).replace(weight=w) for w in weights)
        model = nn.Sequential(first, nn.BatchNorm(4), jnp.tanh, second, nn.BatchNorm(2))
        ys, model = vmap_chunked(model.call_and_update, out_axes=(0, None), chunk_size=3)(xs)
        return jnp.sum(ys**3), (ys, [(model[i].mean, model[i].var) for i in (1, 4)])

    def by_hand(weights):
        first = xs @ weights[0]
        second = jnp.tanh(normalise(first)) @ weights[1]
        ys = normalise(second)
        states = [(0.1 * h.mean(0), 0.9 + 0.1 * h.var(0)) for h in (first, second)]
        return jnp.sum(ys**3), (ys, states)

    assert_close(*(jax.jit(jax.grad(f, has_aux=True))(weights) for f in (chunked, by_hand)))


def test_dropout_draws_the_same_masks_in_every_pass():
    xs, w = normal(0, 6, 3), normal(1, 3, 3)

    def example(w, x):
        h = nn.Dropout(0.5)(x @ w, rng=KEY)
        return jaxcau.whole_batch(contrastive, (0, 0, None))(h, x, 0.5) * h.sum()

    def by_hand(w):
        keep = jax.vmap(lambda key: jax.random.bernoulli(key, 0.5, (3,)))(example_keys(KEY, 6))
        hs = jnp.where(keep, 2 * xs @ w, 0)
        return contrastive(hs, xs, 0.5) @ hs.sum(1)

    chunked = vmap_chunked(example, (None, 0), chunk_size=3, recompute=True)
    actual = jax.jit(jax.grad(lambda w: chunked(w, xs).sum()))(w)
    assert_close(actual, jax.jit(jax.grad(by_hand))(w))


def test_a_masked_mean_weights_each_token_equally():
    tokens, masks = normal(0, 2, 101) + np.c_[[5, 1]], np.arange(101) < np.c_[[11, 101]]

    def mean(sequence, mask):
        return jaxcau.batch_moments(sequence, 0, where=mask)[0]

    actual = vmap_chunked(mean, out_axes=None, chunk_size=1)(tokens, masks)
    assert_close(actual, np.asarray(tokens)[masks].mean())


def test_many_small_chunks_keep_the_variance_of_values_far_from_zero():
    xs = normal(0, 5000) + 10_000
    _, variance = vmap_chunked(jaxcau.batch_moments, out_axes=None, chunk_size=3)(xs)
    assert_close(variance, np.float64(xs).var(), rtol=1e-2)


def test_a_sum_of_bfloat16_keeps_its_small_terms():
    total = vmap_chunked(jaxcau.batch_sum, out_axes=None, chunk_size=1)(jnp.ones(1024, "bfloat16"))
    assert (total, total.dtype) == (1024, jnp.bfloat16)


def test_each_example_keeps_its_own_carry():
    cell, xs, hidden = nn.GRUCell(3, 4, key=KEY), normal(0, 5, 3), normal(1, 5, 4)
    cells = cell.replace(hidden=hidden)
    axes = jaxcau.axes(cells)
    step = vmap_chunked(nn.GRUCell.call_and_update, (axes, 0), (0, axes), chunk_size=2)
    ys, updated = step(cells, xs)
    expected = jnp.stack([cell.replace(hidden=h).call(x) for h, x in zip(hidden, xs, strict=True)])
    assert_close((ys, updated.hidden), (expected, expected))
    assert updated.input_weight is cell.input_weight


class LinenNet(linen.Module):
    axis_name: str | None

    @linen.compact
    def __call__(self, x):
        for _ in range(2):
            x = linen.Dense(4, use_bias=False)(x)
            x = jnp.tanh(linen.BatchNorm(False, momentum=0.5, axis_name=self.axis_name)(x))
        return x


def test_an_unchanged_flax_model():
    xs = normal(0, 7, 3)
    variables = jax.jit(LinenNet(None).init)(KEY, xs)

    def loss(params, axis_name):
        def apply(x):
            own = variables | {"params": params}
            return LinenNet(axis_name).apply(own, x, mutable=["batch_stats"])

        if axis_name:
            apply = vmap_chunked(apply, out_axes=(0, None), axis_name=axis_name, chunk_size=3)
        ys, state = apply(xs)
        return jnp.sum(ys**3), (ys, state)

    step = jax.jit(jax.grad(loss, has_aux=True), static_argnums=1)
    assert_close(step(variables["params"], "batch"), step(variables["params"], None))


def test_an_unchanged_equinox_model():
    def build():
        norms = [eqx.nn.BatchNorm(3, "batch", mode=mode) for mode in ("batch", "ema")]
        return eqx.nn.Sequential(
            [eqx.nn.Linear(3, 3, key=KEY), norms[0], eqx.nn.Lambda(jnp.tanh), norms[1]]
        )

    (model, state), xs = eqx.nn.make_with_state(build)(), normal(0, 7, 3)

    @eqx.filter_jit
    @eqx.filter_grad(has_aux=True)
    def step(model, vmap, **options):
        ys, new_state = vmap(model, (0, None), (0, None), axis_name="batch", **options)(xs, state)
        return jnp.sum(ys**3), (ys, new_state)

    assert_close(step(model, vmap_chunked, chunk_size=3), step(model, jax.vmap), atol=1e-4)
