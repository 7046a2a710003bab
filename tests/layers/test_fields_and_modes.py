"""A layer as a dataclass and a pytree: fields, modes, freezing, split and merge, carry."""

import copy
import dataclasses
import pickle
from typing import ClassVar

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, assert_equal, normal
from jax import lax

import jaxcau
from jaxcau import nn
from layers.small_layers import Center, centered, jitted, over_batch

XS = normal(0, 4)
TWO = jnp.float32(2)


class Mixed(jaxcau.Layer):
    weight: jax.Array
    gain: float = 0.5
    parts: tuple = (3, "name", True, jnp.tanh, None)
    steps: jax.Array = jaxcau.state(default=0)
    rate: float = jaxcau.static(default=0.25)

    def _call_and_update(self, x):
        count, _, flag, function, _ = self.parts
        for _ in range(count if flag else 0):
            x = function(self.weight * x)
        return self.gain * x + self.rate, self.replace(steps=self.steps + 1)


class Cached(jaxcau.Layer):
    cache: jax.Array = jaxcau.carry(default=0.0)
    counter: jax.Array = jaxcau.state(default=0)

    def _call_and_update(self, x):
        cache = jnp.sin(self.cache) + x
        return cache - jaxcau.batch_mean(cache), self.replace(cache=cache, counter=self.counter + 1)


def paths(tree):
    return [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]


# Fields


def test_arrays_and_floats_are_leaves_and_the_rest_is_static():
    layer = Mixed(TWO)
    assert paths(layer) == [".weight", ".gain", ".steps"]
    assert isinstance(layer.steps, jax.Array) and not layer.steps.weak_type
    y, new = jitted(Mixed.call_and_update, layer, 0.1)
    assert_close(y, 0.5 * np.tanh(2 * np.tanh(2 * np.tanh(0.2))) + 0.25)
    assert (new.parts, new.rate, new.steps) == (layer.parts, 0.25, 1)


def test_a_field_may_mix_arrays_and_static_values():
    layer = Mixed(TWO, parts={"size": 3, "table": [XS, "text"]})
    assert paths(layer) == [".weight", ".gain", ".parts['table'][0]", ".steps"]
    doubled = jax.tree.map(lambda leaf: 2 * leaf, layer)
    assert (doubled.parts["size"], doubled.parts["table"][1]) == (3, "text")
    assert_equal(doubled.parts["table"][0], 2 * XS)


@pytest.mark.parametrize("label", [True, 0, "name", object()], ids=lambda x: type(x).__name__)
def test_the_structure_survives_any_leaves(label):
    layer = nn.Sequential(Mixed(TWO), jnp.tanh)
    labels = jax.tree.map(lambda _: label, layer)
    assert jax.tree.structure(labels) == jax.tree.structure(layer)
    assert jax.tree.leaves(labels) == [label] * 3


def test_optax_masks():
    params, _ = jaxcau.split(nn.Linear(2, 2, key=jax.random.key(0)))
    mask = jax.tree.map(lambda _: True, params).replace(bias=False)
    optimizer = optax.masked(optax.scale(3.0), mask)
    ones = jax.tree.map(jnp.ones_like, params)
    updates, _ = optimizer.update(ones, optimizer.init(params))
    assert_equal((updates.weight, updates.bias), (np.full((2, 2), 3), np.ones(2)))


def test_a_tree_of_axes_can_be_edited():
    layer = Center(jnp.array([1.0, 2.0]))
    in_axes = jaxcau.axes(layer).replace(scale=0)
    ys = jitted(jax.vmap(lambda layer: jax.vmap(layer.call)(XS), (in_axes,)), layer)
    assert_close(ys, np.outer([1, 2], centered(XS)))


def test_equinox_partition():
    layer = nn.Sequential(Mixed(TWO), jnp.tanh)
    arrays, rest = equinox.partition(layer, equinox.is_inexact_array)
    assert paths(arrays) == [".layers[0].weight"]
    assert_equal(equinox.combine(arrays, rest), layer)


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_copies_keep_fields_and_modes(clone):
    layer = nn.Sequential(Center(TWO).freeze(), nn.Dropout(0.5)).eval()
    assert_equal(clone(layer), layer)


def test_an_init_of_its_own_and_inheritance():
    class Base(jaxcau.Layer):
        kind: ClassVar[str] = "base"
        total: jax.Array = jaxcau.state(default=0.0)
        weight: jax.Array

        def __init__(self, size):
            self.weight = jnp.ones(size)

    class Derived(Base):
        bias: jax.Array

        def __init__(self, size):
            super().__init__(size)
            self.bias = 2 * self.weight

    layer = Derived(2).replace(weight=XS)
    assert paths(layer) == [".total", ".weight", ".bias"]
    assert_equal((layer.total, layer.weight, layer.bias), (0, XS, np.full(2, 2)))


def test_post_init_and_array_defaults():
    class Defaults(jaxcau.Layer):
        weight: jax.Array = XS
        mean: jax.Array = jaxcau.state(default=XS)
        double: jax.Array = dataclasses.field(init=False)

        def __post_init__(self):
            self.double = 2 * self.weight

    assert_equal(jax.tree.leaves(Defaults()), [XS, XS, 2 * XS])


def test_static_values_that_compare_equal_are_told_apart():
    class Scale(jaxcau.Layer):
        factor: object = jaxcau.static()

        def _call_and_update(self, x):
            return x * self.factor, self

    assert [Scale(factor)(np.int32(1)).dtype for factor in (1, 1.0)] == [jnp.int32, jnp.float32]


# Calls


def test_leaves_that_the_hook_left_alone_are_the_same_objects():
    layer = nn.Sequential(Center(TWO), Center(TWO).eval())
    new = layer.update(1.0)
    pairs = zip(jax.tree.leaves(new), jax.tree.leaves(layer), strict=True)
    assert [a is b for a, b in pairs] == [True, False, True, True]


def test_the_updated_layer_can_be_a_scan_carry():
    step = lambda layer, x: layer.call_and_update(x)[::-1]
    assert lax.scan(step, Mixed(TWO), XS)[0].steps == 4


def test_bools_strings_and_functions_in_arguments_are_static():
    class Choose(jaxcau.Layer):
        def _call_and_update(self, x, function, *, negate, options):
            y = function(-x if negate else x)
            return {"y": y * options["gain"], "unit": options["unit"], "none": None}, self

    for negate, sign in (True, -1), (False, 1):
        result = Choose()(TWO, jnp.sin, negate=negate, options={"gain": 3, "unit": "m"})
        assert (result["unit"], result["none"]) == ("m", None)
        assert_close(result["y"], 3 * np.sin(2 * sign))


def test_every_way_to_jit_a_layer():
    layer = Center(TWO, 1.0).eval()
    assert jax.jit(layer)(3.0) == jax.jit(layer.call_and_update)(3.0)[0] == 4
    assert jitted(lambda layer: layer(3.0), layer) == 4


@pytest.mark.parametrize("layer", [Center(TWO), Cached(), nn.Sequential(Center(TWO))], ids=type)
def test_dropping_an_update_warns(layer):
    for _ in range(2):
        with pytest.warns(jaxcau.DroppedUpdateWarning, match="call_and_update") as caught:
            y = layer(1.0)
        assert caught[0].filename == __file__
    assert y == layer.call(1.0)


def in_cond(call):
    return lambda layer, x: lax.cond(True, call, lambda layer, x: (x, layer), layer, x)


def as_scan_carry(call):
    def once(layer, x):
        return lax.scan(lambda carry, _: (call(*carry)[::-1], None), (layer, x), length=1)[0][::-1]

    return once


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint, in_cond, as_scan_carry])
def test_passing_a_layer_through_a_transformation_is_no_update(wrap):
    class Wrapper(jaxcau.Layer):
        inner: jaxcau.Layer

        def _call_and_update(self, x):
            y, inner = wrap(Center.call_and_update)(self.inner, x)
            return y, self.replace(inner=inner)

    layer = Wrapper(Center(TWO)).eval()
    assert layer(3.0) == 6
    assert layer.update(3.0).inner.scale is layer.inner.scale
    trained = layer.train().update(3.0).inner
    assert trained.scale is layer.inner.scale and trained.mean == 3


def test_a_scan_over_stacked_layers_updates_only_what_changes():
    class Stack(jaxcau.Layer):
        layers: jaxcau.Layer

        def _call_and_update(self, x):
            y, layers = lax.scan(lambda x, layer: layer.call_and_update(x), x, self.layers)
            return y, self.replace(layers=layers)

    stack = Stack(Center(jnp.array([2.0, 3.0]), jnp.zeros(2)))
    assert stack.eval()(1.0) == 6
    new = stack.update(1.0).layers
    assert new.scale is stack.layers.scale and new.mean.tolist() == [1, 0]


def test_leaves_that_change_places_are_updates():
    class Swap(jaxcau.Layer):
        pair: tuple = jaxcau.state()

        def _call_and_update(self, steps):
            pair, _ = lax.scan(lambda pair, _: (pair[::-1], None), self.pair, steps)
            return None, self.replace(pair=pair)

    assert_equal([Swap((1, 2)).update(XS[:n]).pair for n in (1, 2)], [(2, 1), (1, 2)])


def test_no_gradient_flows_into_or_out_of_state():
    layer = Center(TWO, 1.0)
    into = jitted(jax.grad(lambda layer: layer.eval()(3.0)), layer)
    assert (into.scale, into.mean) == (2, 0)
    assert not jitted(jax.grad(lambda xs: over_batch(layer, xs)[1].mean), XS).any()


def test_a_hook_may_close_over_traced_values():
    def loss(gain):
        return jnp.sum(jax.vmap(nn.Sequential(lambda x: gain * x, Center(TWO)).call)(XS) ** 2)

    assert_close(jitted(jax.grad(loss), 3.0), 24 * np.sum(centered(XS) ** 2))


# Modes and freezing


def test_modes_reach_every_layer():
    model = nn.Sequential(nn.Sequential(Center(TWO)), Mixed(TWO, parts={"in": [Center(TWO), 1]}))
    modes = lambda m: {m.training, m[0][0].training, m[1].parts["in"][0].training}
    assert modes(model) == modes(model.eval().train()) == {True}
    assert modes(model.eval()) == modes(jaxcau.set_training({"m": model}, False)["m"]) == {False}
    assert modes(jitted(lambda m: m, model.eval())) == {False}
    assert not Center(TWO).eval().replace(scale=XS).training


def test_a_frozen_layer_stays_in_evaluation_mode_and_is_not_trained():
    model = nn.Sequential(Center(TWO).freeze(), Center(TWO)).train()
    assert (model[0].is_frozen, model[0].training, model[1].training) == (True, False, True)
    assert paths(jaxcau.split(model)[0]) == [".layers[1].scale"]
    _, new = jitted(over_batch, model, XS)
    assert_close((new[0].mean, new[1].mean), (0, 2 * XS.mean()))
    assert_equal(model.unfreeze(), nn.Sequential(Center(TWO), Center(TWO)))


def test_split_takes_the_trainable_inexact_arrays():
    tree = {"layer": Mixed(TWO, parts=(jnp.arange(2), 1j * XS)), "cell": Cached(), "free": XS}
    trained = ["['free']", "['layer'].weight", "['layer'].parts[1]"]
    params, rest = jaxcau.split(tree)
    assert paths(params) == paths(jitted(jaxcau.split, tree)[0]) == trained
    assert_equal(jaxcau.merge(params, rest), tree)


def test_the_structure_of_params_does_not_depend_on_the_mode():
    model = nn.Sequential(Center(TWO), nn.Dropout(0.5))
    params, rest = jaxcau.split(model.eval())
    assert_equal(params, jaxcau.split(model)[0])
    assert_equal(jaxcau.merge(params, rest), model.eval())


# Carry


def test_the_same_axes_serve_every_step():
    layer = jaxcau.map_carry(lambda cache: jnp.broadcast_to(cache, (4,)), Cached())
    axes = jaxcau.axes(layer)
    step = jax.jit(jax.vmap(Cached.call_and_update, (axes, 0), (0, axes)))
    ys, layer = step(step(layer, XS)[1], XS)
    cache = np.sin(XS) + XS
    assert_close((ys, layer.cache, layer.counter), (centered(cache), cache, 2))


def test_a_carry_is_an_input_and_is_differentiated():
    def loss(caches):
        ys, layers = jax.vmap(lambda cache: Cached(cache).call_and_update(1.0))(caches)
        return jnp.sum(ys**2 + layers.cache)

    plain = lambda caches: jnp.sum(centered(jnp.sin(caches)) ** 2 + jnp.sin(caches))
    assert_close(jitted(jax.grad(loss), XS), jitted(jax.grad(plain), XS))


def test_map_carry_over_several_layers():
    old, new = (nn.Sequential(Cached(XS * k, k), Center(TWO * k)) for k in (1, 2))
    mixed = jaxcau.map_carry(jnp.add, old, new.eval())
    assert_close(mixed, nn.Sequential(Cached(3 * XS, 1), Center(TWO)))


@pytest.mark.parametrize("finish", [lambda self: self, lambda self: self.replace(parts=self.parts)])
def test_a_change_in_place_by_a_hook_is_an_update(finish):
    class InPlace(jaxcau.Layer):
        parts: list
        totals: dict = jaxcau.state()

        def _call_and_update(self, x):
            self.totals["x"] += jaxcau.batch_sum(x[0])
            x, self.parts[0] = self.parts[0].call_and_update(x)
            return x, finish(self)

    layer = InPlace([jaxcau.nn.BatchNorm(1), jnp.tanh], {"x": 0.0})
    updated = jax.vmap(layer.update, out_axes=None)(jnp.array([[0.0], [10.0]]))
    assert_close([updated.totals["x"], updated.parts[0].mean[0]], [10, 0.5])
    assert layer.totals["x"] == 0 == layer.parts[0].mean[0]

    layer.parts.append(jnp.sin)
    with pytest.raises(ValueError, match=r"InPlace.parts was changed in place"):
        layer.update(jnp.ones(1))
