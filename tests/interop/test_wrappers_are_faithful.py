"""What a module does in its own library, it does in a wrapper: no value or mode is lost unseen."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from helpers import assert_close, assert_equal

import jaxcau
from jaxcau import nn
from jaxcau.interop import FromEquinox, FromLinen, FromNNX, ToEquinox, ToNNX

XS, KEY = np.float32([[1], [2], [6]]), jax.random.key(0)


@jax.jit
def step(layer):
    """The outputs, the updated layer, and the gradients of the outputs' sum."""
    params, rest = jaxcau.split(layer)

    def total(params):
        call = jaxcau.merge(params, rest).call_and_update
        ys, updated = jax.vmap(call, out_axes=(0, None))(XS)
        return ys.sum(), (ys, updated)

    grads, (ys, updated) = jax.grad(total, has_aux=True)(params)
    return ys, updated, jax.tree.leaves(grads)


class Gain(nnx.Module):
    def __init__(self, make, **options):
        self.gain = self.tied = nnx.Param(make(2.0), **options)
        self.total = nnx.BatchStat(make(0.0), **options)
        self.calls = nnx.Variable(make(0), **options)

    def __call__(self, xs):
        self.total.set_value(self.total.get_value() + xs.sum())
        self.calls.set_value(self.calls.get_value() + 1)
        return self.gain.get_value() * xs + self.tied.get_value()


@pytest.mark.parametrize(
    ("make", "options"),
    [(lambda x: x, {}), (jnp.asarray, {"ref": True}), (jnp.asarray, {"hijax": True})],
    ids=["Python numbers", "ref", "hijax"],
)
def test_nnx_variables_of_every_sort_are_trained_and_updated(make, options):
    module = Gain(make, **options)
    ys, updated, grads = step(FromNNX(module))
    after = step(updated)[1].unwrap()
    assert_close((ys, grads), (2 * XS + 2, [9 + 3]))
    assert (after.total[...], after.calls[...]) == (18, 2)
    assert module.total.get_value() == 0


@pytest.mark.parametrize(
    ("start", "change"),
    [
        (0, lambda module: setattr(module, "seen", module.seen + 1)),
        (nnx.Variable(False), lambda module: module.seen.set_value(True)),
        (nnx.Variable(None), lambda module: module.seen.set_value(XS)),
    ],
    ids=["attribute", "flag", "empty"],
)
def test_an_nnx_change_that_a_layer_cannot_keep_warns(start, change):
    class Changing(nnx.Module):
        def __init__(self):
            self.seen = start

        def __call__(self, xs):
            change(self)
            return xs

    with pytest.warns(jaxcau.DroppedUpdateWarning, match="changes seen from .* holds an array"):
        jax.eval_shape(FromNNX(Changing()).call, XS[0])


def test_nnx_streams_that_the_caller_passes_are_used():
    class Drawing(nnx.Module):
        def __call__(self, x, rngs):
            return jax.random.key_data(rngs())

    call = lambda: FromNNX(Drawing(), batched=False).call(0.0, rngs=nnx.Rngs(7), rng=KEY)
    assert_equal(jax.jit(call)(), jax.random.key_data(nnx.Rngs(7)()))


def test_a_linen_parameter_that_is_a_python_float_is_trained():
    class Scale(linen.Module):
        @linen.compact
        def __call__(self, xs):
            return self.param("gain", lambda _: 2.0) * xs

    assert step(FromLinen(Scale(), {"params": {"gain": 2.0}}))[2] == [9]


def test_modules_that_differ_in_a_static_2_and_2_point_0_do_not_share_a_trace():
    class Times(linen.Module):
        factor: float

        def __call__(self, xs):
            return xs * self.factor

    layers = [FromLinen(Times(factor), {}) for factor in (2, 2.0)]
    assert [jax.eval_shape(layer, 1).dtype for layer in layers] == [np.int32, np.float32]


def draw(module, carry, _):
    return carry, jax.random.key_data(module.make_rng("sample"))


class Sampler(linen.Module):
    splits: tuple[tuple[str, bool], ...]

    @linen.compact
    def __call__(self, x):
        self.make_rng("params")
        return linen.scan(draw, split_rngs=dict(self.splits), length=3)(self, x, None)[1]


@pytest.mark.parametrize(
    ("module", "distinct"),
    [
        (Sampler((("sample", True), ("params", False))), 3),
        (Sampler((("sample", True),)), 3),
        (Sampler((("sample", False), ("params", True))), 1),
        (linen.jit(Sampler)((("sample", True), ("params", False))), 3),
    ],
    ids=["split", "alone", "not split", "jit"],
)
def test_a_linen_scan_splits_the_streams_that_it_names(module, distinct):
    layer = FromLinen(module, {}, batched=False)
    jax.eval_shape(lambda: layer.eval()(0.0, rng=KEY))  # Linen's caches must not hide the stream.
    assert len(np.unique(jax.jit(lambda: layer(0.0, rng=KEY))(), axis=0)) == distinct


def test_linen_has_every_stream_and_no_two_are_alike():
    class Optional(linen.Module):
        def __call__(self, x):
            names = ["a", "b", "dropout", "params"] if self.has_rng("a") else ["params"]
            return jnp.stack([jax.random.key_data(self.make_rng(name)) for name in names])

    keys = jax.jit(lambda: FromLinen(Optional(), {}, batched=False)(0.0, rng=KEY))()
    assert len(np.unique(keys, axis=0)) == 4


class EquinoxPair(eqx.Module):
    frozen: eqx.nn.BatchNorm
    live: eqx.nn.BatchNorm

    def __init__(self):
        self.frozen = eqx.nn.BatchNorm(1, "i", inference=True, mode="ema")
        self.live = eqx.nn.BatchNorm(1, "i", mode="batch")

    def __call__(self, x, state, inference=None):
        first, state = self.frozen(x, state, inference=inference)
        second, state = self.live(x, state, inference=inference)
        return jnp.concatenate([first, second]), state


class NNXPair(nnx.Module):
    def __init__(self):
        self.frozen = nnx.BatchNorm(1, use_running_average=True, rngs=nnx.Rngs(0))
        self.live = nnx.BatchNorm(1, rngs=nnx.Rngs(0))

    def __call__(self, xs, train):
        return jnp.hstack([norm(xs, not train) for norm in (self.frozen, self.live)])


def equinox_pair():
    module, state = eqx.nn.make_with_state(EquinoxPair)()
    return FromEquinox(module, state.set(module.frozen.ema_state_index, (XS[0] - 1, XS[0])))


@pytest.mark.parametrize("build", [equinox_pair, lambda: FromNNX(NNXPair())], ids=["eqx", "nnx"])
def test_a_frozen_part_stays_so_when_the_mode_keyword_is_handed_to_it(build):
    layer = build()
    ys, updated, _ = step(layer)
    assert_close(ys, np.hstack([XS, (XS - XS.mean()) / XS.std()]))
    assert not jax.tree.all(jax.tree.map(np.array_equal, updated.state, layer.state))


def test_an_equinox_module_that_keeps_its_state_back_is_refused():
    class Forgetful(eqx.Module):
        def __call__(self, x, state):
            return x

    with pytest.raises(TypeError, match=r"must return \(output, state\)"):
        jax.eval_shape(FromEquinox(Forgetful(), eqx.nn.State(None)), np.ones(2))


def halve(x):
    return x / 2


def test_plain_functions_in_an_equinox_module_are_pickled():
    mlp = eqx.nn.MLP(1, 1, 2, 1, activation=halve, key=KEY)  # Its last activation is a lambda.
    layer = FromEquinox(mlp)
    restored = pickle.loads(pickle.dumps(layer))
    assert_equal(restored, layer)
    assert restored.unwrap()[0].final_activation is mlp.final_activation


def test_a_new_head_on_a_frozen_model_follows_the_mode_of_the_module_around_it():
    layer = nn.Sequential(jnp.abs).freeze().replace(layers=(nn.Dropout(0.5),))
    module = ToEquinox(layer)
    assert module.unwrap()[0].training and not eqx.nn.inference_mode(module).unwrap()[0].training
    module = ToNNX(layer)
    assert module.unwrap()[0].training
    module.eval()
    assert not module.unwrap()[0].training
