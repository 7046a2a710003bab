"""A model of all the stateful layers gives the same answer however its batch is run."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal
from nn_helpers import KEY, build

import jaxcau
from jaxcau import nn

TOKENS = np.random.default_rng(0).integers(0, 9, (8, 3))
MASKS = np.arange(3) < np.array([3, 1, 2, 3, 3, 2, 1, 3])[:, None]


@functools.cache
def model():
    spectral = build(nn.SpectralNorm, build(nn.Linear, 4, 4, key=KEY), key=KEY)
    return nn.Sequential(
        build(nn.Embedding, 9, 4, key=KEY),
        nn.RunningNorm(4),
        build(nn.MultiHeadAttention, 4, 2, causal=True, cache_size=3, key=KEY),
        build(nn.GroupNorm, 4, groups=2),
        spectral.replace(u=normal(0, 4)),
        build(nn.VectorQuantizer, 5, 4, key=KEY).replace(codes=normal(1, 5, 4)),
    )


def train_step(model, tokens, masks, vmap=jax.vmap):
    params, rest = jaxcau.split(model)

    def loss(params):
        call = jaxcau.merge(params, rest).call_and_update
        axes = 0, jaxcau.axes(model)
        ys, updated = vmap(lambda x, mask: call(x, mask=mask), out_axes=axes)(tokens, masks)
        return jnp.sin(ys).sum(), (ys, updated)

    return jax.grad(loss, has_aux=True)(params)


@pytest.fixture(scope="module")
def expected():
    return jax.jit(train_step)(model(), TOKENS, MASKS)


@pytest.mark.slow
def test_in_chunks(expected):
    chunked = functools.partial(jaxcau.vmap_chunked, chunk_size=3)
    step = jax.jit(functools.partial(train_step, vmap=chunked))
    assert_close(step(model(), TOKENS, MASKS), expected)


def test_on_an_explicit_mesh(expected):
    layers = jax.device_get(model())
    with jax.set_mesh(jax.make_mesh((4,), ("devices",))):
        results = jax.jit(train_step)(layers, *jax.device_put((TOKENS, MASKS), jax.P("devices")))
    assert_close(results, expected)


def test_as_one_of_two_tasks(expected):
    tasks = np.stack([TOKENS // 2, TOKENS])
    results = jax.jit(jax.vmap(train_step, (None, 0, None)))(model(), tasks, MASKS)
    assert_close(jax.tree.map(lambda leaf: np.asarray(leaf)[1], results), expected)
