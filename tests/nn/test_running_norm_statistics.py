"""RunningNorm holds the statistics of all that it has seen, as NumPy finds them in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, assert_equal, normal
from nn_helpers import padded, run_batch, run_on_devices

from jaxcau import nn

XS = 3 * np.asarray(normal(0, 8, 2)) + 5


def assert_has_seen(layer, values):
    values = np.asarray(values, np.float64)
    assert_equal(layer.count, np.full(values.shape[1:], len(values)))
    assert_close((layer.mean, layer.var), (values.mean(0), values.var(0)), rtol=2e-6, atol=0)


@jax.jit
def run_stream(layer, batches):
    return jax.lax.scan(lambda layer, xs: (run_batch(layer, xs)[1], None), layer, batches)[0]


def test_batches_of_any_size_count_by_their_values():
    _, layer = run_batch(nn.RunningNorm(2), XS[:6])
    layer = jax.jit(layer.update)(XS[6])
    ys, layer = run_batch(layer, XS[7:])
    assert_has_seen(layer, XS)
    assert_close(ys, ((XS - XS.mean(0)) / XS.std(0))[7:])


@pytest.mark.parametrize("shape", [(), (2, 2)])
def test_leading_axes_are_more_observations(shape):
    _, layer = run_batch(nn.RunningNorm(shape), XS.reshape(2, 2, 2, 2))
    assert_has_seen(layer, XS.reshape(-1, *shape))


@pytest.mark.parametrize(("run", "axis_name"), [(run_batch, None), (run_on_devices, "devices")])
def test_padding_does_not_count(run, axis_name):
    mask = np.array([1, 1, 0, 1, 0, 0, 0, 1], bool)
    ys, layer = run(nn.RunningNorm(2, axis_name=axis_name), padded(XS, mask), mask=mask)
    assert_has_seen(layer, XS[mask])
    assert np.isfinite(ys).all()


def test_a_batch_without_data_changes_nothing():
    nothing = np.zeros(8, bool)
    for layer in nn.RunningNorm(2), run_batch(nn.RunningNorm(2), XS)[1]:
        assert_equal(run_batch(layer, padded(XS, nothing), mask=nothing)[1], layer)
        assert_equal(run_batch(layer, XS[:0])[1], layer)


def test_small_updates_still_count_after_a_billion_values():
    # Each step alone is below the float32 spacing of the count, the mean and the variance.
    layer = nn.RunningNorm(()).replace(count=2.0**30, mean=100.0, var=1.0)
    batches = np.tile(np.float32([101, 103]), (50_000, 1))
    layer, total = run_stream(layer, batches), 2**30 + batches.size
    share = batches.size / total
    assert float(layer.count) + float(layer.remainders[0]) == total
    assert_close(float(layer.mean) - 100, 2 * share, rtol=0.03, atol=0)
    assert_close(float(layer.var) - 1, 4 * share * (1 - share), rtol=1e-3, atol=0)


def test_features_of_very_different_scales():
    batches = np.asarray(normal(1, 2000, 4, 3)) * np.float32([1, 1e-6, 1e6]) + np.float32(
        [1e4, 1e-5, 1e6]
    )
    values = batches.reshape(-1, 3).astype(np.float64)
    layer = run_stream(nn.RunningNorm(3), batches)
    assert_close((layer.mean, layer.var), (values.mean(0), values.var(0)), rtol=1e-5, atol=0)


def test_evaluation_uses_the_statistics_and_clips():
    _, layer = run_batch(nn.RunningNorm(2, clip=1.5), XS)
    ys, after = run_batch(layer.eval(), 2 * XS)
    assert_close(ys, np.clip((2 * XS - XS.mean(0)) / XS.std(0), -1.5, 1.5))
    assert_equal(after, layer.eval())


def test_no_gradient_flows_through_the_statistics():
    grads = jax.jit(jax.grad(lambda xs: run_batch(nn.RunningNorm(2), xs)[0].sum()))(XS)
    assert_close(grads, np.tile(1 / XS.std(0), (8, 1)))


@pytest.mark.parametrize(("dtype", "out_dtype"), [(np.uint8, jnp.float32), (jnp.bfloat16,) * 2])
def test_narrow_inputs_have_float32_statistics(dtype, out_dtype):
    pixels = np.array([0, 255, 200, 3]).astype(dtype)
    ys, layer = run_batch(nn.RunningNorm(()), pixels)
    assert ys.dtype == out_dtype
    assert_has_seen(layer, pixels)


def test_bad_input():
    with pytest.raises(ValueError, match=r"observations of shape \(2, 3\) .* shape \(3,\)"):
        nn.RunningNorm((2, 3)).call(np.ones(3))
    with pytest.raises(TypeError, match="takes real values"):
        nn.RunningNorm(()).call(1j)
    with pytest.raises(ValueError, match="clip of RunningNorm must be positive"):
        nn.RunningNorm(2, clip=-1.0)
