"""`check_layer` raises no false alarm: on the ready layers, or on unusual inputs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_equal, normal

import jaxcau
from jaxcau import nn
from jaxcau.testing import CHECKS, LayerCheckError, check_layer

KEY, MASK = jax.random.key(0), np.array([True, True, False])
ALL_PASSED = dict.fromkeys(CHECKS, "passed") | {"hooks": "not applicable"}


def images():
    return nn.Sequential(
        nn.Conv(1, 2, (2,), key=KEY),
        nn.BatchNorm(2),
        jax.nn.relu,
        nn.MaxPool((2,)),
        nn.AvgPool((2,)),
        nn.ConvTranspose(2, 2, (2,), stride=2, key=KEY),
        nn.SumPool((2,)),
        nn.GroupNorm(2, groups=1),
        nn.GlobalAvgPool(),
        nn.Linear(2, 2, key=KEY),
    )


def tokens():
    attention = nn.MultiHeadAttention(4, 2, causal=True, cache_size=3, key=KEY)
    return nn.Sequential(nn.Embedding(5, 4, key=KEY), attention, nn.LayerNorm(4))


def cells():
    return nn.Sequential(nn.GRUCell(2, 2, key=KEY), nn.Dropout(0.5), nn.LSTMCell(2, 2, key=KEY))


def with_stopped_gradients():
    spectral = nn.SpectralNorm(nn.Linear(2, 2, key=KEY), key=KEY)
    return nn.Sequential(nn.RunningNorm(2), spectral, nn.VectorQuantizer(3, 2, key=KEY))


def built(make):
    """With values that NumPy draws, which compiles nothing."""
    random = np.random.default_rng(0)
    params, rest = jaxcau.split(jax.eval_shape(make))
    params = jax.tree.map(lambda x: random.normal(size=x.shape).astype(x.dtype), params)
    rest = jax.tree.map(lambda x: random.uniform(size=x.shape).astype(x.dtype), rest)
    return jaxcau.merge(params, rest)


@pytest.mark.parametrize(
    ("make", "example", "keywords"),
    [
        (images, np.zeros((8, 1)), {}),
        (tokens, np.array([0, 4, 2]), {"mask": MASK}),
        (cells, np.ones(2), {"rng": jax.random.PRNGKey(1)}),
    ],
)
@pytest.mark.slow
def test_ready_layers(make, example, keywords):
    assert check_layer(built(make), example, **keywords) == ALL_PASSED


@pytest.mark.slow
def test_ready_layers_that_stop_gradients_fail_only_finite_differences():
    padded = np.where(MASK[:, None], normal(0, 3, 2), np.nan)
    with pytest.raises(LayerCheckError) as caught:
        check_layer(built(with_stopped_gradients), padded, mask=MASK)
    assert list(caught.value.failures) == ["finite_differences"]


def test_every_ready_layer_is_among_those():
    printed = repr(jax.eval_shape(lambda: [images(), tokens(), cells(), with_stopped_gradients()]))
    assert [name for name in nn.__all__ if f"{name}(" not in printed] == []


class Unusual(jaxcau.Layer):
    phase: jax.Array
    gain: float = 2.0

    def _call_and_update(self, x, temperature, *, args):
        y = self.gain * self.phase * (x["z"] - jaxcau.batch_mean(x["z"])) / temperature
        logits = jnp.where(jnp.arange(2) > 0, jnp.abs(y), -jnp.inf)
        return {"y": -y if args["negate"] else y, "logits": logits, "best": logits.argmax()}, self


def test_complex_values_pytrees_python_scalars_and_infinite_outputs():
    z = np.array([1 + 2j, 3j], np.complex64)
    outcomes = check_layer(Unusual(z), {"z": z}, 0.5, args={"negate": True})
    assert outcomes == ALL_PASSED | {"child_updates": "not applicable"}


class Cumulative(jaxcau.Layer):
    scale: jax.Array

    def _call_and_update_batched(self, xs):
        return jnp.cumsum(self.scale * xs, 0), self


def test_a_batched_hook_in_bfloat16():
    ones = np.ones(2, jnp.bfloat16)
    outcomes = check_layer(Cumulative(ones), ones, skip=["nested"])
    assert outcomes == dict.fromkeys(CHECKS, "passed") | {
        "child_updates": "not applicable",
        "nested": "skipped",
    }


def test_a_given_batch_is_used_as_it_is():
    class Log(jaxcau.Layer):
        def _call_and_update(self, x):
            return jnp.log(x), self

    xs = np.array([1.0, 2.0, -3.0, 4.0], np.float32)
    with pytest.raises(LayerCheckError, match=r"output at \[2\] is NaN") as caught:
        check_layer(Log(), xs, batched=True)
    assert_equal(caught.value.inputs, {"args[0]": xs})


def test_a_bias_that_starts_on_a_kink():
    class Gate(jaxcau.Layer):
        bias: jax.Array

        def _call_and_update(self, x):
            return x + jax.nn.relu(self.bias), self

    assert check_layer(Gate(jnp.zeros(3)), jnp.ones(3))["finite_differences"] == "passed"
