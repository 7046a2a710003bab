"""Custom rules, foreign primitives and solvers give in chunks what they give under `vmap`."""

import functools
import gc
import weakref

import diffrax
import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, assert_equal, compilations, normal, shaped, temporary_bytes
from jax import lax
from jax.experimental import checkify
from jax.extend import core
from jax.interpreters import ad, batching

import jaxcau
from jaxcau import ObjectStack, apply_chunked, extend, vmap_chunked

XS, KEY = jnp.arange(4.0), jax.random.key(0)
in_twos = functools.partial(vmap_chunked, chunk_size=2)


def with_backward(rule):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (rule(g),))
    return identity


def clip(x):
    return with_backward(lambda g: jnp.clip(g, -1, 1))(x)


def test_a_rule_before_pooling_sees_its_whole_cotangent():
    def loss(xs):
        centred = in_twos(lambda x: (h := clip(x)) - lax.pmean(h, "i"), axis_name="i")
        return centred(xs) @ jnp.array([10.0, 10, 10, 14])

    assert jax.grad(loss)(XS).tolist() == [-1, -1, -1, 1]


@pytest.mark.parametrize("chunk_size", [None, 1])
@pytest.mark.parametrize("count", [1, 2])
def test_each_use_of_a_rule_over_kinds_gets_its_own_cotangent(chunk_size, count):
    stack = ObjectStack(*[(2.0, "one"), (3.0, "other")] * count)
    mapped = stack.vmap(
        lambda o, w: clip(w) * o[0] + clip(w) * o[0] ** 2, None, chunk_size=chunk_size
    )
    assert jax.grad(lambda w: mapped(w).sum())(1.0) == 2


def test_a_rule_on_a_weight_under_apply_chunked():
    scaled = apply_chunked(lambda x, w: x * clip(w), chunk_size=8)
    assert jax.grad(lambda w: scaled(jnp.ones(24), w).sum())(1.0) == 1


def constant_with_a_slope(w, x):
    rule = jax.custom_jvp(lambda w, x: jnp.float32(1))
    rule.defjvp(lambda xs, dxs: (rule(*xs), 3 * dxs[0]))
    return rule(w, x) * x


def symbolic_zero(w, x):
    rule, zero = jax.custom_jvp(jnp.multiply), jax.custom_derivatives.SymbolicZero
    rule.defjvp(lambda xs, _: (xs[0] * xs[1], zero(jax.typeof(xs[1]))), symbolic_zeros=True)
    return rule(w, x) + w * x


def mixed_rule(function):
    """It adds a constant to the weight's cotangent, which vmap counts once."""

    def apply(w, x):
        rule = jax.custom_vjp(lambda w, x: w * function(x))
        rule.defvjp(lambda w, x: (rule(w, x), None), lambda _, g: (jnp.float32(7), g))
        return rule(w, x)

    return apply


def shared_output(w, x):
    rule = jax.custom_vjp(lambda w, x: (2 * w, x))
    rule.defvjp(lambda w, x: ((2 * w, x), None), lambda _, g: (jnp.tanh(g[0]), g[1]))
    return jnp.multiply(*rule(w, x))


def host_sine(x):
    return jax.pure_callback(np.sin, shaped(*x.shape), x, vmap_method="broadcast_all")


@jax.custom_jvp
def differentiable_host_sine(x):
    return host_sine(x)


differentiable_host_sine.defjvp(
    lambda xs, dxs: (host_sine(*xs), host_sine(xs[0] + np.pi / 2) * dxs[0])
)

norm_p = core.Primitive("foreign_norm")
norm_p.def_abstract_eval(lambda x: x.update(shape=x.shape[:-1]))
extend.implement(norm_p, lambda x: jnp.linalg.norm(x, axis=-1))
ad.defjvp2(norm_p, lambda dx, y, x: jnp.sum(dx * x, -1) / y)
batching.primitive_batchers[norm_p] = lambda xs, dims: (norm_p.bind(jnp.moveaxis(*xs, *dims, 0)), 0)


def centred_by_its_batching_rule(w, x):
    rule = jax.custom_batching.custom_vmap(lambda x: x)
    rule.def_vmap(lambda size, _, xs: (xs - xs.mean(0), True))
    return w * rule(lax.stop_gradient(x))


def largest(x):
    return eqxi.unvmap_max(lax.stop_gradient(x).astype(int))


def until_all_are_large(w, x):
    keeps_going = lambda h: eqxi.unvmap_any(h < 9)
    return w * lax.while_loop(keeps_going, lambda h: 2 * h + 1, lax.stop_gradient(x))


def in_a_rule(function):
    rule = jax.custom_jvp(function)
    rule.defjvp(lambda xs, dxs: (rule(*xs), dxs[0]))
    return lambda w, x: w * rule(x)


def wide(x):
    return jnp.sin(x * jnp.arange(1.0, 65))


FLAT = {
    "a constant with a slope": constant_with_a_slope,
    "a symbolic zero": symbolic_zero,
    "a constant cotangent": mixed_rule(jnp.sin),
    "a constant cotangent around a callback": mixed_rule(host_sine),
    "a rule on a shared output": shared_output,
    "a callback": lambda w, x: differentiable_host_sine(wide(clip(w) * x)).sum(),
    "a foreign primitive": lambda w, x: norm_p.bind(wide(w * x) + 1),
    "a foreign primitive and pooling in a scan": lambda w, x: (
        lax.scan(
            lambda h, _: (norm_p.bind(wide(w * h) + 1) / 9, jaxcau.batch_mean(h)), x, length=2
        )[1].sum()
        * x
    ),
    "a foreign primitive on shared values": lambda w, x: (
        x * lax.map(norm_p.bind, wide(w).reshape(2, -1)).sum()
    ),
    "error_if": lambda w, x: eqx.error_if(wide(w * x), x < 0, "negative").sum(),
    "a batching rule that pools": centred_by_its_batching_rule,
    "unvmap_max": lambda w, x: w * (x - largest(x)),
    "unvmap_max in a rule": in_a_rule(lambda x: x - largest(x)),
    "a loop that does not mask": until_all_are_large,
    "rbg keys": lambda w, x: w * jax.random.normal(jax.random.key(x.astype(int), impl="rbg")),
    "pooling on one platform": lambda w, x: (
        lax.platform_dependent(w * x, cpu=jaxcau.batch_mean, default=jnp.sin) * x
    ),
}
if jax.__version_info__ >= (0, 12):  # Before that, vmap itself fails on it.
    FLAT["pbroadcast"] = lambda w, x: w * x * lax.pbroadcast(lax.stop_gradient(x), "i", np.array(2))
NARROW_AND_WHOLE = "a loop that does not mask", "rbg keys", "pooling on one platform", "pbroadcast"


def step(mapped):
    def loss(w, xs):
        ys = mapped(w, xs)
        return jnp.sum(ys * (1 + xs)), ys

    return jax.value_and_grad(loss, (0, 1), has_aux=True)


@pytest.mark.parametrize("name", FLAT)
def test_value_and_gradient_are_those_of_vmap(name):
    options, xs = {"in_axes": (None, 0), "axis_name": "i"}, jnp.arange(5.0)
    expected = jax.jit(step(jax.vmap(FLAT[name], **options)))(0.5, xs)
    assert_close(jax.jit(step(in_twos(FLAT[name], **options)))(0.5, xs), expected, atol=1e-4)
    inside = jaxcau.chunked(step(in_twos(FLAT[name], **options)), (None, 0), chunk_size=3)
    assert_close(jax.jit(inside)(0.5, xs), expected, atol=1e-4)


@pytest.mark.parametrize("name", [name for name in FLAT if name not in NARROW_AND_WHOLE])
def test_memory_is_flat_whatever_the_primitives(name):
    mapped = vmap_chunked(FLAT[name], (None, 0), axis_name="i", chunk_size=16)
    assert temporary_bytes(step(mapped), 0.5, shaped(2**16)) < 2**16 * 4 * 8


def test_a_rule_that_reduces_sees_every_chunk_and_every_kind():
    assert in_twos(eqxi.unvmap_max, out_axes=None)(jnp.arange(4)) == 3
    stack = ObjectStack((0, "a"), (1, "b"), (2, "a"), (3, "b"))
    assert stack.vmap(lambda o: o[0] - eqxi.unvmap_max(o[0]))().tolist() == [-3, -2, -1, 0]


def decay(rate, start):
    term, controller = (
        diffrax.ODETerm(lambda t, y, rate: -rate * y),
        diffrax.PIDController(1e-5, 1e-7),
    )
    return diffrax.diffeqsolve(
        term, diffrax.Tsit5(), 0, 1, None, start, rate, stepsize_controller=controller
    ).ys[0]


STARTS = jnp.array([1.0, 20.0, 0.03, 400.0])


def over_kinds(chunk_size):
    def mapped(rate, starts):
        stack = ObjectStack(*zip(starts, "abaa", strict=True))
        return stack.vmap(lambda o: decay(rate, o[0]), chunk_size=chunk_size)()

    return mapped


# diffrax itself uses names that JAX has deprecated.
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "mapped", [in_twos(decay, (None, 0)), over_kinds(2)], ids=["chunks", "kinds"]
)
@pytest.mark.slow
def test_an_adaptive_solve(mapped):
    loss = lambda rate, starts: ((ys := mapped(rate, starts)).sum(), ys)
    gradients, ys = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(1.0, STARTS)
    assert_close(
        (ys, *gradients), (STARTS / np.e, -STARTS.sum() / np.e, np.full(4, 1 / np.e)), rtol=1e-3
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.slow
def test_the_memory_of_a_solve_follows_the_chunk():
    loss = lambda rate, starts: in_twos(lambda y: decay(rate, wide(y)).sum())(starts).sum()
    assert temporary_bytes(jax.grad(loss), 1.0, shaped(2**16)) < 2**16 * 4 * 8


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.slow
def test_solves_under_plain_vmap_are_held_whole_and_the_warning_gives_the_cure():
    def gradient(vmap):
        return jax.grad(lambda rate, starts: jnp.mean(vmap(decay, (None, 0))(rate, starts) ** 2))

    args = 1.0, shaped(200_000)
    with pytest.warns(jaxcau.WholeBatchWarning, match="use jaxcau.vmap_chunked in place of that"):
        jax.jit(jaxcau.chunked(gradient(jax.vmap), (None, 0), chunk_size=1024)).lower(*args)
    cured = gradient(functools.partial(vmap_chunked, chunk_size=1024))
    assert temporary_bytes(cured, *args) < 22 * 2**20


@pytest.mark.parametrize("over", ["chunks", "kinds"])
def test_a_run_time_check_raises_for_one_bad_example(over):
    checked = lambda x: eqx.error_if(x, x > 2, "too large")
    stack = lambda xs: ObjectStack(*zip(xs, "abaa", strict=True)).vmap(
        lambda o: checked(o[0]), chunk_size=2
    )()
    mapped = in_twos(checked) if over == "chunks" else stack
    assert_close(mapped(XS / 2), XS / 2)
    with pytest.raises(Exception, match="too large"):
        jax.block_until_ready(mapped(XS))


# From this version it refuses the call primitives of other libraries, and has no public hook.
CHECKIFY_ENTERS_OTHER_CALLS = jax.__version_info__ < (0, 12, 2)


@pytest.mark.parametrize("wrap", [in_twos, functools.partial(jaxcau.chunked, chunk_size=2)])
def test_checkify_sees_inside(wrap):
    def f(x):
        checkify.check(jnp.all(x < 9), "too large")
        return jnp.log(x) > 0

    checked = jax.jit(checkify.checkify(wrap(f), checkify.all_checks))
    if not CHECKIFY_ENTERS_OTHER_CALLS:
        with pytest.raises(NotImplementedError, match="Checkify rule for 'chunked'"):
            checked(XS)
        checked = jax.jit(wrap(checkify.checkify(f, checkify.all_checks)))
    error, ys = checked(XS + 1)
    assert error.get() is None and ys.tolist() == [False, True, True, True]
    assert "nan generated by primitive: log" in checked(2 - XS)[0].get()
    assert "too large" in checked(XS + 7)[0].get()


def test_checkify_raises_where_it_cannot_see():
    message = "Put checkify inside" if CHECKIFY_ENTERS_OTHER_CALLS else "Checkify rule for"
    with pytest.raises(NotImplementedError, match=message):
        checkify.checkify(in_twos(differentiable_host_sine), checkify.nan_checks)(XS)


def test_the_moments_of_a_million_values_far_from_zero():
    xs = 1000 + normal(0, 10**6)
    moments = vmap_chunked(jaxcau.batch_moments, out_axes=None, chunk_size=1)(xs)
    assert_close(moments[0], np.float64(xs).mean(), rtol=1e-6)
    assert_close(moments[1], np.float64(xs).var(), rtol=1e-3)


def test_a_result_in_host_memory():
    f = lambda x: jax.device_put(2 * x, jax.memory.Space.Host)
    actual, expected = jax.jit(in_twos(f))(XS), jax.jit(jax.vmap(f))(XS)
    assert_equal(actual, expected)
    assert actual.sharding.memory_kind == expected.sharding.memory_kind


def test_a_table_that_is_added_up_over_the_edges_is_held_once():
    def loss(map_, w, receivers, messages):
        def one(receiver, message):
            return jaxcau.batch_sum(jnp.zeros((10_000, 64)).at[receiver].add(jnp.tanh(message @ w)))

        return jnp.sum(map_(one, out_axes=None)(receivers, messages) ** 2)

    def by_hand(w, receivers, messages):
        return jnp.sum(jax.ops.segment_sum(jnp.tanh(messages @ w), receivers, 10_000) ** 2)

    args = normal(0, 8, 64), np.int32([3, -1, 3, 20_000, 7]), normal(1, 5, 8)
    expected = jax.grad(by_hand)(args[0], np.int32([3, 9_999, 3, 20_000, 7]), args[2])
    assert_close(jax.grad(functools.partial(loss, in_twos))(*args), expected)
    gradient = jax.grad(functools.partial(loss, functools.partial(vmap_chunked, chunk_size=1024)))
    assert (
        temporary_bytes(gradient, args[0], shaped(2**20, dtype=np.int32), shaped(2**20, 8))
        < 6 * 2**20
    )


def test_a_mean_in_a_scan_over_layers_that_feeds_only_its_outputs():
    def layers(w, x):
        h, means = lax.scan(lambda h, _: (jnp.sin(w * h), lax.pmean(h, "i")), wide(x), length=200)
        return h.sum() + means.sum()

    loss = lambda w, xs: in_twos(layers, (None, 0), axis_name="i")(w, xs).sum()
    assert temporary_bytes(jax.grad(loss), 1.0, shaped(2**16)) < 2**16 * 4 * 8


@pytest.mark.parametrize("progress", [False, True])
def test_a_repeated_eager_call_with_a_callback_compiles_nothing(progress):
    seen = []
    mapped = in_twos(lambda x: jax.debug.callback(seen.append, x) or 2 * x, progress=progress)
    mapped(XS)
    with compilations() as events:
        mapped(XS)
    jax.effects_barrier()
    assert not events and sorted(map(float, seen)) == [0, 0, 1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize("wrap", [in_twos, functools.partial(jaxcau.chunked, chunk_size=4)])
@pytest.mark.slow
def test_eager_calls_free_what_their_rules_close_over(wrap):
    def call(count):
        table = jnp.ones(10_000)
        mapped = wrap(lambda x: jnp.sin(with_backward(lambda g: g * table.sum())(x)))
        jax.grad(lambda xs: mapped(xs).sum() + 0)(jnp.ones(count))
        mapped(jnp.ones(count))
        return weakref.ref(table)

    references = [call(count) for count in (3, 5, 6)]
    gc.collect()
    assert [reference() is None for reference in references] == [True] * 3
