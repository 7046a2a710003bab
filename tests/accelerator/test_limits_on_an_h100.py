"""A limit is checked by the compiler of the devices that the program is for, present or not."""

import re
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from compiling import MIB, compiled, on_h100, temporary
from jax import lax
from jax.sharding import AxisType

import jaxcau
from benchmarks import programs
from benchmarks.counting import count_products
from benchmarks.described import GIB, mesh_of_eight, placed, total_bytes


def chunk_sizes(f, *args):
    return [int(size) for size in re.findall(r"chunks of (\d+)", jaxcau.explain(f, *args))]


def loss(weights, x):
    for w in weights:
        x = jnp.tanh(x @ w)
    return jnp.mean(x**2)


def adam_step(state, x):
    weights, means, squares = state
    gradients = jax.grad(loss)(weights, x)
    means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, means, gradients)
    squares = jax.tree.map(lambda v, g: 0.99 * v + 0.01 * g * g, squares, gradients)
    update = lambda w, m, v: w - 1e-3 * m / (jnp.sqrt(v) + 1e-8)
    return jax.tree.map(update, weights, means, squares), means, squares


def donating(limit):
    args = ([on_h100(4096, 4096)] * 6,) * 3, on_h100(65536, 4096)
    return compiled(
        jaxcau.chunked(adam_step, (None, 0), memory_limit=limit), *args, donate_argnums=0
    )


def test_a_limit_that_donation_would_break_is_refused_and_the_one_named_holds():
    with pytest.raises(ValueError, match="No plan fits") as refusal:
        donating(128 * MIB)
    assert temporary(donating(refusal.value.needed)) <= refusal.value.needed < 450 * MIB


@pytest.mark.parametrize("limit", [600, 2000])
def test_a_chunk_uses_the_room(limit):
    """The gradients take 384 MiB. Twice the rows would not fit in the rest."""
    size = temporary(donating(limit * MIB)) / MIB
    assert size <= limit
    assert size - 384 > 0.4 * (limit - 384)


@pytest.mark.parametrize(("rows", "limit"), [(100_003, 700), (1_000_000, 300), (65_537, 200)])
def test_chunks_are_multiples_that_fill_the_matrix_units(rows, limit):
    f = jaxcau.chunked(jax.grad(loss), (None, 0), memory_limit=limit * MIB)
    args = [on_h100(1024, 1024)] * 6, on_h100(rows, 1024)
    (size,) = chunk_sizes(f, *args)
    assert size % 128 == 0
    assert f"f32[{size},1024]" in compiled(f, *args).as_text()


def test_trials_are_compiled_as_the_real_program_will_be():
    f, options = jaxcau.chunked(jax.grad(loss), (None, 0), memory_limit="50MiB"), []
    compile_ = jax.stages.Lowered.compile

    def recording(lowered, own=None):
        options.append(own)
        executable = compile_(lowered, own)
        assert "__triton" in executable.as_text()
        return executable

    with mock.patch.object(jax.stages.Lowered, "compile", recording):
        jax.jit(f).lower([on_h100(256, 256)] * 3, on_h100(2**18, 256))
    assert set(options) == {None}


def test_a_limit_below_the_workspace_of_cublas_holds_for_all_else():
    args = on_h100(256, 256, dtype=jnp.complex64), on_h100(2**17, 256, dtype=jnp.complex64)
    f = lambda w, x: jnp.abs(x @ w).sum()
    cut = lambda limit: jaxcau.chunked(f, (None, 0), chunk_size=128, memory_limit=limit * MIB)
    with pytest.warns(UserWarning, match="exceeds its limit by up to 32.0 MiB, which cuBLAS"):
        assert temporary(compiled(cut(1), *args)) <= (1 + 32) * MIB
    assert temporary(compiled(cut(34), *args)) <= 34 * MIB


def test_by_default_a_step_gets_what_the_cards_allocator_would_give():
    step = jaxcau.jit(lambda x: jnp.sort(x[:, None] * x).sum(), progress=True)
    assert "of memory=53.4 GiB" in jaxcau.explain(step, on_h100(200_000))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_spread_weights_are_gathered_one_layer_at_a_time(axis_type):
    mesh = mesh_of_eight(axis_type)
    whole, rows, spread = (
        jax.NamedSharding(mesh, jax.P(*s)) for s in ([], ["data"], [None, "data"])
    )

    @jax.value_and_grad
    def step(weights, x):
        gathered = lambda w: jax.reshard(w, whole) if axis_type == AxisType.Explicit else w
        return jnp.mean(
            lax.scan(lambda h, w: (jnp.tanh(h @ gathered(w)), None), x, weights)[0] ** 2
        )

    args = placed(on_h100(16, 4096, 4096), spread), placed(on_h100(16384, 4096), rows)
    cut = lambda **options: jaxcau.chunked(step, (None, 0), axis_0_is_sharded=True, **options)
    by_size, by_limit = (
        compiled(cut(chunk_size=256), *args),
        compiled(cut(memory_limit="800MiB"), *args),
    )
    fitted = (
        jaxcau.jit(step, memory="1100MiB", out_shardings=(whole, spread)).lower(*args).compile()
    )
    assert temporary(by_size) < 0.7 * temporary(compiled(step, *args))
    assert temporary(by_limit) <= 800 * MIB
    assert total_bytes(fitted) <= 1100 * MIB
    for executable in by_size, by_limit, fitted:
        assert re.search(r"f32\[4096,4096\].* all-gather", executable.as_text())
        assert not re.search(r"f32\[16,4096,4096\].* all-gather", executable.as_text())


def test_an_8b_decoder_fits_131072_tokens_with_the_experts_work():
    f, shapes = programs.decoder_8b()
    lowered = jaxcau.jit(f, memory="76GiB").lower(*placed(shapes))
    by_hand = jax.jit(programs.decoder_8b(by_hand=True)[0]).lower(*shapes)
    assert total_bytes(lowered.compile()) <= 76 * GIB
    assert count_products(lowered) <= 1.1 * count_products(by_hand)


def test_it_fits_twice_as_many_too():
    f, shapes = programs.decoder_8b(tokens=262_144)
    assert total_bytes(jaxcau.jit(f, memory="76GiB").lower(*placed(shapes)).compile()) <= 76 * GIB


def test_the_manuals_question_is_answered(capsys, monkeypatch):
    monkeypatch.chdir(root := Path(__file__).parents[2])
    (code,) = re.findall(
        r"```python.*?\n(.*?)```", (root / "docs/accelerators.md").read_text(), re.S
    )
    exec(code, {})
    assert re.search(
        r"in chunks of \d+.* in all, of memory=18.6 GiB", capsys.readouterr().out, re.S
    )
