"""Loops are rewritten and checkpointed to fit, and still compute what they did."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, assert_equal, normal, optimised, shaped, temporary_bytes
from jax import lax

import jaxcau
from benchmarks import programs
from benchmarks.counting import count_products
from jaxcau.interpreters.fit.variants import with_loops_rewritten
from jaxcau.interpreters.graph.flattening import flatten
from jaxcau.interpreters.graph.memory import profile_of
from jaxcau.interpreters.loops.chains import Chain
from jaxcau.interpreters.loops.lookups import scan_over_tables

KIB, MIB = 2**10, 2**20


def auto(f, limit):
    return jaxcau.chunked(f, "auto", memory_limit=limit)


def check(f, limit, *args, cut=None):
    """`f` keeps the limit and its value. Returns the report."""
    cut = cut or auto(f, limit)
    compiled = jax.jit(cut).lower(*args).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= limit
    assert_close(compiled(*args), jax.jit(f)(*args), rtol=1e-3, atol=1e-4)
    return jaxcau.explain(cut, *args)


@pytest.mark.parametrize(
    ("program", "limit", "said"),
    [
        (programs.rollout(False, 13, 401), 48 * KIB, "for each chunk"),
        (programs.rollout(False, 23, 211), 50 * KIB, "cuts each chunk again"),
        (programs.bodies(False, 101, 7), 64 * KIB, r"float32\[101, 101, 3\]"),
        (programs.gaussian_process(False, 307), 64 * KIB, r"float32\[307, 307\] inside while"),
        (programs.hidden_markov(False, 5003, 7), 32 * KIB, r"scans over float32\[5003, 7\]"),
        (programs.spectral_chain(False, 61, 1, 12), 600 * KIB, "operations again"),
    ],
    ids=["rollout", "in three levels", "bodies", "gaussian process", "hidden markov", "chain"],
)
@pytest.mark.slow
def test_a_program_equals_itself_at_sizes_that_nothing_divides(program, limit, said):
    f, shapes = program
    assert re.search(said, check(f, limit, *programs.filled(shapes, 0.4)))


@pytest.mark.parametrize(
    ("program", "limit", "most_work"),
    [
        (programs.rollout(), 64, None),
        (programs.rollout(), 16, None),
        (programs.bodies(), 24, None),
        (programs.gaussian_process(), 16, None),
        (programs.hidden_markov(), 8, 1.5),
        (programs.spectral_chain(), 1100, 1.35),
    ],
    ids=["rollout", "in less", "bodies", "gaussian process", "hidden markov", "chain"],
)
@pytest.mark.slow
def test_a_program_at_full_size(program, limit, most_work):
    f, shapes = program
    lowered = jax.jit(auto(f, limit * MIB)).lower(*shapes)
    assert lowered.compile().memory_analysis().temp_size_in_bytes <= limit * MIB
    if most_work:
        assert count_products(lowered) <= most_work * count_products(jax.jit(f).lower(*shapes))


def test_two_equal_solves_are_one_as_they_are_for_xla():
    f, shapes = programs.gaussian_process(n=40)
    assert [node.name for node in flatten(jax.make_jaxpr(f)(*shapes)).nodes].count("while") == 1


def test_ten_times_the_steps_give_no_more_code():
    def lines(steps):
        f, shapes = programs.rollout(steps=steps)
        return jax.jit(auto(f, "1GiB")).lower(*shapes).as_text().count("\n")

    assert lines(100_000) <= 1.1 * lines(10_000)


def wide(c, x):
    return jnp.tanh(c[:, None] * c + x)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("limit", [24 * KIB, 96 * KIB])
@pytest.mark.slow
def test_inputs_and_outputs_at_each_step(reverse, limit):
    def loss(c, xs):
        step = lambda c, x: (wide(c, x).mean(0), jnp.sin(c).sum())
        last, ys = lax.scan(step, c, xs, reverse=reverse)
        return last.sum() + jnp.sum(ys * jnp.arange(len(ys))) / 99, ys

    check(jax.grad(loss, (0, 1), has_aux=True), limit, normal(0, 29), normal(1, 307, 29))


def noisy_loss(c, key, on_step=lambda c: c):
    def step(c, key):
        return on_step(c + wide(c, jax.random.normal(key, (len(c), len(c)))).mean(0)), None

    return lax.scan(step, c, jax.random.split(key, 19))[0].sum()


@pytest.mark.slow
def test_effects_happen_as_often_and_a_step_draws_the_same_numbers():
    seen, limit = [], 160 * KIB

    def note(c):
        jax.debug.callback(lambda c: seen.append(np.array(c)), c, ordered=True)
        return c

    f, args = jax.grad(lambda *args: noisy_loss(*args, note)), (normal(0, 101), jax.random.key(0))
    expected = jax.jit(f)(*args)
    jax.effects_barrier()
    before, seen[:] = list(seen), []
    assert temporary_bytes(auto(f, limit), *args) <= limit
    assert_close(jax.jit(auto(f, limit))(*args), expected)
    jax.effects_barrier()
    assert len(before) == 19
    assert_close(seen, before)


def test_a_users_checkpoint_is_not_paid_for_twice():
    def loss(w, x, wrap):
        step = lambda x, _: (x + jnp.tanh(x @ w) @ w.T, None)
        return lax.scan(wrap(step), x, length=20)[0].sum()

    args, works = (shaped(8, 512), shaped(512, 8)), []
    for wrap in jax.checkpoint, lambda step: step:
        f = jax.grad(functools.partial(loss, wrap=wrap))
        works.append(count_products(jax.jit(auto(f, 600 * KIB)).lower(*args)))
    own = count_products(jax.jit(jax.grad(lambda w, x: loss(w, x, jax.checkpoint))).lower(*args))
    assert works[0] == own and works[1] <= own


def rounded(x):
    return jnp.tanh(x[:, None] * x * 1.7 + 0.3) / 3 + 0.1


def selected_in_another_scan(x):
    _, (vs, tops) = lax.scan(lambda c, _: (jnp.sin(c), (v := rounded(c), v.max())), x, length=5)
    count = lambda _, pair: (None, jnp.sum(2 * pair[0] >= pair[1]))
    return lax.scan(count, None, (vs, 2 * tops))[1]


def selected_before_the_loop(x):
    v = rounded(x)
    top = v.max(0)
    return lax.fori_loop(
        0, 20, lambda i, c: c + jnp.sum(v * (i + 1.0) >= top * (i + 1.0), 0), 0 * x
    )


def selected_in_an_earlier_step(x):
    v = rounded(x)
    step = lambda top, _: (v.max(0), jnp.sum(v == top, 0))
    return lax.scan(step, 0 * x, length=20)[1]


@pytest.mark.parametrize(
    "f", [selected_in_another_scan, selected_before_the_loop, selected_in_an_earlier_step]
)
def test_no_rewrite_separates_a_value_from_what_was_selected_from_it(f):
    x = normal(0, 64)
    for new in with_loops_rewritten(flatten(jax.make_jaxpr(f)(x)), 1024):
        bodies = (body for node in new.graph.nodes for body in node.bodies)
        copies = [own for own in (new.graph, *bodies) if any(n.name == "tanh" for n in own.nodes)]
        assert len(copies) == 1 and (copies[0] is new.graph) == (f is not selected_in_another_scan)
    limit = temporary_bytes(f, x) * 1.05
    assert_equal(optimised(auto(f, limit), x), optimised(f, x))


def test_no_chain_separates_a_value_from_what_was_selected_from_it():
    def loss(h, top):
        for _ in range(8):
            h = jnp.sin(top(jnp.exp(jnp.cumsum(h) / 64)) + h)
        return h.sum()

    def copies(top):
        graph = flatten(jax.make_jaxpr(jax.grad(lambda h: loss(h, top)))(shaped(64)))
        graph = Chain(graph).rewritten(profile_of(graph).peak * 0.3, np.inf).graph
        return [node.name for node in graph.nodes].count("exp")

    assert copies(lambda v: v * v.sum()) > 8
    assert copies(lambda v: jnp.sqrt(v.max() - v)) == 8


def recording(table, x):
    def step(t, state):
        x = jnp.sin(state[0] + table[t + 1])
        return x, state[1].at[t].set(x + state[1][t])

    return lax.fori_loop(0, len(table) - 1, step, (x, jnp.cos(table)))[1]


def backward(table, x):
    columns = table.T
    step = lambda x, t: (jnp.sin(x + columns[:, len(table) - 1 - t]),) * 2
    return lax.scan(step, x, jnp.arange(len(table)), reverse=True)[1]


def not_its_own_row(table, x):
    def step(t, rows):
        return rows.at[t].set(jnp.sin(rows[t - 1] + x)).at[0].add(1)

    return lax.fori_loop(0, len(table), step, table)


def beyond_the_end(table, x):
    step = lambda x, t: (jnp.sin(x + table[t + 2] + table[t - 1]),) * 2
    return lax.scan(step, x, jnp.arange(len(table)))[1]


def just_beyond_the_end(table, x):
    step = lambda x, t: (jnp.sin(x + table[t + 1]),) * 2
    return lax.scan(step, x, jnp.arange(len(table)))[1]


def two_rows(table, x):
    step = lambda t, rows: rows.at[t + 1].set(jnp.sin(rows[t] + x))
    return lax.fori_loop(0, len(table) - 1, step, table)


def a_count_that_wraps(table, x):
    def step(x, t):
        wrapped = (t + 250).astype(np.uint8).astype(int)
        return (jnp.sin(x + lax.dynamic_index_in_dim(table, wrapped - 250, 0, False)),) * 2

    return lax.scan(step, x, jnp.arange(len(table)))[1]


NOT_ROW_BY_ROW = not_its_own_row, beyond_the_end, just_beyond_the_end, two_rows, a_count_that_wraps


@pytest.mark.parametrize(
    ("f", "is_rewritten"),
    [(recording, True), (backward, True), *((f, False) for f in NOT_ROW_BY_ROW)],
)
def test_a_table_is_scanned_only_where_each_step_has_its_own_row(f, is_rewritten):
    args = normal(0, 9, 3), normal(1, 3)
    step = jax.value_and_grad(lambda *args: jnp.sum(f(*args) ** 3), (0, 1))
    new = scan_over_tables(flatten(jax.make_jaxpr(step)(*args)), 16)
    assert bool(new) == is_rewritten
    if new:
        bodies = (body for node in new.graph.nodes for body in node.bodies)
        assert [x for body in bodies for x in body.inputs if x.size == 27] == []
        assert_close(jax.jit(new.graph.run)(*args), jax.tree.leaves(jax.jit(step)(*args)))


def scanned_attention(ws, x):
    @jax.checkpoint
    def layer(x, w):
        q = (x @ w).reshape(len(x), 4, -1)
        return x + jax.nn.dot_product_attention(q, q, q, is_causal=True).reshape(x.shape), None

    return jnp.mean(lax.scan(layer, x, ws)[0] ** 2)


@pytest.mark.parametrize("options", [{"chunk_size": 16}, {"memory_limit": "96MiB"}])
@pytest.mark.slow
def test_a_causal_mask_in_a_scan_over_layers(options):
    step = jax.grad(scanned_attention)
    cut = jaxcau.chunked(step, (None, 0), **options)
    assert temporary_bytes(cut, shaped(18, 16, 16), shaped(16_384, 16)) < 96 * MIB
    args = normal(0, 18, 8, 8) / 40, normal(1, 503, 8)
    options = {key: 2 * MIB if key == "memory_limit" else n for key, n in options.items()}
    check(step, 2 * MIB, *args, cut=jaxcau.chunked(step, (None, 0), **options))


def reconfiguration(w, samples):
    log_psi = lambda w, sample: jnp.sum(jnp.log(jnp.cosh(sample @ w)))
    jacobian = jax.vmap(jax.grad(log_psi), (None, 0))(w, samples).reshape(len(samples), -1)
    centred = jacobian - jacobian.mean(0)
    times = lambda v: centred.T @ (centred @ v) / len(samples) + v
    return jax.scipy.sparse.linalg.cg(times, centred.T @ samples[:, 0] / len(samples), maxiter=30)[
        0
    ]


@pytest.mark.parametrize(
    ("in_axes", "options"), [("auto", {"memory_limit": 128 * KIB}), ((None, 0), {"chunk_size": 20})]
)
@pytest.mark.slow
def test_stochastic_reconfiguration_holds_no_jacobian(in_axes, options):
    cut = jaxcau.chunked(reconfiguration, in_axes, **options)
    check(reconfiguration, 128 * KIB, normal(0, 12, 20) / 4, normal(1, 1009, 12), cut=cut)


def test_a_branch_computes_what_it_reads():
    def f(x, flag):
        kernel = jnp.tanh(x[:, None] - x)
        return lax.cond(flag, lambda: jnp.sort(kernel @ x) @ kernel, lambda: x)

    for flag in True, False:
        check(f, 48 * KIB, normal(0, 307), jnp.asarray(flag))
