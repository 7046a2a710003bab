"""Linear, Conv, the window pools, Dropout and Sequential, against Flax and NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from helpers import assert_close, assert_equal, normal

import jaxcau
from jaxcau import nn
from layers.small_layers import Noise, jitted, over_batch

KEY = jax.random.key(0)


def with_gradients(function):
    def result(*args):
        ys, pull_back = jax.vjp(function, *args)
        return ys, pull_back(jnp.cos(ys))

    return result


def assert_matches_flax(build, module, xs):
    layer = jax.eval_shape(build)
    params = {"kernel": normal(1, *layer.weight.shape)}
    if layer.bias is not None:
        params["bias"] = normal(2, *layer.bias.shape)
    ours = lambda p, xs: jax.vmap(layer.replace(weight=p["kernel"], bias=p.get("bias")))(xs)
    theirs = lambda p, xs: module.apply({"params": p}, xs)
    assert_close(*(jitted(with_gradients(f), params, xs) for f in (ours, theirs)))


@pytest.mark.parametrize(("shape", "use_bias"), [((4, 3), True), ((4, 5, 3), False)])
def test_linear(shape, use_bias):
    build = lambda: nn.Linear(3, 2, key=KEY, use_bias=use_bias)
    assert_matches_flax(build, linen.Dense(2, use_bias), normal(0, *shape))


@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        ((3,), {}),
        ((2,), {"padding": [(2, 0)], "dilation": 2}),
        ((3, 2), {"stride": 2}),
        ((2, 2), {"padding": "VALID", "groups": 2, "use_bias": False}),
        ((2, 1, 3), {"padding": 1, "stride": (1, 2, 3)}),
    ],
)
def test_conv(kernel, options):
    names = {"stride": "strides", "dilation": "kernel_dilation", "groups": "feature_group_count"}
    module = linen.Conv(4, kernel, **{names.get(k, k): v for k, v in options.items()})
    xs = normal(0, 2, *(5, 4, 3)[: len(kernel)], 2)
    assert_matches_flax(lambda: nn.Conv(2, 4, kernel, key=KEY, **options), module, xs)


def test_weights_start_lecun_normal():
    linear, conv = nn.Linear(400, 50, key=KEY), nn.Conv(16, 50, 5, key=KEY)
    assert (linear.weight.shape, conv.weight.shape) == ((400, 50), (5, 5, 16, 50))
    assert_close((np.std(linear.weight), np.std(conv.weight)), (0.05, 0.05), rtol=0.03)


@pytest.mark.parametrize(
    ("kind", "reference"), [(nn.MaxPool, linen.max_pool), (nn.AvgPool, linen.avg_pool)]
)
@pytest.mark.parametrize(
    ("window", "stride", "padding"),
    [((2,), None, "VALID"), ((3, 2), (2, 1), "SAME"), ((2, 2), (1, 1), ((1, 0), (0, 1)))],
)
def test_window_pools(kind, reference, window, stride, padding):
    xs = normal(0, 2, *(5, 4)[: len(window)], 2)
    ours = jax.vmap(kind(window, stride=stride, padding=padding))
    theirs = lambda xs: reference(xs, window, stride or window, padding)
    assert_close(*(jitted(with_gradients(f), xs) for f in (ours, theirs)))


def test_pools_of_integers_and_bools():
    x = np.array([[-3], [-1], [100], [120]], np.int8)
    assert_equal(nn.MaxPool(2)(x), np.array([[-1], [120]]))
    assert_equal(nn.MaxPool(2)(x > 0), np.array([[False], [True]]))
    assert_equal(nn.AvgPool(2)(x), np.array([[-2], [110]]))
    assert_equal(nn.GlobalAvgPool()(x.reshape(2, 2, 1)), np.array([54]))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_an_average_in_low_precision(dtype):
    y = nn.AvgPool(32)(jnp.full((32, 32, 1), 100, dtype))
    assert y.dtype == dtype and y == 100


def test_dropout():
    x = jnp.ones(4000, jnp.bfloat16)
    y = nn.Dropout(0.75)(x, rng=KEY)
    assert y.dtype == x.dtype and set(y.tolist()) == {0, 4}
    assert abs(np.mean(y == 0) - 0.75) < 0.03
    assert_equal((nn.Dropout(0.75).eval()(x), nn.Dropout(0)(x)), (x, x))
    everything = jax.value_and_grad(lambda x: nn.Dropout(1)(x, rng=KEY))
    assert_equal(everything(1.0), (0, 0))


def test_sequential_passes_on_keywords_and_keys():
    model = nn.Sequential(jnp.square, nn.Sequential(nn.BatchNorm(1, momentum=0)), Noise())
    xs, mask = np.float32([[1], [3], [100]]), np.array([True, True, False])
    call = lambda x, is_real: model.call_and_update(x, mask=is_real, rng=KEY)
    keys, new = jitted(jax.vmap(call, out_axes=(0, None)), xs, mask)
    assert_close(new[1][0].mean, np.array([5]))
    assert_equal(keys[1], jax.random.fold_in(jax.random.fold_in(KEY, 1), 2))


def test_sequential_is_a_sequence():
    model = nn.Sequential(jnp.negative, nn.Dropout(0.5), jnp.exp).eval()
    assert len(model) == 3 and list(model) == list(model.layers)
    assert not model[1:].training
    assert_close((model[1:](1.0), nn.Sequential()(1.0)), (np.e, 1))


def test_under_the_strictest_flags():
    model = nn.Sequential(
        nn.Conv(2, 2, 2, key=KEY), nn.BatchNorm(2), nn.Dropout(0.5), nn.AvgPool(2), nn.MaxPool(2)
    )
    params, rest = jaxcau.split(model)
    loss = lambda params, xs: over_batch(jaxcau.merge(params, rest), xs, rng=KEY)[0].sum()
    step, xs = jax.jit(jax.grad(loss)), normal(0, 3, 4, 4, 2)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        actual = step(params, xs)
    assert_close(actual, step(params, xs))
