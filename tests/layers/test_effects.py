"""Effects in a hook happen once; dead code goes; Refs work."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal
from jax.experimental import checkify, io_callback

import jaxcau
from layers.small_layers import Apply, Center, centered, jitted, over_batch

XS = normal(0, 3)


class Announce(jaxcau.Layer):
    def _call_and_update(self, x):
        mean = jaxcau.batch_mean(x)
        jax.debug.print("mean {}", mean)
        return jnp.sin(x - mean), self


class BatchedAnnounce(jaxcau.Layer):
    def _call_and_update_batched(self, xs):
        jax.debug.print("mean {}", xs.mean())
        return jnp.sin(xs - xs.mean()), self


def total(function):
    return lambda xs: jnp.sum(function(xs))


PROGRAMS = {
    "vmap": jax.vmap,
    "unused": lambda f: jax.jit(lambda xs: (jax.vmap(jax.jit(f))(xs), None)[1]),
    "grad-vmap": lambda f: jax.jit(jax.grad(total(jax.vmap(f)))),
    "vmap-grad": lambda f: jax.jit(jax.vmap(jax.grad(f))),
    "vmap-grad-grad": lambda f: jax.jit(jax.vmap(jax.grad(jax.grad(f)))),
    "vmap-checkpoint": lambda f: jax.jit(jax.vmap(jax.checkpoint(f))),
    "grad-checkpoint-vmap": lambda f: jax.jit(jax.grad(total(jax.checkpoint(jax.vmap(f))))),
    "vmap-grad-checkpoint": lambda f: jax.jit(jax.vmap(jax.grad(jax.checkpoint(f)))),
}


@pytest.mark.parametrize("layer", [Announce(), BatchedAnnounce()], ids=["hook", "batched_hook"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_print_fires_once(name, layer, capsys):
    def lines(function):
        jax.block_until_ready(PROGRAMS[name](function)(XS))
        jax.effects_barrier()
        return capsys.readouterr().out.splitlines()

    def plain(x):
        jax.debug.print("once")
        return jnp.sin(x)

    printed = [float(line.split()[1]) for line in lines(layer)]
    # Plain JAX, too, prints again when it recomputes a checkpoint.
    assert 1 <= len(printed) <= (len(lines(plain)) if "grad-checkpoint" in name else 1)
    assert_close(printed, [XS.mean()] * len(printed))


def test_ordered_effects_keep_their_order():
    log = []

    def hook(x):
        for step in range(2):
            io_callback(lambda x: log.append(float(x)), None, x + step, ordered=True)
        return x

    jitted(lambda x: (Apply(hook)(x), Apply(hook)(x + 2), None)[2], 0.0)
    jax.effects_barrier()
    assert log == [0, 1, 2, 3]


def test_checkify_sees_into_a_batched_call():
    def hook(x):
        checkify.check(jnp.all(jaxcau.batch_min(x) > 0), "not positive")
        return x

    checked = jax.jit(checkify.checkify(jax.vmap(Apply(hook))))
    assert checked(XS**2)[0].get() is None
    assert "not positive" in checked(-(XS**2))[0].get()


def test_unused_work_is_pruned_from_the_body():
    layer = Apply(lambda x, y: (jnp.sin(x), jnp.cosh(y)))
    text = jax.jit(lambda x, y: layer(x, y)[0]).lower(1.0, 2.0).as_text()
    assert "sine" in text and "cosh" not in text


def test_pruning_keeps_the_batch_of_a_call_that_no_longer_reads_its_input():
    layer = Apply(lambda w, x: (jnp.sin(w * jaxcau.batch_size(x)), jnp.cosh(x)))
    slope = jax.grad(jax.checkpoint(lambda w, x: layer(w, x)[0]))
    assert_close(jitted(jax.vmap(jax.jit(slope), (None, 0)), 0.5, XS), np.full(3, 3 * np.cos(1.5)))


def test_a_call_is_one_equation_until_it_meets_its_batch():
    primitives = lambda f, x: [eqn.primitive for eqn in jax.make_jaxpr(f)(x).eqns]
    model = jaxcau.nn.Sequential(Center(1.0), Center(2.0))
    assert primitives(model.call, 1.0).count(jaxcau.layer_cau_p) == 1
    assert jaxcau.layer_cau_p not in primitives(jax.vmap(model.call), XS)


def test_profiles_show_the_layers():
    model = jaxcau.nn.Sequential(Center(1.0))
    assert "Center" in jax.jit(over_batch).lower(model, XS).as_text(debug_info=True)


def test_a_scan_does_not_save_the_weights_at_every_step():
    def loss(layer):
        step = lambda carry, _: (carry[0].call_and_update(jnp.tanh(carry[1]))[::-1], None)
        return jax.lax.scan(step, (layer, jnp.ones(5)), length=7)[0][1].sum()

    text = str(jax.make_jaxpr(jax.grad(loss))(jaxcau.nn.Linear(5, 5, key=jax.random.key(0))))
    assert "f32[7,5]" in text and "f32[7,5,5]" not in text


each_mode = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])


@each_mode
def test_a_ref_inside_a_hook(wrap):
    def hook(x):
        ref = jax.new_ref(x)
        ref[...] -= jaxcau.batch_mean(x)
        return ref[...] ** 2

    assert_close(wrap(jax.vmap(Apply(hook)))(XS), centered(XS) ** 2)
    assert_close(wrap(jax.vmap(jax.grad(Apply(hook))))(XS), 2 * centered(XS))
    assert wrap(Apply(hook))(1.0) == 0


@each_mode
def test_refs_from_outside(wrap):
    one, many = jax.new_ref(jnp.float32(0)), jax.new_ref(jnp.zeros(3))

    def add(x, ref):
        ref[...] += x * jaxcau.batch_sum(x)

    wrap(Apply(add))(2.0, one)
    wrap(Apply(lambda x: add(x, one)))(3.0)
    wrap(jax.vmap(Apply(add)))(XS, many)
    assert_close((one[...], many[...]), (13, XS * XS.sum()))
