"""SpectralNorm against Flax's, and against the singular values from NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from helpers import assert_close, assert_equal, normal
from nn_helpers import KEY, build, padded, run_batch, with_gradients

import jaxcau
from jaxcau import nn

XS = normal(0, 4, 5, 3)
linear = lambda: build(nn.Linear, 3, 4, key=KEY)


def wrap(layer, **options):
    """With `u` far from converged, so that the number of steps shows."""
    wrapped = jax.eval_shape(lambda: nn.SpectralNorm(layer, key=KEY, **options))
    return wrapped.replace(layer=layer, u=normal(1, *wrapped.u.shape))


@pytest.mark.parametrize(
    ("inner", "module", "steps"),
    [
        (linear, linen.Dense(4), 1),
        (lambda: build(nn.Conv, 3, 4, (2,), key=KEY), linen.Conv(4, (2,)), 3),
    ],
)
def test_values_state_and_gradients(inner, module, steps):
    layer = wrap(inner(), steps=steps)

    def ours(inner, xs):
        ys, updated = run_batch(layer.replace(layer=inner), xs)
        return ys, updated.u

    def theirs(inner, xs):
        name = "layer_instance/kernel"
        variables = {
            "params": {"layer_instance": {"kernel": inner.weight, "bias": inner.bias}},
            "batch_stats": {f"{name}/u": layer.u[None], f"{name}/sigma": jnp.ones(())},
        }
        ys, state = linen.SpectralNorm(module, n_steps=steps).apply(
            variables, xs, update_stats=True, mutable="batch_stats"
        )
        return ys, state["batch_stats"][f"{name}/u"][0]

    assert_close(with_gradients(ours, layer.layer, XS), with_gradients(theirs, layer.layer, XS))


@pytest.mark.parametrize("imaginary", [0, 1j])
def test_a_new_layer_already_has_norm_one(imaginary):
    weight = np.asarray(normal(0, 3, 4)) + imaginary * np.asarray(normal(1, 3, 4))
    inner = linear().replace(weight=weight, bias=None)
    scaled = jax.jit(lambda: nn.SpectralNorm(inner, key=KEY).eval()(jnp.eye(3)))()
    assert_close(scaled, weight / np.linalg.norm(weight, 2))


def test_only_training_changes_u_and_nothing_changes_the_weight():
    layer = wrap(linear())
    assert layer.update(XS).layer.weight is layer.layer.weight
    assert layer.eval().update(XS).u is layer.u


def test_a_zero_weight_does_not_erase_u():
    layer = wrap(linear().replace(weight=np.zeros((3, 4), np.float32)))
    ys, updated = run_batch(layer, XS)
    assert_close(ys, np.broadcast_to(layer.layer.bias, ys.shape))
    assert_equal(updated.u, layer.u)


class Noisy(jaxcau.Layer):
    kernel: jax.Array
    seen: jax.Array = jaxcau.state(default=0)

    def _call_and_update(self, x, *, mask, rng):
        seen = self.seen + jaxcau.batch_sum(mask)
        return jax.random.key_data(rng), self.replace(seen=seen)


def test_the_wrapped_layer_gets_its_keywords_and_keeps_its_state():
    layer, mask = wrap(Noisy(normal(0, 3, 4)), field="kernel"), np.array([1, 0, 1, 1], bool)
    key = jax.random.key(0)
    call = jax.vmap(
        lambda x, mask: layer.call_and_update(x, mask=mask, rng=key), out_axes=(0, None)
    )
    keys, updated = jax.jit(call)(XS, mask)
    assert updated.layer.seen == 3
    assert_equal(keys[2], jax.random.key_data(jax.random.fold_in(key, 2)))


def test_a_mask_for_another_layer_of_a_sequential_passes_by():
    layer, mask = wrap(linear()), np.array([1, 0, 1, 1], bool)
    _, model = run_batch(nn.Sequential(layer, nn.BatchNorm(4)), padded(XS, mask), mask=mask)
    ys = np.asarray(run_batch(layer, XS)[0])
    assert_close(model[1].mean, 0.1 * ys[mask].mean((0, 1)))


def test_bad_input():
    with pytest.raises(TypeError, match="SpectralNorm wraps a Layer"):
        nn.SpectralNorm(jnp.tanh, key=KEY)
    for field in "bias", "kernel":
        with pytest.raises(ValueError, match=f"Linear has none named '{field}'"):
            nn.SpectralNorm(linear(), key=KEY, field=field)
