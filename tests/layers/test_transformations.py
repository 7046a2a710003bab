"""Each transformation of JAX, inside and outside the batch's vmap, against plain JAX."""

import functools

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_close, normal
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from layers.small_layers import WAYS, jitted, on_whole_batch, with_pmean

W, XS = normal(0, 2), normal(1, 3, 2)

# Each of these takes `f(w, x) -> (y, state)` to another function of `(w, x)`.


def loss(f):
    def value_and_state(w, x):
        y, state = f(w, x)
        return jnp.sum(jnp.cos(y) + y), state

    return value_and_state


def grad(f):
    return jax.value_and_grad(loss(f), (0, 1), has_aux=True)


def jvp(f):
    return lambda w, x: jax.jvp(f, (w, x), (jnp.cos(w), jnp.cos(x)))


def linearize(f):
    return lambda w, x: jax.linearize(f, w, x)[1](jnp.cos(w), jnp.cos(x))


def gradient_penalty(f):
    def penalty(w, x):
        slope, state = jax.grad(loss(f), 1, has_aux=True)(w, x)
        return jnp.sum(slope**2), state

    return jax.grad(penalty, (0, 1), has_aux=True)


def scan(f):
    def twice(w, x):
        def step(carry, _):
            y, state = f(w, carry[0])
            return (y, state + carry[1]), None

        return lax.scan(step, (x, jnp.zeros(2)), length=2)[0]

    return twice


def while_loop(f):
    def twice(w, x):
        step = lambda carry: (carry[0] + 1, f(w, carry[1][0]))
        return lax.while_loop(lambda carry: carry[0] < 2, step, (0, (x, jnp.zeros(2))))[1]

    return twice


def cond(f):
    return lambda w, x: lax.cond(jnp.sum(w**2) > 0, f, lambda w, x: (x, w), w, x)


def checkpoint(f, policy=None):
    def named(w, x):
        y, state = f(w, checkpoint_name(jnp.tanh(x), "kept"))
        return jnp.sin(y), state

    return jax.checkpoint(named, policy=policy)


def custom_jvp(f):
    wrapped = jax.custom_jvp(lambda w, x: f(w, x)[0])

    @wrapped.defjvp
    def doubled(primals, tangents):
        y, tangent = jax.jvp(lambda w, x: f(w, x)[0], primals, tangents)
        return y, 2 * tangent

    return lambda w, x: (wrapped(w, x), ())


def custom_vjp(f):
    output = lambda w, x: f(w, x)[0]
    wrapped = jax.custom_vjp(output)
    wrapped.defvjp(
        lambda w, x: (output(w, x), (w, x)),
        lambda primals, cotangent: jax.vjp(output, *primals)[1](2 * cotangent),
    )
    return lambda w, x: (wrapped(w, x), ())


POLICIES = jax.checkpoint_policies
TRANSFORMATIONS = {
    "jit": jax.jit,
    "grad": grad,
    "grad-jit": lambda f: grad(jax.jit(f)),
    "jvp": jvp,
    "linearize": linearize,
    "jacfwd": lambda f: jax.jacfwd(f, (0, 1), has_aux=True),
    "jacrev": lambda f: jax.jacrev(f, (0, 1), has_aux=True),
    "hessian": lambda f: jax.hessian(loss(f), 1, has_aux=True),
    "gradient_penalty": gradient_penalty,
    "grad-scan": lambda f: grad(scan(f)),
    "grad-cond": lambda f: grad(cond(f)),
    "jvp-while_loop": lambda f: jvp(while_loop(f)),
    "grad-checkpoint": lambda f: grad(checkpoint(f)),
    "grad-checkpoint-everything": lambda f: grad(checkpoint(f, POLICIES.everything_saveable)),
    "grad-checkpoint-names": lambda f: grad(checkpoint(f, POLICIES.save_only_these_names("kept"))),
    "grad-custom_jvp": lambda f: grad(custom_jvp(f)),
    "grad-custom_vjp": lambda f: grad(custom_vjp(f)),
}
each_transformation = pytest.mark.parametrize("name", TRANSFORMATIONS)
each_way = pytest.mark.parametrize("way", WAYS)


def batched(f, axis_name=None):
    return jax.vmap(f, (None, 0), (0, None), axis_name)


@functools.cache
def expected_inside(name):
    return jitted(jax.vmap(TRANSFORMATIONS[name](with_pmean), (None, 0), 0, "batch"), W, XS)


@functools.cache
def expected_outside(name):
    return jitted(TRANSFORMATIONS[name](on_whole_batch), W, XS)


@each_way
@each_transformation
def test_inside_the_vmap(name, way):
    actual = jitted(jax.vmap(TRANSFORMATIONS[name](WAYS[way]), (None, 0)), W, XS)
    assert_close(actual, expected_inside(name))


@each_way
@each_transformation
def test_outside_the_vmap(name, way):
    actual = jitted(TRANSFORMATIONS[name](batched(WAYS[way])), W, XS)
    assert_close(actual, expected_outside(name))


@each_way
def test_eager_calls(way):
    assert_close(grad(batched(WAYS[way]))(W, XS), expected_outside("grad"))
    assert_close(jax.vmap(grad(WAYS[way]), (None, 0))(W, XS), expected_inside("grad"))


@each_way
def test_the_shares_sum_to_the_gradient(way):
    _, (w_shares, x_shares) = jitted(jax.vmap(grad(WAYS[way]), (None, 0)), W, XS)
    assert_close((w_shares.sum(0), x_shares), expected_outside("grad")[1])


@each_way
@pytest.mark.parametrize("inner", [scan, cond, checkpoint])
def test_control_flow_between_the_vmap_and_an_outer_grad(inner, way):
    actual = jitted(grad(batched(inner(WAYS[way]))), W, XS)
    assert_close(actual, jitted(grad(inner(on_whole_batch)), W, XS))


@each_way
def test_without_a_batch_a_call_sees_a_batch_of_one(way):
    expected = jitted(grad(lambda w, x: on_whole_batch(w, x[None])), W, XS[0])
    assert_close(jitted(grad(WAYS[way]), W, XS[0]), expected)


@each_way
def test_with_checks_and_leak_checking(way):
    with jax.enable_checks(True), jax.checking_leaks():
        inside = jitted(jax.vmap(grad(scan(WAYS[way])), (None, 0)), W, XS)
        outside = jitted(gradient_penalty(batched(WAYS[way])), W, XS)
    assert_close(inside, expected_inside("grad-scan"))
    assert_close(outside, expected_outside("gradient_penalty"))
