"""What `chunked` takes and refuses, what it does besides computing, and how it is extended."""

import gc
import re
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from function_cases import FLAT, hidden, narrow, norm, with_gradient
from helpers import assert_close, compilations, normal, shaped, temporary_bytes
from jax import lax
from jax.experimental import io_callback
from jax.extend import core
from jax.interpreters import batching

import jaxcau
from jaxcau import chunked, extend

W, X = normal(0, 4, 4) / 2, normal(1, 10, 4)


def never(*args, **kwargs):
    raise AssertionError("The function was traced.")


@pytest.mark.parametrize(
    ("name", "value"),
    [("chunk_size", bad) for bad in (0, -1, 2.5, True, "2")]
    + [("memory_limit", bad) for bad in (0, -1, float("nan"), True, 10**400, "lots", "0MiB", "8")]
    + [("recompute", "all"), ("progress", 1), ("axis_0_is_sharded", 1)],
)
def test_a_bad_option_is_named(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name} must be .* but is"):
        chunked(never, **{name: value})


@pytest.mark.parametrize(
    ("in_axes", "args", "message"),
    [
        (None, (X,), "in_axes=None cuts no array"),
        (0, (), "in_axes=0 cuts no array among the 0 positional"),
        (2, (X,), r"axis 2 of args\[0\], which has shape \(10, 4\)"),
        (0, (X, 1.0), r"args\[1\], which is 1.0. Give None"),
        ((0, 0), (X,), "in_axes must be .* a prefix"),
    ],
)
def test_bad_axes_raise_before_any_work(in_axes, args, message):
    with pytest.raises(ValueError, match=message):
        chunked(never, in_axes, chunk_size=4)(*args, rows=X)


def test_keywords_and_python_values_are_passed_as_they_are():
    def f(tree, count, *, weights, name):
        return getattr(jnp, name)(tree["x"] @ weights)[:, :count] * len(tree["x"])

    actual = chunked(f, ({"x": 0}, None), chunk_size=3)({"x": X}, 2, weights=W, name="sin")
    assert_close(actual, 10 * np.sin(X @ W)[:, :2])


def test_symbolic_shapes():
    f = jax.jit(chunked(norm, chunk_size=2))
    with pytest.raises(TypeError, match="concrete batch size"):
        jax.export.export(f)(shaped(*jax.export.symbolic_shape("n, 4")))
    with pytest.warns(jaxcau.WholeBatchWarning, match="symbolic shapes"):
        exported = jax.export.export(f)(shaped(*jax.export.symbolic_shape("10, d")))
    assert_close(exported.call(X), norm(X))


def test_a_change_in_place_is_returned_or_raises():
    def count(state, x):
        state["seen"] += len(x)
        return x.sum()

    state = {"seen": jnp.int32(0)}
    with pytest.raises(ValueError, match=r"changed args\[0\]\['seen'\], in its dict"):
        chunked(count, (None, 0), chunk_size=3)(state, X)
    with pytest.raises(ValueError, match=r"changed log\[0\], in its list"):
        chunked(lambda x, log: log.append(x), chunk_size=3)(X, log=[])
    _, new = chunked(lambda state, x: (count(state, x), state), (None, 0), chunk_size=3)(state, X)
    assert (state["seen"], new["seen"]) == (0, 10)


def test_a_ref_is_changed_as_by_the_function():
    def f(total, x):
        total[...] += norm(x)[0]
        return x * total[...]

    for wrap in lambda g: g, jax.jit:
        total = jax.new_ref(jnp.ones(4))
        assert_close(wrap(chunked(f, (None, 0), chunk_size=3))(total, X), X * (1 + norm(X)[0]))
        assert_close(total[...], 1 + norm(X)[0])


def test_a_custom_vjp_of_a_ref_raises_under_grad_outside_and_works_under_grad_inside():
    doubled = jax.custom_vjp(lambda x: 2 * x)
    doubled.defvjp(lambda x: (2 * x, None), lambda _, cotangent: (2 * cotangent,))

    def f(w, x):
        return jnp.sum(doubled(jax.new_ref(x)[...]) * w)

    assert_close(chunked(jax.grad(f), (None, 0), chunk_size=3)(W[0], X), 2 * X.sum(0))
    outside = jax.grad(chunked(f, (None, 0), chunk_size=3))
    with pytest.warns(jaxcau.WholeBatchWarning), pytest.raises(TypeError, match="custom_vjp"):
        outside(W[0], X)


def test_a_second_eager_call_compiles_nothing(capsys):
    def f(w, x):
        jax.debug.callback(lambda mean: seen.append(mean), x.mean())
        return FLAT["two norms"](w, x)

    seen, other = [], (W + 1, X + 1)
    step = with_gradient(chunked(f, (None, 0), chunk_size=5, progress=True))
    with compilations() as first:
        step(W, X)
    with compilations() as second:
        actual = step(*other)
    jax.effects_barrier()
    assert first and not second
    assert_close(np.array(seen), np.array([X.mean(), X.mean() + 1]))
    assert_close(actual, with_gradient(f)(*other), atol=1e-3)
    assert "pass 1 of" in capsys.readouterr().err


@pytest.mark.parametrize("is_inside", [True, False])
def test_effects_happen_once_in_order_on_whole_values(is_inside):
    def noting(seen):
        def note(name, x):
            jax.debug.callback(
                lambda x: seen.append((name, x.shape, float(x.sum()))), x, ordered=True
            )

        def f(w, x):
            h = norm(hidden(w, x)) + 1
            note("late", h.mean())
            note("early", x)
            h = lax.scan(lambda h, i: (jnp.sin(h), note("step", h.sum())), h, length=2)[0]
            reply = io_callback(
                lambda: seen.append(("asked", (), 0)) or np.float32(2), shaped(), ordered=True
            )
            return narrow(h * reply)

        return f

    actual, expected, wrap = [], [], lambda f: chunked(f, (None, 0), chunk_size=3)
    f = noting(actual)
    step = wrap(with_gradient(f)) if is_inside else with_gradient(wrap(f))
    assert_close(jax.jit(step)(W, X), jax.jit(with_gradient(noting(expected)))(W, X), atol=1e-4)
    jax.effects_barrier()
    assert [own[:2] for own in actual] == [own[:2] for own in expected]
    assert_close([own[2] for own in actual], [own[2] for own in expected])


def test_a_print_of_a_scalar_costs_no_pass():
    def loss(w, x):
        jax.debug.print("{}", value := narrow(hidden(w, x)).mean())
        return value

    assert "1 pass," in jaxcau.explain(chunked(jax.grad(loss), (None, 0), chunk_size=3), W, X)


def test_explain_says_what_each_pass_waits_for_and_where():
    def f(w, x):
        energies = narrow(hidden(w, x))
        mean = energies.mean()  # The line.
        return jnp.sort(energies - mean) * 2

    report = jaxcau.explain(chunked(f, (None, 0), chunk_size=10), W, shaped(1000, 4))
    line = f.__code__.co_firstlineno + 2
    assert report.startswith("chunked: 1000 rows in chunks of 10\n  3 passes, 1.0 times the work")
    assert "pass 1: pools sum; stores float32[] for each row (4,000 bytes)" in report
    assert f"waits for reduce_sum at {__file__}:{line}:" in report
    assert f"holds whole float32[1000] (4,000 bytes), for sort at {__file__}:{line + 1}:" in report


def test_the_program_does_not_grow_with_the_batch():
    step = jax.jit(chunked(with_gradient(FLAT["norm and dropout"]), (None, 0), chunk_size=4))
    texts = [step.lower(W, shaped(count, 4)).as_text() for count in (41, 4_000_001)]
    assert texts[0].count("\n") == texts[1].count("\n")


def foreign(name, function):
    primitive = core.Primitive(name)
    primitive.def_abstract_eval(lambda x: jax.typeof(jax.eval_shape(function, x)))
    extend.implement(primitive, function)
    return primitive


def test_a_primitive_with_no_rule_is_exact_and_warns_with_the_line():
    center_p = foreign("center", lambda x: x - x.mean(-1, keepdims=True))
    # A usual batching rule, which must not be taken to mean that the last axis can be cut.
    extend.register_batching(
        center_p, lambda axis, xs, dims: (center_p.bind(axis.to_front(*xs, *dims)), 0)
    )
    f, x = lambda w, x: narrow(center_p.bind(hidden(w, x).T).T), normal(0, 1024, 4)
    where = re.escape(f"for center at {__file__}:{f.__code__.co_firstlineno}:")
    with pytest.warns(
        jaxcau.WholeBatchWarning, match=rf"float32\[32, 1024\] \(131,072 bytes\), {where}"
    ):
        assert_close(chunked(f, (None, 0), chunk_size=100)(W, x), f(W, x))


def test_a_primitive_that_batches_as_elementwise_needs_no_rule():
    cube_p = foreign("cube", lambda x: x**3)
    batching.defvectorized(cube_p)
    f = chunked(lambda w, x: narrow(cube_p.bind(hidden(w, x))), (None, 0), chunk_size=3)
    assert_close(f(W, X), narrow(hidden(W, X) ** 3))
    assert temporary_bytes(f, W, shaped(2**16, 4)) < 2**16


def test_a_registered_rule():
    def rule(x):
        return [extend.Way([0], ["max"]), extend.Way([-1], [0])]

    peak_p = foreign("peak", lambda x: jnp.abs(x).max(0))
    extend.register_cuts(peak_p, rule)
    f = chunked(
        lambda w, x: [peak_p.bind(h) for h in (hidden(w, x), hidden(w, x).T)],
        (None, 0),
        chunk_size=3,
    )
    assert_close(f(W, X), [np.abs(hidden(W, X)).max(axis) for axis in (0, 1)])
    assert temporary_bytes(f, W, shaped(2**16, 4)) < 2**16


def test_a_registered_rule_with_a_carry():
    def apply(piece, state, x):
        return [x[-1:]], [jnp.concatenate([*state, x[:-1]])]

    delay_p = foreign("delay", lambda x: jnp.concatenate([0 * x[:1], x[:-1]]))
    carry = extend.Carry(lambda _: [jnp.zeros((1, 4))])
    extend.register_cuts(delay_p, lambda x: [extend.Way([0], [0], apply, carry=carry)])
    assert_close(chunked(lambda x: norm(delay_p.bind(x)), chunk_size=3)(X), norm(delay_p.bind(X)))


@pytest.mark.parametrize(
    ("way", "message"),
    [
        (([0], [0]), "instances of jaxcau.extend.Way"),
        (extend.Way([0, 0], [0]), "1 operands and 1 results"),
        (extend.Way([2], [0]), r"2 is not an axis of shape \(10, 4\)"),
        (extend.Way([0], ["mean"]), "'mean' is not an axis"),
        (extend.Way([0], [1]), "all of one length"),
        (extend.Way([0], [0], lambda _, x: x), "must be a list of arrays"),
        (extend.Way([0], [0], lambda _, x: [x[:1]]), r"shape \(1, 4\) where \(3, 4\) was"),
        (extend.Way([0], [0], lambda _, x: [x.astype("f2")]), "float16 where float32 was"),
        (extend.Way([0], ["sum"]), r"no apply, the primitive returned shape \(3, 4\) where"),
        (extend.Way([0], [0], carry=extend.Carry(lambda _: [])), "needs an apply"),
        (extend.Way([0], [0], print, carry=extend.Carry(lambda _: 0)), "start must be a list"),
    ],
)
def test_a_bad_rule_is_named(way, message):
    sine_p = foreign("sine", jnp.sin)
    extend.register_cuts(sine_p, lambda x: [way])
    with pytest.raises(ValueError, match=f"cutting sine.*{message}"):
        chunked(sine_p.bind, chunk_size=3)(X)


def test_a_rule_that_returns_one_way_is_told_to_list_it():
    sine_p = foreign("sine", jnp.sin)
    extend.register_cuts(sine_p, lambda x: extend.Way([0], [0]))
    with pytest.raises(TypeError, match="cutting sine must return a list"):
        chunked(sine_p.bind, chunk_size=3)(X)


def test_explain_gives_the_chunk_size_as_a_stride_rounds_it():
    f = chunked(lambda x: jnp.tanh(x)[::4].sum(), chunk_size=5)
    assert "1000 rows in chunks of 8" in jaxcau.explain(f, shaped(1000, 3))


@pytest.mark.parametrize(
    "transform",
    [
        chunked,
        lambda *args, **options: jax.jit(chunked(*args, **options)),
        jaxcau.streamed,
    ],
)
def test_a_part_of_the_function_in_64_bits(transform):
    def variance(scale, x):
        x = x * scale
        with jax.enable_x64():
            wide = x.astype(np.float64)
            return ((wide * wide).mean(0) - wide.mean(0) ** 2).astype(np.float32)

    x = 1e6 + np.arange(10.0)  # In float32 its squares would lose the whole variance.
    assert_close(
        transform(variance, (None, 0), chunk_size=3)(np.ones(()), x), np.float32(8.25), atol=1e-3
    )


def test_a_whole_batch_function_in_64_bits():
    def example(x):
        with jax.enable_x64():
            variance = jaxcau.whole_batch(
                lambda xs: (xs * xs).mean() - xs.mean() ** 2, out_axes=None
            )
            return variance(x.astype(np.float64)).astype(np.float32)

    mapped = jaxcau.vmap_chunked(example, out_axes=None, chunk_size=3)
    assert_close(mapped(1e6 + np.arange(10.0)), np.float32(8.25), atol=1e-3)


def test_an_outer_vmap_is_seen_even_if_it_maps_no_argument():
    f = chunked(lambda x: x * jax.lax.axis_index("i"), chunk_size=3)
    assert_close(jax.vmap(lambda: f(X), axis_name="i", axis_size=2)(), np.stack([0 * X, X]))


def test_a_gradient_outside_does_not_repeat_an_io_callback():
    calls = []

    def count(xs):
        calls.append(None)
        return len(calls) * np.asarray(xs)

    def loss(w, xs):
        return jnp.sum(jnp.sin(w * io_callback(count, xs, xs)))

    xs = normal(0, 6, 4)
    gradient = jax.grad(jaxcau.chunked(loss, (None, 0), chunk_size=2, recompute=True))(1.0, xs)
    jax.effects_barrier()
    assert len(calls) == 1
    assert_close(gradient, np.sum(xs * np.cos(xs)))


def test_decimal_units_and_a_short_error_for_too_many_arguments():
    limits = {"80GB": 80 * 10**9, "1.5 kB": 1500, "2KiB": 2048}
    for text, count in limits.items():
        assert f"memory_limit={count})" in str(
            jax.make_jaxpr(chunked(jnp.sin, memory_limit=text))(X)
        )
    with pytest.raises(ValueError, match=r"describes, but it has 2 entries, for 3 values\.$"):
        chunked(never, (None, 0), chunk_size=4)([W] * 100, X, X)


@pytest.mark.parametrize("name", ["chunked", "streamed", "vmap_chunked", "apply_chunked"])
def test_as_a_decorator(name):
    @getattr(jaxcau, name)(in_axes=(None, 0), chunk_size=4)
    def product(w, x):
        return x @ w

    assert product.__name__ == "product"
    assert_close(product(W, X), X @ W)


def test_a_rule_may_return_a_symbolic_zero_that_it_did_not_declare():
    double = jax.custom_jvp(lambda x: 2 * x)
    zero = lambda x: jax.custom_derivatives.zero_from_primal(x, symbolic_zeros=True)
    double.defjvp(lambda xs, _: (double(*xs), zero(*xs)))
    f = chunked(lambda x: (jax.jit(double)(x), double(x) + x), chunk_size=4)
    assert_close(jax.jvp(f, (X,), (X,)), ((2 * X, 3 * X), (0 * X, X)))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.parametrize("kind", ["the rule", "the rule and the function", "a backward rule"])
def test_a_rule_that_closes_over_the_example_is_named(kind, wrap):
    def f(w, x):
        if kind == "a backward rule":
            g = jax.custom_vjp(lambda w: 2 * w)
            g.defvjp(lambda w: (g(w), None), lambda _, ct: (ct * x,))
        else:
            g = jax.custom_jvp(lambda w: w * (2 if kind == "the rule" else x))
            g.defjvp(lambda ws, dws: (g(*ws), dws[0] * x))
        return g(w * x if kind != "the rule and the function" else w).sum()

    mapped = lambda f: jaxcau.vmap_chunked(f, (None, 0), chunk_size=4)
    with pytest.raises(TypeError, match=r"rule closes over a value .* take the derivative inside"):
        wrap(jax.grad(lambda w: mapped(f)(w, X).sum()))(W[0])
    assert_close(mapped(jax.grad(f))(W[0], X), jax.vmap(jax.grad(f), (None, 0))(W[0], X))


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_sharded_arguments_and_a_limit_need_no_active_mesh(kind, wrap):
    mesh = jax.sharding.Mesh(jax.devices()[::-1], "rows", axis_types=(kind,))
    x = normal(2, 4096, 4)
    f = lambda x: jnp.sin(hidden(W, x) @ np.ones((32, 32), np.float32)).mean()
    sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P("rows")))
    assert_close(wrap(chunked(f, memory_limit="100KiB"))(sharded), f(x))


@pytest.mark.parametrize("tool", [chunked, jaxcau.streamed])
@pytest.mark.parametrize("options", [{"chunk_size": 4}, {"memory_limit": "1MiB"}], ids=str)
def test_weights_that_an_inner_jit_closes_over_are_not_kept(tool, options):
    def call(seed):
        w = normal(seed, 4, 2048)
        model = jax.jit(lambda x: jnp.tanh(x @ w).mean(1))
        f = lambda x: lax.map(lambda scale: model(scale * x), jnp.ones(2))[0] + model(x)
        assert_close(tool(f, **options)(X), 2 * np.tanh(X @ w).mean(1))
        return weakref.ref(w)

    references = [call(0)]
    with compilations() as events:
        references += map(call, (1, 2))
    gc.collect()
    assert not events and [reference() for reference in references] == [None] * 3


@pytest.mark.parametrize("make_static", [lambda: lambda: None, lambda: np.arange(3)])
def test_a_node_that_flattens_differently_each_time_has_not_changed(make_static):
    class Box:
        def __init__(self, w):
            self.w = w

    jax.tree_util.register_pytree_node(
        Box, lambda box: ([box.w], make_static()), lambda _, leaves: Box(*leaves)
    )
    assert_close(chunked(lambda box, x: x @ box.w, (None, 0), chunk_size=4)(Box(W), X), X @ W)
