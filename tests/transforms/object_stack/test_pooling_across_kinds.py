"""Pooling, shared layers and keys span all the kinds, as if the objects were one batch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, assert_equal, normal
from pooling_cases import CASES, KEY, example_keys, normalise, with_gradients

import jaxcau
from jaxcau import ObjectStack, nn

W, XS = normal(0, 3, 3) / 2, normal(1, 7, 3)
LENGTHS = [2, 5, 2, 1, 5]
SEQUENCES = [normal(seed, length, 3) + seed for seed, length in enumerate(LENGTHS)]


def as_objects(case, chunk_size=None):
    """The rows, in interleaved kinds that differ only in a label."""

    def function(w, xs):
        stack = ObjectStack(*zip("abaabba", xs, strict=True))
        mapped = stack.vmap(
            lambda obj, w: case.example(w, obj[1]),
            None,
            axis_name=case.axis_name,
            chunk_size=chunk_size,
        )
        return mapped(w)

    return function


@pytest.mark.parametrize("name", CASES)
def test_value_and_gradients(name):
    case = CASES[name]
    assert_close(with_gradients(as_objects(case))(W, XS), with_gradients(case.batch)(W, XS))


@pytest.mark.parametrize("name", ["masked moments", "keys", "whole batch"])
def test_in_chunks(name):
    case = CASES[name]
    assert_close(with_gradients(as_objects(case, 2))(W, XS), with_gradients(case.batch)(W, XS))


def test_an_outer_batch_axis_joins():
    case, xs = CASES["keys"], normal(2, 14, 3)
    nested = jax.vmap(as_objects(case), (None, 0), axis_name=jaxcau.BATCH)
    assert_close(jax.jit(nested)(W, xs.reshape(2, 7, 3)).reshape(14, 3), case.batch(W, xs))


@pytest.mark.parametrize("over_tokens", [False, True])
def test_batch_norm_weights_each_token_equally_without_padding(over_tokens):
    def step(tokens, norm):
        call = norm.call_and_update
        if over_tokens:
            call = jax.vmap(call, out_axes=(0, None))
        return call(tokens)

    def loss(stack):
        mapped = stack.map(step, None, (0, None), axis_name=jaxcau.BATCH)
        ys, norm = mapped(nn.BatchNorm(3))
        return ys.vmap(lambda y: jnp.sum(y**3))().sum(), (ys, norm)

    grads, (ys, norm) = jax.jit(jax.grad(loss, has_aux=True))(ObjectStack(*SEQUENCES))
    tokens = jnp.concatenate(SEQUENCES)
    assert_close(jnp.concatenate(ys.objects), normalise(tokens))
    assert_close((norm.mean, norm.var), (0.1 * tokens.mean(0), 0.9 + 0.1 * tokens.var(0)))
    expected = jax.grad(lambda tokens: jnp.sum(normalise(tokens) ** 3))(tokens)
    assert_close(jnp.concatenate(grads.objects), expected)


def test_keys_count_objects_in_their_original_order():
    keys = ObjectStack(*SEQUENCES).vmap(lambda tokens: jaxcau.example_key(KEY, tokens))()
    assert_equal(keys, example_keys(KEY, 5))


def test_ragged_tokens_are_numbered_and_gathered_in_order():
    def per_token(token):
        return jaxcau.batch_index(token), jaxcau.whole_batch(jnp.cumsum)(token[0])

    mapped = ObjectStack(*SEQUENCES).map(jax.vmap(per_token), axis_name=jaxcau.BATCH)
    indices, sums = map(jnp.concatenate, zip(*mapped(), strict=True))
    assert_equal(indices, np.arange(sum(LENGTHS)))
    assert_close(sums, np.cumsum(np.concatenate(SEQUENCES)[:, 0]))


def test_independent_objects_are_kept_apart():
    ys = ObjectStack(*SEQUENCES[:3]).map(nn.BatchNorm(3).call, axis_name=jaxcau.INDEPENDENT)()
    assert_close(list(ys), list(map(normalise, SEQUENCES[:3])))


FIRST, SECOND = (nn.BatchNorm(3).replace(scale=scale) for scale in W[:2])

MESH = jax.make_mesh((2,), ("devices",), (jax.sharding.AxisType.Auto,))
UNLIKE = {
    "only one pools": lambda x: jaxcau.batch_mean(x[0]) if len(x) == 2 else x[0],
    "other reductions": lambda x: (jaxcau.batch_max if len(x) == 2 else jaxcau.batch_min)(x[0]),
    "other shapes": lambda x: jaxcau.batch_sum(x).sum(),
    "other layers": lambda x: (FIRST if len(x) == 2 else SECOND).call(x[0]),
    "other functions": lambda x: jaxcau.whole_batch(lambda xs: len(x) * xs[::-1])(x[0]),
    "other functions in a shard_map": lambda x: jax.shard_map(
        jaxcau.whole_batch(lambda xs: len(x) * xs[::-1]),
        mesh=MESH,
        in_specs=jax.P(),
        out_specs=jax.P(),
    )(x[0]),
}


@pytest.mark.parametrize("name", UNLIKE)
def test_kinds_that_pool_differently_raise(name):
    with pytest.raises(ValueError, match="kinds of object cannot pool together"):
        ObjectStack(*SEQUENCES).vmap(UNLIKE[name])()
