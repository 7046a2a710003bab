"""Each pooling function against the matching reduction of a whole array."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, assert_equal, normal

import jaxcau
from jaxcau import BATCH, INDEPENDENT
from layers.small_layers import Apply, jitted

XS = normal(0, 5, 3)
MASK = np.array([[1, 1, 0], [0, 1, 1], [1, 0, 1], [1, 1, 1], [0, 0, 1]], bool)

REFERENCES = {
    jaxcau.batch_sum: lambda xs, where=None: jnp.sum(xs, 0, where=where),
    jaxcau.batch_mean: lambda xs, where=None: jnp.mean(xs, 0, where=where),
    jaxcau.batch_max: lambda xs, where=None: jnp.max(xs, 0, where=where, initial=-100),
    jaxcau.batch_min: lambda xs, where=None: jnp.min(xs, 0, where=where, initial=100),
    jaxcau.batch_moments: lambda xs, where=None: (
        jnp.mean(xs, 0, where=where),
        jnp.var(xs, 0, where=where),
    ),
}
each_function = pytest.mark.parametrize("function", REFERENCES)
each_extreme = pytest.mark.parametrize("function", [jaxcau.batch_max, jaxcau.batch_min])


def pooled(function):
    return jax.vmap(lambda x, where=None: function(x, where=where), out_axes=None)


def with_derivatives(function):
    """The value, a gradient and a Hessian-vector product."""

    def result(xs, *rest):
        loss = lambda xs: sum(jnp.sum(jnp.abs(y + 3) ** 3) for y in leaves(xs))
        leaves = lambda xs: jax.tree.leaves(function(xs, *rest))
        direction = jnp.arange(xs.size).reshape(xs.shape).astype(xs.dtype) / xs.size
        return function(xs, *rest), jax.jvp(jax.grad(loss), (xs,), (direction,))

    return result


@each_function
def test_values_and_derivatives(function):
    expected = jitted(with_derivatives(REFERENCES[function]), XS)
    assert_close(jitted(with_derivatives(pooled(function)), XS), expected)


@each_function
def test_where_leaves_out_nan_padding(function):
    expected = jitted(with_derivatives(REFERENCES[function]), XS, MASK)
    padded = np.where(MASK, XS, np.nan)
    assert_close(jitted(with_derivatives(pooled(function)), padded, MASK), expected)


@each_function
def test_shares_with_a_mask_for_each_example(function):
    total = lambda ys: sum(jnp.sum(jnp.sin(y)) for y in jax.tree.leaves(ys))
    rows = MASK[:, 0]
    share = jax.grad(lambda x, is_real: total(function(x, where=is_real)))
    summed = jax.grad(lambda xs: len(xs) * total(REFERENCES[function](xs, rows[:, None])))
    padded = np.where(rows[:, None], XS, np.nan)
    assert_close(jitted(jax.vmap(share), padded, rows), jitted(summed, XS))


@each_function
def test_two_batch_axes_and_an_independent_one(function):
    xs, mask = normal(1, 2, 3, 5, 3), np.broadcast_to(MASK, (2, 3, 5, 3))
    nested = jax.vmap(jax.vmap(pooled(function), axis_name=INDEPENDENT), 0, None, BATCH)
    merge = lambda xs: jnp.moveaxis(xs, 1, 2).reshape(10, 3, 3)
    reference = lambda xs, mask: REFERENCES[function](merge(xs), merge(mask))
    expected = jitted(with_derivatives(reference), xs, mask)
    assert_close(jitted(with_derivatives(nested), xs, mask), expected)


@each_function
def test_without_a_batch(function):
    assert_close(function(XS[0]), jitted(REFERENCES[function], XS[:1]))


@each_function
def test_only_the_mask_is_mapped(function):
    actual = jitted(jax.vmap(lambda where: function(XS[0], where=where), out_axes=None), MASK)
    assert_close(actual, jitted(REFERENCES[function], np.broadcast_to(XS[0], XS.shape), MASK))


@each_function
@pytest.mark.parametrize("dtype", [jnp.int8, jnp.uint8, jnp.int32, jnp.bool_])
def test_integers_and_bools(function, dtype):
    xs = np.array([[100, 0], [90, 1], [80, 0], [70, 1]]).astype(dtype)
    reference = {jaxcau.batch_max: lambda xs: xs.max(0), jaxcau.batch_min: lambda xs: xs.min(0)}
    expected = jitted(reference.get(function, REFERENCES[function]), xs)
    actual = jitted(pooled(function), xs)
    assert_close(jax.tree.map(np.float32, actual), jax.tree.map(np.float32, expected))
    assert jax.tree.map(jnp.result_type, actual) == jax.tree.map(jnp.result_type, expected)


@pytest.mark.parametrize("function", [jaxcau.batch_sum, jaxcau.batch_mean, jaxcau.batch_moments])
def test_complex_values(function):
    zs = XS + 1j * normal(1, 5, 3)
    expected = jitted(with_derivatives(REFERENCES[function]), zs, MASK)
    assert_close(jitted(with_derivatives(pooled(function)), zs, MASK), expected)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_low_precision_is_accumulated_in_float32(dtype):
    xs = (100 + normal(0, 2048)).astype(dtype)
    pool = lambda x: (jaxcau.batch_mean(x), jaxcau.batch_sum(x / 128), jaxcau.batch_moments(x))
    mean, total, moments = jitted(jax.vmap(pool, out_axes=None), xs)
    exact = np.asarray(xs, np.float64)
    assert_equal((mean, total), (exact.mean().astype(dtype), (exact.sum() / 128).astype(dtype)))
    assert_close(moments, (exact.mean(), exact.var()))
    assert [y.dtype for y in (mean, total, *moments)] == [dtype, dtype, jnp.float32, jnp.float32]


@pytest.mark.parametrize("size", [0, 3], ids=["empty", "all_masked"])
@each_function
def test_when_no_example_counts(function, size):
    identity = {jaxcau.batch_max: -np.inf, jaxcau.batch_min: np.inf}.get(function, 0)
    pool = lambda xs: jax.tree.leaves(pooled(function)(xs, np.zeros(size, bool)))
    xs = jnp.full(size, np.nan)
    values, slopes = jitted(lambda: (pool(xs), jax.jacrev(pool)(xs)))
    assert_equal((values, slopes), ([identity] * len(values), [np.zeros(size)] * len(values)))


@each_extreme
def test_ties_share_the_derivative_across_batch_axes(function):
    xs = jnp.array([[3.0, 3.0, -1.0], [3.0, -1.0, -1.0]])
    nested = jax.grad(jax.vmap(pooled(function), 0, None, BATCH))
    is_best = xs == (3 if function is jaxcau.batch_max else -1)
    assert_close(jitted(nested, xs), is_best / 3)


@each_extreme
def test_nan_that_is_not_masked_shows(function):
    assert np.isnan(jitted(pooled(function), jnp.array([1.0, np.nan, 2.0])))


@pytest.mark.parametrize(
    ("axis", "whole_axes"), [(0, (0, 1)), (-1, (0, 2)), ([1, 0], None), (None, None)]
)
def test_moments_over_axes_of_each_example(axis, whole_axes):
    xs, mask = normal(0, 4, 5, 3), np.broadcast_to(MASK[:, :1], (4, 5, 1))
    ours = jax.vmap(lambda x, where: jaxcau.batch_moments(x, axis, where=where), out_axes=None)
    plain = lambda xs, mask: (xs.mean(whole_axes, where=mask), xs.var(whole_axes, where=mask))
    mask = mask | (np.arange(4) == 0)[:, None, None]
    expected = jitted(with_derivatives(plain), xs, mask)
    assert_close(jitted(with_derivatives(ours), xs, mask), expected)


def test_padding_does_not_spoil_the_variance_of_huge_values():
    xs = np.float32([3e19, 3.1e19, np.nan])
    exact = xs[:2].astype(np.float64)
    assert_close(pooled(jaxcau.batch_moments)(xs, ~np.isnan(xs)), (exact.mean(), exact.var()))


def test_pytrees_and_python_numbers():
    pool = lambda x: (jaxcau.batch_sum({"x": x, "n": (1, None)}), jaxcau.batch_moments([x, 2 * x]))
    sums, moments = jitted(jax.vmap(pool, out_axes=None), XS)
    assert_close(sums, {"x": XS.sum(0), "n": (5, None)})
    assert_close(moments, ([XS.mean(0), 2 * XS.mean(0)], [XS.var(0), 4 * XS.var(0)]))


def test_size_and_index():
    place = lambda x: (jaxcau.batch_size(x), jaxcau.batch_index(x))
    assert_equal(place(1.0), (1, 0))
    assert_equal(jitted(jax.vmap(place, 1, (None, 0)), XS), (3, np.arange(3)))
    both = jitted(jax.vmap(jax.vmap(place, 0, (None, 0)), 0, (None, 0), BATCH), XS)
    assert_equal(both, (15, np.arange(15).reshape(5, 3)))
    assert all(y.dtype == jnp.int32 for y in both)
    per_row = jitted(jax.vmap(jax.vmap(place, 0, (None, 0)), 0, (None, 0)), XS)
    assert_equal(per_row, (3, np.tile(np.arange(3), (5, 1))))


def test_a_sum_is_its_own_transpose():
    weighted = Apply(lambda x: 2 * jaxcau.batch_sum(x))
    for function, factor in (jaxcau.batch_sum, 1), (weighted, 2):
        transposed = lambda y, function=function: jax.linear_transpose(function, y)(y)[0]
        assert_close(jitted(jax.vmap(transposed), XS), np.tile(factor * XS.sum(0), (5, 1)))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jaxcau.batch_sum("text"), TypeError, "batch_sum takes arrays"),
        (lambda: jaxcau.batch_mean(XS, where=XS), TypeError, "where of batch_mean must be boolean"),
        (
            lambda: jaxcau.batch_max(XS, where=MASK[:, 0]),
            ValueError,
            r"where of batch_max has shape \(5,\).*\(5, 3\)",
        ),
        (lambda: jaxcau.batch_min(1j), TypeError, "take real values"),
        (lambda: jaxcau.batch_moments(XS, 2), ValueError, "axis 2 is out of bounds"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_name_of_a_vmap_is_not_counted_twice_in_the_index():
    def index(x):
        return jaxcau.batch_index(x, axis_name="b")

    assert jax.vmap(index, axis_name="b")(jnp.ones(3)).tolist() == [0, 1, 2]
    assert jaxcau.vmap_chunked(index, axis_name="b", chunk_size=2)(jnp.ones(3)).tolist() == [
        0,
        1,
        2,
    ]
    nested = jax.vmap(jax.vmap(index), axis_name="b")(jnp.ones((2, 2)))
    assert nested.tolist() == [[0, 1], [2, 3]]


@pytest.mark.parametrize("function", [jaxcau.batch_max, jaxcau.batch_min])
def test_an_extreme_keeps_its_gradient_if_xla_would_compute_its_input_twice(function):
    def total(bias, w, xs):
        def example(x):
            return function(jnp.sin((x + jnp.sin(x + 3 * x * w)) * w) + bias)

        return jax.vmap(example, out_axes=None)(xs).sum()

    args = np.zeros((2, 512), np.float32), normal(1, 2, 512), normal(2, 2, 1000, 512)
    for vmap in jax.vmap, functools.partial(jaxcau.vmap_chunked, chunk_size=1):
        assert_close(jax.jit(vmap(jax.grad(total)))(*args), np.ones_like(args[0]))
    assert_close(jax.jit(jax.grad(total))(*(x[0] for x in args)), np.ones_like(args[0][0]))
