"""VectorQuantizer against moving averages of counts and sums in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, assert_equal, normal
from nn_helpers import KEY, build, padded, run_batch, run_on_devices

from jaxcau import nn

XS = np.asarray(normal(0, 8, 3, 2))
CODES = np.concatenate([normal(1, 4, 2), np.float32([[50, 50]])])  # Nothing is near the last.


def quantizer(**options):
    return build(nn.VectorQuantizer, 5, 2, key=KEY, momentum=0.8, **options).replace(codes=CODES)


def nearest(codes, x):
    return np.square(x[..., None, :].astype(np.float64) - codes).sum(-1).argmin(-1)


def reference(*batches):
    """The last batch's outputs, and the codes and counts after it."""
    codes, counts, sums = CODES.copy(), np.zeros(5), np.zeros((5, 2))
    for xs in batches:
        indices = nearest(codes, xs)
        ys, one_hot = codes.take(indices, 0), np.eye(5)[indices.ravel()]
        counts = 0.8 * counts + 0.2 * one_hot.sum(0)
        sums = 0.8 * sums + 0.2 * one_hot.T @ xs.reshape(-1, 2)
        codes[counts > 0] = sums[counts > 0] / counts[counts > 0, None]
    return ys, codes, counts


def test_codes_are_moving_averages():
    layer, batches = quantizer(), [XS, XS[::-1] + 0.5, 2 * XS]
    for xs in batches:
        ys, layer = run_batch(layer, xs)
    assert_close((ys, layer.codes, layer.counts), reference(*batches))
    assert_equal(layer.codes[-1], CODES[-1])


def test_a_call_without_a_batch():
    y, layer = jax.jit(quantizer().call_and_update)(XS[0, 0])
    assert_close((y, layer.codes, layer.counts), reference(XS[0, 0]))


@pytest.mark.parametrize(("run", "axis_name"), [(run_batch, None), (run_on_devices, "devices")])
def test_padding_moves_no_code(run, axis_name):
    mask = np.asarray(normal(2, 8, 3)) > 0
    ys, layer = run(quantizer(axis_name=axis_name), padded(XS, mask), mask=mask)
    assert_close((np.asarray(ys)[mask], layer.codes, layer.counts), reference(XS[mask]))


def test_evaluation_and_a_batch_without_data_change_nothing():
    _, layer = run_batch(quantizer(), XS)
    assert_equal(run_batch(layer.eval(), XS)[1], layer.eval())
    assert_equal(run_batch(layer, XS, mask=np.zeros((8, 3), bool))[1], layer)
    assert_equal(run_batch(layer, XS[:0])[1], layer)


def test_gradients_pass_straight_through():
    layer = quantizer()
    grads = jax.jit(jax.grad(lambda xs: jnp.sin(run_batch(layer, xs)[0]).sum()))(XS)
    assert_close(grads, np.cos(reference(XS)[0]))


def test_the_nearest_code_is_found_far_from_the_origin():
    codes, xs = np.concatenate([CODES[:4] + 1e4, CODES[4:]]), XS + 1e4
    layer = quantizer().replace(codes=codes, counts=np.float32([1, 1, 1, 1, 0]))
    assert_equal(jax.jit(nn.VectorQuantizer.encode)(layer, xs), nearest(codes, xs))


def test_a_vector_that_is_not_finite_has_no_code():
    layer, x = quantizer(), np.float32([[np.nan, 0], [0, np.inf]])
    indices, y = jax.jit(lambda x: (layer.encode(x), layer.call(x)))(x)
    assert_equal(indices, np.array([-1, -1]))
    assert np.isnan(y).all()


def test_no_array_has_an_axis_each_for_examples_codes_and_features():
    layer, xs = build(nn.VectorQuantizer, 7, 11, key=KEY), normal(0, 13, 11)
    program = run_batch.lower(layer, xs).as_text()
    shapes = {frozenset(text.split(">")[0].split("x")) for text in program.split("tensor<")}
    assert any({"13", "7"} <= shape for shape in shapes)
    assert not any({"13", "7", "11"} <= shape for shape in shapes)


def test_bad_input():
    with pytest.raises(ValueError, match="VectorQuantizer expects 2 features"):
        quantizer().call(np.ones(3))
    with pytest.raises(ValueError, match="one flag for each vector"):
        quantizer().call(XS[0], mask=np.ones((3, 2), bool))
    with pytest.raises(TypeError, match="takes real values"):
        quantizer().call(XS[0] * 1j)
