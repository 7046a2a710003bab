"""The `*_init` arguments are called as Flax calls them, and change nothing when left out."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from helpers import assert_close, assert_equal
from jax.nn import initializers
from nn_helpers import KEY

from jaxcau import nn


def ramp(start):
    """Depends on the shape that it is asked for, as a fan does, but not on the key."""
    return lambda key, shape, dtype: (start + np.indices(shape).sum(0) / shape[-1]).astype(dtype)


A, B, C = ramp(1), ramp(3), ramp(5)
OURS, THEIRS = {"weight_init": A, "bias_init": B}, {"kernel_init": A, "bias_init": B}
NORM = {"scale_init": A, "bias_init": B}
X = np.ones((4, 2), np.float32)


def parameters(module, *args):
    return jax.jit(module.init)(KEY, *args)["params"]


@pytest.mark.parametrize(
    ("make", "module"),
    [
        (lambda: nn.Linear(2, 3, key=KEY, **OURS), linen.Dense(3, **THEIRS)),
        (lambda: nn.Conv(2, 3, (2,), key=KEY, **OURS), linen.Conv(3, 2, **THEIRS)),
        (
            lambda: nn.ConvTranspose(2, 3, (2,), key=KEY, **OURS),
            linen.ConvTranspose(3, 2, **THEIRS),
        ),
        (lambda: nn.BatchNorm(2, **NORM), linen.BatchNorm(True, **NORM)),
        (lambda: nn.LayerNorm(2, **NORM), linen.LayerNorm(**NORM)),
        (lambda: nn.GroupNorm(2, groups=1, **NORM), linen.GroupNorm(1, **NORM)),
    ],
)
def test_a_weight_and_a_bias(make, module):
    expected = parameters(module, X)
    weight = expected.get("kernel", expected.get("scale"))
    assert_close(jax.tree.leaves(jax.jit(make)())[:2], [weight, expected["bias"]])


def test_tables():
    expected = parameters(linen.Embed(4, 2, embedding_init=A), np.arange(2))["embedding"]
    assert_close(nn.Embedding(4, 2, key=KEY, weight_init=A).weight, expected)
    assert_close(nn.VectorQuantizer(4, 2, key=KEY, codes_init=A).codes, expected)


def test_attention():
    layer = jax.jit(lambda: nn.MultiHeadAttention(2, 2, head_features=3, key=KEY, **OURS))()
    expected = parameters(linen.MultiHeadAttention(2, qkv_features=6, **THEIRS), X)
    for name in "query", "key", "value", "output":
        own, theirs = getattr(layer, name), expected[name.removesuffix("put")]
        assert_close(own.weight, np.reshape(theirs["kernel"], own.weight.shape))
        assert_close(own.bias, np.ravel(theirs["bias"]))


@pytest.mark.parametrize(("name", "gates"), [("GRUCell", "rzn"), ("LSTMCell", "ifgo")])
def test_a_cell_draws_each_gate_by_itself(name, gates):
    inits = {"input_weight_init": A, "hidden_weight_init": C, "bias_init": B}
    cell = jax.jit(lambda: getattr(nn, name)(2, 3, key=KEY, **inits))()
    module, hidden = getattr(linen, name)(3, recurrent_kernel_init=C, **THEIRS), np.ones(3)
    expected = parameters(module, hidden if name == "GRUCell" else (hidden, hidden), X[0])

    def joined(side, what):
        return np.concatenate([expected[side + gate][what] for gate in gates], -1)

    assert_close(cell.input_weight, joined("i", "kernel"))
    assert_close(cell.hidden_weight, joined("h", "kernel"))
    assert_close(cell.bias, joined("i" if name == "GRUCell" else "h", "bias"))
    if name == "GRUCell":
        assert_close(cell.hidden_bias, expected["hn"]["bias"])


def test_no_two_draws_share_a_key():
    def bits(key, shape, dtype):
        return jnp.full(shape, jax.random.key_data(key)[-1] % 2**24, dtype)

    @jax.jit
    def make(key):
        return (
            nn.GRUCell(
                1, 1, key=key, input_weight_init=bits, hidden_weight_init=bits, bias_init=bits
            ),
            nn.Linear(1, 1, key=key, weight_init=bits, bias_init=bits),
            nn.LayerNorm(1, key=key, scale_init=bits, bias_init=bits),
        )

    for layer in make(jax.random.key(0)):
        values = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(layer)])
        assert len(set(values)) == len(values)


def test_the_defaults_and_an_initialiser_of_jax():
    @jax.jit
    def draw(key):
        ours = (
            nn.Linear(2, 3, key=key, bias_init=initializers.ones).weight,
            nn.Linear(2, 3, key=key, weight_init=initializers.uniform()).weight,
            nn.Embedding(2, 4, key=key).weight,
            nn.VectorQuantizer(2, 4, key=key).codes,
        )
        table = jax.random.normal(key, (2, 4))
        weights = [
            init()(key, (2, 3)) for init in (initializers.lecun_normal, initializers.uniform)
        ]
        return ours, (*weights, table / 2, table)

    assert_equal(*draw(KEY))


@pytest.mark.parametrize(
    ("init", "error", "message"),
    [
        ("he", TypeError, "weight_init of Linear failed: .* not callable. Pass a function"),
        (initializers.he_normal, TypeError, r"returned a function, not an array.*he_normal\(\)"),
        (lambda *_: np.ones(3), ValueError, r"must return the shape \(2, 3\), but returned \(3,\)"),
    ],
)
def test_a_bad_initialiser(init, error, message):
    with pytest.raises(error, match=message):
        nn.Linear(2, 3, key=KEY, weight_init=init)


def test_a_random_scale_needs_a_key():
    with pytest.raises(TypeError, match=r"(?s)scale_init of LayerNorm failed.*give the layer key="):
        nn.LayerNorm(2, scale_init=initializers.normal())
