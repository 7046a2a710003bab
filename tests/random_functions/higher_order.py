"""Operations that hold a function: custom rules, control flow, callbacks and maps."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import io_callback

import jaxcau

from .operands import (
    like,
    one_of,
    operation,
)
from .operations import binary, cumulative, padded_mean, softmax

EVENTS = []
"""What the callbacks have seen: a tag and an array for each call."""


@jax.custom_vjp
def _squash_cotangent(x):
    return x


_squash_cotangent.defvjp(lambda x: (x, None), lambda _, g: (jnp.tanh(3 * g) + 0.1 * g.mean(),))


@jax.custom_jvp
def _mix_tangent(x):
    return jnp.sin(x)


_mix_tangent.defjvp(lambda xs, ts: (_mix_tangent(*xs), xs[0] * (ts[0] - ts[0].mean(0))))


@operation
def custom_vjp(a, b, pick):
    return _squash_cotangent(a)


@operation
def custom_jvp(a, b, pick):
    return _mix_tangent(a)


def _with_choices_made(function, pick, count):
    """`function(a, b)`, which chooses alike however often it is traced."""
    choices = [pick(1000) for _ in range(count)]

    def step(a, b):
        remaining = iter(choices)
        return jnp.tanh(function(a, b, lambda n: next(remaining) % n))

    return step


def _same_shape(pick):
    """A step for control flow."""
    function = one_of(pick, binary, softmax, padded_mean, positions_in_place, cumulative)
    return _with_choices_made(function, pick, 20)


def positions_in_place(a, b, pick):
    return a + lax.broadcasted_iota(a.dtype, a.shape, pick(a.ndim)) / 9


@operation
def scan(a, b, pick):
    step, axis, reverse = _same_shape(pick), pick(a.ndim), bool(pick(2))
    if pick(2):
        along = jnp.moveaxis(a, axis, 0)[..., None]

        def over_entries(h, x):
            return step(h / 2 + x, b), h * x

        last, ys = lax.scan(over_entries, jnp.zeros_like(along[0]), along, reverse=reverse)
        return one_of(pick, last, ys[..., 0], (ys + last)[..., 0])

    decay = one_of(pick, 1, 0.5)

    def layer(carry, scale):
        h, total = carry
        return (step(h * scale, b), total * decay + h.mean()), h.sum(axis)

    layer = one_of(pick, layer, jax.checkpoint(layer))
    (h, total), sums = lax.scan(layer, (a, 1.0), b.mean() + jnp.arange(2.0), reverse=reverse)
    return one_of(pick, h, h * total, sums, h + sums.mean())


@operation
def cond(a, b, pick):
    first, second = _same_shape(pick), _same_shape(pick)
    if pick(2):
        return lax.cond(b.mean() > 0.05, first, second, a, b)
    return jax.vmap(lambda row: lax.cond(row.sum() > 0.05, first, second, row[None], b)[0])(a)


@operation
def while_loop(a, b, pick):
    step, b = _same_shape(pick), lax.stop_gradient(b)

    def loop(h):
        limit = 2 + jnp.sin(5 * h.mean() + 0.2)
        return lax.while_loop(lambda c: c[0] < limit, lambda c: (c[0] + 1, step(c[1], b)), (0, h))[
            1
        ]

    h = lax.stop_gradient(a)
    return a * (loop(h) if pick(2) else jax.vmap(loop)(h[:, None])[:, 0])


@operation
def call(a, b, pick):
    return one_of(pick, jax.jit, jax.checkpoint)(_same_shape(pick))(a, b)


@operation
def collective(a, b, pick):
    function = one_of(
        pick, lax.pmean, lax.psum, lambda x, name: lax.pmax(lax.stop_gradient(x), name)
    )
    return jax.vmap(
        lambda x: x * function(x, "i") + lax.axis_index("i"), pick(a.ndim), axis_name="i"
    )(a)


@jax.custom_vjp
def _scale(x, weight):
    return x * weight


def _clipped_cotangents(operands, g):
    """Each is clipped by its own norm, so a rule that saw a part of `g` would be wrong."""
    cotangents = jax.vjp(jnp.multiply, *operands)[1](g)
    return tuple(each / jnp.sqrt(0.1 + jnp.sum(each * each)) for each in cotangents)


_scale.defvjp(lambda *operands: (_scale(*operands), operands), _clipped_cotangents)


@operation
def custom_rule_on_a_weight(a, b, pick):
    weight = like(b, a.shape, pick)
    if pick(2):
        return _scale(a, weight)
    return a * one_of(pick, _squash_cotangent, _mix_tangent)(weight)


def _record(tag, x):
    EVENTS.append((tag, np.array(x)))


def _record_and_double(tag, x):
    _record(tag, x)
    return 2 * np.asarray(x)


@operation
def effect(a, b, pick):
    tag, seen = pick(1000), lax.stop_gradient(one_of(pick, a, a.mean(), a - a.mean()))
    its_type = jax.ShapeDtypeStruct(seen.shape, seen.dtype)
    match pick(4):
        case 0:
            jax.debug.callback(partial(_record, tag), seen, ordered=pick(4) == 0)
            return a
        case 1:
            return a * io_callback(partial(_record_and_double, tag), its_type, seen)
        case 2:
            return a * jax.pure_callback(np.sin, its_type, seen, vmap_method="expand_dims")
    ref = jax.new_ref(a)
    ref[0] += a.mean(0)
    return ref[...]


@operation
def effect_in_control_flow(a, b, pick):
    first, second = _same_shape(pick), _with_choices_made(effect, pick, 5)

    def step(h):
        return second(first(h, b), b)

    match pick(3):
        case 0:
            return lax.fori_loop(0, 2, lambda _, h: step(h), a)
        case 1:
            return lax.cond(b.mean() > -0.1, step, jnp.sin, a)
    return jax.jit(step)(a)


@operation
def pool(a, b, pick):
    functions = jaxcau.batch_mean, jaxcau.batch_max, jaxcau.batch_logsumexp, jaxcau.batch_cumsum
    function, axis = one_of(pick, *functions), pick(a.ndim)
    return jax.vmap(lambda x: x * function(jnp.sin(x)), axis, axis)(a)


@operation
def nested_chunks(a, b, pick):
    step, axis, size = _same_shape(pick), pick(a.ndim), 2 + pick(3)
    if pick(2):
        return jaxcau.chunked(step, (axis, None), chunk_size=size)(a, b)
    return jaxcau.vmap_chunked(lambda x: step(x[None], b)[0], axis, axis, chunk_size=size)(a)
