"""`jax.export` with a symbolic batch size."""

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_close, assert_equal, normal
from jax import export

import jaxcau
from jaxcau import nn
from layers.small_layers import WAYS, jitted, on_whole_batch, over_batch

W = normal(0, 2)


def exported(function, shape="b, 2"):
    spec = jax.ShapeDtypeStruct(export.symbolic_shape(shape), jnp.float32)
    return export.deserialize(export.export(jax.jit(function))(spec).serialize()).call


@pytest.mark.parametrize("way", WAYS)
def test_outputs_state_and_gradients(way):
    def ours(xs):
        share = jax.grad(lambda w, x: jnp.sin(WAYS[way](w, x)[0]).sum())
        outputs = jax.vmap(WAYS[way], (None, 0), (0, None))(W, xs)
        return outputs, jax.vmap(share, (None, 0))(W, xs).sum(0)

    def plain(xs):
        return on_whole_batch(W, xs), jax.grad(lambda w: jnp.sin(on_whole_batch(w, xs)[0]).sum())(W)

    function = exported(ours)
    for xs in normal(1, 2, 2), normal(2, 5, 2):
        assert_close(function(xs), jitted(plain, xs))


def test_shares_of_a_shared_operand():
    cumulate = lambda w, xs: jnp.sin(jnp.cumsum(w * xs, 0))
    share = jax.grad(lambda w, x: jaxcau.whole_batch(cumulate, (None, 0))(w, x).sum())
    function, xs = exported(lambda xs: jax.vmap(share, (None, 0))(W, xs)), normal(1, 3, 2)
    assert_close(function(xs), jitted(jax.jacrev(lambda w: cumulate(w, xs).sum(1)), W))


def test_batch_norm_and_dropout():
    model, key, xs = (
        nn.Sequential(nn.BatchNorm(2), nn.Dropout(0.5)),
        jax.random.key(0),
        normal(1, 6, 2),
    )

    def ours(xs):
        ys, new = over_batch(model, xs, rng=key)
        return ys, new[0].mean

    def plain(xs):
        def keep(i):
            return jax.random.bernoulli(
                jax.random.fold_in(jax.random.fold_in(key, i), 1), 0.5, (2,)
            )

        ys = (xs - xs.mean(0)) / jnp.sqrt(xs.var(0) + 1e-5)
        return 2 * ys * jax.vmap(keep)(jnp.arange(6)), 0.1 * xs.mean(0)

    assert_close(exported(ours)(xs), jitted(plain, xs))


def test_two_symbolic_batch_axes():
    flip = jaxcau.whole_batch(lambda xs: xs[::-1])
    place = lambda x: (jaxcau.batch_index(x), jaxcau.batch_size(x), jaxcau.batch_max(x), flip(x))
    out_axes = 0, None, None, 0
    function = exported(jax.vmap(jax.vmap(place, 0, out_axes), 0, out_axes, jaxcau.BATCH), "a, b")
    xs = normal(0, 2, 3)
    assert_equal(function(xs), (jnp.arange(6).reshape(2, 3), 6, xs.max(), xs[::-1, ::-1]))
