"""A layer inside an Equinox or NNX model trains as that library's own layers do."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import assert_close, assert_equal, normal

import jaxcau
from jaxcau import nn
from jaxcau.interop import ToEquinox, ToNNX

XS, TARGETS, KEY = normal(0, 6, 3) + 1, normal(1, 6, 3), jax.random.key(0)
OPTIMIZER, STEPS = optax.adamw(0.1, weight_decay=0.5), 3


def loss_of(ys):
    return ((ys - TARGETS) ** 2).mean()


def normalise(params, xs, mean, var):
    return (xs - mean) / jnp.sqrt(var + 1e-5) * params["scale"] + params["bias"]


@pytest.fixture(scope="module")
def expected():
    """Scale, bias, mean, variance and evaluation outputs after training, in plain JAX."""

    def train():
        params = {"scale": jnp.ones(3), "bias": jnp.zeros(3)}
        opt_state, mean, var = OPTIMIZER.init(params), 0.0, 1.0
        for _ in range(STEPS):
            grads = jax.grad(lambda p: loss_of(normalise(p, XS, XS.mean(0), XS.var(0))))(params)
            updates, opt_state = OPTIMIZER.update(grads, opt_state, params)
            params = optax.apply_updates(params, updates)
            mean, var = 0.9 * mean + 0.1 * XS.mean(0), 0.9 * var + 0.1 * XS.var(0)
        return params["scale"], params["bias"], mean, var, normalise(params, XS, mean, var)

    return jax.jit(train)()


def test_in_an_equinox_model(expected):
    build = lambda: eqx.nn.Sequential([eqx.nn.Identity(), ToEquinox(nn.BatchNorm(3))])
    model, state = eqx.nn.make_with_state(build)()
    opt_state = OPTIMIZER.init(eqx.filter(model, eqx.is_inexact_array))

    def apply(model, state):
        return jax.vmap(model, (0, None), (0, None))(XS, state)

    @eqx.filter_jit
    def step(model, state, opt_state):
        def loss(model):
            ys, new_state = apply(model, state)
            return loss_of(ys), new_state

        grads, state = eqx.filter_grad(loss, has_aux=True)(model)
        updates, opt_state = OPTIMIZER.update(grads, opt_state, eqx.filter(model, eqx.is_array))
        return eqx.apply_updates(model, updates), state, opt_state

    for _ in range(STEPS):
        model, state, opt_state = step(model, state, opt_state)
    ys, state = eqx.filter_jit(apply)(eqx.nn.inference_mode(model), state)
    layer = model[1].unwrap(state)
    assert_close((layer.scale, layer.bias, layer.mean, layer.var, ys), expected)


def test_a_bare_layer_in_an_equinox_model_is_found_by_split_and_set_training():
    class Model(eqx.Module):
        linear: eqx.nn.Linear
        norm: nn.BatchNorm

    model = Model(eqx.nn.Linear(3, 3, key=KEY), nn.BatchNorm(3))
    params, _ = jaxcau.split(model)
    assert params.norm.mean is None and len(jax.tree.leaves(params)) == 4
    assert not jaxcau.set_training(model, False).norm.training


def test_a_stateless_layer_in_an_equinox_model_takes_key_and_mode():
    module = ToEquinox(nn.Dropout(0.5))
    masks = jax.jit(jax.vmap(lambda x: module(x, key=KEY)))(jnp.ones((2, 32)))
    keep = [jax.random.bernoulli(jax.random.fold_in(KEY, i), 0.5, (32,)) for i in range(2)]
    assert_close(masks, 2.0 * np.stack(keep))
    assert not module.is_stateful()
    assert_equal(eqx.nn.inference_mode(module)(XS), XS)


@pytest.mark.parametrize("batched", [True, False])
def test_in_an_nnx_model(expected, batched):
    model = nnx.Sequential(lambda x: x, ToNNX(nn.BatchNorm(3), batched=batched))
    optimizer = nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)
    call = lambda model, x: model(x)
    apply = call if batched else nnx.vmap(call, in_axes=(None, 0))

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: loss_of(apply(model, XS)))(model))

    for _ in range(STEPS):
        step(model, optimizer)
    model.eval()
    ys = nnx.jit(apply)(model, XS)
    layer = model.layers[1].unwrap()
    assert_close((layer.scale, layer.bias, layer.mean, layer.var, ys), expected)


def test_nnx_streams_give_new_keys_and_views_set_the_mode():
    module, ones = ToNNX(nn.Dropout(0.5), rngs=nnx.Rngs(0)), jnp.ones((2, 64))
    call = nnx.jit(lambda module: module(ones))
    assert len(np.unique(np.concatenate([call(module), call(module)]), axis=0)) == 4
    assert_equal(call(nnx.view(module, deterministic=True, use_running_average=True)), ones)
    with pytest.raises(ValueError, match="has one mode"):
        call(nnx.view(module, deterministic=True))


def test_nnx_maps_keywords_and_carries():
    class Total(jaxcau.Layer):
        total: jax.Array = jaxcau.carry()

        def _call_and_update(self, x, *, weight, negate):
            total = self.total + (-x if negate else x) * weight
            return total, self.replace(total=total)

    module = ToNNX(Total(jnp.zeros((6, 3))))
    call = nnx.jit(lambda module: module(XS, weight=TARGETS, negate=True))
    call(module)
    assert_close(call(module), -2 * XS * TARGETS)


def test_frozen_parameters_are_hidden_from_both_optimisers():
    layer = nn.Sequential(nn.Linear(3, 3, key=KEY).freeze(), nn.BatchNorm(3))
    module, _ = eqx.nn.make_with_state(ToEquinox)(layer)
    for trained in (eqx.filter(module, eqx.is_array), nnx.state(ToNNX(layer), nnx.Param)):
        assert [leaf.shape for leaf in jax.tree.leaves(trained)] == [(3,), (3,)]


class Drifts(jaxcau.Layer):
    weight: jax.Array

    def _call_and_update(self, x):
        return x, self.replace(weight=self.weight + 1)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ToEquinox(nn.BatchNorm(3))(XS[0]), TypeError, "needs the model's eqx.nn.State"),
        (lambda: ToEquinox(Drifts(XS))(XS), ValueError, r"changes a parameter.*state\(\)"),
        (lambda: ToEquinox(len), TypeError, "takes a jaxcau.Layer"),
        (lambda: ToNNX(len), TypeError, "takes a jaxcau.Layer"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
