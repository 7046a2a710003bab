"""The compiled program keeps its limit, and more memory never costs more work."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from function_cases import FLAT, KEY, hidden, narrow, with_gradient
from helpers import assert_close, normal, shaped, temporary_bytes

import jaxcau
from benchmarks import whole_batch_models as models
from benchmarks.counting import count_products
from jaxcau import vmap_chunked

W = normal(0, 4, 4) / 2
KIB, MIB = 2**10, 2**20


def limited(f, limit, **options):
    return jaxcau.chunked(f, (None, 0), memory_limit=limit, **options)


def mlp_with_norms():
    loss = functools.partial(models.mlp_loss, key=KEY, norm=True)
    params = jax.eval_shape(lambda: models.mlp_params((16, 128, 64, 128, 10)))
    return jax.grad(loss), params, (shaped(8200, 16), shaped(8200, dtype=np.int32))


def resnet():
    model, images = models.ResNet(4, (1,)), shaped(512, 16, 16, 3)
    step = functools.partial(models.resnet_step(model), key=KEY)
    return step, jax.eval_shape(model.init, KEY, images), (images, shaped(512, dtype=np.int32))


def contrastive():
    return with_gradient(FLAT["InfoNCE"], 0), W, shaped(2048, 4)


@pytest.mark.parametrize("build", [mlp_with_norms, resnet, contrastive])
@pytest.mark.slow
def test_each_limit_is_kept_and_less_memory_never_means_less_work(build):
    step, *args = build()
    whole, work = temporary_bytes(step, *args), [count_products(jax.jit(step).lower(*args))]
    for share in 0.8, 0.4, 0.25, 0.12, 0.04:
        lowered = jax.jit(limited(step, share * whole)).lower(*args)
        assert lowered.compile().memory_analysis().temp_size_in_bytes <= share * whole
        work.append(count_products(lowered))
    assert work == sorted(work)
    assert work[0] < work[-1]


@pytest.mark.slow
def test_what_fits_whole_runs_whole():
    step, x = with_gradient(FLAT["two norms"], 0), shaped(4096, 4)
    whole = temporary_bytes(step, W, x)
    assert jaxcau.explain(limited(step, 1.05 * whole), W, x) == "chunked: 4096 rows at once"
    assert "while" not in jax.jit(limited(step, 1.05 * whole)).lower(W, x).as_text()
    assert "in chunks of" in jaxcau.explain(limited(step, 0.95 * whole), W, x)


def test_the_chunk_is_picked_for_the_cache_and_not_to_fill_the_limit():
    step, x = with_gradient(FLAT["rows alone"], 0), shaped(2**24, 4)
    assert 64 * KIB < temporary_bytes(limited(step, "1GiB"), W, x) < 32 * MIB


@pytest.mark.parametrize(
    ("text", "count"), [("8GiB", 2**33), ("1.5 KiB", 1536), ("2mib", 2**21), ("70 B", 70)]
)
def test_a_limit_with_a_unit(text, count):
    (eqn,) = jax.make_jaxpr(jaxcau.chunked(jnp.sin, memory_limit=text))(W).eqns
    assert eqn.params["chunking"].memory_limit == count


def test_the_error_gives_the_least_limit_and_the_lines_in_the_way():
    f, x = lambda w, x: narrow(jnp.sort(hidden(w, x), None).reshape(-1, 32)), shaped(4096, 4)
    with pytest.raises(
        ValueError, match=r"held whole: float32\[131072\] .* sort at .*limits\.py:\d+"
    ) as error:
        temporary_bytes(limited(f, "100KiB"), W, x)
    needed = int(re.search(r"needs (\d+) bytes", str(error.value))[1])
    assert 0.9 * needed <= temporary_bytes(limited(f, needed), W, x) <= needed


def test_a_trial_that_the_compiler_refuses_does_not_end_the_search(monkeypatch, capsys):
    compile_, refused = jax.stages.Lowered.compile, []

    def refuse_the_first_two(*args):
        if len(refused) < 2:
            refused.append(args)
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return compile_(*args)

    monkeypatch.setattr(jax.stages.Lowered, "compile", refuse_the_first_two)
    f, x = FLAT["two norms"], normal(1, 4000, 4)
    assert_close(limited(f, "1GiB", progress=True)(W, x), jax.jit(f)(W, x), atol=1e-4)
    shown = capsys.readouterr().err
    assert "planning: trying it whole" in shown
    assert shown.count("planning: compiling a trial") >= 2


def one_row(w, x):
    h = jnp.tanh(x @ w)
    return (h - jaxcau.batch_mean(h)) @ w.T


@pytest.mark.parametrize(
    ("wrap", "shape"),
    [
        (lambda **limit: vmap_chunked(one_row, (None, 1), **limit), (64, 16_384)),
        (lambda **limit: vmap_chunked(one_row, (None, 0), 1, **limit), (16_384, 64)),
        (
            lambda **limit: jax.vmap(
                vmap_chunked(one_row, (None, 0), **limit), (None, 0), axis_name="sets"
            ),
            (2, 16_384, 64),
        ),
    ],
    ids=["in_axes=1", "out_axes=1", "under a vmap"],
)
def test_no_copy_of_the_batch_whatever_the_axes(wrap, shape):
    for options in {"chunk_size": 64}, {"memory_limit": MIB // 2}:
        assert temporary_bytes(wrap(**options), shaped(64, 128), shaped(*shape)) <= MIB // 2


def test_one_function_keeps_its_limit_for_other_in_axes():
    f = lambda w, x: jnp.tanh(jnp.sin(w) @ jnp.cos(w) @ x).sum()
    for in_axes, w in ((None, 0), shaped(64, 64)), ((0, 0), shaped(4096, 64, 64)):
        mapped = vmap_chunked(f, in_axes, memory_limit=MIB // 4)
        assert temporary_bytes(mapped, w, shaped(4096, 64)) <= MIB // 4


def two_layers(w, x):
    return jnp.tanh(jnp.tanh(x @ w) @ w).sum()


def test_a_value_is_not_charged_for_a_gradient():
    mapped, args = (
        vmap_chunked(two_layers, (None, 0), memory_limit=10**6),
        (
            shaped(1024, 1024),
            shaped(4096, 1024),
        ),
    )
    assert temporary_bytes(mapped, *args) <= 10**6
    assert int(re.search(r"in chunks of (\d+)", jaxcau.explain(mapped, *args))[1]) >= 32


def test_a_limit_just_under_one_weight_names_the_cause():
    w, x = shaped(1024, 1024), shaped(4096, 1024)
    mapped = vmap_chunked(two_layers, (None, 0), memory_limit=4 * MIB - KIB)
    with pytest.raises(ValueError, match=r"part of a total: float32\[1024, 1024\] \(4\.0 MiB\)"):
        temporary_bytes(jax.grad(lambda w, x: mapped(w, x).sum()), w, x)
