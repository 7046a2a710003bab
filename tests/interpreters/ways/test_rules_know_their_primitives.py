"""A rule applies to JAX's own primitive, with parameters that it knows, under its own settings."""

import contextlib
import itertools

import equinox.internal as eqxi
import jax
import jax.experimental.compute_on
import jax.extend.random
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, assert_equal, normal, shaped
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.experimental.layout import Layout, with_layout_constraint
from jax.extend import core
from jax.interpreters import batching, mlir
from jax.sharding import AxisType
from primitive_cases import CASES, KEY, KEYS, MATRICES

import jaxcau
from jaxcau.interpreters.ways.way import RULES
from jaxcau.jaxprs import known, traits
from jaxcau.jaxprs.tracing import all_equations

X = normal(0, 12, 4)


def centred(x):
    return x - x.mean(0)


def namesake(name):
    primitive = core.Primitive(name)
    primitive.def_abstract_eval(lambda x: x)
    primitive.def_impl(centred)
    mlir.register_lowering(primitive, mlir.lower_fun(centred, multiple_results=False))
    batching.primitive_batchers[primitive] = lambda xs, dims: (
        jax.vmap(centred, dims)(*xs),
        0,
    )
    return primitive.bind


NAMES = """polynomial stage neg pool index tag rowwise layer_cau chunked once jit scan cond while
remat2 custom_jvp_call optimization_barrier reduce_sum gather iota call_hi_primitive all_gather
unvmap_any debug_print""".split()  # noqa: SIM905


@pytest.mark.parametrize("name", NAMES)
def test_a_namesake_is_not_taken_for_the_primitive(name):
    f = namesake(name)
    in_a_loop = lambda x: lax.map(lambda s: f((s * x).sum(0)) + f(x), jnp.arange(2.0))
    for function in f, in_a_loop:
        assert_close(jax.jit(jaxcau.chunked(function, chunk_size=5))(X), jax.jit(function)(X))
    expected = X - X.mean(1, keepdims=True)
    assert_close(jax.jit(jaxcau.vmap_chunked(f, chunk_size=5))(X), expected)
    assert_close(jax.jit(jaxcau.ObjectStack(*X).vmap(f))(), expected)


@pytest.mark.parametrize("tool", [jaxcau.chunked, jaxcau.streamed])
def test_a_parameter_that_no_rule_has_seen_keeps_the_equation_whole(tool, monkeypatch):
    # As if a later JAX had given cumsum its `reverse`.
    monkeypatch.setitem(known.PARAMETERS, "cumsum", frozenset({"axis"}))
    monkeypatch.setitem(RULES, "cumsum", RULES["neg"])
    f = lambda x: lax.cumsum(x, 0, reverse=True)
    with pytest.warns(jaxcau.WholeBatchWarning, match=r"cumsum at .*\.py:\d+.* parameter reverse"):
        assert_close(tool(f, chunk_size=5)(X), np.cumsum(X[::-1], 0)[::-1])


def test_a_parameter_may_be_known_only_while_it_is_off(monkeypatch):
    monkeypatch.setitem(known.PARAMETERS, "cumsum", frozenset({"axis", "reverse=False"}))
    both = jax.make_jaxpr(lambda x: [lax.cumsum(x, 0, flag) for flag in (False, True)])(X)
    assert list(map(known.unknown_parameters, both.eqns)) == [[], ["reverse"]]


@pytest.mark.parametrize("outside", [True, False])
def test_a_draw_follows_the_setting_of_its_own_equation(outside):
    def f(x):
        with jax.threefry_partitionable(not outside):
            return x + jax.random.normal(KEY, x.shape), jax.random.split(KEY, len(x))

    with jax.threefry_partitionable(outside):
        actual, expected = jax.jit(jaxcau.chunked(f, chunk_size=5))(X), jax.jit(f)(X)
    assert_close(actual[0], expected[0])
    assert_equal(actual[1], expected[1])


def test_a_generator_with_the_tag_of_threefry_is_not_taken_for_it():
    impl = jax.extend.random.define_prng_impl(
        key_shape=(2,),
        seed=lambda seed: jnp.full(2, seed, np.uint32),
        split=None,
        fold_in=None,
        random_bits=lambda key, _, shape: key[0] + jnp.arange(48, dtype=np.uint32).reshape(shape),
        tag="fry",
    )
    f = lambda x: x * jax.random.bits(jax.random.key(1, impl=impl), x.shape)
    assert_close(jax.jit(jaxcau.chunked(f, chunk_size=5))(X), X * np.arange(1, 49).reshape(12, 4))


def with_rules(x):
    sin, cos, tan = (
        jax.custom_jvp(lax.sin),
        jax.custom_vjp(lax.cos),
        jax.custom_batching.custom_vmap(lax.tan),
    )
    sin.defjvp(lambda xs, dxs: (sin(*xs), dxs[0]))
    cos.defvjp(lambda x: (cos(x), x), lambda _, g: (g,), optimize_remat=True)
    tan.def_vmap(lambda _, is_mapped, x: (tan(x), is_mapped[0]))
    linear = jax.custom_derivatives.linear_call(lambda _, x: x, lambda _, x: x, (), x)
    solved = lax.custom_linear_solve(lax.neg, x, lambda _, b: -b)
    return sin(x), cos(x), jax.vjp(cos, x)[0], tan(x), linear, solved


def control_flow(x):
    looped = lax.while_loop(lambda x: x.sum() > 0, jax.checkpoint(jax.jit(lax.sin)), x)
    own = lax.platform_dependent(x, cpu=lax.sin, default=lax.cos)
    closed = core.primitives.closed_call_p.bind
    params = core.primitives.closed_call_p.get_bind_params(
        {"call_jaxpr": jax.make_jaxpr(lax.sin)(x)}
    )
    return looped, own, lax.composite(lax.sin, "own.sin")(x), closed(x, **params)


def on_a_mesh(x):
    def local(x):
        gathered = lax.all_gather(x, "i"), lax.all_gather(x, "i", to="invarying")
        moved = lax.ppermute(x, "i", [(0, 1), (1, 0)]), lax.pbroadcast(x, "i", 0)
        return gathered, moved, lax.psum(x, "i"), lax.pmin(x, "i"), x + jnp.ones(x.shape)

    explicit, auto = (
        jax.make_mesh((2,), "i", (kind,)) for kind in (AxisType.Explicit, AxisType.Auto)
    )
    mapped = jax.shard_map(local, mesh=auto, in_specs=jax.P("i"), out_specs=jax.P("i"))
    constrained = lax.with_sharding_constraint(x, jax.NamedSharding(auto, jax.P("i")))
    return mapped(x), constrained, jax.reshard(x, jax.NamedSharding(explicit, jax.P("i")))


def linear_algebra(a):
    own, taus = lax.linalg, a[..., 0]
    pivoted = own.qr(a, pivoting=True)
    return (
        own.cholesky_update(a[0], taus[0]),
        own.symmetric_product(a, a),
        own.ormqr(a, taus, a),
        pivoted,
    )


def leftovers(x):
    window = (2, 1), (1, 1), "VALID"
    keys = jax.random.key_data(KEYS), jax.random.clone(KEY), jax.random.poisson(KEY, x)
    return (
        keys,
        checkpoint_name(x, "x"),
        jnp.copy(x),
        jax.grad(lambda x: (x * x).sum() + jax.random.gamma(KEY, x).sum())(x),
        lax.reduce_window(x, np.inf, lax.min, *window),
        lax.empty((2,), np.float32),
        lax.integer_pow(x, 3),
        lax.reduce_precision(x, 5, 10),
        eqxi.unvmap_all(x > 0),
        eqxi.unvmap_any(x > 0),
        lax.betainc(x, x, x),
        lax.polynomial(x, [1.0, 2.0, 3.0], unroll=2) if hasattr(lax, "polynomial") else None,
    )


def kernels(x):
    module = jax.experimental.compute_on
    wrap = getattr(module, "compute_on2", module.compute_on)
    return (
        wrap(lax.sin, compute_type="device_host", out_memory_spaces=jax.memory.Space.Device)(x),
        with_layout_constraint(x, Layout((1, 0))),
        jax.ffi.ffi_call("own", x)(x),
        pl.pallas_call(lambda x, out: None, x)(x),
    )


def by_trying_operands(name):
    """Most elementwise primitives are a function of `lax`, of one to three operands."""
    function = getattr(lax, name, None) or getattr(lax, f"bitwise_{name}", None)
    for count, dtype in itertools.product((1, 2, 3), (np.float32, np.uint32, np.complex64)):
        with contextlib.suppress(TypeError, ValueError):
            return [jax.make_jaxpr(lambda *xs: function(*xs))(*[shaped(2, dtype=dtype)] * count)]
    return []


def examples():
    for case in CASES:
        with jax.enable_x64(case.x64):
            yield jax.make_jaxpr(case.function)(*case.args)
    for function in with_rules, control_flow, on_a_mesh, leftovers, kernels:
        yield jax.make_jaxpr(function)(X)
    yield jax.make_jaxpr(linear_algebra)(MATRICES)
    for name in traits.ELEMENTWISE:
        yield from by_trying_operands(name)


# No public function leaves these in a jaxpr. Most appear only when others are lowered.
NEVER_TRACED = """call eq_to eval_jaxpr geqp3 geqrf le_to lt_to philox2x32 philox4x32 raw_bits
select_and_scatter stage threefry2x32 threefry4x32""".split()  # noqa: SIM905


@pytest.mark.parametrize("function", [with_rules, control_flow])
def test_each_kind_of_call_is_opened(function):
    x = -jnp.abs(X)
    assert_close(jax.jit(jaxcau.chunked(function, chunk_size=5))(x), jax.jit(function)(x))


def test_the_parameters_of_each_ruled_primitive_are_known():
    found = {}
    for jaxpr in examples():
        for eqn in all_equations(jaxpr):
            assert known.name_of(eqn) == eqn.primitive.name
            found.setdefault(eqn.primitive.name, set()).update(known.unknown_parameters(eqn))
    assert {name: new for name, new in found.items() if new} == {}
    installed = known.PARAMETERS.keys() & known._by_name(0).keys()
    # These need cuDNN. In tests/accelerator, a new parameter of theirs would give a warning.
    assert installed - found.keys() - {*NEVER_TRACED, *traits.FUSED_ATTENTION} == set()
    assert RULES.keys() - known.PARAMETERS.keys() == {"pool", "rowwise"}


def test_a_draw_inside_auto_axes_keeps_its_setting():
    def draw(x):
        with jax.threefry_partitionable(False):
            return x + jax.random.normal(jax.random.key(1), x.shape)

    f = jax.sharding.auto_axes(draw, out_sharding=jax.P("rows"))
    with jax.set_mesh(jax.make_mesh((2,), ("rows",), (AxisType.Explicit,))):
        x = jax.device_put(X, jax.P("rows"))
        assert_close(jax.jit(jaxcau.chunked(f, chunk_size=4))(x), jax.jit(f)(x))
