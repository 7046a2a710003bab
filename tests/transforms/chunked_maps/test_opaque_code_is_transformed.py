"""The derivatives and vmaps of code that a chunked map cannot see into."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal

import jaxcau

W, XS, YS = normal(0, 5), normal(1, 5, 5), normal(2, 5, 5)


def sine(x):
    return jax.pure_callback(np.sin, x, x, vmap_method="expand_dims")


@jax.custom_jvp
def opaque(w, x, y):
    return w * sine(x), x * y


@opaque.defjvp
def _(primals, tangents):
    (w, x, y), (dw, dx, dy) = primals, tangents
    return opaque(*primals), (dw * sine(x) + w * jnp.cos(x) * dx, dx * y + x * dy)


def in_chunks(f, in_axes):
    return jaxcau.vmap_chunked(f, in_axes, chunk_size=2)


def loss_of(mapped):
    def loss(*args):
        first, second = mapped(*args)
        return jnp.sum(first * first + jnp.cos(second))

    return loss


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.grad(loss_of(f), (0, 1, 2)),
        lambda f: lambda w, x, y: jax.jvp(lambda *xs: f(w, *xs), (x, y), (y * y, x)),
        lambda f: lambda w, x, y: jax.vmap(f, (None, 0, None))(w, jnp.stack([x, y, x * y]), y),
    ],
    ids=["grad", "jvp", "vmap"],
)
def test_the_result_is_that_of_vmap(transform):
    ours, plain = (transform(mapper(opaque, (None, 0, 0))) for mapper in (in_chunks, jax.vmap))
    assert_close(jax.jit(ours)(W, XS, YS), jax.jit(plain)(W, XS, YS))


def test_a_derivative_does_not_print_again():
    seen = []

    @jax.custom_jvp
    def printing(x):
        jax.debug.callback(lambda x: seen.append(float(x)), x)
        return sine(x)

    printing.defjvp(lambda xs, dxs: (printing(*xs), jnp.cos(*xs) * dxs[0]))
    _, tangents = jax.jvp(in_chunks(printing, 0), (W,), (W,))
    jax.effects_barrier()
    assert_close(tangents, W * np.cos(W))
    assert sorted(seen) == sorted(W.tolist())


@pytest.fixture
def _classic_custom_vjp():
    """With `jax_custom_vjp3`, JAX itself refuses a custom_vjp in the rule of a custom_jvp."""
    before = jax.config.jax_custom_vjp3
    jax.config.update("jax_custom_vjp3", False)
    yield
    jax.config.update("jax_custom_vjp3", before)


@pytest.mark.usefixtures("_classic_custom_vjp")
def test_a_rule_on_a_shared_value_inside_sees_the_cotangent_of_all_rows():
    @jax.custom_vjp
    def squash(w):
        return w

    squash.defvjp(lambda w: (w, None), lambda _, g: (jnp.tanh(g),))

    @jax.custom_jvp
    def scaled(w, x):
        return squash(w) * sine(x)

    @scaled.defjvp
    def _(primals, tangents):
        y, linear = jax.linearize(lambda w: squash(w) * sine(primals[1]), primals[0])
        return y, linear(tangents[0])

    gradient = jax.grad(lambda w: in_chunks(scaled, (None, 0))(w, XS).sum())(W)
    assert_close(gradient, np.tanh(np.sin(XS).sum(0)))


def test_under_a_derivative_the_value_is_that_of_the_rule():
    rounded = jax.custom_vjp(lambda x: jnp.round(sine(x)))
    rounded.defvjp(lambda x: (sine(x), x), lambda x, g: (g * jnp.cos(x),))
    value, gradient = jax.value_and_grad(lambda w: jnp.sum(in_chunks(rounded, 0)(w) ** 2))(W)
    assert_close((value, gradient), (np.sum(np.sin(W) ** 2), np.sin(2 * W)))
