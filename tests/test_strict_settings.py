"""What passes JAX's strict settings without jaxcau also passes them with it."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal

import jaxcau
from jaxcau import nn

KEY = jax.random.key(0)


@contextlib.contextmanager
def strict(x64=False):
    with (
        jax.enable_x64(x64),
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.legacy_prng_key("error"),
        jax.checking_leaks(),
        jax.enable_checks(True),
    ):
        yield


def layers(dtype):
    options = {"key": KEY, "dtype": dtype}
    yield nn.Linear(4, 4, **options), (4,)
    yield nn.Conv(4, 4, (2,), **options), (3, 4)
    yield nn.ConvTranspose(4, 4, (2,), **options), (3, 4)
    yield nn.SpectralNorm(nn.Linear(4, 4, **options), key=KEY), (4,)
    yield nn.BatchNorm(4, dtype=dtype), (3, 4)
    yield nn.LayerNorm(4, dtype=dtype), (3, 4)
    yield nn.GroupNorm(4, groups=2, dtype=dtype), (3, 4)
    yield from ((layer, (4, 4)) for layer in (nn.AvgPool((2,)), nn.SumPool((2,)), nn.Dropout(0.5)))
    if dtype != np.complex64:
        yield nn.MaxPool((2,)), (4, 4)
        yield nn.RunningNorm(4), (3, 4)
        yield nn.GRUCell(4, 4, **options), (4,)
        yield nn.LSTMCell(4, 4, **options), (4,)
        yield nn.MultiHeadAttention(4, 2, causal=True, cache_size=3, **options), (3, 4)
        yield nn.VectorQuantizer(3, 4, **options), (3, 4)


def pooled(x):
    total = lambda y: jnp.abs(y).astype(np.float32).sum()
    where = x.real > 0
    sums = jaxcau.batch_sum, jaxcau.batch_mean, jaxcau.batch_moments, jaxcau.batch_cumsum
    results = [f(x, where=where) for f in (*sums, jaxcau.batch_logsumexp)]
    results += [f(x.real, where=where) for f in (jaxcau.batch_max, jaxcau.batch_min)]
    results += [jaxcau.batch_top_k(x.real, 2), jaxcau.batch_size(x)]
    results += [jaxcau.batch_segment_sum(x, jaxcau.batch_index(x), 2)]
    results += [jax.random.normal(jaxcau.example_key(KEY, x))]
    return sum(map(total, jax.tree.leaves(results)))


@pytest.mark.parametrize(
    ("dtype", "x64"), [(np.float32, True), (jnp.bfloat16, False), (np.complex64, False)]
)
@pytest.mark.slow
def test_layers_and_pooling_in_one_dtype(dtype, x64):
    def loss(xs):
        results = [jaxcau.vmap_chunked(pooled, chunk_size=2)(xs[:, 0])]
        for layer, shape in layers(dtype):
            call = jax.vmap(lambda x, layer=layer: layer.call_and_update(x, rng=KEY)[0])
            results.append(call(xs[:, : shape[0]] if len(shape) == 2 else xs[:, 0]))
        return sum(jnp.abs(y).astype(np.float32).sum() for y in results)

    with strict(x64):
        lowered = jax.jit(jax.grad(loss)).lower(jax.ShapeDtypeStruct((5, 4, 4), dtype))
    assert lowered.out_info.dtype == dtype


def mixed(x):
    draws = jax.random.normal(jax.random.key(1), x.shape)
    table = jnp.zeros(3).at[(x > 0).astype(int)].max(x)
    return jnp.polyint(x, 3), (x + draws).argmax(), jnp.cumsum(x), table, jnp.sqrt(x.max() - x)


@pytest.mark.parametrize("tool", [jaxcau.chunked, jaxcau.streamed])
@pytest.mark.parametrize("count", [3, 6])
def test_a_function_in_chunks(tool, count):
    x = normal(0, count)
    expected = jax.jit(mixed)(x)
    with strict(), jax.debug_key_reuse(True), jax.debug_nans(True), jax.transfer_guard("disallow"):
        actual = tool(mixed, chunk_size=2)(x)
    assert_close(actual, expected)


def test_jacobians_and_stacks_of_several_dtypes():
    f = lambda x: (jnp.sin(x), jnp.cos(x).astype(np.float16))
    x, stack = normal(0, 5), jaxcau.ObjectStack({"a": np.float32(1)}, {"b": np.float16(2)})
    with strict():
        jacobian = jaxcau.jacfwd_chunked(f, chunk_size=2)(x)
        hessian = jaxcau.hessian_chunked(lambda x: f(x)[0].sum(), chunk_size=2)(x)
        values = stack.vmap(lambda own: jax.tree.leaves(own)[0])()
    assert_close((jacobian[0], hessian), (np.diag(np.cos(x)), np.diag(-np.sin(x))))
    assert_close(values, np.float32([1, 2]))
