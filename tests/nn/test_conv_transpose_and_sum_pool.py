"""`ConvTranspose` and `SumPool` equal Flax's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from helpers import assert_close, assert_equal, normal
from nn_helpers import KEY, build, with_gradients

import jaxcau
from jaxcau import nn


@pytest.mark.parametrize(
    ("kernel", "stride", "padding", "dilation"),
    [
        ((3, 2), (2, 3), "SAME", (1, 1)),
        ((3,), (2,), "VALID", (2,)),
        ((2, 1, 2), (1, 2, 2), ((1, 0), 1, (0, 2)), (1, 1, 1)),
    ],
)
def test_conv_transpose(kernel, stride, padding, dilation):
    layer = build(
        nn.ConvTranspose, 2, 3, kernel, stride=stride, padding=padding, dilation=dilation, key=KEY
    )
    module = linen.ConvTranspose(3, kernel, stride, padding, dilation)
    x = normal(0, *[3] * len(kernel), 2)
    expected = jax.jit(module.apply)({"params": {"kernel": layer.weight, "bias": layer.bias}}, x)
    assert_close(jax.jit(type(layer).call)(layer, x), expected)


def test_gradients_in_chunks():
    layer = build(nn.ConvTranspose, 2, 3, (3,), stride=2, key=KEY)

    def ours(weight, xs):
        return jaxcau.vmap_chunked(layer.replace(weight=weight) >> nn.SumPool(2), chunk_size=2)(xs)

    def theirs(weight, xs):
        params = {"params": {"kernel": weight, "bias": layer.bias}}
        return 2 * linen.avg_pool(linen.ConvTranspose(3, 3, 2).apply(params, xs), (2,), (2,))

    args = layer.weight, normal(0, 4, 3, 2)
    assert_close(with_gradients(ours, *args), with_gradients(theirs, *args))


def test_the_manual_converts_the_weights_and_padding_of_pytorch():
    """Its layer adds a scaled kernel to the output at each stride, and crops."""
    weight, x = np.asarray(normal(0, 2, 3, 4)), np.asarray(normal(1, 5, 2))
    full = np.zeros((12, 3))
    for position, features in enumerate(x):
        full[2 * position : 2 * position + 4] += np.einsum("i,iok->ko", features, weight)
    layer = build(nn.ConvTranspose, 2, 3, (4,), stride=2, padding=[(2, 3)], use_bias=False, key=KEY)
    layer = layer.replace(weight=weight[..., ::-1].transpose(2, 0, 1))
    assert_close(jax.jit(type(layer).call)(layer, x), full[1:])  # padding=1, output_padding=1


def test_conv_transpose_names_itself_in_errors():
    with pytest.raises(ValueError, match="ConvTranspose has 1, 2 or 3 spatial axes, not 4"):
        build(nn.ConvTranspose, 2, 3, 2, ndim=4, key=KEY)
    layer = build(nn.ConvTranspose, 2, 3, 2, key=KEY)
    with pytest.raises(ValueError, match=r"ConvTranspose takes one example .* with vmap"):
        layer(np.ones((1, 4, 4, 2)))
    with pytest.raises(ValueError, match="ConvTranspose expects 2 features"):
        layer(np.ones((4, 4, 3)))


def test_sum_pool():
    x, layer = normal(0, 5, 4, 2), nn.SumPool((3, 2), stride=(2, 1), padding="SAME")
    expected = linen.pooling.pool(x, 0.0, jax.lax.add, (3, 2), (2, 1), "SAME")
    assert_close(jax.jit(layer.call)(x), expected)


@pytest.mark.parametrize(
    ("dtype", "result"), [(bool, np.int32), (np.int8, np.int32), (jnp.bfloat16, jnp.bfloat16)]
)
def test_sum_pool_counts_further_than_its_input_can(dtype, result):
    y = jax.jit(nn.SumPool(512).call)(np.ones((512, 1), dtype))
    assert y.dtype == result
    assert_equal(y, np.full((1, 1), 512))
