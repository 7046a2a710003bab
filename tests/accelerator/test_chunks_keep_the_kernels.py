"""In chunks, a product gets the kernel and the memory that it gets in a loop by hand."""

import re

import jax
import jax.numpy as jnp
import pytest
from compiling import ONLY_CUBLAS, compiled, library_calls, mapped_by_hand, on_h100, temporary
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.experimental.compute_on import compute_on
from jax.experimental.layout import Layout, with_layout_constraint
from jax.experimental.pallas import triton

import jaxcau
from benchmarks.described import h100s

BF16, F8, SCALE = jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e8m0fnu


def chunked(f, size):
    return jaxcau.chunked(f, (None, 0), chunk_size=size)


def convolve(x, w, stride=1):
    order = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, w, (stride, stride), "SAME", dimension_numbers=order)


def test_int8_weights_are_scaled_one_at_a_time():
    def f(layers, x):
        for w, scale in layers:
            x = jnp.tanh(x @ (w.astype(BF16) * scale))
        return x

    layers = [(on_h100(4096, 4096, dtype=jnp.int8), on_h100(4096, dtype=BF16))] * 16
    args = layers, on_h100(16384, 4096, dtype=BF16)
    ours, by_hand = (compiled(wrap(f, 512), *args) for wrap in (chunked, mapped_by_hand))
    assert temporary(ours) <= 1.05 * temporary(by_hand)


def test_a_float8_product_keeps_its_kernel():
    f = lambda w, x: (x.astype(BF16) * w[1]) @ (w[0].astype(BF16) * w[2])
    w = on_h100(4096, 4096, dtype=F8), on_h100(dtype=BF16), on_h100(dtype=BF16)
    ours = compiled(
        chunked(f, 512), w, on_h100(16384, 4096, dtype=F8), compiler_options=ONLY_CUBLAS
    )
    assert library_calls(ours) == {"__cublas$lt$matmul$f8": 1}


def test_the_gradient_of_a_strided_convolution_keeps_its_kernel():
    f = lambda w, x: jax.grad(lambda x: jnp.sum(convolve(x, w, 2) ** 2))(x)
    args = on_h100(3, 3, 64, 128), on_h100(256, 64, 64, 64)
    calls = library_calls(compiled(chunked(f, 32), *args))
    assert calls == library_calls(compiled(f, *args))
    assert calls["__cudnn$convBackwardInput"] == 1


def test_the_gradient_of_a_bfloat16_kernel_keeps_bfloat16_operands():
    f = jax.grad(lambda w, x: jnp.sum(convolve(x, w).astype(jnp.float32) ** 2))

    def by_hand(w, x):
        add = lambda total, rows: (total + f(w, rows), None)
        return lax.scan(add, jnp.zeros(w.shape), x.reshape(-1, 32, *x.shape[1:]))[0]

    args = on_h100(3, 3, 128, 128, dtype=BF16), on_h100(256, 64, 64, 128, dtype=BF16)
    ours = compiled(chunked(f, 32), *args)
    assert re.findall(r"= \((\w+)\[.*convBackwardFilter", ours.as_text()) == ["bf16"]
    assert temporary(ours) <= 1.05 * temporary(compiled(by_hand, *args))


def double(x, out):
    out[...] = 2 * x[...]


def scaled_product(h):
    scales = {"lhs_scale": h[:, :32].astype(SCALE), "rhs_scale": jnp.ones((32, 1024), SCALE)}
    w = jnp.eye(1024, dtype=F8)
    return lax.scaled_dot(h.astype(F8), w, **scales, preferred_element_type=jnp.float32)


def offloading(h):
    policy = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=["h"],
        offload_src="device",
        offload_dst="pinned_host",
    )
    layer = jax.checkpoint(lambda h, _: (jnp.sin(checkpoint_name(h * h, "h")), None), policy=policy)
    return jax.grad(lambda h: lax.scan(layer, h, length=4)[0].sum())(h)


ROW = jax.ShapeDtypeStruct((1024,), jnp.float32)
# Each has what must still be in the program.
OPERATIONS = {
    "ffi_call": (
        jax.vmap(jax.ffi.ffi_call("cu_lu_pivots_to_permutation", ROW, vmap_method="expand_dims")),
        "cu_lu_pivots_to_permutation",
    ),
    "scaled_dot": (scaled_product, "f8e4m3fn"),
    "layout": (lambda h: with_layout_constraint(h, Layout((1, 0))), "LayoutConstraint"),
    "compute_on": (
        compute_on(jnp.sin, compute_type="device_host", out_memory_spaces=jax.memory.Space.Device),
        "HostExecute",
    ),
    "offloading": (offloading, "S(5)"),
    "platforms": (
        lambda h: lax.platform_dependent(h, cuda=jnp.sin, default=lambda h: jnp.sort(h, 0)),
        "sine",
    ),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_it_is_cut_along_the_batch(name):
    operation, mark = OPERATIONS[name]
    f = lambda w, x: (operation(x @ w) @ w).sum(0)
    args = on_h100(1024, 1024), on_h100(65536, 1024)
    lowered = jax.jit(chunked(f, 512)).lower(*args)
    ours = lowered.compile()
    assert temporary(ours) < temporary(compiled(f, *args)) / 16
    assert mark in lowered.as_text() + ours.as_text()


@pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")
def test_a_pallas_kernel_under_vmap_gets_the_grid_of_a_chunk():
    kernel = pl.pallas_call(double, ROW, compiler_params=triton.CompilerParams())
    f = lambda w, x: (jax.vmap(kernel)(x @ w) @ w).sum(0)
    device = jax.sharding.AbstractDevice(h100s()[0].device_kind, None, "cuda")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        text = jax.jit(chunked(f, 512)).lower(on_h100(1024, 1024), on_h100(65536, 1024)).as_text()
    assert re.findall(r"grid_x = (\d+)", text) == ["512"]
