"""`whole_batch` and `_call_and_update_batched`, beyond the laws in test_transformations."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, assert_equal, normal

import jaxcau
from jaxcau import BATCH, whole_batch
from layers.small_layers import jitted, over_batch

W, XS = normal(0, 2), normal(1, 3, 2)


def attend(w, xs):
    """Couples the examples, and depends on their order."""
    return jnp.cumsum(jax.nn.softmax((w * xs) @ xs.T) @ jnp.sin(w * xs), 0)


class Attend(jaxcau.Layer):
    w: jax.Array

    def _call_and_update_batched(self, xs):
        return attend(self.w, xs), self


each_form = pytest.mark.parametrize(
    "per_example",
    [whole_batch(attend, (None, 0)), lambda w, x: Attend(w)(x)],
    ids=["whole_batch", "batched_hook"],
)


def summed(function):
    return lambda *args: jnp.sum(jnp.sin(function(*args)))


def value_and_grads(function):
    return jax.value_and_grad(summed(function), (0, 1))


@each_form
def test_a_shared_operands_share_is_the_pull_back_of_one_example(per_example):
    w_shares, x_shares = jitted(jax.vmap(jax.grad(summed(per_example), (0, 1)), (None, 0)), W, XS)
    row_losses = lambda w: jnp.sin(attend(w, XS)).sum(1)
    assert_close(w_shares, jitted(jax.jacrev(row_losses), W))
    assert_close(x_shares, jitted(jax.grad(summed(attend), 1), W, XS))


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
def test_second_derivatives_in_a_shared_operand(outer):
    couple = lambda w, xs: w * jnp.cumsum(jnp.sin(w * xs), 0)
    per_example = whole_batch(couple, (None, 0))
    expected = jitted(jax.hessian(summed(couple)), W, XS)
    shares = jax.vmap(jax.grad(summed(per_example)), (None, 0))
    assert_close(jitted(outer(lambda w: shares(w, XS).sum(0)), W), expected)
    inside = jax.vmap(outer(jax.grad(summed(per_example))), (None, 0))
    assert_close(jitted(inside, W, XS).sum(0), expected)


@each_form
def test_ensembles_on_either_side(per_example):
    ws = normal(2, 4, 2)
    expected = jitted(value_and_grads(jax.vmap(attend, (0, None))), ws, XS)
    outside = jax.vmap(jax.vmap(per_example, (None, 0)), (0, None))
    inside = jax.vmap(jax.vmap(per_example, (0, None)), (None, 0))
    assert_close(jitted(value_and_grads(outside), ws, XS), expected)
    assert_close(jitted(value_and_grads(inside), ws, XS), expected)


@each_form
def test_batch_axes_are_merged_in_row_major_order(per_example):
    grid = normal(2, 2, 3, 2)
    nest = lambda f: jax.vmap(jax.vmap(f, (None, 0)), (None, 0), 0, BATCH)
    merged = lambda w, grid: attend(w, grid.reshape(6, 2)).reshape(grid.shape)
    expected = jitted(value_and_grads(merged), W, grid)
    assert_close(jitted(value_and_grads(nest(per_example)), W, grid), expected)
    losses, (w_shares, x_shares) = jitted(nest(value_and_grads(per_example)), W, grid)
    assert_close((losses.sum(), (w_shares.sum((0, 1)), x_shares)), expected)


@pytest.mark.parametrize("inside", [False, True])
def test_a_custom_vjp_in_the_function_is_used(inside):
    flip = jax.custom_vjp(lambda xs: xs[::-1])
    flip.defvjp(lambda xs: (xs[::-1], None), lambda _, cotangents: (3 * cotangents[::-1],))
    function = whole_batch(flip)
    ours = jax.vmap(jax.grad(summed(function))) if inside else jax.grad(summed(jax.vmap(function)))
    assert_close(jitted(ours, XS), 3 * np.cos(XS))


def test_shared_and_integer_outputs_keywords_and_static_arguments():
    def summary(xs, count, mode, *, weights):
        assert mode == "top"
        return {"top": jnp.sort(xs * weights)[-count:].sum(), "rank": jnp.argsort(jnp.argsort(xs))}

    out_axes = {"top": None, "rank": 0}
    function = whole_batch(summary, (0, None, None), out_axes)
    ours = jax.vmap(lambda x: function(x, 2, "top", weights=3.0), out_axes=out_axes)
    xs = jnp.array([3.0, 1.0, 2.0])
    result, tangents = jitted(lambda: jax.jvp(ours, (xs,), (xs,)))
    assert_close((result, tangents["top"]), ({"top": 15, "rank": np.array([2, 0, 1])}, 15))


def test_a_shared_output_counts_once_for_each_example_that_uses_it():
    median = whole_batch(functools.partial(jnp.median, axis=0), out_axes=None)
    expected = jitted(jax.grad(summed(lambda xs: xs * jnp.median(xs, 0))), XS)
    assert_close(jitted(jax.vmap(jax.grad(summed(lambda x: x * median(x)))), XS), expected)


def test_out_shape_for_rows_that_grow_with_the_batch():
    gram = lambda xs: xs @ xs.T
    with pytest.raises(ValueError, match=r"float32\[3, 3\] for a batch size of 3.*out_shape"):
        jax.vmap(whole_batch(gram))(XS)
    function = whole_batch(gram, out_shape=jax.ShapeDtypeStruct((3,), jnp.float32))
    assert_close(jitted(jax.vmap(function), XS), gram(XS))
    assert_close(jitted(jax.vmap(jax.grad(summed(function))), XS), jax.grad(summed(gram))(XS))


def test_out_shape_for_a_function_that_needs_several_examples():
    second = lambda xs: jax.lax.top_k(xs, 2)[0][1]
    with pytest.raises(ValueError, match=r"traced on a batch of one.*out_shape"):
        jax.vmap(whole_batch(second, out_axes=None))(XS[:, 0])
    function = whole_batch(second, out_axes=None, out_shape=jax.ShapeDtypeStruct((), jnp.float32))
    per_column = jax.vmap(jax.vmap(function, out_axes=None), 1)
    assert_close(jitted(per_column, XS), np.median(XS, 0))


def test_a_variable_that_a_loop_moves_on():
    def total(x):
        result = 0
        for power in (1, 2, 3):
            result += whole_batch(lambda xs: jnp.cumsum(xs**power, 0))(x)  # noqa: B023
        return result

    assert_close(jitted(jax.vmap(jax.jit(total)), XS), np.cumsum(XS + XS**2 + XS**3, 0))


@pytest.mark.parametrize(
    "use",
    [
        lambda xs, k: xs * k,
        lambda xs, k: xs**k,
        lambda xs, k: jnp.sin(xs) if k == 2 else jnp.cos(xs),
        lambda xs, k: xs - xs**2 if k == 2 else xs**2 - xs,
    ],
    ids=["constant", "parameter", "operation", "order"],
)
@pytest.mark.parametrize("form", ["whole_batch", "batched_hook"])
def test_a_change_that_cannot_be_undone_raises(use, form):
    settings = types.SimpleNamespace(k=2)

    class Reader(jaxcau.Layer):
        def _call_and_update_batched(self, xs):
            return use(xs, settings.k), self

    function = Reader() if form == "batched_hook" else whole_batch(lambda xs: use(xs, settings.k))

    def change_after_the_call(x):
        y = function(x)
        settings.k = 3
        return y

    with pytest.raises(ValueError, match="reads a variable that has changed"):
        jitted(jax.vmap(change_after_the_call), XS)


def test_a_function_whose_traces_are_never_equal_is_no_change():
    def whole(xs):
        doubled = jax.pure_callback(lambda xs: 2 * xs, jax.ShapeDtypeStruct(xs.shape, xs.dtype), xs)
        slopes = jax.vmap(jax.grad(summed(jaxcau.batch_sum)), axis_name=BATCH)(xs)
        return jax.nn.relu(doubled) + slopes

    def strictly(x):
        with jaxcau.strict():
            return whole_batch(whole)(x)

    expected = np.maximum(2 * XS, 0) + 3 * np.cos(XS.sum(0))
    assert_close(jitted(jax.vmap(strictly, axis_name=BATCH), XS), expected)


def test_the_precision_at_the_call_is_kept():
    def precise(x):
        with jax.default_matmul_precision("highest"):
            return whole_batch(lambda xs: xs @ xs.T @ xs)(x)

    assert "HIGHEST" in jax.jit(jax.vmap(precise)).lower(XS).as_text()


def test_mistakes_with_whole_batch():
    with pytest.raises(ValueError, match=r"closes over a traced value.*as an argument"):
        jitted(lambda w: jax.vmap(whole_batch(lambda xs: w * xs))(XS), W)
    with pytest.raises(ValueError, match=r"in_axes of whole_batch holds 0 .* or None"):
        whole_batch(jnp.sin, 1)(XS)
    with pytest.raises(ValueError, match=r"in_axes of whole_batch must be .* a prefix"):
        whole_batch(jnp.sin, (0, 0))(XS)
    with pytest.raises(ValueError, match=r"whole_batch\(sum\) returned shape \(\).*out_axes=None"):
        whole_batch(jnp.sum)(XS)
    with pytest.raises(TypeError, match="whole_batch takes a function"):
        whole_batch(XS)


class Both(jaxcau.Layer):
    """Its two hooks differ, and note the batch size."""

    size: jax.Array = jaxcau.state(default=0)

    def _call_and_update(self, x):
        return -x, self

    def _call_and_update_batched(self, xs):
        return xs[::-1], self.replace(size=len(xs))


def test_the_batched_hook_is_used_only_with_a_batch():
    assert_equal(Both().call_and_update(XS), (-XS, Both(0)))
    assert_equal(over_batch(Both(), XS), (XS[::-1], Both(3)))
    assert_equal(over_batch(Both(), XS[:1]), (XS[:1], Both(1)))
    assert_equal(over_batch(Both(), XS[:0]), (XS[:0], Both(0)))
    assert_equal(jax.vmap(Both().call, axis_name=jaxcau.INDEPENDENT)(XS), -XS)
    assert_equal(jitted(jax.grad(lambda x: Both().call(x).sum()), XS), np.full((3, 2), -1))


def test_the_batched_hook_gets_everything_with_one_leading_axis():
    class Accumulate(jaxcau.Layer):
        total: jax.Array = jaxcau.carry()

        def _call_and_update_batched(self, xs, shared, *, flag):
            assert flag is True
            assert xs.shape == shared.shape == self.total.shape == (len(xs), 2)
            return xs * shared, self.replace(total=self.total + jnp.cumsum(xs, 0))

    call = lambda x: Accumulate(W).call_and_update(x, W, flag=True)
    ys, layer = jitted(jax.vmap(call, 1), XS.T)
    assert_close((ys, layer.total), (XS * W, W + np.cumsum(XS, 0)))


def test_a_batched_hook_may_vmap_a_layer():
    class Outer(jaxcau.Layer):
        norm: jaxcau.Layer

        def _call_and_update_batched(self, xs):
            ys, norm = over_batch(self.norm, xs)
            return ys[::-1], self.replace(norm=norm)

    ys, layer = jitted(over_batch, Outer(jaxcau.nn.BatchNorm(2, momentum=0, eps=0)), XS)
    assert_close((ys[::-1], layer.norm.mean), ((XS - XS.mean(0)) / XS.std(0), XS.mean(0)))


def _small_differences(xs):
    return ((xs.astype("float64") + 1e10) - 1e10).astype("float32")


def _noise(xs):
    return xs + jax.random.normal(jax.random.PRNGKey(0), xs.shape)


@pytest.mark.parametrize(
    ("setting", "function"),
    [
        (lambda: jax.enable_x64(True), _small_differences),
        (lambda: jax.default_prng_impl("rbg"), _noise),
        (lambda: jax.threefry_partitionable(False), _noise),
    ],
    ids=["enable_x64", "default_prng_impl", "threefry_partitionable"],
)
def test_a_setting_that_is_entered_inside_jit_holds(setting, function):
    def under_setting(f):
        def call(x):
            with setting():
                return f(x)

        return call

    xs = np.float32([1, 2, 6])
    found = jax.jit(jax.vmap(under_setting(jaxcau.whole_batch(function))))(xs)
    assert_close(found, jax.jit(under_setting(function))(xs))


@pytest.mark.parametrize(
    "gradient_of",
    [
        lambda f: jax.vmap(jax.grad(lambda x: jnp.sum(f(x) ** 2))),
        lambda f: jax.grad(lambda xs: jnp.sum(jax.vmap(f)(xs) ** 2)),
        lambda f: jax.jit(jax.grad(lambda xs: jnp.sum(jax.vmap(jax.jit(f))(xs) ** 2))),
    ],
    ids=["inside", "outside", "compiled"],
)
def test_under_a_derivative_the_value_is_that_of_the_rule(gradient_of):
    rounded = jax.custom_vjp(lambda x: jnp.round(x))
    rounded.defvjp(lambda x: (x, None), lambda _, g: (g,))
    assert_close(gradient_of(whole_batch(rounded))(XS), 2 * XS)


def test_a_function_with_no_derivative_works_where_none_is_used():
    flip = lambda xs: jax.pure_callback(lambda xs: np.asarray(xs)[::-1], xs, jax.nn.relu(xs))
    loss = lambda x: jnp.vdot(x, jax.lax.stop_gradient(whole_batch(flip)(x)))
    assert_close(jax.jit(jax.vmap(jax.grad(loss)))(XS), np.maximum(XS, 0)[::-1])
