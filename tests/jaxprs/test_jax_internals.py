"""What `compat` recognises by name or by attribute is still called so in the installed JAX."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.extend import core

from jaxcau.jaxprs import compat, effects
from jaxcau.jaxprs.tracing import all_equations, inner_jaxprs

X = jax.ShapeDtypeStruct((), jnp.float32)


def last_equation(function, **options):
    return jax.make_jaxpr(function, **options)(X).eqns[-1]


def with_custom_jvp(x):
    sin = jax.custom_jvp(lambda x: lax.sin(x))
    sin.defjvp(lambda xs, tangents: (lax.sin(*xs), tangents[0]))
    return sin(x)


def with_custom_vjp(x):
    sin = jax.custom_vjp(lambda x: lax.sin(x))
    sin.defvjp(lambda x: (lax.sin(x), None), lambda _, cotangent: (cotangent,))
    return sin(x)


def with_shard_map(x):
    mesh = jax.sharding.Mesh(jax.devices()[:1], "devices")
    return jax.shard_map(lax.sin, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())(x)


OPERATIONS = {
    compat.JIT: jax.jit(lax.sin),
    compat.COND: lambda x: lax.cond(x > 0, lax.sin, lax.cos, x),
    compat.WHILE: lambda x: lax.while_loop(lambda x: x > 0, lax.sin, x),
    compat.SCAN: lambda x: lax.scan(lambda x, _: (lax.sin(x), None), x, length=2),
    compat.SHARD_MAP: with_shard_map,
    compat.CHECKPOINT: lambda x: jax.checkpoint(lax.sin)(x),
    compat.CUSTOM_JVP: with_custom_jvp,
    compat.CUSTOM_VJP: with_custom_vjp,
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_operations_have_their_names_and_show_their_code(name):
    eqn = last_equation(OPERATIONS[name])
    assert compat.operation_name(eqn) == name
    is_custom = name in compat.CUSTOM_DERIVATIVES
    bodies = [compat.primal_jaxpr(eqn)] if is_custom else inner_jaxprs(eqn)
    assert lax.sin_p in [inner.primitive for body in bodies for inner in all_equations(body)]


@pytest.mark.parametrize(
    ("flag", "name"), [("jax_remat3", compat.CHECKPOINT), ("jax_custom_vjp3", compat.CUSTOM_VJP)]
)
def test_high_level_operations_are_recognised_and_expand(flag, name):
    before = getattr(jax.config, flag)
    jax.config.update(flag, True)
    try:
        eqn = last_equation(lambda x: OPERATIONS[name](x))
        expanded = jax.make_jaxpr(lambda x: compat.expand_hijax(eqn, [x]))(X)
    finally:
        jax.config.update(flag, before)
    assert compat.is_hijax(eqn) and compat.operation_name(eqn) == name
    assert lax.sin_p in [inner.primitive for inner in all_equations(expanded)]
    if name in compat.CUSTOM_DERIVATIVES:
        assert compat.is_jaxpr(compat.primal_jaxpr(eqn))


def test_callbacks_and_their_effects():
    def function(x):
        jax.debug.print("{}", x)
        jax.debug.callback(print, x)
        io_callback(print, None, x)

    eqns = jax.make_jaxpr(function)(X).eqns
    assert tuple(eqn.primitive.name for eqn in eqns) == compat.CALLBACKS
    assert [any(map(compat.is_debug_effect, eqn.effects)) for eqn in eqns] == [True, True, False]
    assert compat.is_callback_wrapper(eqns[1].params["callback"])


def test_collectives_name_their_axes():
    total = last_equation(lambda x: lax.psum(x, "i"), axis_env=[("i", 2)])
    assert [effect.name for effect in total.effects if compat.is_axis_effect(effect)] == ["i"]
    index = last_equation(lambda _: lax.axis_index("i"), axis_env=[("i", 2)])
    assert effects.axis_names(index.replace(effects=set())) == {"i"}


def test_effects_on_refs():
    makes_ref = jax.make_jaxpr(lambda x: jax.jit(lambda ref: ref[...])(jax.new_ref(x)))(X)
    assert compat.uses_refs(makes_ref.effects)
    (reads_ref,) = inner_jaxprs(makes_ref.eqns[-1])
    (read,) = reads_ref.effects
    assert compat.is_input_effect(read)
    assert compat.with_input_replaced(read, {compat.bare(reads_ref).invars[0]: 3}).input == 3


def test_closed_jaxprs_have_constants():
    weights = jnp.zeros(3)
    jaxpr = jax.make_jaxpr(lambda x: x * weights)(X)
    assert [const.shape for const in compat.consts_of(jaxpr)] == [(3,)]


def test_a_tracer_names_its_trace():
    def function(x):
        with core.take_current_trace() as current:
            assert compat.trace_of(x) is current
        return x

    assert jax.make_jaxpr(function)(X) and compat.trace_of(1.0) is None
