"""Memory follows the chunk, and the program does not grow with the batch."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_close, compilations, normal, shaped, temporary_bytes
from jax import lax
from pooling_cases import KEY, normalise

import jaxcau
from jaxcau import nn, vmap_chunked

MIB = 2**20


@pytest.fixture(autouse=True)
def _optimised():
    """Memory is a property of the optimised program."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


def mlp(sizes, norm):
    layers = []
    for before, after in itertools.pairwise(sizes[:-1]):
        layers += [nn.Linear(before, after, key=KEY), *[nn.BatchNorm(after)] * norm, jnp.tanh]
    return nn.Sequential(*layers, nn.Linear(*sizes[-2:], key=KEY))


def training_step(**options):
    def loss(model, xs):
        ys, model = vmap_chunked(model.call_and_update, out_axes=(0, None), **options)(xs)
        return jnp.mean(ys**2), model

    return jax.jit(jax.value_and_grad(loss, has_aux=True))


@pytest.mark.parametrize(("norm", "limit"), [(False, 3 * MIB), (True, 10 * MIB)])
@pytest.mark.slow
def test_the_memory_of_a_gradient_is_flat_in_the_batch(norm, limit):
    model = jax.eval_shape(lambda: mlp([64, 512, 512, 512, 1], norm))
    step = training_step(chunk_size=128)
    small, large, with_remainder = (
        temporary_bytes(step, model, shaped(count, 64)) for count in (4096, 40_960, 40_961)
    )
    assert large <= limit
    assert max(large, with_remainder) <= 1.5 * small


def test_gradient_accumulation_holds_no_gradient_for_each_example():
    def loss(w, x):
        return jnp.sum(jnp.tanh(x @ w))

    @jax.jit
    def accumulate(w, xs):
        total = vmap_chunked(
            lambda x: jaxcau.batch_sum(jax.grad(loss)(w, x)), out_axes=None, chunk_size=8
        )
        return total(xs)

    w, xs = normal(0, 64, 64) / 8, normal(1, 100, 64)
    assert_close(accumulate(w, xs), jax.grad(loss)(w, xs), atol=1e-4)
    assert temporary_bytes(accumulate, w, shaped(100_001, 64)) <= 3 * 8 * w.nbytes


def test_the_program_does_not_grow_with_the_batch():
    model, step = mlp([4, 8, 1], True), training_step(chunk_size=4)
    texts = [step.lower(model, shaped(count, 4)).as_text() for count in (41, 4_000_001)]
    assert texts[0].count("\n") == texts[1].count("\n")


def test_a_second_eager_call_compiles_nothing():
    step = training_step(chunk_size=4).__wrapped__
    model, xs = mlp([4, 8, 1], True), normal(0, 10, 4)
    other_model, other_xs = jax.tree.map(jnp.cos, (model, xs))
    with compilations() as first:
        step(model, xs)
    with compilations() as second:
        (loss, _), _ = step(other_model, other_xs)
    assert first
    assert not second
    assert_close(loss, jnp.mean(jax.vmap(other_model.call)(other_xs) ** 2))


@pytest.mark.slow
def test_memory_limit_holds_and_changes_no_number():
    model, xs = mlp([16, 64, 64, 1], True), normal(0, 2048, 16)
    whole = temporary_bytes(training_step(), model, xs)
    step = training_step(memory_limit=whole // 8)
    assert temporary_bytes(step, model, xs) <= whole // 8

    def by_hand(weights):
        h = xs
        for w in weights[:-1]:
            h = jnp.tanh(normalise(h @ w))
        return jnp.mean((h @ weights[-1]) ** 2)

    (loss, _), grads = step(model, xs)
    expected = jax.value_and_grad(by_hand)([model[i].weight for i in (0, 3, 6)])
    assert_close((loss, [grads[i].weight for i in (0, 3, 6)]), expected)


@pytest.mark.slow
def test_a_limit_that_nothing_fits_says_what_would():
    model, xs = mlp([16, 64, 1], False), shaped(256, 16)
    with pytest.raises(ValueError, match=r"No plan fits memory_limit=100\.") as error:
        training_step(memory_limit=100).lower(model, xs)
    needed = int(re.search(r"needs (\d+) bytes", str(error.value))[1])
    assert temporary_bytes(training_step(memory_limit=needed), model, xs) <= needed


def report(**options):
    def f(w, x):
        wide = jnp.tanh(x @ w)
        narrow = wide.sum()
        return narrow - jaxcau.batch_mean(narrow)

    chunked = vmap_chunked(f, (None, 0), chunk_size=10, **options)
    return jaxcau.explain(chunked, shaped(4, 64), shaped(1000, 4))


def test_the_default_plan_stores_what_is_narrow():
    assert "1000 examples in chunks of 10" in report()
    assert "pools sum; stores float32[] for each example (4,000 bytes)" in report()
    assert "2 passes, 1.0 times the work" in report()


def test_recompute_overrides_the_plan():
    assert "pools sum; stores nothing" in report(recompute=True)
    assert "2 passes, 2.0 times the work" in report(recompute=True)


def test_the_default_plan_keeps_the_work_of_a_deep_model_linear():
    model = jax.eval_shape(lambda: mlp([8] * 42, True))
    text = jaxcau.explain(
        lambda m, xs: vmap_chunked(m.call, chunk_size=4)(xs), model, shaped(64, 8)
    )
    passes, work = re.search(r"(\d+) passes, ([\d.]+) times", text).groups()
    assert int(passes) == 41
    assert float(work) <= 6


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
def test_convolutions_in_the_loop_have_the_order_of_the_fast_cpu_kernels(order):
    def convolve(w, x):
        numbers = order, "OIHW", order
        return lax.conv_general_dilated(x[None], w, (2, 1), "SAME", None, (1, 2), numbers, 2)[0]

    def gradient(vmap):
        return jax.jit(
            jax.grad(lambda *args: jnp.sin(vmap(convolve, (None, 0))(*args)).sum(), (0, 1))
        )

    args = normal(0, 6, 2, 3, 2), normal(1, 5, 4, 7, 4)
    chunked = gradient(functools.partial(vmap_chunked, chunk_size=2))
    assert_close(chunked(*args), gradient(jax.vmap)(*args), atol=1e-4)
    orders = re.findall(r"dim_numbers = (.*?\]), window", chunked.lower(*args).as_text())
    assert set(orders) == {"[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]"}
