import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, assert_equal, normal

import jaxcau
from jaxcau import BatchApply


def mixes_rows(pair, bias, nothing, *, gain, shift):
    x, y = pair["x"], pair["y"]
    assert x.ndim == 2 and y.ndim == 1 and nothing is None
    return {"sum": jnp.cumsum(x, 0) * gain + bias.sum(), "rest": (y[::-1] + shift, None)}


@pytest.mark.parametrize("leading", [(5,), (2, 3), (2, 1, 3)])
def test_values_and_gradients_equal_those_of_flax(leading):
    def results(cls):
        def loss(pair, bias, gain):
            out = cls(mixes_rows, len(leading))(pair, bias, None, gain=gain, shift=2.0)
            return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(out)), out

        pair = {"x": normal(0, *leading, 4), "y": normal(1, *leading)}
        arguments = pair, normal(2, *leading[1:]), normal(3, *leading, 1)
        return jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))(*arguments)

    assert_close(results(BatchApply), results(flax.linen.BatchApply))


def test_lower_ranks_and_other_leaves_pass_untouched():
    others = (np.ones(7), "name", None, 3, len, True)

    def f(x, *passed):
        assert all(a is b for a, b in zip(passed, others, strict=True))
        return x, "label", 4

    x = np.arange(6).reshape(2, 3)
    out, label, number = BatchApply(f)(x, *others)
    assert isinstance(out, np.ndarray) and (label, number) == ("label", 4)
    assert_equal(out, x)


def test_a_keyword_alone_can_hold_the_batch():
    x = np.arange(6).reshape(2, 3)
    assert_equal(BatchApply(lambda *, self: self[::-1])(self=x), x[::-1, ::-1])


def test_empty_axes_and_keys():
    assert BatchApply(lambda x: x[:, :2])(np.ones((3, 0, 4))).shape == (3, 0, 2)
    keys = jax.random.split(jax.random.key(0), (2, 3))
    assert_equal(BatchApply(lambda keys: keys)(keys), keys)


def test_a_layer_pools_over_all_merged_axes_and_returns_once():
    xs = np.asarray(normal(0, 2, 3, 4)) + np.arange(2, dtype=np.float32)[:, None, None]
    step = jax.vmap(jaxcau.nn.BatchNorm(4).call_and_update, out_axes=(0, None))
    ys, layer = jax.jit(BatchApply(step, out_axes=(0, None)))(xs)
    mean, var = xs.mean((0, 1)), xs.var((0, 1))
    assert_close(ys, (xs - mean) / np.sqrt(var + 1e-5))
    assert_close((layer.mean, layer.var), (0.1 * mean, 0.9 + 0.1 * var))


def test_none_passes_an_argument_whole():
    layer, xs = jaxcau.nn.Linear(2, 3, key=jax.random.key(0)), normal(0, 2, 3, 2)
    apply = BatchApply(lambda layer, xs: jax.vmap(layer)(xs), in_axes=(None, 0))
    assert_close(jax.jit(apply)(layer, xs), np.asarray(xs) @ np.asarray(layer.weight))


X = np.ones((2, 3))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: BatchApply(np.add)(X, X.T), ValueError, r"args\[0\].*\(2, 3\).*\[1\].*\(3, 2\)"),
        (lambda: BatchApply(np.add)(X, out=X.T), ValueError, r"kwargs\['out'\] with \(3, 2\)"),
        (lambda: BatchApply(np.add)(X[0], 1), ValueError, "requires at least one input"),
        (lambda: BatchApply(np.sin, in_axes=None)(X), ValueError, "requires at least one input"),
        (lambda: BatchApply(np.sum)(X), ValueError, r"shape \(\) into \(2, 3\).*None in out_axes"),
        (lambda: BatchApply(lambda x: x[:3])(X), ValueError, "must have size 6"),
        (lambda: BatchApply(np.sin, in_axes=1)(X), ValueError, "in_axes of BatchApply holds 0"),
        (lambda: BatchApply(np.sin, out_axes=(0, 0))(X), ValueError, "out_axes.*prefix"),
        (lambda: BatchApply(np.sin, 0), ValueError, "num_dims.*at least 1"),
        (lambda: BatchApply(np.sin, 1.5), TypeError, "num_dims.*integer"),
        (lambda: BatchApply(X), TypeError, "takes a function"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
