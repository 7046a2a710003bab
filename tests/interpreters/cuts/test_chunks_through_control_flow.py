"""What a chunk may do by itself inside a loop or a branch, and what must wait for the others."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal
from jax import lax

import jaxcau

XS = normal(0, 5, 5)
SCALES = np.float32([0.5, 1, 2, -1, 1.5])


def a_sum_in_the_carry(xs):
    return lax.scan(lambda total, scale: (total + jnp.sin(scale * xs).sum(), None), 7.0, SCALES)[0]


def a_sum_in_one_branch(xs):
    return [lax.cond(flag, lambda: xs.sum(), lambda: 7.0) for flag in SCALES[2:4] > 0]


def a_sum_in_the_predicate(xs):
    start = jnp.abs(xs), 0
    return lax.while_loop(lambda c: c[0].sum() < 100, lambda c: (c[0] * 1.5, c[1] + 1), start)


def stacked_rows(xs):
    """The steps, the rows and the columns are equally many."""
    return lax.scan(lambda h, scale: (jnp.sin(h * scale), h), xs, SCALES)[1] * xs


def a_sum_that_feeds_the_rows_in_reverse(xs):
    return lax.scan(
        lambda h, scale: (jnp.sin(h * scale + h.sum(0)), None), xs, SCALES, reverse=True
    )[0]


@pytest.mark.parametrize(
    "function",
    [
        a_sum_in_the_carry,
        a_sum_in_one_branch,
        a_sum_in_the_predicate,
        stacked_rows,
        a_sum_that_feeds_the_rows_in_reverse,
    ],
)
def test_the_result_is_that_of_the_function(function):
    assert_close(jaxcau.chunked(function, chunk_size=2)(XS), jax.jit(function)(XS))


def test_a_reversed_scan_is_unrolled_into_a_pass_for_each_step():
    def f(xs):
        def step(h, scale):
            return jnp.sin(h * scale + h.mean(0)), h.mean()

        return lax.scan(step, jnp.sin(xs), SCALES[:4], reverse=True)[1]

    in_chunks, xs = jaxcau.chunked(f, chunk_size=8), 1 + normal(0, 400, 5)
    assert "4 passes" in jaxcau.explain(in_chunks, xs)
    assert_close(in_chunks(xs), jax.jit(f)(xs))


def test_a_callback_in_a_body_runs_once_for_each_step():
    seen = []

    def step(h, scale):
        jax.debug.callback(lambda scale: seen.append(float(scale)), scale)
        return h * scale, None

    ys = jaxcau.chunked(lambda xs: lax.scan(step, xs, SCALES)[0], chunk_size=2)(XS)
    jax.effects_barrier()
    assert_close(ys, XS * SCALES.prod())
    assert sorted(seen) == sorted(SCALES)
