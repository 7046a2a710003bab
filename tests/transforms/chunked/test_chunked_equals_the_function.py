"""`chunked(f)` gives what `f` gives, in the memory that it says."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from function_cases import (
    FLAT,
    KEY,
    WHOLE,
    center_gradient,
    clip,
    hidden,
    narrow,
    norm,
    with_gradient,
)
from helpers import assert_close, assert_equal, normal, shaped, temporary_bytes
from jax import lax

import jaxcau
from benchmarks.counting import count_products

W, X = normal(0, 4, 4) / 2, normal(1, 14, 4)
CASES = FLAT | WHOLE


def chunked(f, chunk_size=4, **options):
    return jaxcau.chunked(f, (None, 0), chunk_size=chunk_size, **options)


@pytest.mark.parametrize("name", CASES)
def test_the_gradient_inside_and_outside(name):
    f = CASES[name]
    expected = jax.jit(with_gradient(f))(W, X)
    assert_close(jax.jit(chunked(with_gradient(f)))(W, X), expected, rtol=1e-3, atol=2e-4)
    assert_close(jax.jit(with_gradient(chunked(f, 7)))(W, X), expected, rtol=1e-3, atol=2e-4)


@pytest.mark.parametrize("name", FLAT)
def test_nothing_wide_grows_with_the_batch(name):
    """At this size one array of `hidden` has 32 MiB, and one of N × N far more."""
    count = 2**18
    is_quadratic = f"{count},{count}]" in str(jax.make_jaxpr(FLAT[name])(W, shaped(count, 4)))
    step = chunked(with_gradient(FLAT[name], 0), 2 if is_quadratic else 64)
    assert temporary_bytes(step, W, shaped(count, 4)) < count * 4 * (64 if is_quadratic else 8)


@pytest.mark.parametrize("name", WHOLE)
def test_what_is_held_whole_is_named_with_the_users_line(name):
    step, x = chunked(with_gradient(WHOLE[name], 0)), shaped(4096, 4)
    with pytest.warns(jaxcau.WholeBatchWarning, match=r"\[.*4096.*\] \(.*\), for .* at .*\.py:\d+"):
        jax.jit(step).lower(W, x)
    assert re.search(
        r"(holds whole|stores) .*function_cases\.py:\d+", jaxcau.explain(step, W, x), re.S
    )


@pytest.mark.parametrize(
    "options",
    [{"chunk_size": size} for size in (1, 13, 14, 100, None)]
    + [{"recompute": True}, {"recompute": False}, {"chunk_size": None, "memory_limit": "1MiB"}],
    ids=str,
)
def test_any_chunk_size_and_plan(options):
    step = with_gradient(FLAT["norm and dropout"])
    assert_close(jax.jit(chunked(step, **options))(W, X), jax.jit(step)(W, X), atol=1e-4)


@pytest.mark.parametrize("count", [0, 1])
def test_no_rows_and_one_row(count):
    f = lambda w, x: (hidden(w, x), hidden(w, x).sum(0) + 1)
    assert_close(chunked(f)(W, X[:count]), f(W, X[:count]))


@pytest.mark.slow
def test_random_numbers_are_the_same_bit_for_bit():
    def draws(key, x):
        return (
            jax.random.bernoulli(key, 0.5, x.shape) & (x == x),
            jax.random.normal(key, x.shape[::-1]).T + 0 * x,
            jax.random.categorical(key, x),
            jax.random.randint(key, x.shape, 0, 1000) + (x != x),
            jax.random.uniform(key, x.shape, jnp.bfloat16) * (x == x),
        )

    for key in KEY, jax.random.PRNGKey(1):
        assert_equal(jax.jit(chunked(draws))(key, X), jax.jit(draws)(key, X))
    with jax.threefry_partitionable(False):
        assert_equal(jax.jit(chunked(draws))(KEY, X), jax.jit(draws)(KEY, X))


def test_equal_sizes_mislead_nothing():
    def loss(w, x):
        noisy = w + 0.01 * jax.random.normal(KEY, w.shape)
        return jnp.mean(jnp.tanh(norm(jnp.tanh(x @ noisy) * jnp.arange(len(w))) @ w.T) ** 2)

    w, x, step = normal(0, 512, 512) / 22, normal(1, 512, 512), jax.value_and_grad(loss)
    assert_close(jax.jit(chunked(step, 100))(w, x), jax.jit(step)(w, x))
    assert "holds whole" not in jaxcau.explain(chunked(step, 100), w, x)


def test_a_masked_mean_costs_no_extra_work():
    step, x = jax.value_and_grad(FLAT["masked mean"]), shaped(1001, 4)
    assert count_products(jax.jit(chunked(step)).lower(W, x)) == count_products(
        jax.jit(step).lower(W, x)
    )


@pytest.mark.parametrize("in_axes", [1, -1])
def test_the_rows_on_another_axis(in_axes):
    f = lambda w, x: norm(hidden(w, x.T)).T
    actual = jaxcau.chunked(with_gradient(f), (None, in_axes), chunk_size=3)(W, X.T)
    assert_close(actual, with_gradient(f)(W, X.T), atol=1e-4)


def test_types_are_those_of_the_function():
    def f(k, x):
        keys = jax.vmap(jax.random.key)(x[:, 0].astype(int))
        return k * 2, jnp.full(len(x), 2.0), (x > 0).sum(0), (1j * x).mean(0), keys, "text", None, 3

    actual, expected = chunked(f)(jnp.asarray(3), X), f(jnp.asarray(3), X)
    assert actual[5:] == expected[5:]
    assert_close(actual[:5], expected[:5])
    assert list(map(jax.typeof, actual[:5])) == list(map(jax.typeof, expected[:5]))


def test_a_long_sum_does_not_stall():
    mean = jaxcau.chunked(lambda x: (jnp.mean(x), jnp.cumsum(x)[-1]), chunk_size=1)
    assert [float(y) for y in mean(np.ones(20_000_000, np.float32))] == [1, 20_000_000]


@pytest.mark.parametrize("in_scan", [False, True])
def test_sixteen_bit_gradients_are_added_up_in_float32(in_scan):
    def loss(w, x):
        h = lax.scan(lambda h, _: (h @ w, None), x, length=1)[0] if in_scan else x @ w
        return h.astype(np.float32).sum()

    ones = jnp.ones((2048, 2), jnp.bfloat16)
    gradient = chunked(jax.grad(loss), 1)(ones[:2], ones)
    assert (gradient.dtype, gradient.tolist()) == (jnp.bfloat16, [[2048] * 2] * 2)


def test_float64():
    with jax.enable_x64():
        x = 1 + 1e-12 * np.arange(14)
        assert_close(
            jaxcau.chunked(lambda x: x - x.mean(), chunk_size=3)(x), x - x.mean(), atol=1e-15
        )


def total(f):
    return lambda w, x: jnp.sum(jnp.sin(f(w, x)))


TRANSFORMATIONS = {
    "eager": lambda f: f,
    "jvp": lambda f: lambda w, x: jax.jvp(f, (w, x), (w**2, x**2)),
    "linearize": lambda f: lambda w, x: jax.linearize(f, w, x)[1](w**2, x**2),
    "hessian": lambda f: jax.hessian(total(f)),
    "gradient penalty": lambda f: jax.grad(lambda w, x: (jax.grad(total(f), 1)(w, x) ** 2).sum()),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(total(f))),
    "ensemble": lambda f: lambda w, x: jax.vmap(f, (0, None))(jnp.stack([w, w.T]), x),
    "tasks": lambda f: (
        lambda w, x: jax.vmap(jax.grad(total(f)), (None, 1))(w, jnp.stack([x, x**2], 1))
    ),
    "named vmap": lambda f: (
        lambda w, x: jax.vmap(lambda x: f(w, x - lax.pmean(x, "i")), axis_name="i")(
            jnp.stack([x, x**2])
        )
    ),
    "scan": lambda f: jax.grad(
        lambda w, x: jnp.sin(lax.scan(lambda h, _: (h + f(w, h)[:, None], 0), x, length=2)[0]).sum()
    ),
    "itself": lambda f: f,
}


def model(w, x):
    return narrow(norm(hidden(w, x))[:, :8])


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformations_inside_and_outside(name):
    transform = chunked if name == "itself" else TRANSFORMATIONS[name]
    jit = (lambda f: f) if name == "eager" else jax.jit
    expected = jax.jit(TRANSFORMATIONS[name](model))(W, X)
    assert_close(jit(transform(chunked(model, 7)))(W, X), expected, rtol=2e-3, atol=1e-3)
    assert_close(jit(chunked(transform(model), 7))(W, X), expected, rtol=2e-3, atol=1e-3)


@pytest.mark.parametrize("rule", [clip, center_gradient])
def test_second_derivatives_through_rules_that_see_the_whole_cotangent(rule):
    def penalty(wrap):
        loss = total(wrap(lambda w, x: 5 * narrow(rule(hidden(rule(w), x)))))
        return jax.jit(jax.grad(lambda w: jnp.sum(jax.grad(loss, 1)(w, X) ** 3)))(W)

    assert_close(penalty(chunked), penalty(lambda f: f), rtol=1e-3, atol=1e-3)


def self_calling(backward):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (identity(x), None), lambda _, g: (backward(g),))
    return identity


@pytest.mark.parametrize(
    "backward", [lambda g: jnp.clip(g, -1, 1), lambda g: g + 1, lambda g: 2 * g]
)
def test_a_wide_rule_that_the_first_gradient_keeps_is_exact_or_raises(backward):
    """The first gradient computes the rule's function twice, and the second must not split its
    cotangent between the two copies."""
    rule, x = self_calling(backward), normal(0, 1024, 4)

    def penalty(wrap):
        loss = total(wrap(lambda w, x: narrow(rule(hidden(w, x)))))
        return jax.jit(jax.grad(lambda w: jnp.mean(jax.grad(loss, 1)(w, x) ** 2)))(W)

    expected, wrap = penalty(lambda f: f), functools.partial(chunked, chunk_size=256)
    if backward(2.0) == 4:
        assert_close(penalty(wrap), expected, rtol=1e-3)
    else:
        with pytest.raises(NotImplementedError, match=r"not linear.*recompute=False"):
            penalty(wrap)
    assert_close(penalty(functools.partial(wrap, recompute=False)), expected, rtol=1e-3)


def test_linear_transpose():
    f = jaxcau.chunked(lambda x: 2 * jnp.cumsum(x, 0) - x.sum(0), chunk_size=3)
    expected = 2 * np.cumsum(np.asarray(X)[::-1], 0)[::-1] - X.sum(0)
    assert_close(jax.linear_transpose(f, X)(X)[0], expected)


def test_export():
    step = with_gradient(FLAT["convolution"])
    exported = jax.export.export(jax.jit(chunked(step)), platforms=["cpu", "cuda", "tpu"])(W, X)
    assert_close(jax.export.deserialize(exported.serialize()).call(W, X), step(W, X), atol=1e-4)


def test_an_inner_call_cuts_its_own_axis():
    def loss(wrap, words, x):
        scores = lambda words, x: jax.nn.logsumexp(x @ words.T, 1)
        return wrap(scores)(words, x).mean()

    inner = functools.partial(jaxcau.chunked, in_axes=(0, None), chunk_size=8)
    step = chunked(jax.value_and_grad(functools.partial(loss, inner)), 6)
    expected = jax.value_and_grad(functools.partial(loss, lambda f: f))(normal(2, 20, 4), X)
    assert_close(jax.jit(step)(normal(2, 20, 4), X), expected)
    value = chunked(functools.partial(loss, inner), 64)
    assert temporary_bytes(value, shaped(2**16, 4), shaped(2**16, 4)) < 2**16


def test_unused_results_are_not_computed():
    both = chunked(lambda w, x: (x.sum(), hidden(w, x)))
    assert count_products(jax.jit(lambda w, x: both(w, x)[0]).lower(W, X)) == 0


@pytest.mark.slow
def test_jax_checks_and_leak_checking_pass():
    with jax.enable_checks(True), jax.checking_leaks():
        for name in "norm and dropout", "a sum in a carry", "cumsum":
            f = FLAT[name]
            assert_close(with_gradient(chunked(f, 7))(W, X), with_gradient(f)(W, X), atol=1e-4)


def test_an_array_as_long_as_the_batch_that_comes_from_a_weight_is_named():
    step = jaxcau.chunked(lambda w, xs: xs * jnp.resize(w, xs.shape), (None, 0), chunk_size=4)
    with pytest.warns(jaxcau.WholeBatchWarning, match="for tile at"):
        jax.jit(step).lower(shaped(9), shaped(100_000))
