"""What accelerators bring with them gives the same values in chunks."""

import functools

import jax
import jax.experimental.compute_on
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal, optimised, shaped, temporary_bytes
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.experimental.layout import Layout, with_layout_constraint

import jaxcau
from jaxcau.interpreters.ways.families import products

W, X = normal(0, 4, 16) / 2, normal(1, 22, 4)


def running_sums(x, offset, out):
    """It mixes the entries of a block, and knows which block it has."""
    out[...] = jnp.cumsum(x[...], -1) + offset[...] * (pl.program_id(0) + 1)


def pallas_kernel(x, offset):
    blocks = pl.BlockSpec((8,), lambda i: i)
    options = {"grid": (len(x) // 8,), "out_specs": blocks, "interpret": True}
    specs = [blocks, pl.BlockSpec((8,), lambda i: 0)]
    return pl.pallas_call(running_sums, shaped(len(x)), in_specs=specs, **options)(x, offset)


def lapack_cholesky(a, method="broadcast_all"):
    jax.jit(jnp.linalg.cholesky).lower(jnp.eye(2))  # It loads LAPACK.
    types = jax.ShapeDtypeStruct(a.shape, a.dtype), jax.ShapeDtypeStruct((), np.int32)
    call = jax.ffi.ffi_call("lapack_spotrf_ffi", types, vmap_method=method)
    return call(a, uplo=np.uint8(ord("L")))[0]


def positive(h):
    return h[:, None] * h + jnp.eye(len(h))


def on_the_host(f):
    module = jax.experimental.compute_on
    wrap = getattr(module, "compute_on2", module.compute_on)
    return wrap(f, compute_type="device_host", out_memory_spaces=jax.memory.Space.Device)


def offloading(h):
    policy = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=["h"],
        offload_src="device",
        offload_dst="pinned_host",
    )
    layer = jax.checkpoint(lambda h: jnp.sin(checkpoint_name(h * h, "h")), policy=policy)

    def loss(h):
        h = lax.scan(lambda h, _: (layer(h), None), layer(h), length=2)[0]
        return layer(h - h.mean(0)).sum()

    return jax.grad(loss)(h)


OPERATIONS = {
    "pallas": lambda h: jax.vmap(pallas_kernel, (0, None))(h, W[0, :8]),
    "pallas along a later axis": lambda h: jax.vmap(pallas_kernel, 1)(h.T, h.T[:8]),
    "pallas under two vmaps": lambda h: jax.vmap(jax.vmap(pallas_kernel))(
        *[h.reshape(-1, 2, 8)] * 2
    ),
    "ffi": jax.vmap(lambda h: lapack_cholesky(positive(h))),
    "ffi in a jit, under two vmaps": lambda h: jax.vmap(
        jax.vmap(jax.jit(lambda h: lapack_cholesky(positive(h), "expand_dims")))
    )(h.reshape(-1, 2, 8)),
    "layout": lambda h: with_layout_constraint(h, Layout((1, 0))),
    "compute_on": on_the_host(lambda h: jnp.sin(h) * W[0]),
    "a sum under compute_on": lambda h: h - on_the_host(lambda h: jnp.sin(h).sum(0))(h) / len(h),
    "offloading": offloading,
    "platforms": lambda h: lax.platform_dependent(h, cpu=jnp.sin, default=lambda h: jnp.sort(h, 0)),
}


def around(name):
    return lambda w, x: jnp.sin(OPERATIONS[name](jnp.tanh(x @ w))).sum(0)


@pytest.mark.parametrize("name", OPERATIONS)
def test_it_is_cut_and_gives_the_same(name):
    f, cut = around(name), functools.partial(jaxcau.chunked, around(name), (None, 0))
    assert_close(jax.jit(cut(chunk_size=5))(W, X), jax.jit(f)(W, X))
    assert temporary_bytes(cut(chunk_size=16), W, shaped(2**16, 4)) < 2**18


@pytest.mark.parametrize("name", ["pallas", "ffi"])
@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_kernel_on_a_mesh(name, axis_type):
    expected = jax.jit(around(name))(W, X)
    with jax.set_mesh(jax.make_mesh((2,), "data", (axis_type,))):
        cut = jaxcau.chunked(around(name), (None, 0), chunk_size=4, axis_0_is_sharded=True)
        assert_close(jax.jit(cut)(W, X), expected)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: pallas_kernel(x[:16, 0], x[:8, 1]),
        lambda x: lapack_cholesky(positive(x[:, 0])),
        lambda x: jax.vmap(lambda row: lapack_cholesky(positive(x[:, 0])) @ x @ row)(x),
        lambda x: jax.vmap(lambda column: lapack_cholesky(positive(column)), 1)(x),
        lambda x: on_the_host(lambda x: x / x.max(0))(jnp.exp(x)),
    ],
)
def test_an_axis_that_a_kernel_has_not_declared_is_not_cut(f):
    assert_close(jax.jit(jaxcau.chunked(f, chunk_size=5))(X), jax.jit(f)(X))


def test_an_exported_call_keeps_the_branch_of_each_platform():
    f = lambda x: lax.platform_dependent(x, cuda=jnp.sin, default=jnp.cos)
    cut = jax.jit(jaxcau.chunked(f, chunk_size=5))
    for platforms, names in (["cuda"], ["sine"]), (["cuda", "cpu"], ["sine", "cosine"]):
        text = jax.export.export(cut, platforms=platforms)(X).mlir_module()
        assert [name for name in ("sine", "cosine") if f"stablehlo.{name}" in text] == names


def test_weights_are_scaled_inside_the_pass_and_one_at_a_time():
    def f(layers, x):
        for packed, scale in layers:
            w = jnp.concatenate([packed & 15, packed >> 4]).astype(np.float32)
            x = jnp.tanh(x @ ((w - 8) * scale).T)
        return x - x.mean(0)

    rng = np.random.default_rng(0)
    layers = [(rng.integers(0, 256, (128, 256), np.uint8), normal(i, 256) / 99) for i in range(12)]
    cut, x = jaxcau.chunked(f, (None, 0), chunk_size=4), normal(0, 16, 256)
    assert_close(optimised(cut, layers, x), optimised(f, layers, x))
    assert "holds whole" not in jaxcau.explain(cut, layers, x)
    text = jax.jit(cut).lower(layers, x).as_text()
    assert "256x256xf32" not in text[: text.index("stablehlo.while")]


def test_a_weight_that_is_compared_or_rounded_coarsely_is_computed_once():
    def f(w, x):
        scaled = w * w + w
        coarse = (w / 3).astype(jnp.float8_e4m3fn).astype(np.float32)
        return x @ scaled + x @ coarse + (x[:, :1, None] * 0 + scaled == scaled.max()).sum(1)

    before = jax.jit(jaxcau.chunked(f, (None, 0), chunk_size=5)).lower(W, X).as_text()
    before = before[: before.index("stablehlo.while")]
    assert "f8E4M3FN" in before and "stablehlo.multiply" in before


def test_parts_of_a_bfloat16_kernels_gradient_as_an_accelerator_adds_them(monkeypatch):
    monkeypatch.setattr(products, "is_for_a_cpu", lambda: False)
    f = jax.grad(lambda w, x: jnp.sum(lax.conv(x, w, (1,), "SAME").astype(np.float32) ** 2))
    w, x = (
        jnp.abs(normal(0, 2, 3, 3, dtype=jnp.bfloat16)),
        jnp.abs(normal(1, 4096, 3, 5, dtype=jnp.bfloat16)),
    )
    actual = jax.jit(jaxcau.chunked(f, (None, 0), chunk_size=2))(w, x)
    assert_close(actual, f(w.astype(np.float32), x.astype(np.float32)), rtol=2**-7)
