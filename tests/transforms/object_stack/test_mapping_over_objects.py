"""`ObjectStack.vmap` and `.map` mean what a Python loop means."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, assert_equal, normal
from pooling_cases import KEY, normalise

import jaxcau
from jaxcau import ObjectStack, nn

OBJECTS = [normal(seed, size) for seed, size in enumerate([2, 3, 2, 4, 3])]
STACK, XS = ObjectStack(*OBJECTS), normal(9, 5, 6)
SUMS = np.array([x.sum() for x in OBJECTS])


def scale(obj, x, shift=0.0):
    return obj.sum() * x + shift


@pytest.mark.parametrize("chunk_size", [None, 1])
@pytest.mark.parametrize(
    ("in_axes", "args", "expected"),
    [
        (0, (XS,), SUMS[:, None] * XS),
        (-1, (XS.T,), SUMS[:, None] * XS),
        (None, (XS[0], 1.0), SUMS[:, None] * XS[0] + 1),
        ([None, 1], (XS[0], XS.T), SUMS[:, None] * XS[0] + XS),
    ],
)
def test_in_axes(in_axes, args, expected, chunk_size):
    assert_close(STACK.vmap(scale, in_axes, chunk_size=chunk_size)(*args), expected)


def test_out_axes_and_keywords():
    mapped = STACK.vmap(lambda o, x, *, k: (scale(o, x, k), 2 * x, 1.0), None, (-1, None, 0))
    expected = (SUMS[:, None] * XS[0] + XS).T, 2 * XS[0], np.ones(5)
    assert_close(mapped(XS[0], k=XS), expected)


def test_under_an_outer_vmap():
    stacks = jax.tree.map(lambda x: jnp.stack([x, -2 * x]), STACK)
    result = jax.vmap(lambda stack: stack.vmap(scale)(XS))(stacks)
    assert_close(result, np.c_[[1, -2]][:, None] * SUMS[:, None] * XS)


def test_map_returns_ragged_results():
    result = jax.jit(lambda stack: stack.map(lambda o, x: {"y": o * x[0], "tag": "t"})(XS))(STACK)
    assert_close([r["y"] for r in result], [o * x[0] for o, x in zip(OBJECTS, XS, strict=True)])
    assert [r["tag"] for r in result] == ["t"] * 5


def test_map_joins_kinds_whose_results_are_alike():
    assert_close(STACK.map(jnp.sum)().stack, SUMS)


def test_layers_of_different_widths_keep_their_own_statistics():
    widths, xs = [2, 4, 2], normal(0, 6, 3)
    keys = jax.random.split(KEY, 3)
    models = [
        nn.Sequential(nn.Linear(3, width, key=key), nn.BatchNorm(width))
        for width, key in zip(widths, keys, strict=True)
    ]

    def step(model):
        return jax.vmap(model.call_and_update, out_axes=(0, None))(xs)

    ys, updated = ObjectStack(*models).map(step, out_axes=(0, 0))()
    hidden = [xs @ model[0].weight for model in models]
    assert_close(list(ys), list(map(normalise, hidden)))
    assert_close([model[1].mean for model in updated], [0.1 * h.mean(0) for h in hidden])


def test_unlike_members_inside_the_batch():
    members = ObjectStack(nn.BatchNorm(6), nn.BatchNorm(6, use_bias=False), nn.BatchNorm(6))
    ys = jax.vmap(members.vmap(nn.BatchNorm.call, None))(XS)
    assert_close(ys, jnp.stack([normalise(XS)] * 3, 1))


@pytest.mark.parametrize("count", [4, 6])
def test_a_mapped_argument_of_the_wrong_length(count):
    with pytest.raises(ValueError, match=f"the number of objects is 5, but .* is {count}"):
        STACK.vmap(scale)(np.ones(count))


@pytest.mark.parametrize("func", [jnp.sum, len, lambda o: jnp.float32(len(o)) * 2])
def test_an_unmapped_result_that_differs_between_objects(func):
    with pytest.raises(ValueError, match="out_axes is None for result, which differs"):
        STACK.vmap(func, out_axes=None)()


def test_results_of_different_structure():
    with pytest.raises(ValueError, match=r"(?s)consistent Pytree structure.*\(\*,\).*\[\*\]"):
        STACK.vmap(lambda o: (o[0],) if len(o) == 2 else [o[0]])()


def test_results_of_different_shape():
    with pytest.raises(ValueError, match=r"float32\[2\] for some .* use ObjectStack.map"):
        STACK.vmap(jnp.sin)()


def test_a_failed_call_leaves_the_stack_usable():
    with pytest.raises(ValueError, match="chunk_size"):
        STACK.vmap(jnp.sum, chunk_size=0)
    assert_equal(STACK.vmap(len)(), np.r_[2, 3, 2, 4, 3])


def test_explain_counts_the_objects():
    report = jaxcau.explain(STACK.vmap(lambda o: jaxcau.batch_mean(o.sum())))
    assert "ObjectStack: 5 examples of 3 kinds" in report
    assert "batch_mean: pools over 5 examples" in report


@pytest.mark.parametrize(("number", "dtype"), [(300, "uint8"), (-1, "uint32"), (1e6, "float16")])
def test_a_python_number_is_not_squeezed_into_a_narrow_result(number, dtype):
    with pytest.raises(ValueError, match="cannot hold exactly"):
        ObjectStack("a", "b").vmap(lambda name: number if name == "a" else jnp.ones((), dtype))()


def test_a_shared_carry_of_a_scan_is_shared_only_if_every_kind_takes_the_same_steps():
    def total_and_count(xs):
        return jax.lax.scan(lambda c, x: ((c[0] + x.sum(), c[1] + 1), None), (0.0, 0), xs)[0]

    totals, count = ObjectStack(np.ones((3, 1)), np.ones((3, 2))).vmap(
        total_and_count, 0, (0, None)
    )()
    assert totals.tolist() == [3, 6] and count == 3
    with pytest.raises(ValueError, match="out_axes is None for result"):
        ObjectStack(np.ones(3), np.ones(4)).vmap(total_and_count, 0, (0, None))()
