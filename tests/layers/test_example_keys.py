"""Each example gets its own key."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, assert_equal

import jaxcau
from jaxcau import BATCH, INDEPENDENT, nn
from layers.small_layers import Center, Noise, jitted

XS, GRID = jnp.ones(3), jnp.ones((2, 3))


class BatchedNoise(jaxcau.Layer):
    def _call_and_update_batched(self, xs, *, rng):
        return rng, self


class NestedNoise(jaxcau.Layer):
    def _call_and_update(self, x, *, rng):
        return Noise().call(x, rng=rng), self


KEY_OF = {
    "layer": lambda key, x: Noise().call(x, rng=key),
    "nested": lambda key, x: NestedNoise().call(x, rng=key),
    "batched_hook": lambda key, x: BatchedNoise().call(x, rng=key),
    "example_key": jaxcau.example_key,
}


@pytest.fixture(params=KEY_OF)
def key_of(request):
    return KEY_OF[request.param]


@pytest.fixture(params=[jax.random.key, jax.random.PRNGKey], ids=["typed", "legacy"])
def key(request):
    return request.param(7)


@jax.jit
def folded(key, indices):
    fold = jax.random.fold_in
    for _ in range(indices.ndim):
        fold = jax.vmap(fold, (None, 0))
    return fold(key, indices)


def test_a_shared_key_is_folded_and_any_other_is_kept(key_of, key):
    keys = folded(key, np.arange(10, 13))

    def cases(key, keys):
        return (
            jax.vmap(key_of, (None, 0))(key, XS),
            jax.vmap(key_of)(keys, XS),
            key_of(key, 1.0),
            jax.vmap(key_of, (0, None))(keys, 1.0),
            jax.vmap(key_of, (None, 0), 0, INDEPENDENT)(key, XS),
        )

    expected = folded(key, np.arange(3)), keys, key, keys, jnp.stack([key] * 3)
    assert_equal(jitted(cases, key, keys), expected)


def test_counting_is_row_major_through_the_axes_that_share_the_key(key_of, key):
    def nested(outer, inner):
        return jax.vmap(jax.vmap(key_of, (inner, 0)), (outer, 0), 0, BATCH)

    def cases(key, keys):
        per_task = jax.vmap(jax.vmap(key_of, (None, 0)), (None, 0))
        return (
            nested(None, None)(key, GRID),
            nested(0, None)(keys[:2], GRID),
            nested(None, 0)(keys, GRID),
            per_task(key, GRID),
        )

    keys = folded(key, np.arange(10, 13))
    expected = (
        folded(key, np.arange(6).reshape(2, 3)),
        jnp.stack([folded(row, np.arange(3)) for row in keys[:2]]),
        jnp.stack([folded(column, np.arange(2)) for column in keys], 1),
        folded(key, np.tile(np.arange(3), (2, 1))),
    )
    assert_equal(jitted(cases, key, keys), expected)


def test_dropout_has_a_mask_for_each_row(key):
    layer, xs = nn.Dropout(0.5), jnp.ones((3, 64))
    ys = jitted(jax.vmap(lambda x: layer(x, rng=key)), xs)
    assert len(np.unique(ys, axis=0)) == 3
    for i, y in enumerate(ys):
        assert_equal(y, layer(xs[i], rng=jax.random.fold_in(key, i)))


def test_gradients_see_the_same_masks(key):
    def loss(x):
        y = jax.checkpoint(lambda x: nn.Dropout(0.5)(x, rng=key))(x)
        return y.sum(), y

    slopes, ys = jitted(jax.vmap(jax.grad(loss, has_aux=True)), jnp.ones((3, 64)))
    assert_close(slopes, ys)
    assert len(np.unique(ys, axis=0)) == 3


def test_any_layer_accepts_a_key(key):
    assert Center(2.0).eval()(3.0, rng=key) == Center(2.0).eval()(3.0, rng=None) == 6


def test_a_key_can_be_state():
    class Stream(jaxcau.Layer):
        key: jax.Array = jaxcau.state()

        def _call_and_update(self, x):
            key, subkey = jax.random.split(self.key)
            return jaxcau.example_key(subkey, x), self.replace(key=key)

    keys, layer = jitted(jax.vmap(Stream(jax.random.key(0)).call_and_update, 0, (0, None)), XS)
    key, subkey = jax.random.split(jax.random.key(0))
    assert_equal((keys, layer.key), (folded(subkey, np.arange(3)), key))
