"""Optimisers, checkpoints, copies and printing work on layers."""

import copy
import pickle
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, assert_equal, normal

import jaxcau
from jaxcau import nn

KEY, XS = jax.random.key(0), normal(0, 5, 3)


def build():
    return nn.Sequential(nn.Linear(3, 4, key=KEY), nn.BatchNorm(4), jax.nn.relu, nn.Dropout(0.5))


@pytest.fixture(scope="module")
def model():
    """Every leaf is 2, unlike those of a new model."""
    return jax.tree.map(lambda leaf: jnp.full_like(leaf, 2), build())


def values(tree):
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path): round(float(np.mean(leaf)), 4) for path, leaf in leaves}


def after_one_step(model, optimizer):
    """Weight, bias, scale, bias, mean and variance, after a step with a gradient of one."""

    def step(model):
        params, rest = jaxcau.split(model)
        grads = jax.tree.map(jnp.ones_like, params)
        updates, _ = optimizer.update(grads, optimizer.init(params), params)
        return jaxcau.merge(optax.apply_updates(params, updates), rest)

    return list(values(jax.jit(step)(model)).values())


def matrices(params):
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)


def test_weight_decay_follows_its_mask_and_spares_state(model):
    assert after_one_step(model, optax.adamw(0.1, weight_decay=1.0)) == [1.7] * 4 + [2, 2]
    masked = optax.adamw(0.1, weight_decay=1.0, mask=matrices)
    assert after_one_step(model, masked) == [1.7, 1.9, 1.9, 1.9, 2, 2]


def test_freezing(model):
    frozen = model.replace(layers=(model[0].freeze(), *model.layers[1:]))
    assert after_one_step(frozen, optax.adamw(0.1, weight_decay=1.0)) == [2, 2, 1.7, 1.7, 2, 2]
    optimizer = optax.selective_transform(optax.sgd(0.5), freeze_mask=matrices(split(model)))
    assert after_one_step(model, optimizer) == [2, 1.5, 1.5, 1.5, 2, 2]


def split(model):
    return jaxcau.split(model)[0]


def test_multi_transform(model):
    labels = lambda params: jax.tree.map(lambda x: "fast" if x.ndim > 1 else "slow", params)
    optimizer = optax.multi_transform({"fast": optax.sgd(1.0), "slow": optax.adam(0.1)}, labels)
    assert after_one_step(model, optimizer) == [1, 1.9, 1.9, 1.9, 2, 2]


def test_equinox_partition_and_serialisation(model, tmp_path):
    weights, others = eqx.partition(model, lambda leaf: leaf.ndim > 1)
    assert weights[0].bias is None and others[0].weight is None
    assert_equal(eqx.combine(weights, others), model)
    eqx.tree_serialise_leaves(tmp_path / "model.eqx", model)
    assert_equal(eqx.tree_deserialise_leaves(tmp_path / "model.eqx", build()), model)


def test_orbax(model, tmp_path):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*SingleDeviceSharding", DeprecationWarning, "orbax")
        import orbax.checkpoint

    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", model)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "model", build().eval())
    assert_equal(restored, model.eval())


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))]
)
def test_copies_keep_values_modes_and_behaviour(clone):
    model = nn.Sequential(nn.Linear(3, 4, key=KEY).freeze(), nn.BatchNorm(4).eval(), jnp.tanh)
    cloned = clone(model)
    assert_equal(cloned, model)
    assert cloned[0].is_frozen and not cloned[1].training
    expected = np.tanh(np.asarray(XS) @ np.asarray(model[0].weight) / np.sqrt(1 + 1e-5))
    assert_close(jax.jit(jax.vmap(cloned))(XS), expected)


def test_leaf_paths_stay_as_checkpoints_have_them():
    conv = nn.Conv(3, 3, (1, 1), key=KEY)
    assert list(values(nn.Sequential(conv, *build()))) == [
        ".layers[0].weight",
        ".layers[0].bias",
        ".layers[1].weight",
        ".layers[1].bias",
        ".layers[2].scale",
        ".layers[2].bias",
        ".layers[2].mean",
        ".layers[2].var",
    ]


def test_a_model_prints_one_line_for_each_layer(model):
    assert repr(model).splitlines() == [
        "Sequential(",
        "  Linear(weight=f32[3,4], bias=f32[4]),",
        "  BatchNorm(scale=f32[4], bias=f32[4], mean=state f32[4], var=state f32[4]),",
        "  relu,",
        "  Dropout(rate=0.5),",
        ")  # 24 trainable parameters",
    ]


def test_printing_shows_what_is_not_the_default():
    norm = nn.BatchNorm(1, momentum=0.5, use_bias=False, dtype=jnp.bfloat16)
    assert repr(norm.eval()) == (
        "BatchNorm[eval](scale=bf16[1], mean=state f32[1], var=state f32[1], momentum=0.5)"
        "  # 1 trainable parameter"
    )
    pair = nn.Sequential(nn.Dropout(0.5), nn.Linear(3, 4, key=KEY, use_bias=False).freeze())
    assert repr(pair.eval()) == (
        "Sequential[eval](Dropout(rate=0.5), Linear[frozen](weight=f32[3,4]))"
        "  # 0 trainable parameters"
    )


def test_long_models_masks_and_tracers_print(model):
    long = repr(nn.Sequential(*[model[0]] * 100))
    assert len(long.splitlines()) == 27 and "... 76 more" in long and "1,600 trainable" in long
    assert "Linear(weight=True, bias=False)" in repr(matrices(model))
    printed = []
    jax.eval_shape(lambda model: printed.append(repr(model)), model)
    assert printed == [repr(model)]
