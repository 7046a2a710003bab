"""`a >> b` is a flat `Sequential`."""

import jax
import jax.numpy as jnp
import pytest
from flax import linen
from helpers import assert_close, normal
from nn_helpers import KEY, build, run_batch

import jaxcau
from jaxcau import nn


@pytest.fixture(scope="module")
def dense():
    return build(nn.Linear, 2, 2, key=KEY)


def test_it_equals_the_chain_of_flax(dense):
    xs, norm = normal(0, 4, 2), build(nn.BatchNorm, 2)
    ys, updated = run_batch(jnp.sin >> dense >> norm >> jnp.tanh, xs)

    layers = [jnp.sin, linen.Dense(2), linen.BatchNorm(False, momentum=0.9), jnp.tanh]
    variables = {
        "params": {
            "layers_1": {"kernel": dense.weight, "bias": dense.bias},
            "layers_2": {"scale": norm.scale, "bias": norm.bias},
        },
        "batch_stats": {"layers_2": {"mean": norm.mean, "var": norm.var}},
    }
    expected, state = jax.jit(lambda: linen.Sequential(layers).apply(variables, xs, mutable=True))()
    assert_close((ys, updated[2].var), (expected, state["batch_stats"]["layers_2"]["var"]))


def test_chains_stay_flat(dense):
    flat = jax.tree.structure(nn.Sequential(abs, dense, dense, jnp.sin))
    for chain in (
        abs >> dense >> dense >> jnp.sin,
        (abs >> dense) >> (dense >> jnp.sin),
        abs >> (dense >> (dense >> jnp.sin)),
    ):
        assert jax.tree.structure(chain) == flat


def test_each_member_keeps_its_mode():
    chain = nn.Sequential(nn.Dropout(0.5)).eval() >> abs
    assert [layer.training for layer in (nn.Dropout(0.5) >> chain).layers[:2]] == [True, False]


def test_a_frozen_chain_stays_whole_and_frozen(dense):
    frozen = nn.Sequential(jax.tree_util.Partial(jnp.multiply, normal(0, 2))).freeze()
    params, _ = jaxcau.split(frozen >> dense)
    assert_close(jax.tree.leaves(params), [dense.weight, dense.bias])


def test_a_subclass_of_sequential_stays_whole(dense):
    class Residual(nn.Sequential):
        def _call_and_update(self, x):
            y, layer = super()._call_and_update(x)
            return x + y, layer

    assert list(map(type, Residual(dense) >> dense)) == [Residual, nn.Linear]


def test_what_is_not_a_layer_or_a_function_is_refused(dense):
    with pytest.raises(TypeError, match=r"on its right is <class .*Build each layer first"):
        dense >> nn.GlobalAvgPool
    with pytest.raises(TypeError, match=r"on its left is 1.0.*call the chain on its input"):
        1.0 >> dense
