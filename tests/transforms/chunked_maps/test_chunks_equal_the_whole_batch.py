import jax
import jax.numpy as jnp
import pytest
from helpers import assert_close, normal
from jax import lax
from pooling_cases import CASES, center, center_batch, normalise, with_gradients

import jaxcau
from jaxcau import vmap_chunked

W, XS = normal(0, 3, 3) / 2, normal(1, 7, 3)


def chunked(case, **options):
    options = {"chunk_size": 3, "axis_name": case.axis_name} | options
    return vmap_chunked(case.example, (None, 0), **options)


@pytest.mark.parametrize("name", CASES)
def test_value_and_gradients(name):
    case = CASES[name]
    assert_close(with_gradients(chunked(case))(W, XS), with_gradients(case.batch)(W, XS))


@pytest.mark.parametrize(
    "options",
    [{"chunk_size": size} for size in (1, 7, 100, None)]
    + [{"recompute": True}, {"recompute": False}],
    ids=str,
)
def test_any_chunk_size_and_plan(options):
    case = CASES["two in sequence"]
    assert_close(with_gradients(chunked(case, **options))(W, XS), with_gradients(case.batch)(W, XS))


def total(function):
    return lambda w, xs: jnp.sum(jnp.sin(function(w, xs)))


OUTSIDE = {
    "jvp": lambda f: lambda w, xs: jax.jvp(f, (w, xs), (w**2, xs**2)),
    "hessian": lambda f: jax.hessian(total(f)),
    "gradient penalty": lambda f: jax.grad(lambda w, xs: (jax.grad(total(f), 1)(w, xs) ** 2).sum()),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(total(f))),
    "ensemble": lambda f: lambda w, xs: jax.vmap(f, (0, None))(jnp.stack([w, w.T]), xs),
    "tasks": lambda f: (
        lambda w, xs: jax.vmap(jax.grad(total(f)), (None, 2))(w, jnp.stack([xs, xs**2], 2))
    ),
    "scan": lambda f: jax.grad(
        lambda w, xs: jnp.sin(lax.scan(lambda h, _: (h + f(w, h), 0), xs, length=2)[0]).sum()
    ),
}


@pytest.mark.parametrize("outside", OUTSIDE)
def test_transformations_outside(outside):
    case, transform = CASES["masked moments"], OUTSIDE[outside]
    actual = jax.jit(transform(chunked(case, chunk_size=4)))(W, XS)
    assert_close(actual, jax.jit(transform(case.batch))(W, XS), rtol=5e-4)


@pytest.mark.parametrize("name", ["batch norm", "max and min with ties", "keys", "batched hook"])
@pytest.mark.parametrize(
    "outer", [jax.vmap, lambda f, *a, **k: vmap_chunked(f, *a, chunk_size=1, **k)]
)
def test_an_outer_batch_axis_joins(name, outer):
    case, xs = CASES[name], normal(2, 8, 3)

    def nested(w, xs):
        over_both = outer(chunked(case, chunk_size=2), (None, 0), axis_name=jaxcau.BATCH)
        return over_both(w, xs.reshape(2, 4, 3)).reshape(8, 3)

    assert_close(with_gradients(nested)(W, xs), with_gradients(case.batch)(W, xs))


def test_chunked_tasks_keep_their_own_statistics():
    tasks = normal(2, 3, 4, 3)
    inner = vmap_chunked(center, (None, 0), chunk_size=2)
    actual = with_gradients(vmap_chunked(inner, (None, 0), chunk_size=2))(W, tasks)
    assert_close(actual, with_gradients(jax.vmap(center_batch, (None, 0)))(W, tasks))


def test_a_chunked_ensemble_inside_the_batch():
    def member(scale, x):
        return jaxcau.nn.BatchNorm(3).replace(scale=scale).call(x * scale)

    def ensemble(w, xs):
        return jax.vmap(lambda x: vmap_chunked(member, (0, None), chunk_size=2)(w, x))(xs)

    expected = with_gradients(lambda w, xs: normalise(xs[:, None] * w) * w)(W, XS)
    assert_close(with_gradients(ensemble)(W, XS), expected)


def test_pooling_in_a_while_loop_with_a_shared_predicate():
    def iterate(center, mean):
        def function(w, x):
            return lax.while_loop(
                lambda h: mean(h**2).sum() < 40, lambda h: 2 * h + center(w, h), x
            )

        return function

    actual = jax.jit(vmap_chunked(iterate(center, jaxcau.batch_mean), (None, 0), chunk_size=3))
    assert_close(actual(W, XS), jax.jit(iterate(center_batch, lambda h: h.mean(0)))(W, XS))


def test_linear_transpose():
    centered = vmap_chunked(lambda x: 2 * x - lax.psum(x, "i"), chunk_size=3, axis_name="i")
    assert_close(jax.linear_transpose(centered, XS)(XS**2)[0], 2 * XS**2 - (XS**2).sum(0))


def test_custom_gradients_see_each_real_example_once():
    @jax.custom_vjp
    def count_examples(w, x):
        return x * w

    count_examples.defvjp(lambda w, x: (x * w, None), lambda _, g: (jnp.sign(g**2).max(), g))
    loss = total(vmap_chunked(count_examples, (None, 0), chunk_size=3))
    assert jax.jit(jax.grad(loss))(2.0, XS) == len(XS)


def test_pooling_in_a_custom_derivative():
    def with_rule(center):
        function = jax.custom_jvp(center)
        function.defjvp(lambda xs, dxs: (center(*xs), 2 * jax.jvp(center, xs, dxs)[1]))
        return function

    actual = with_gradients(vmap_chunked(with_rule(center), (None, 0), chunk_size=3))(W, XS)
    assert_close(actual, with_gradients(with_rule(center_batch))(W, XS))


@pytest.mark.slow
def test_jax_checks_and_leak_checking_pass():
    with jax.enable_checks(True), jax.checking_leaks():
        for case in CASES["keys"], CASES["in scan"], CASES["whole batch"]:
            assert_close(
                with_gradients(chunked(case))(W, XS[:6]), with_gradients(case.batch)(W, XS[:6])
            )


def test_a_maximum_keeps_its_gradient_when_a_chunk_rounds_differently_the_second_time():
    @jax.custom_jvp
    def drifting(x):
        return x

    drifting.defjvp(lambda xs, dxs: (drifting(xs[0]) * (1 + 1e-6), dxs[0]))
    largest = vmap_chunked(lambda x: jaxcau.batch_max(drifting(x)), out_axes=None, chunk_size=2)
    assert jax.grad(largest)(jnp.array([1.0, 2.0, 7.0, 3.0, 4.0])).tolist() == [0, 0, 1, 0, 0]
