"""`chunked(f, "auto")` equals `f`, keeps its limit, and says what it did."""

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

KIB, MIB = 2**10, 2**20
UNITS = {"bytes": 1, "MiB": MIB, "GiB": 2**30}


def auto(f, limit, **options):
    return jaxcau.chunked(f, "auto", memory_limit=limit, **options)


def cost(f, *args):
    """Its temporary bytes, and the operations of its products."""
    lowered = jax.jit(f).lower(*args)
    return lowered.compile().memory_analysis().temp_size_in_bytes, count_products(lowered)


def check(cut, f, limit, *args):
    """`cut` keeps the limit and equals `f`. Returns its report."""
    compiled = jax.jit(cut).lower(*args).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= limit
    assert_close(compiled(*args), jax.jit(f)(*args), rtol=1e-3, atol=1e-5)
    return jaxcau.explain(cut, *args)


SMALL = {
    "two lengths": (programs.two_lengths(False, 211, 157, 5), 48 * KIB),
    "sampler": (programs.sampler(1009, 37), 16 * KIB),
    "pairs": (programs.pairs(False, 37, 3, 1), 200 * KIB),
    "attention": (programs.attention(False, 509, gradient=True), 600 * KIB),
}


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.slow
def test_a_program_equals_itself_at_sizes_that_nothing_divides(name):
    (f, shapes), limit = SMALL[name]
    assert "in chunks of" in check(auto(f, limit), f, limit, *programs.filled(shapes, 0.7))


@pytest.mark.parametrize(
    ("program", "limit", "most_work"),
    [
        (programs.two_lengths(), 128 * MIB, 1.45),
        (programs.sampler(), 32 * MIB, 1),
        (programs.pairs(), 256 * MIB, 1.35),
        (programs.attention(), 17e6, 1),
        (programs.attention(gradient=True), 64e6, 1),
    ],
    ids=["two lengths", "sampler", "pairs", "attention", "its gradient"],
)
def test_a_program_at_full_size(program, limit, most_work):
    f, shapes = program
    memory, work = cost(auto(f, limit), *shapes)
    assert memory <= limit
    assert work <= most_work * count_products(jax.jit(f).lower(*shapes))


def test_a_million_tokens_are_cut_along_the_queries_and_again_along_the_keys():
    f, shapes = programs.attention(tokens=2**20)
    assert temporary_bytes(auto(f, "256MB"), *shapes) <= 256e6
    report = jaxcau.explain(auto(f, "256MB"), *shapes)
    outer, inner = report.split("cuts each chunk again:")
    assert re.search(r"along axis 0 of float32\[1048576, 1048576\] at .*programs\.py", outer)
    assert re.search(r"along axis 1 of float32\[\d+, 1048576\] at .*programs\.py", inner)
    assert re.search(r"recomputes dot_general at .*programs\.py", inner)
    assert min(map(int, re.findall(r"in chunks of (\d+)", report))) >= 64


def batch_of_sequences(w, xs):
    """One sequence is too large, and a mean over the batch crosses both levels."""
    h = jnp.tanh(xs @ w)
    h = h - h.mean((0, 1))
    scores = jax.nn.softmax(jnp.einsum("bqd,bkd->bqk", h, h))
    return jnp.mean(jnp.einsum("bqk,bkd->bqd", scores, h) ** 2)


@pytest.mark.parametrize("chunk_size", [1, 2])
@pytest.mark.slow
def test_a_chunk_of_a_given_size_is_cut_again(chunk_size):
    f, args = jax.value_and_grad(batch_of_sequences), (normal(0, 3, 4), normal(1, 5, 251, 3))
    cut = jaxcau.chunked(f, (None, 0), chunk_size=chunk_size, memory_limit=128 * KIB)
    report = check(cut, f, 128 * KIB, *args)
    assert f"5 rows in chunks of {chunk_size}" in report and "cuts each chunk again" in report


def one_sequence(w, x):
    h = jnp.tanh(x @ w)
    return jnp.sum(jax.nn.softmax(h @ h.T) @ h, 0)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        lambda f: jax.grad(lambda *args: jnp.sum(f(*args) ** 2), (0, 1)),
        lambda f: lambda w, x: jax.jvp(f, (w, x), (w * w, x * x)),
        lambda f: lambda w, x: jax.vmap(f, (0, None))(jnp.stack([w, 2 * w]), x),
        lambda f: lambda w, x: lax.scan(lambda c, _: (c + f(c, x) / 999, None), w, length=3)[0],
    ],
    ids=["value", "grad", "jvp", "vmap", "scan"],
)
def test_under_a_transformation(transform):
    args, limit = (normal(0, 3, 4), normal(1, 307, 3)), 96 * KIB
    check(transform(auto(one_sequence, limit)), transform(one_sequence), limit, *args)


def test_a_single_example_that_does_not_fit_is_cut_further():
    args, limit = (normal(0, 3, 4), normal(1, 3, 307, 3)), 64 * KIB
    mapped = jaxcau.vmap_chunked(one_sequence, (None, 0), memory_limit=limit)
    check(mapped, jax.vmap(one_sequence, (None, 0)), limit, *args)


def test_a_jacobian_of_which_one_row_does_not_fit():
    args, limit = (normal(0, 3, 4), normal(1, 307, 3)), 96 * KIB
    jacobian = jaxcau.jacrev_chunked(one_sequence, memory_limit=limit)
    check(jacobian, jax.jacrev(one_sequence), limit, *args)


@pytest.mark.parametrize("in_axes", ["auto", None])
def test_a_function_that_closes_over_its_data(in_axes):
    data = normal(1, 4001, 3)
    f = jax.value_and_grad(lambda w: jnp.mean(jnp.tanh(data @ w) ** 2))
    cut = jaxcau.chunked(f, in_axes, memory_limit=32 * KIB)
    assert "4001 rows" in check(cut, f, 32 * KIB, normal(0, 3, 50))


@pytest.mark.slow
def test_a_function_of_only_a_key_draws_the_same_numbers():
    f, key = lambda key: (jax.random.bits(key, (3001, 64)) // 7).max(0), jax.random.key(3)
    assert_equal(auto(f, 16 * KIB)(key), f(key))
    assert temporary_bytes(auto(f, 16 * KIB), key) <= 16 * KIB
    with pytest.raises(ValueError, match='pass in_axes="auto"'):
        jaxcau.chunked(f, memory_limit=16 * KIB)(key)


def test_numpy_arguments_and_keywords_are_traced():
    def f(x, *, y):
        assert not isinstance(x, np.ndarray) and not isinstance(y, np.ndarray)
        return jnp.sort(x[:, None] - y)[:, 3]

    x, y = np.asarray(normal(0, 301)), np.asarray(normal(1, 203))
    assert_close(auto(f, 32 * KIB)(x, y=y), np.sort(x[:, None] - y)[:, 3])


@pytest.mark.parametrize("options", [{"chunk_size": 50}, {"memory_limit": 64 * KIB}])
def test_named_axes_need_not_be_equally_long(options):
    def loss(w, interior, boundary):
        return sum(jnp.mean(jnp.tanh(points @ w) ** 2) for points in (interior, boundary))

    f, args = jax.grad(loss), (normal(0, 2, 64), normal(1, 2003, 2), normal(2, 701, 2))
    report = check(jaxcau.chunked(f, (None, 0, 0), **options), f, 64 * KIB, *args)
    assert "2003 rows" in report and "701 rows" in report


def test_an_axis_that_was_not_named_is_added():
    def f(x, z):
        kernel = jnp.tanh(z @ z.T)
        # Terms of both signs would cancel, and leave mostly rounding.
        return jax.nn.sigmoid(x @ (kernel @ (kernel @ z)).T / 99).sum(0)

    args = normal(0, 1001, 4), normal(1, 601, 4)
    check(jaxcau.chunked(f, (0, None), memory_limit=96 * KIB), f, 96 * KIB, *args)


def neighbour_list(x, capacity=4000):
    count = len(x)
    i, j = (index.ravel() for index in jnp.meshgrid(*[jnp.arange(count)] * 2, indexing="ij"))
    is_near = (jnp.sum((x[i] - x[j]) ** 2, -1) < 0.09) & (i != j)
    places = jnp.where(is_near, jnp.cumsum(is_near) - 1, capacity)
    return jnp.full((capacity, 2), -1).at[places].set(jnp.stack([i, j], -1), mode="drop")


def test_the_memory_of_a_neighbour_list_follows_the_list():
    x = jnp.round(8 * normal(0, 401, 3)) / 8
    expected = jax.jit(neighbour_list)(x)
    assert 100 < np.sum(expected[:, 0] >= 0) < 4000
    assert_equal(jax.jit(auto(neighbour_list, 256 * KIB))(x), expected)
    assert temporary_bytes(auto(neighbour_list, "4MiB"), shaped(20_000, 3)) <= 4 * MIB


def test_the_body_of_a_loop_gets_its_own_axis():
    def relax(x):
        step = lambda x, _: (x + jax.nn.softmax(x @ x.T) @ x / 9, None)
        return lax.scan(step, x, length=20)[0]

    report = check(auto(relax, 48 * KIB), relax, 48 * KIB, normal(0, 307, 3) / 3)
    assert re.search(r"scan at .*\n +pass 1: .*\n +along axis 0 of float32\[307, 307\]", report)


@pytest.mark.slow
def test_what_is_selected_across_two_levels_still_equals_its_source():
    def f(w, xs):
        v = jnp.tanh(jnp.einsum("bqd,bkd->bqk", xs @ w, xs)) * 1.7 + 0.3
        below = v.max((0, 1)) - v
        return jnp.sqrt(below).sum((0, 1)), (below == 0).any((0, 1))

    args = normal(0, 8, 8) / 9, normal(1, 3, 203, 8)
    cut = jaxcau.chunked(f, (None, 0), chunk_size=1, memory_limit=64 * KIB)
    assert "cuts each chunk again" in jaxcau.explain(cut, *args)
    assert_close(optimised(cut, *args), optimised(f, *args))


@pytest.mark.parametrize("options", [{"memory_limit": MIB}, {"chunk_size": 32}])
def test_an_inner_call_keeps_its_own_cut(options):
    def body(w, xs):
        h = jnp.tanh(xs @ w)
        return jnp.sum(jnp.sin(h - h.mean((0, 1))) @ w.T, 1)

    nested = jaxcau.chunked(jaxcau.chunked(body, (None, 1), **options), (None, 0), chunk_size=1)
    w, xs = normal(0, 4, 512), normal(1, 2, 4001, 4)
    compiled = jax.jit(nested).lower(w, xs).compile()
    # The outer call holds one sequence besides.
    assert compiled.memory_analysis().temp_size_in_bytes <= MIB + xs[0].nbytes
    assert_close(compiled(w, xs), jax.jit(body)(w, xs), rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("name", ["two lengths", "pairs"])
@pytest.mark.slow
def test_each_of_many_limits_is_kept_and_less_memory_never_means_less_work(name):
    (f, shapes), least = SMALL[name]
    whole, work = cost(f, *shapes)
    works = [work]
    for limit in np.geomspace(whole, least, 7):
        memory, work = cost(auto(f, limit), *shapes)
        assert memory <= limit
        works.append(work)
    assert works == sorted(works) and works[0] < works[-1]


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (programs.two_lengths(False, 2048, 1536, 32), {"in_axes": "auto", "memory_limit": "4MiB"}),
        (programs.two_lengths(False, 2048, 1536, 32), {"in_axes": (None, 0, 0), "chunk_size": 64}),
        ((one_sequence, (shaped(3, 4), shaped(4096, 3))), {"in_axes": (None, 0), "chunk_size": 8}),
    ],
)
def test_the_bytes_of_explain_are_the_compilers(build, options):
    f, shapes = build
    cut = jaxcau.chunked(f, **options)
    number, unit = re.search(r"in about ([\d,.]+) (\w+)", jaxcau.explain(cut, *shapes)).groups()
    stated = float(number.replace(",", "")) * UNITS[unit]
    assert 1 / 1.5 < stated / temporary_bytes(cut, *shapes) < 1.5


def test_a_refusal_names_the_least_limit_the_whole_and_what_is_in_the_way():
    def f(x):
        return jax.nn.softmax(jnp.sort(jnp.sin(x[:, None] * x).ravel()).reshape(len(x), -1))[0]

    with pytest.raises(ValueError, match="No plan fits") as error:
        temporary_bytes(auto(f, 64 * KIB), shaped(512))
    message = str(error.value)
    assert re.search(r"Whole, the function takes [\d.]+ MiB", message)
    assert re.search(r"held whole: float32\[262144\] .* sort at .*are_found\.py:\d+", message)
    assert "sort cannot be cut" in message
    needed = int(re.search(r"needs (\d+) bytes", message)[1])
    assert needed / 2 < temporary_bytes(auto(f, needed), shaped(512)) <= needed


def test_a_refusal_gives_the_line_of_a_library_below_the_users():
    import optax

    f = functools.partial(optax.projections.projection_simplex, scale=2.0)
    with pytest.raises(ValueError, match=r"are_found\.py:\d+.*\n +in .*optax.*\.py:\d+"):
        temporary_bytes(auto(lambda x: f(jnp.outer(x, x)).max(), 64 * KIB), shaped(512))


@pytest.mark.parametrize("tool", [jaxcau.chunked, jaxcau.streamed])
@pytest.mark.parametrize(
    ("in_axes", "options", "message"),
    [
        ("auto", {}, "needs a memory_limit"),
        ("auto", {"chunk_size": 4, "memory_limit": 99}, "A chunk_size is for an axis"),
        ("all", {"memory_limit": 99}, 'in_axes must be "auto", or axes'),
    ],
)
def test_bad_options_for_auto(tool, in_axes, options, message):
    with pytest.raises(ValueError, match=message):
        tool(jnp.sin, in_axes, **options)
