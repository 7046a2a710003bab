"""Each mistake gets an error that names the layer and the cause, and leaves nothing behind."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_close, normal

import jaxcau
from jaxcau import nn
from layers.small_layers import Center, Noise, centered, over_batch

XS, KEY = normal(0, 3, 2), jax.random.key(0)


class Faulty(jaxcau.Layer):
    """A layer whose hook is `hook(self, x)`."""

    hook: object
    mean: jax.Array = jaxcau.state(default_factory=lambda: jnp.zeros(2))
    size: int = 1

    def _call_and_update(self, x):
        return self.hook(self, x)


class FaultyBatched(jaxcau.Layer):
    hook: object
    mean: jax.Array = jaxcau.state(default_factory=lambda: jnp.zeros(2))

    def _call_and_update_batched(self, xs):
        return self.hook(self, xs)


class Hookless(jaxcau.Layer):
    pass


def updating(**fields):
    return Faulty(lambda layer, x: (x, layer.replace(**fields)))


def assign(layer, x):
    layer.mean = x


FAILING_LAYERS = {
    "Linear_features": (nn.Linear(3, 1, key=KEY), ValueError, r"Linear expects 3 features.*\(2,\)"),
    "BatchNorm_features": (nn.BatchNorm(1), ValueError, r"BatchNorm expects 1 features.*\(2,\)"),
    "Conv_rank": (nn.Conv(2, 1, 3, key=KEY), ValueError, "Conv takes one example with 2 spatial"),
    "MaxPool_rank": (nn.MaxPool(2), ValueError, "MaxPool takes spatial axes"),
    "no_rng": (nn.Sequential(nn.Dropout(0.5)), ValueError, "Dropout needs a key.*rng=.*eval"),
    "required_rng": (Noise(), TypeError, "Noise was called wrongly.*rng"),
    "no_hook": (Hookless(), NotImplementedError, "define _call_and_update"),
    "output_alone": (Faulty(lambda _, x: x), TypeError, r"Faulty.*must return \(output, layer\)"),
    "swapped": (Faulty(lambda s, x: (s, x)), TypeError, r"but returned \(Faulty, "),
    "other_layer": (Faulty(lambda _, x: (x, Noise())), TypeError, "with a Faulty as the layer"),
    "shape": (updating(mean=jnp.zeros(3)), ValueError, r"Faulty\.mean from .*\[2\] to .*\[3\]"),
    "dtype": (updating(mean=jnp.zeros(2, int)), ValueError, r"Faulty\.mean from float32.* to int"),
    "none": (updating(mean=None), ValueError, r"structure of Faulty\.mean"),
    "static": (updating(size=2), ValueError, r"structure of Faulty\.size"),
    "mode": (Faulty(lambda s, x: (x, s.eval())), ValueError, r"Faulty \(its mode\)"),
    "unknown_field": (updating(maen=0), TypeError, "Faulty has no field 'maen'. It has: hook"),
    "assignment": (Faulty(assign), dataclasses.FrozenInstanceError, r"Faulty\.mean.*replace"),
    "batched_size_one": (
        FaultyBatched(lambda s, xs: (xs[:1], s)),
        ValueError,
        r"FaultyBatched\._call_and_update_batched returned float32\[1, 2\] for a batch size of 3",
    ),
    "batched_no_axis": (
        FaultyBatched(lambda s, xs: (xs.sum(0), s)),
        ValueError,
        r"FaultyBatched\._call_and_update_batched returned shape \(2,\) for a batch",
    ),
    "batched_state": (
        FaultyBatched(lambda s, xs: (xs, s.replace(mean=xs))),
        ValueError,
        r"changed FaultyBatched\.mean from",
    ),
    "batched_output_alone": (FaultyBatched(lambda _, xs: xs), TypeError, "must return"),
    "batched_late_update": (
        FaultyBatched(lambda s, xs: (xs, s.replace(mean=xs[2]) if len(xs) > 2 else s)),
        ValueError,
        r"updates the field \.mean at some batch sizes only",
    ),
}


@pytest.mark.parametrize("name", FAILING_LAYERS)
def test_a_failed_call_says_why_and_the_next_one_works(name):
    layer, error, message = FAILING_LAYERS[name]
    for run in over_batch, over_batch, jax.jit(over_batch):
        with pytest.raises(error, match=message):
            run(layer, XS)
    assert_close(over_batch(Center(1.0, jnp.zeros(2)), XS)[0], centered(XS))


class Undeclared(jaxcau.Layer):
    def __init__(self):
        self.weight = XS


class Unassigned(jaxcau.Layer):
    weight: jax.Array

    def __init__(self):
        pass


class Configured(jaxcau.Layer):
    setting: object = jaxcau.static()


def subclass_with_field(name):
    return type("Clash", (jaxcau.Layer,), {"__annotations__": {name: bool}})


NORM = nn.BatchNorm(2)
MISTAKES = [
    (lambda: NORM.call(XS, maks=True), TypeError, r"BatchNorm.*'maks'.*takes \(x, mask\)"),
    (lambda: NORM.call(), TypeError, "BatchNorm was called wrongly.*'x'"),
    (lambda: nn.Sequential(NORM).call(XS, maks=True), TypeError, "Sequential.*keyword 'maks'"),
    (lambda: NORM.call(XS, mask=jnp.ones(3)), TypeError, "mask of BatchNorm must be boolean"),
    (lambda: NORM.call(XS, mask=jnp.ones(2, bool)), ValueError, r"mask of BatchNorm.*\(2,\)"),
    (lambda: NORM.call(XS, rng=0), TypeError, "rng of BatchNorm must be one key"),
    (lambda: NORM.call(XS, rng=KEY[None]), TypeError, "must be one key.*vmap"),
    (lambda: NORM.call([1.0, 2.0]), TypeError, "BatchNorm takes an array.*list"),
    (lambda: nn.Dropout(0.5).call((XS, XS), rng=KEY), TypeError, "Dropout takes an array.*tuple"),
    (lambda: setattr(NORM, "mean", 0), AttributeError, r"BatchNorm\.mean: a layer is immutable"),
    (lambda: delattr(NORM, "mean"), AttributeError, r"BatchNorm\.mean: a layer is immutable"),
    (Undeclared, TypeError, "Undeclared.__init__ assigned 'weight', which is not a field"),
    (Unassigned, TypeError, "Unassigned.__init__ did not assign the field 'weight'"),
    (lambda: Configured(XS), TypeError, r"Configured\.setting is static, so it must be hashable"),
    (lambda: subclass_with_field("training"), TypeError, "Clash cannot have a field named"),
    (lambda: jaxcau.set_training(NORM, jnp.bool(True)), TypeError, "takes a Python bool"),
    (lambda: jaxcau.merge(NORM, Center(1.0)), ValueError, "merge must come from the same model"),
    (lambda: nn.Linear(0, 1, key=KEY), ValueError, "in_features of Linear must be a positive"),
    (lambda: nn.BatchNorm(2, momentum=2), ValueError, "momentum of BatchNorm must be a number"),
    (lambda: nn.BatchNorm(2, eps=-1.0), ValueError, "eps of BatchNorm must be"),
    (lambda: nn.Dropout(1.5), ValueError, "rate of Dropout must be a number from 0 to 1"),
    (lambda: nn.Conv(3, 4, 1, groups=2, key=KEY), ValueError, "groups=2 does not divide"),
    (lambda: nn.Conv(1, 1, 1, ndim=4, key=KEY), ValueError, "1, 2 or 3 spatial axes"),
    (lambda: nn.Conv(1, 1, 1, padding="FULL", key=KEY), ValueError, "padding of Conv must be"),
    (lambda: nn.Conv(1, 1, 1, padding=0.5, key=KEY), ValueError, "padding of Conv must be"),
    (lambda: nn.Conv(1, 1, (1, 1), stride=(1,), key=KEY), ValueError, "stride of Conv needs one"),
    (lambda: nn.MaxPool(0), ValueError, "window of MaxPool must be a positive"),
    (lambda: nn.Sequential([NORM]), TypeError, r"unpack a list: Sequential\(\*layers\)"),
    (lambda: nn.Sequential(nn.GlobalAvgPool), TypeError, "Build each layer first"),
]


@pytest.mark.parametrize(("mistake", "error", "message"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_a_mistake_is_named(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


def test_state_that_came_out_of_vmap_with_a_batch_axis():
    xs = jnp.ones((5, 3))
    _, layer = jax.vmap(jaxcau.nn.BatchNorm(3).call_and_update)(xs)
    with pytest.raises(ValueError, match=r"BatchNorm has shape \(5, 3\).*out_axes=None"):
        jax.vmap(layer.call)(xs)
