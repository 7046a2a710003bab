"""MultiHeadAttention equals Flax's, and decoding with a cache equals causal attention."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from helpers import assert_close, assert_equal, normal
from nn_helpers import KEY, build, padded, with_gradients

import jaxcau
from jaxcau import nn

XS = normal(0, 3, 5, 4)
CAUSAL = np.tri(5, dtype=bool)[None, None]


def attention(**options):
    return build(nn.MultiHeadAttention, 4, 2, key=KEY, **options)


def flax_attention(layer, xs, contexts=None, mask=None):
    params = {
        name: {
            "kernel": part.weight.reshape(len(part.weight), 2, -1),
            "bias": part.bias.reshape(2, -1),
        }
        for name, part in {"query": layer.query, "key": layer.key, "value": layer.value}.items()
    }
    params["out"] = {"kernel": layer.output.weight.reshape(2, -1, 4), "bias": layer.output.bias}
    module = linen.MultiHeadDotProductAttention(2, qkv_features=len(layer.output.weight))
    return module.apply({"params": params}, xs, contexts, mask=mask)


def for_batch(layer, size):
    return jaxcau.map_carry(lambda c: jnp.broadcast_to(c, (size, *c.shape)), layer)


def step(layer, xs, masks=None):
    axes = jaxcau.axes(layer)
    call = lambda layer, x, mask: layer.call_and_update(x, mask=mask)
    return jax.vmap(call, (axes, 0, 0), (0, axes))(layer, xs, masks)


def decode(layer, xs):
    layer, ys = jax.lax.scan(lambda m, x: step(m, x)[::-1], layer, xs.swapaxes(0, 1))
    return ys.swapaxes(0, 1), layer


@pytest.mark.parametrize("causal", [False, True])
def test_self_attention(causal):
    layer, mask = attention(causal=causal), CAUSAL if causal else None
    assert_close(
        with_gradients(lambda m, xs: jax.vmap(m)(xs), layer, XS),
        with_gradients(lambda m, xs: flax_attention(m, xs, mask=mask), layer, XS),
    )


@pytest.mark.parametrize("heads", [(), (2,)])
def test_cross_attention_with_masks_and_nan_padding(heads):
    layer, context = attention(context_features=3, head_features=5), normal(1, 6, 3)
    is_real, allowed = np.arange(6) < 4, np.array(normal(2, *heads, 5, 6)) > 0
    allowed[..., 0] = True
    ours = lambda m, c: m(XS[0], c, context_mask=is_real, attention_mask=allowed)
    mask = (allowed & is_real).reshape(1, -1, 5, 6)
    theirs = lambda m, c: flax_attention(m, XS[:1], c[None], mask)[0]
    assert_close(
        with_gradients(ours, layer, padded(context, is_real)),
        with_gradients(theirs, layer, context),
    )


def test_padding_is_invisible():
    layer, mask = attention(), np.arange(5) < 3
    assert_close(
        with_gradients(lambda m, x: m(x, mask=mask)[:3], layer, padded(XS[0], mask)),
        with_gradients(lambda m, x: flax_attention(m, x[None, :3])[0], layer, XS[0]),
    )


def test_a_query_with_nowhere_to_look_gets_the_bias():
    layer = attention()
    y, grads = with_gradients(lambda x: layer(x, mask=np.zeros(5, bool)), XS[0])
    assert_close((y, grads), (np.tile(layer.output.bias, (5, 1)), (np.zeros((5, 4)),)))


def test_a_prompt_and_then_single_steps_equal_causal_attention():
    def ours(layer, xs):
        first, layer = step(for_batch(layer.with_cache(7), 3), xs[:, :2])
        return jnp.concatenate([first, decode(layer, xs[:, 2:])[0]], axis=1)

    layer = attention(causal=True)
    assert_close(
        with_gradients(ours, layer, XS),
        with_gradients(lambda m, xs: flax_attention(m, xs, mask=CAUSAL), layer, XS),
    )


def test_padded_prompts_take_no_room_in_the_cache():
    layer = attention(causal=True, cache_size=4)
    masks = np.array([[1, 1, 1, 0, 1], [0, 0, 0, 1, 1], [0, 1, 0, 1, 1]], bool)

    @jax.jit
    def ours(xs):
        _, prompted = step(for_batch(layer, 3), xs[:, :4], masks[:, :4])
        return step(prompted, xs[:, 4])

    ys, after = ours(padded(XS, masks))
    assert_close(ys, jax.jit(flax_attention)(layer, XS, mask=masks[:, None, None])[:, 4])
    assert_equal(after.cache_length, masks.sum(1))


@pytest.mark.parametrize("run", [step, decode])
def test_tokens_that_overflow_the_cache_give_nan(run):
    layer = attention(causal=True, cache_size=3)
    ys = np.asarray(jax.jit(lambda: run(for_batch(layer, 3), XS)[0])())
    assert_close(ys[:, :3], jax.jit(flax_attention)(layer, XS, mask=CAUSAL)[:, :3])
    assert np.isnan(ys[:, 3:]).all()


def test_zeroing_the_carries_empties_the_cache():
    @jax.jit
    def twice(layer):
        first, layer = layer.call_and_update(XS[0])
        return first, jaxcau.map_carry(jnp.zeros_like, layer).call(XS[0])

    assert_close(*twice(attention(causal=True, cache_size=5)))


def test_the_cache_is_not_a_parameter():
    layer = attention(causal=True)
    assert_equal(*(jax.tree.leaves(jaxcau.split(m)[0]) for m in (layer.with_cache(3), layer)))
    assert_equal(layer.with_cache(3).with_cache(None), layer)


def test_dropout_differs_between_examples_and_is_unbiased():
    layer, xs = attention(dropout=0.25), np.tile(XS[0], (4000, 1, 1))
    ys = np.asarray(jax.jit(jax.vmap(lambda x: layer(x, rng=jax.random.key(0))))(xs))
    expected = jax.jit(flax_attention)(layer, xs[:1])[0]
    assert not np.allclose(ys[0], ys[1])
    assert_close(ys.mean(0), expected, atol=5 * ys.std(0).max() / np.sqrt(len(ys)))
    assert_close(jax.jit(layer.eval())(XS[0]), expected)


X, FLAGS = np.ones((5, 4), np.float32), np.ones((5, 5), bool)
cached = lambda: attention(causal=True, cache_size=5)


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda: nn.MultiHeadAttention(4, 3, key=KEY), ValueError, "num_heads=3 does not divide"),
        (lambda: attention(cache_size=3), ValueError, "needs causal=True to have a cache"),
        (lambda: attention(causal=True, cache_size=0), ValueError, "cache_size .* positive"),
        (lambda: attention()(XS), ValueError, r"one sequence of shape \(tokens, 4\)"),
        (lambda: attention()(X[0]), ValueError, r"one sequence of shape \(tokens, 4\)"),
        (lambda: attention()(X, mask=FLAGS), ValueError, "Use attention_mask for pairs"),
        (lambda: attention()(X, attention_mask=FLAGS[0]), ValueError, r"shape \(5, 5\) or"),
        (lambda: attention()(X, attention_mask=FLAGS * 1.0), TypeError, "must be boolean"),
        (lambda: attention()(X, context_mask=FLAGS[0]), TypeError, "without context"),
        (lambda: cached().call(X, X), TypeError, "causal, so it takes no context"),
        (lambda: cached().call(X, attention_mask=FLAGS), TypeError, "while it has a cache"),
        (lambda: for_batch(cached(), 3).call(X), ValueError, r"in_axes=jaxcau.axes\(layer\)"),
    ],
)
def test_bad_input(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt()
