"""What fits in any way that a user could name is not refused, and a limit is never only nominal."""

import functools
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from function_cases import FLAT, with_gradient
from helpers import assert_close, normal, shaped, temporary_bytes
from jax.sharding import AxisType

import jaxcau
from benchmarks import programs
from benchmarks import whole_batch_models as models
from benchmarks.counting import count_products
from jaxcau.interpreters.fit.lowering import Call
from jaxcau.interpreters.fit.trials import Count

KIB, MIB = 2**10, 2**20


def cost(f, *args):
    lowered = jax.jit(f).lower(*args)
    return lowered.compile().memory_analysis().temp_size_in_bytes, count_products(lowered)


def test_what_xla_fuses_away_is_not_refused_or_cut():
    """No cut could avoid the N × N array that the sort is written to read."""
    f, x = lambda x: jnp.sort((x[:, None] * x)[::64, ::64].ravel()), shaped(4096)
    limit = 1.05 * temporary_bytes(f, x) + KIB
    assert limit < MIB
    assert (
        jaxcau.explain(jaxcau.chunked(f, "auto", memory_limit=limit), x) == "chunked: all at once"
    )


@pytest.mark.parametrize("in_axes", ["auto", (None, 0)])
def test_the_value_of_pairs_takes_no_more_work_than_whole(in_axes):
    step, shapes = programs.pairs()
    f = lambda *args: step(*args)[0]
    memory, work = cost(jaxcau.chunked(f, in_axes, memory_limit="256MiB"), *shapes)
    assert memory <= 256 * MIB and work == cost(f, *shapes)[1]


def unrolled_decoder(tokens=2048, width=64, layers=3):
    def loss(weights, x):
        for qkv, up in weights:
            q, k, v = (h.reshape(tokens, 4, -1) for h in jnp.split(x @ qkv, 3, -1))
            x = x + jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
            x = x + jax.nn.silu(x @ up) @ up.T
        return jnp.mean(x**2)

    weights = [(shaped(width, 3 * width), shaped(width, 4 * width))] * layers
    return jax.grad(loss), (weights, shaped(tokens, width))


def mlp_with_norms():
    loss = functools.partial(models.mlp_loss, key=models.KEY, norm=True)
    params = jax.eval_shape(lambda: models.mlp_params((16, 128, 64, 128, 10)))
    return jax.grad(loss), (params, (shaped(8200, 16), shaped(8200, dtype=np.int32)))


def contrastive():
    return with_gradient(FLAT["InfoNCE"], 0), (shaped(4, 4), shaped(2048, 4))


@pytest.mark.parametrize("in_axes", ["auto", (None, 0)])
@pytest.mark.parametrize(
    ("build", "chunk_size", "slack"),
    [
        (unrolled_decoder, 64, 1.67),
        (unrolled_decoder, 8, 1.03),
        (mlp_with_norms, 1, 1.03),
        (mlp_with_norms, 256, 1.03),
        (contrastive, 16, 1.03),
    ],
)
@pytest.mark.slow
def test_what_fits_with_some_chunk_size_fits_with_no_more_work(build, chunk_size, slack, in_axes):
    f, args = build()
    memory, work = cost(jaxcau.chunked(f, (None, 0), chunk_size=chunk_size), *args)
    ours = cost(jaxcau.chunked(f, in_axes, memory_limit=slack * memory), *args)
    assert ours[0] <= slack * memory and ours[1] <= 1.1 * work


@pytest.mark.slow
def test_a_plan_is_found_although_single_rows_take_more(monkeypatch):
    """As where XLA gives a weight another layout, and so a copy, for a product with one row."""
    measure, least = Call.measure, 300 * KIB

    def with_a_cliff(call, plan):
        is_thin = plan is not None and min(plan.sizes.values()) < 4
        return Count(max(measure(call, plan).binding, least) + 10 * MIB * is_thin)

    monkeypatch.setattr(Call, "measure", with_a_cliff)
    f, args = mlp_with_norms()
    with pytest.raises(ValueError, match=r"needs \d{6} bytes") as error:
        jaxcau.explain(jaxcau.chunked(f, (None, 0), memory_limit=100 * KIB), *args)
    needed = int(re.search(r"needs (\d+) bytes", str(error.value))[1])
    assert "passes" in jaxcau.explain(jaxcau.chunked(f, (None, 0), memory_limit=needed), *args)


def wide_loss(w, x):
    return jnp.mean(jnp.tanh(jnp.tanh(x @ w) @ w.T) ** 2)


def test_more_chunk_sizes_are_tried_when_a_limit_is_nearly_met(monkeypatch):
    """As where XLA's count happens to be lowest at a size that the model has no reason to pick."""

    def lowest_at_five(call, plan):
        is_five = plan is not None and list(plan.sizes.values()) == [5]
        return Count((90 if is_five else 110) * KIB)

    monkeypatch.setattr(Call, "measure", lowest_at_five)
    cut = jaxcau.chunked(wide_loss, "auto", memory_limit=100 * KIB)
    assert "in chunks of 5" in jaxcau.explain(cut, shaped(8, 64), shaped(1009, 8))


def test_unrelated_axes_of_one_length_are_tried_as_one(monkeypatch):
    """`in_axes=0` ties them, and XLA may take less for one loop than for two."""
    measure = Call.measure

    def more_for_two_loops(call, plan):
        has_two = plan is not None and len(plan.sizes) > 1
        return Count(measure(call, plan).binding + MIB * has_two)

    def f(x, y):
        return sum(jnp.mean(jnp.sort(jnp.sin(z[:, None] * jnp.arange(64.0))) ** 3) for z in (x, y))

    monkeypatch.setattr(Call, "measure", more_for_two_loops)
    args, limit = (normal(0, 1009), normal(1, 1009)), 32 * KIB
    cut = jax.jit(jaxcau.chunked(f, "auto", memory_limit=limit)).lower(*args).compile()
    assert cut.memory_analysis().temp_size_in_bytes <= limit
    assert_close(cut(*args), f(*args))


@pytest.mark.parametrize(
    ("f", "shapes"),
    [
        (functools.partial(jnp.einsum, "anb,n->ab"), [(6, 4001, 5), (4001,)]),
        (functools.partial(jnp.einsum, "anb,cnb->ac"), [(6, 4001, 5), (7, 4001, 5)]),
        (lambda x, k: jax.lax.conv(x, k, (1,), "VALID"), [(6, 4001, 7), (5, 4001, 5)]),
    ],
    ids=["a vector", "two axes", "channels"],
)
def test_an_axis_that_only_the_arguments_have_is_found(f, shapes):
    """XLA copies them into another layout, although the function computes nothing that large."""
    args, limit = [normal(seed, *shape) for seed, shape in enumerate(shapes)], 32 * KIB
    assert temporary_bytes(f, *args) > 10 * limit
    first, recalled = (
        jax.jit(jaxcau.chunked(f, "auto", memory_limit=limit)).lower(*args) for _ in range(2)
    )
    compiled = first.compile()
    assert limit / 4 < compiled.memory_analysis().temp_size_in_bytes <= limit
    assert_close(compiled(*args), f(*args), atol=1e-3)
    assert recalled.as_text() == first.as_text()


@pytest.mark.parametrize("in_axes", ["auto", (None, 0)])
def test_rows_on_an_auto_mesh_keep_the_limit_or_are_told_how_to(in_axes):
    step, limit = jax.grad(wide_loss), 256 * KIB
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (AxisType.Auto,))):
        w = jax.device_put(normal(0, 16, 64) / 4, jax.P())
        x = jax.device_put(normal(1, 16_384, 16), jax.P("data"))
        unflagged = jaxcau.chunked(step, in_axes, memory_limit=limit)
        if in_axes == "auto":  # It finds the axis among the arguments of the program.
            assert temporary_bytes(unflagged, w, x) <= limit
        else:
            with pytest.raises(ValueError, match="Pass axis_0_is_sharded=True"):
                temporary_bytes(unflagged, w, x)
        cut = jaxcau.chunked(step, in_axes, memory_limit=limit, axis_0_is_sharded=True)
        assert temporary_bytes(cut, w, x) <= limit
        assert_close(jax.jit(cut)(w, x), jax.jit(step)(w, x))


def sequences_loss(w, xs):
    h = jnp.tanh(xs @ w)
    return jnp.mean((jax.nn.softmax(h @ h.mT) @ h) ** 2)


@pytest.mark.parametrize("in_axes", ["auto", (None, 0)])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_chunk_is_cut_again_on_each_device(axis_type, in_axes):
    step, limit = jax.grad(sequences_loss), 128 * KIB
    args = normal(0, 3, 4), normal(1, 4, 251, 3)
    expected = jax.jit(step)(*args)
    with jax.set_mesh(jax.make_mesh((2,), ("data",), (axis_type,))):
        args = jax.device_put(args, (jax.P(), jax.P("data")))
        cut = jaxcau.chunked(step, in_axes, memory_limit=limit, axis_0_is_sharded=True)
        compiled = jax.jit(cut).lower(*args).compile()
        assert compiled.memory_analysis().temp_size_in_bytes <= limit
        assert_close(compiled(*args), expected)


MEASURE_THE_PROCESS = """
import ctypes, re, sys
import jax, jax.numpy as jnp, numpy as np
import jaxcau

def twice_a_kernel(x, z):
    kernel = jnp.tanh(z @ z.T)
    return x.sum(0) + (kernel @ (kernel @ z)).sum(0)

def attention(x, z):
    return x.sum(0) + (jax.nn.softmax(z @ z.T) @ z).sum(0)

def mebibytes(field):
    return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) / 1024

x, z = np.ones((100, 4), np.float32), jnp.full((6000, 4), 0.01)
tools = jaxcau.chunked, jaxcau.chunked, jaxcau.streamed
for f in twice_a_kernel, attention:
    for tool, in_axes in zip(tools, ["auto", (0, None), (0, None)]):
        cut = tool(f, in_axes, memory_limit="8MiB")
        jax.block_until_ready(cut(x, z))
        ctypes.CDLL(None).malloc_trim(0)
        open("/proc/self/clear_refs", "w").write("5")
        before = mebibytes("VmRSS")
        jax.block_until_ready(cut(x, z))
        print(mebibytes("VmHWM") - before)
"""


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="It needs Linux.")
@pytest.mark.slow
def test_the_process_grows_by_about_the_limit():
    """Whole, each of these allocates 137 MiB. For the attention XLA counts none of that."""
    command = [sys.executable, "-c", MEASURE_THE_PROCESS]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    growth = list(map(float, printed.split()))
    assert len(growth) == 6 and max(growth) < 16


def gradient_of_layers(weights, x):
    return jax.grad(
        lambda ws: jnp.mean(functools.reduce(lambda h, w: jnp.tanh(h @ w), ws, x) ** 2)
    )(weights)


def descend(weights, gradient):
    return jax.tree.map(lambda w, g: w - 0.1 * g, weights, gradient)


LAYERS = [shaped(256, 256)] * 6, shaped(4096, 256)  # The gradient has 1.5 MiB.


@pytest.mark.slow
def test_a_limit_holds_or_is_refused_when_the_arguments_are_donated():
    def with_limit(limit, donated):
        step = lambda weights, x: descend(weights, gradient_of_layers(weights, x))
        jitted = jax.jit(
            jaxcau.chunked(step, (None, 0), memory_limit=limit), donate_argnums=donated
        )
        return jitted.lower(*LAYERS).compile().memory_analysis().temp_size_in_bytes

    assert with_limit(MIB, ()) <= MIB
    with pytest.raises(ValueError, match=r"(?s)arguments are donated.*jaxcau\.jit") as caught:
        with_limit(MIB, 0)
    assert with_limit(caught.value.needed, 0) <= caught.value.needed


def test_a_gradient_alone_is_still_a_result_when_the_weights_are_donated():
    gradient = jaxcau.chunked(gradient_of_layers, (None, 0), memory_limit=MIB)
    step = jax.jit(lambda weights, x: descend(weights, gradient(weights, x)), donate_argnums=0)
    assert step.lower(*LAYERS).compile().memory_analysis().temp_size_in_bytes <= 2.5 * MIB
