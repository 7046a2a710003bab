"""What is done to a sum gives what it would give on the total, in every dtype and in any loop."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, assert_equal, normal, optimised, shaped, temporary_bytes
from jax import lax

import jaxcau

WRAPPERS = {
    "by itself": lambda f: f,
    "cond": lambda f: lambda *xs: lax.cond(xs[-1] > -1, f, lambda *xs: jnp.zeros_like(f(*xs)), *xs),
    "lax.map": lambda f: lambda *xs: lax.map(lambda k: f(*xs[:-1], k), jnp.stack([xs[-1]] * 2))[1],
    "a carry": lambda f: lambda *xs: lax.fori_loop(0, 200, lambda *_: f(*xs), f(*xs)),
    "while": lambda f: lambda *xs: lax.while_loop(
        lambda c: c[0] <= xs[-1], lambda c: (c[0] + 1, f(*xs)), (0.0, jnp.zeros_like(f(*xs)))
    )[1],
}  # fmt: skip


def through(dtype):
    return lambda a, b, zero: (a.astype(float).sum() / 256 + zero).astype(dtype).astype(float)


def directly_through(dtype):
    return lambda a, b, zero: (a / 4096 + zero).sum().astype(dtype).astype(float)


def overflowing(a, b, zero):
    return lax.reduce_sum(a.astype(np.float16), (0, 1)).astype(float)


IMAGE = np.random.default_rng(0).integers(1, 256, (1000, 8)).astype(np.uint8)
IMAGE[:100] = 1
# Whole numbers, and multiples of a power of two: no sum of these rounds, in any order.
TOTALS = {
    "a difference of means": lambda a, b, zero: (a.sum() - b.sum()) / a.size,
    "a difference that is widened": lambda a, b, zero: (a.sum() - b.sum()).astype(np.complex64),
    "through float16": through(np.float16),
    "through float8": directly_through(jnp.float8_e4m3fn),
    "what float16 loses": lambda a, b, z: (s := (a / 64).sum()) - s.astype(np.float16),
    "a float16 sum that overflows": overflowing,
    "a count over zero": lambda a, b, zero: (a > 1).astype(float).sum() / zero,
    "a count over a literal zero": lambda a, b, zero: (a > 1).astype(float).sum() / 0.0,
    "times infinity": lambda a, b, zero: (a - 9.0).sum() * (1 / zero),
    "a product with infinity": lambda a, b, zero: (a - 9.0).sum(0) @ (jnp.ones(8) / zero),
    "parts that would overflow": lambda a, b, zero: (a * 1.0 - b - 1).sum() * 3e38,
    "an integer quotient": lambda a, b, zero: a.sum() // 7,
    "an integer product": lambda a, b, zero: (a.sum() - b.sum()) * np.uint32(2**31 + 3),
}  # fmt: skip


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_work_on_a_total_waits_for_it(wrapper):
    f = lambda *xs: {name: WRAPPERS[wrapper](total)(*xs) for name, total in TOTALS.items()}
    args = IMAGE, IMAGE[::-1] - 1, np.float32(0)
    actual = optimised(jaxcau.chunked(f, (0, 0, None), chunk_size=100), *args)
    assert_equal(actual, {name: total(*map(jnp.asarray, args)) for name, total in TOTALS.items()})
    assert actual["a difference of means"] == 1 and actual["a count over zero"] == np.inf


def simulate(rates, x, dtype=np.float32):
    """In the gradient, each step multiplies a sum over the rows by `exp(rates)`."""
    step = lambda h, _: (jnp.tanh(h * jnp.exp(rates).astype(dtype) + 0.1), None)
    return lax.scan(step, jnp.tile(x, 16).astype(dtype), length=200)[0].astype(float).mean()


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_chunks_still_go_through_a_loop_that_scales_its_totals(dtype):
    gradient = jax.grad(lambda rates, x: simulate(rates, x, dtype))
    cut, rates = jaxcau.chunked(gradient, (None, 0), chunk_size=8), normal(0, 64) / 9
    tolerance = 1e-4 if dtype == np.float32 else 2e-2
    x = normal(1, 30, 4)
    assert_close(jax.jit(cut)(rates, x), jax.jit(gradient)(rates, x), rtol=tolerance)
    assert temporary_bytes(cut, rates, shaped(2**16, 4)) < 2**16 * 64


CARRIES = {
    "a mask": lambda c, s, m, t: c + s * m,
    "products and a quotient": lambda c, s, m, t: (m @ s.T) / (2 + m) + c + s * 3,
    "a factor that changes": lambda c, s, m, t: c + s * (m + t),
    "a term that is no total": lambda c, s, m, t: c + (s * m + m),
    "a carry that decays": lambda c, s, m, t: c * m + s * m,
    "a carry that is read twice": lambda c, s, m, t: (c + s * m) + c / 64,
    "a carry that is overwritten": lambda c, s, m, t: s * m,
    "a square": lambda c, s, m, t: c + s * s,
}


@pytest.mark.parametrize("name", CARRIES)
def test_large_totals_of_many_steps(name):
    def f(mask, x):
        def step(carry, t):
            h = jnp.sin(carry[0] + t)
            return (h, CARRIES[name](carry[1], h.T @ h / len(h), mask, t)), h

        (_, total), hs = lax.scan(step, (x, mask), jnp.linspace(0, 1, 200))
        return total, hs[-1]

    mask, x = jnp.tanh(normal(0, 64, 64)), normal(1, 70, 64)
    cut = jaxcau.chunked(f, (None, 0), chunk_size=8)
    with warnings.catch_warnings(action="ignore", category=jaxcau.WholeBatchWarning):
        assert_close(jax.jit(cut)(mask, x), jax.jit(f)(mask, x), rtol=1e-3, atol=1e-2)


def test_the_gradient_of_a_masked_weight_is_not_held_for_every_step():
    def loss(w, mask, x):
        step = jax.checkpoint(lambda h, _: (jnp.tanh(h @ (w * mask)), None))
        return lax.scan(step, x, length=200)[0].mean()

    cut, w = jaxcau.chunked(jax.grad(loss), (None, None, 0), chunk_size=4), shaped(256, 256)
    assert temporary_bytes(cut, w, w, shaped(4096, 256)) < 20 * 256 * 256 * 4


def test_chunks_still_go_through_a_cond_that_scales_its_totals():
    def loss(w, mask, x):
        masked = lambda: jnp.tanh(x @ (w * mask)).mean()
        return lax.cond(mask[0, 0] > 0, masked, lambda: jnp.sin(x @ w).mean() * w[0, 0])

    w, x, gradient = normal(0, 4, 64), normal(1, 30, 4), jax.grad(loss)
    cut = jax.jit(jaxcau.chunked(gradient, (None, None, 0), chunk_size=8))
    for mask in jnp.abs(w), -jnp.abs(w):
        assert_close(cut(w, mask, x), gradient(w, mask, x))
    assert temporary_bytes(cut, w, w, shaped(2**16, 4)) < 2**16 * 64


def test_a_sum_of_very_many_tables_does_not_stall():
    counts = lambda i: jax.vmap(lambda i: jnp.zeros(2).at[i].add(1))(i).sum(0)
    ids = np.zeros(2**24 + 2**20, np.int8)
    assert_equal(optimised(jaxcau.chunked(counts, chunk_size=2**16), ids), np.r_[len(ids), 0])


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e4m3fnuz, jnp.float8_e5m2])
def test_extremes_in_a_dtype_that_may_have_no_infinity(dtype):
    x, ids = np.float32([-3, 1, 2, -4, -1, -2, 0.5]), np.arange(7) % 2

    def f(x, ids):
        table = jnp.zeros(3, dtype).at[ids]
        mapped = jax.vmap(lambda x, i: jaxcau.batch_max(x, where=i == 1), out_axes=None)
        return table.max(x), table.min(x), mapped(x, ids)

    actual = jax.jit(jaxcau.chunked(f, chunk_size=3))(x.astype(dtype), ids)
    assert_equal(actual, (np.r_[2, 1, 0], np.r_[-3, -4, 0], np.float32(1)))
    assert_equal(jaxcau.nn.MaxPool((2,))(x[:6, None].astype(dtype))[:, 0], np.r_[1, 2, -1])


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_nan_on_another_device_is_the_extreme(kind):
    mesh, x = jax.make_mesh((4,), ("rows",), (kind,)), np.zeros(32, np.float32)
    x[5], x[20] = 9, np.nan
    pooled = lambda **options: jax.vmap(lambda x: jaxcau.batch_max(x, **options), out_axes=None)
    f = jaxcau.chunked(lambda x: (x.argmax(), (-x).argmin(), x.max(), x.min()), chunk_size=3)
    with jax.set_mesh(mesh):
        x = jax.device_put(x, jax.P("rows"))
        local = jax.shard_map(pooled(axis_name="rows"), in_specs=jax.P("rows"), out_specs=jax.P())
        results = *f(x), jax.jit(pooled())(x), jax.jit(local)(x)
    np.testing.assert_array_equal(results, [20, 20, *[np.nan] * 4])


@pytest.mark.parametrize("size", [8, 48])
@pytest.mark.slow
def test_the_gradient_of_bfloat16_attention_along_its_positions(size):
    q = normal(0, 2, 128, 4, 16).astype(jnp.bfloat16)
    loss = lambda *qkv: jnp.sum(jax.nn.dot_product_attention(*qkv).astype(float) ** 2)
    gradient = jax.grad(loss, (0, 1, 2))
    expected = jax.jit(gradient)(*[q.astype(float)] * 3)
    for in_axes in 1, (1, None, None):
        actual = optimised(jaxcau.chunked(gradient, in_axes, chunk_size=size), q, q, q)
        assert_close(actual, expected, rtol=0.05, atol=0.1)
