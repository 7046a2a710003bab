"""What is selected from a value still equals it, however a later pass rounds that value.

Real rounding shows only with XLA's optimisations on. `drifting` stands in for it on every XLA.
"""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, assert_equal, normal, optimised, shaped, temporary_bytes
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import jaxcau
from jaxcau.interpreters.cuts.options.propagation import Propagation, Seeds
from jaxcau.interpreters.cuts.ties.finding import find_ties
from jaxcau.interpreters.graph.flattening import flatten
from jaxcau.interpreters.ways.chunks import Cut, Rows
from tests.drifting import drifting


def quietly(f, *args):
    with warnings.catch_warnings(action="ignore", category=jaxcau.WholeBatchWarning):
        return optimised(f, *args)


def ids_of(v):
    return jnp.arange(len(v)) % 5


def row_at(v, positions):
    return jnp.take_along_axis(v, positions[None], 0)


def in_a_loop(v):
    best = v.max(0)
    return lax.map(lambda scale: scale * (best - v), jnp.ones(2))[1]


def all_but_one(v):
    return jnp.arange(len(v))[:, None] > 0


def running_maximum(v):
    best, rows = lax.scan(lambda best, u: (jnp.maximum(best, u := drifting(u)), u), v[0] - 9, v)
    return best - rows


def after_a_total(v):
    """The minima are computed in one pass, and are wanted again in the next."""
    low = v.min(1, keepdims=True)
    return (v - low) * (1 + jnp.abs(low.mean()))


GAPS = {
    "segment minima": lambda v: v - jax.ops.segment_min(v, ids_of(v), 5)[ids_of(v)],
    "nanmin": lambda v: v - jnp.nanmin(v, 0),
    "a maximum under stop_gradient": lambda v: lax.stop_gradient(v.max(0)) - v,
    "both scaled": lambda v: -(v / 0.5) + v.max(0) / 0.5,
    "both extremes": lambda v: (v - v.min(0)) * (v.max(0) - v),
    "the maximum of all and of each column": lambda v: (v.max() - v) * (v.max(0) - v),
    "the largest magnitude": lambda v: jnp.abs(v).max(0) - jnp.abs(v),
    "scaled by the largest magnitude": lambda v: jnp.abs(v).max(0) - jnp.maximum(v, -v),
    "log_softmax": lambda v: -jax.nn.log_softmax(v * 1e4, 0),
    "a masked minimum": lambda v: jnp.abs(v - v.min(0, where=v < 99, initial=99)),
    "an exponential": lambda v: 1 - jnp.exp(v - v.max(0)),
    "a row by argmax": lambda v: row_at(v, v.argmax(0)) - v,
    "a row by a mask": lambda v: (jax.nn.one_hot(v.argmax(0), len(v), axis=0) * v).sum(0) - v,
    "the likeliest row": lambda v: row_at(v, jax.nn.softmax(v, 0).argmax(0)) - v,
    "the first row": lambda v: jnp.abs(v - v[0]),
    "top k": lambda v: lax.top_k(v.T, 2)[0][:, 0] - v,
    "a sort": lambda v: v - jnp.sort(v, 0)[0],
    "a running minimum": lambda v: v - lax.cummin(v),
    "selected in a cond": lambda v: lax.cond(v.size > 0, lambda v: v.max(0), lambda v: v[0], v) - v,
    "met in a loop": in_a_loop,
    "a carry": running_maximum,
    "within a row": after_a_total,
    "pairs of rows": lambda v: jnp.abs(v[:, None, :2] - v[None, :, :2]).min(1),
}  # fmt: skip
"""Each is nowhere below zero, and is exactly zero somewhere."""


def check_gap(gap, value, *args, chunk_size):
    def f(*args):
        gaps = gap(value(*args))
        return jnp.sqrt(gaps), (gaps == 0).sum()

    in_axes = (0, *[None] * (len(args) - 1))
    roots, zeros = quietly(jaxcau.chunked(f, in_axes, chunk_size=chunk_size, recompute=True), *args)
    # One operation at a time, so that the reference has one copy of each value too.
    expected = gap(jax.jit(value)(*args))
    assert zeros == (expected == 0).sum() > 0
    assert_close(roots**2, expected, rtol=1e-3, atol=1e-4, allow_zero=True)


@pytest.mark.parametrize("name", GAPS)
def test_a_gap_is_zero_where_a_copy_drifts(name):
    check_gap(GAPS[name], drifting, normal(0, 23, 4), chunk_size=4)


def normalised(x, w):
    h = x @ w
    return (h - h.mean(0)) * lax.rsqrt(h.var(0) + 1e-5)


@pytest.mark.parametrize("name", list(GAPS)[:4])
def test_a_gap_is_zero_where_xla_rounds_differently(name):
    check_gap(GAPS[name], normalised, normal(0, 320, 16), normal(1, 16, 64), chunk_size=64)


LOWEST = {
    "scan": lambda v: lax.scan(lambda m, row: (jnp.minimum(m, row), None), v[0], v)[0],
    "cummin": lambda v: lax.cummin(v, 0)[-1],
    "segment_min": lambda v: jax.ops.segment_min(v, jnp.zeros(len(v), int), 1),
    "window": lambda v: lax.reduce_window(v, np.inf, lax.min, (5, 1), (1, 1), "SAME"),
    "reduce": lambda v: lax.reduce(v, np.float32(np.inf), lambda a, b: jnp.minimum(a, b), [0]),
    "gather": lambda v: v[jnp.arange(len(v))[::-1]][::-1],
}


@pytest.mark.parametrize("name", LOWEST)
def test_a_gap_within_one_chunk_is_zero_although_xla_could_fuse_a_product_into_it(name):
    def f(x):
        v = drifting(x)
        return jnp.isnan(jnp.sqrt(v - LOWEST[name](v))).sum(0)

    counts = optimised(jaxcau.chunked(f, 1, chunk_size=8), normal(0, 67, 35))
    assert_equal(counts, np.zeros(35))


def test_each_column_attains_its_scaled_maximum():
    def f(x, w):
        v = normalised(x, w)
        return (v / 0.5 >= v.max(0) / 0.5).sum(0)

    counts = optimised(
        jaxcau.chunked(f, (0, None), chunk_size=64), normal(0, 320, 16), normal(1, 16, 64)
    )
    assert_equal(counts, np.ones(64))


@pytest.mark.parametrize("recompute", [True, False])
@pytest.mark.parametrize("where", [None, np.arange(320)[:, None] > 0], ids=["plain", "masked"])
def test_a_softmax_of_large_bfloat16_logits_adds_up_to_one(where, recompute):
    def f(x, w):
        logits = x.astype(jnp.bfloat16) @ w.astype(jnp.bfloat16) * 3
        return jax.nn.softmax(logits, 0, where=where).astype(float)

    cut = jaxcau.chunked(f, (0, None), chunk_size=64, recompute=recompute)
    assert_close(
        optimised(cut, normal(0, 320, 64), normal(1, 64, 64)).sum(0), np.ones(64), rtol=0.02
    )


def test_what_is_written_twice_is_one_value():
    f = lambda x: (drifting(x) == drifting(x).max(0)).sum(0)
    assert_equal(optimised(jaxcau.chunked(f, chunk_size=4), normal(0, 23, 4)), np.ones(4))


@pytest.mark.parametrize("same", [lax.stop_gradient, jnp.copy, lambda v: checkpoint_name(v, "v")])
def test_a_value_less_itself_is_zero_although_a_pass_lies_between(same):
    def f(x):
        early = drifting(x)
        return jnp.where(early.sum(0) < 99, drifting(same(x)) - early, 1) != 0

    assert not optimised(jaxcau.chunked(f, chunk_size=4), normal(0, 23, 4)).any()


def test_a_result_attains_the_maximum_that_is_returned_with_it():
    def f(x):
        v = drifting(x)
        return v, jnp.where(x.mean(0) < 99, v, -99).max(0)

    v, best = optimised(jaxcau.chunked(f, chunk_size=4, recompute=True), normal(0, 23, 4))
    assert_equal(v.max(0), best)


@jax.custom_vjp
def own_maximum(v):
    return v.max(0)


own_maximum.defvjp(
    lambda v: (best := own_maximum(v), (v, best)), lambda r, g: (g * (r[0] == r[1]),)
)

TIED = np.float32([[1, 9], [7, 2], [3, 4], [7, 1], [2, 3], [7, 8], [0, 5], [7, 6]])

SELECTIONS = {
    "maximum": lambda h: h.max(0),
    "minimum": lambda h: (-h).min(0),
    "pooled": jax.vmap(jaxcau.batch_max, out_axes=None),
    "of segments": lambda h: jax.ops.segment_max(h, jnp.arange(8) % 2, 2),
    "of each row": lambda h: (own := jnp.tile(h, 16).max(1)) * own.mean(),
    "elementwise": lambda h: (own := jnp.maximum(h, 5.5)) * own.mean(),
    "median": lambda h: jnp.where(h == jnp.sort(h, 0)[3], h, 0),
    "a difference": lambda h: jnp.where(h.max(0) - h == 0, h, 0),
    "a custom rule": lambda h: own_maximum(jnp.tile(h, 16)),
}


@pytest.mark.parametrize("name", SELECTIONS)
@pytest.mark.parametrize("is_inside", [True, False])
def test_a_selection_survives_a_chunk_that_rounds_differently(name, is_inside):
    f = lambda x: jnp.sum(SELECTIONS[name](drifting(x)) ** 2)
    wrap = functools.partial(jaxcau.chunked, chunk_size=2)
    gradient = wrap(jax.grad(f)) if is_inside else jax.grad(wrap(f))
    assert_close(jax.jit(gradient)(TIED), jax.grad(f)(TIED))


def recurrent(v):
    return lax.scan(lambda h, u: (jnp.tanh(h + u), h), jnp.zeros(256), v)[1]


def test_the_masks_of_relus_leave_the_planner_free_to_store():
    def loss(ws, x):
        for w in ws:
            x = jax.nn.relu(x + normalised(x, w))
        return jnp.sum(x.sum(1) ** 2)

    graph = flatten(jax.make_jaxpr(jax.grad(loss, (0, 1)))([shaped(4, 4)] * 3, shaped(32, 4)))
    seeds = Seeds([(graph.inputs[-1], Cut(0, Rows(32)))])
    assert find_ties(graph, Propagation(graph).follow(seeds)) == []


def by_hand(v):
    weights = jnp.exp(v - v.max(0))
    return weights / weights.sum(0)


NOT_STORED = {
    "softmax": lambda v: jax.nn.softmax(v, 0),
    "a masked softmax": lambda v: jax.nn.softmax(v, 0, where=all_but_one(v)),
    "a softmax by hand": by_hand,
    "log_softmax": lambda v: jax.nn.log_softmax(v, 0),
    "logsumexp": lambda v: v - jax.nn.logsumexp(v, 0),
    "a masked logsumexp": lambda v: v - jax.nn.logsumexp(v, 0, where=all_but_one(v)),
    "scaled to the unit interval": lambda v: (v - v.min(0)) / (v.max(0) - v.min(0)),
    "quantised": lambda v: v + lax.stop_gradient(jnp.round(v / jnp.abs(v).max()) - v),
    "a mean of gaps": lambda v: v * lax.stop_gradient(((v - v[0]) ** 2).mean()),
    "a norm after a leaky relu": lambda v: (h := jax.nn.leaky_relu(v)) - h.mean(0),
    "a scan over the rows": recurrent,
}  # fmt: skip


@pytest.mark.parametrize("name", NOT_STORED)
def test_a_harmless_or_corrected_tie_stores_nothing(name):
    def loss(w, x):
        rows = jnp.sqrt(jnp.sum(NOT_STORED[name](jnp.tanh(x @ w)) ** 2, 1))
        return rows.mean(), rows

    step = jaxcau.chunked(jax.grad(loss, (0, 1), has_aux=True), (None, 0), chunk_size=64)
    assert temporary_bytes(step, shaped(4, 256), shaped(2**15, 4)) < 2**15 * 256 * 4 / 8
