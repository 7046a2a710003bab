"""LayerNorm, GroupNorm and the options of BatchNorm."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from helpers import assert_close, normal
from nn_helpers import build, padded, run_batch, with_gradients

from jaxcau import nn

XS = normal(0, 3, 2, 5, 6)


def flax_variables(layer):
    params = {name: getattr(layer, name) for name in ("scale", "bias")}
    return {"params": {name: value for name, value in params.items() if value is not None}}


@pytest.mark.parametrize(("use_scale", "use_bias"), [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize("kind", ["layer", "group"])
def test_values_and_gradients(kind, use_scale, use_bias):
    options = {"use_scale": use_scale, "use_bias": use_bias}
    if kind == "layer":
        layer, module = build(nn.LayerNorm, 6, eps=0.1, **options), linen.LayerNorm(0.1, **options)
    else:
        layer = build(nn.GroupNorm, 6, groups=2, eps=0.1, **options)
        module = linen.GroupNorm(2, epsilon=0.1, **options)
    assert (layer.scale is not None, layer.bias is not None) == (use_scale, use_bias)
    assert_close(
        with_gradients(lambda layer, xs: jax.vmap(layer)(xs), layer, XS),
        with_gradients(lambda layer, xs: module.apply(flax_variables(layer), xs), layer, XS),
    )


def test_group_norm_leaves_out_padding():
    layer, x, mask = build(nn.GroupNorm, 6, groups=3), normal(0, 5, 6), np.arange(5) < 3
    y, (grads, dx) = with_gradients(lambda m, x: m(x, mask=mask)[:3], layer, padded(x, mask))
    unpadded = lambda m, x: linen.GroupNorm(3, epsilon=1e-5).apply(flax_variables(m), x[None, :3])[
        0
    ]
    assert_close((y, (grads, dx)), with_gradients(unpadded, layer, x))


@pytest.mark.parametrize("layer", [nn.LayerNorm(64), nn.GroupNorm(64, groups=1)])
@pytest.mark.parametrize(("dtype", "offset"), [(jnp.float32, 1e4), (jnp.bfloat16, 100.0)])
def test_a_large_mean_does_not_swamp_the_spread(layer, dtype, offset):
    x = (np.asarray(normal(0, 64)) + offset).astype(dtype)
    y, exact = jax.jit(layer)(x), x.astype(np.float64)
    assert y.dtype == dtype
    assert_close(y, (exact - exact.mean()) / exact.std(), atol=1e-2)


@pytest.mark.parametrize(("use_scale", "use_bias"), [(True, False), (False, True), (False, False)])
def test_batch_norm_without_scale_or_bias(use_scale, use_bias):
    options = {"use_scale": use_scale, "use_bias": use_bias}
    layer = build(nn.BatchNorm, 6, **options)
    assert (layer.scale is not None, layer.bias is not None) == (use_scale, use_bias)
    variables = flax_variables(layer) | {"batch_stats": {"mean": layer.mean, "var": layer.var}}
    module = linen.BatchNorm(use_running_average=False, momentum=0.9, **options)
    expected, state = jax.jit(lambda: module.apply(variables, XS, mutable="batch_stats"))()
    ys, layer = run_batch(layer, XS)
    assert_close(ys, expected)
    assert_close({"mean": layer.mean, "var": layer.var}, state["batch_stats"])


@pytest.mark.parametrize("is_masked", [False, True])
def test_unbiased_batch_norm_tracks_the_sample_variance_and_uses_the_biased_one(is_masked):
    xs, mask = np.asarray(normal(0, 3, 2, 4)), np.array([[1, 1], [1, 0], [0, 1]], bool)
    mask = mask if is_masked else np.ones_like(mask)
    keywords = {"mask": mask} if is_masked else {}
    ys, layer = run_batch(nn.BatchNorm(4, unbiased=True), padded(xs, mask), **keywords)
    real = xs[mask]
    assert_close(layer.var, 0.9 + 0.1 * real.var(0, ddof=1))
    assert_close(np.asarray(ys)[mask], (real - real.mean(0)) / np.sqrt(real.var(0) + 1e-5))


def test_bad_input():
    with pytest.raises(ValueError, match="GroupNorm is 6, which groups=4 does not divide"):
        nn.GroupNorm(6, groups=4)
    with pytest.raises(ValueError, match=r"LayerNorm expects 6 features .* shape \(6, 1\)"):
        nn.LayerNorm(6, use_scale=False, use_bias=False)(np.ones((6, 1)))
