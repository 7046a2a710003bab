"""What `vmap` does once for the whole batch is not done for each chunk, wherever it stands."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close
from jax import lax
from jax.experimental import io_callback

import jaxcau

XS = jnp.arange(1.0, 7.0)


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1, 1),))


def scaled(w, x):
    return x * clip_gradient(w)


PLACES = {
    "directly": (scaled, 1),
    "jit": (jax.jit(scaled), 1),
    "checkpoint": (jax.checkpoint(scaled), 1),
    "scan": (lambda w, x: lax.scan(lambda h, _: (scaled(w, h), None), x, length=2)[0], 2),
    "cond": (lambda w, x: lax.cond(w > 0, scaled, jnp.add, w, x), 1),
    "for each example": (jax.checkpoint(lambda w, x: clip_gradient(w * x) * 5), 21),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_rule_gets_the_cotangent_of_the_whole_batch(place):
    f, expected = PLACES[place]
    for mapped in jax.vmap(f, (None, 0)), jaxcau.vmap_chunked(f, (None, 0), chunk_size=2):
        assert jax.grad(lambda w, mapped=mapped: mapped(w, XS).sum())(2.0) == expected


@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_callback_in_a_scan_runs_as_often_as_under_vmap(is_mapped):
    calls = []

    def step(h, _):
        io_callback(calls.append, None, h if is_mapped else 0.0)
        return h + 1, None

    jaxcau.vmap_chunked(lambda x: lax.scan(step, x, length=2)[0], chunk_size=2)(XS)
    jax.effects_barrier()
    assert len(calls) == (12 if is_mapped else 2)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def backward_gain(gain, x):
    return x


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def forward_gain(gain, x):
    return x


backward_gain.defvjp(lambda _, x: (x, None), lambda gain, _, g: (gain * g,))
forward_gain.defjvp(lambda gain, xs, dxs: (xs[0], gain * dxs[0]))


@pytest.mark.parametrize("with_gain", [backward_gain, forward_gain])
def test_kinds_keep_their_own_derivative_rules(with_gain):
    stack = jaxcau.ObjectStack((1.0, "up"), (2.0, "down"))
    mapped = stack.vmap(lambda o, w: o[0] * with_gain({"up": 1.0, "down": -3.0}[o[1]], w), None)
    assert jax.grad(lambda w: mapped(w).sum())(2.0) == 1 - 2 * 3


def test_kinds_share_a_rule_that_is_the_same_for_all():
    stack = jaxcau.ObjectStack(np.ones(2), np.ones(3))
    mapped = stack.vmap(lambda xs, w: (scaled(w, xs).sum(), jax.nn.relu(w)), None, (0, None))
    assert_close(jax.value_and_grad(lambda w: sum(map(jnp.sum, mapped(w))))(2.0), (12.0, 2.0))


@pytest.fixture
def _high_level_primitives():
    names = "jax_remat3", "jax_custom_vjp3"
    before = [jax.config.values[name] for name in names]
    for name in names:
        jax.config.update(name, True)
    yield
    for name, value in zip(names, before, strict=True):
        jax.config.update(name, value)


@pytest.mark.usefixtures("_high_level_primitives")
def test_the_same_holds_or_raises_with_high_level_primitives():
    clip = jax.custom_vjp(lambda x: x)
    clip.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1, 1),))
    f = jax.checkpoint(lambda w, x: jaxcau.batch_mean(x) * clip(w))
    chunked = jaxcau.vmap_chunked(f, (None, 0), chunk_size=2)
    try:
        assert jax.value_and_grad(lambda w: chunked(w, XS).sum())(2.0) == (42, 1)
    except NotImplementedError as error:
        assert jax.__version_info__ < (0, 11) and "hijax" in str(error)
