"""Shifts, pads, strides and windows are cut along their own axis, and nothing changes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, assert_equal, normal, optimised, shaped, temporary_bytes
from jax import lax
from jax.extend.core import Primitive
from jax.sharding import AxisType
from neighbour_programs import BETWEEN, MOVES, interleaved, max_pool, random_chain, with_gradient
from scipy import ndimage

import jaxcau
from benchmarks import programs
from benchmarks.counting import count_products
from jaxcau import extend
from tests.drifting import drifting

WIDTH = 64


def arguments(rows, width=4):
    return (normal(0, 3, width), np.float32(1.2)), normal(1, rows, 3)


def check(f, cut, *args):
    assert_close(jax.jit(cut)(*args), jax.jit(f)(*args), rtol=1e-3, atol=1e-4)


def holds_nothing_wide(f, rows=2**15 + 3):
    """A few numbers for each row may be stored, but no array as wide as the layers."""
    shapes = (shaped(3, WIDTH), shaped()), shaped(rows, 3)
    return temporary_bytes(jaxcau.chunked(f, (None, 0), chunk_size=32), *shapes) < rows * WIDTH


@pytest.mark.parametrize("name", MOVES)
def test_a_move_equals_itself_and_its_memory_follows_the_chunk(name):
    f = with_gradient(MOVES[name])
    check(f, jaxcau.chunked(f, (None, 0), chunk_size=7), *arguments(101))
    assert holds_nothing_wide(f)


@pytest.mark.parametrize("name", ["batch norm", "group norm", "dropout"])
@pytest.mark.slow
def test_between_two_convolutions(name):
    f = with_gradient(MOVES["valid"], BETWEEN[name], MOVES["strided"])
    check(f, jaxcau.chunked(f, (None, 0), chunk_size=1), *arguments(53))
    assert holds_nothing_wide(f)


@pytest.mark.slow
def test_an_associative_scan():
    f = with_gradient(interleaved)
    check(f, jaxcau.chunked(f, (None, 0), chunk_size=7), *arguments(37))
    assert holds_nothing_wide(f, 2**17 + 3)  # Its strides make a chunk of about √rows.


def chain(seed):
    names, rows, size = random_chain(seed)
    return with_gradient(*((MOVES | BETWEEN)[name] for name in names)), rows, size


@pytest.mark.parametrize("seed", range(6))
def test_a_random_chain(seed):
    f, rows, size = chain(seed)
    check(f, jaxcau.chunked(f, (None, 0), chunk_size=size), *arguments(rows))


MIXED = MOVES["roll"], MOVES["strided"], MOVES["diff"]


@pytest.mark.parametrize(
    ("axis_type", "moves"),
    [
        (AxisType.Auto, [MOVES[name] for name in ("roll", "overlapping pooling", "mirror")]),
        (AxisType.Explicit, [lambda h: jnp.pad(h[4:] * h[:-4], [(4, 8), (0, 0)])]),
    ],
)
def test_on_a_mesh(axis_type, moves):
    f, (weights, x) = with_gradient(*moves), arguments(104)
    expected = jax.jit(f)(weights, x)
    cut = jaxcau.chunked(f, (None, 0), chunk_size=5, axis_0_is_sharded="data")
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (axis_type,))):
        actual = jax.jit(cut)(weights, jax.device_put(x, jax.P("data")))
    assert_close(actual, expected, rtol=1e-3, atol=1e-4)


def test_streamed_reads_only_a_window_at_a_time():
    f, (weights, x), lengths = with_gradient(*MIXED), arguments(1001), []

    class Source:
        shape, dtype = x.shape, x.dtype

        def __getitem__(self, key):
            lengths.append(len(rows := np.asarray(x)[key]))
            return rows

    actual = jaxcau.streamed(f, (None, 0), chunk_size=100)(weights, Source())
    assert_close(actual, jax.jit(f)(weights, x), rtol=1e-3, atol=1e-4)
    assert max(lengths) < 150


@pytest.mark.slow
def test_inside_a_loop():
    def f(u):
        def step(u, _):
            wide = jnp.tanh(u[..., None] * jnp.linspace(0, 1, 64))
            return (jnp.roll(wide, 1, 0) * jnp.roll(wide, -1, 0)).cumsum(-1).mean(-1) / 9 + u, None

        return lax.scan(step, u, length=3)[0].sum()

    cut, u = jaxcau.chunked(jax.grad(f), "auto", memory_limit="256KiB"), normal(0, 4001)
    check(jax.grad(f), cut, u)
    assert temporary_bytes(cut, u) <= 2**18 < temporary_bytes(jax.grad(f), u) / 8


def test_rows_beyond_the_ends_leak_no_nan():
    def f(x):
        h = 1 / jnp.sqrt(x)  # It is infinite for the zeros that pad a chunk.
        return jnp.sum(jnp.log(h[2:] * h[:-2]) + jnp.roll(h, 1, 0)[2:])

    step = jax.value_and_grad(f)
    check(step, jaxcau.chunked(step, chunk_size=4), np.abs(normal(0, 23, 2)) + 0.5)


def test_a_peak_still_equals_the_maximum_around_it():
    def peaks(w, x):
        h = x @ w
        h = (h - h.mean(0)) / h.std(0)
        around = lax.reduce_window(h, -np.inf, lax.max, (5, 1), (1, 1), "SAME")
        return (h == around).sum(0), jnp.isnan(jnp.sqrt(around - h)).sum()

    args = normal(0, 8, 64), normal(1, 323, 8)
    cut = jaxcau.chunked(peaks, (None, 0), chunk_size=16)
    h = np.float64(args[1]) @ np.float64(args[0])
    expected = (h == ndimage.maximum_filter1d(h, 5, 0, mode="nearest")).sum(0), 0
    assert_equal(optimised(cut, *args), expected)


def test_a_value_is_one_copy_in_all_its_windows():
    def f(x):
        h = jnp.exp(0.3 * x + 0.1) * x + x * x / 3
        unpooled = max_pool(h).repeat(2, 0)[: len(h)]
        around = max_pool(jnp.pad(h, [(1, 1), (0, 0)], "wrap"), 3, 1, "VALID")
        return jnp.isnan(jnp.sqrt(unpooled - h)).sum(), (around == h).sum()

    x = normal(0, 203, 8)
    assert_equal(optimised(jaxcau.chunked(f, chunk_size=50), x), optimised(f, x))


def test_a_row_that_pads_the_end_is_the_same_copy_as_that_row():
    def f(x):
        h = drifting(x)
        padded = jnp.pad(h, [(1, 1), (0, 0)], "edge")
        return (max_pool(padded, 3, 1, "VALID") == h).sum(0)

    rising = np.arange(1, 54, dtype=np.float32)[:, None]
    x = np.hstack([rising, rising[::-1], -rising, -rising[::-1]])
    assert_equal(jax.jit(jaxcau.chunked(f, chunk_size=10))(x), np.ones(4))


def test_a_result_that_is_also_read_with_its_neighbours_has_each_row_once():
    def f(x):
        h = jnp.tanh(x)
        return h, jnp.sum(jnp.diff(h, 2, 0) ** 2), jnp.sum(jnp.roll(h, 1, 0) * h)

    check(f, jaxcau.chunked(f, chunk_size=8), normal(0, 53, 4))


WINNERS = {
    "pooling": (lambda h: max_pool(h, 3, 1), 203),
    "neighbours": (lambda h: jnp.maximum(h[1:], h[:-1]), 202),
    "around the end": (lambda h: jnp.maximum(h, jnp.roll(h, 1, 0)), 203),
    "a mirror": (lambda h: jnp.maximum(h, h[::-1]), 203),
    "tiled pooling": (lambda h: max_pool(h[1:] + h[:-1], 2, 2, "VALID"), 202),
    "a pass in reverse": (lambda h: lax.cumsum(max_pool(h, 3, 1), reverse=True) / 102, 203),
}


@pytest.mark.parametrize("name", WINNERS)
@pytest.mark.parametrize("size", [2, 13])
def test_each_window_has_one_winner_although_the_copies_of_a_row_differ(name, size):
    """`noisy` stands in for XLA: it rounds a row by its place in the chunk."""
    noisy_p = Primitive("noisy")
    noisy_p.def_abstract_eval(lambda x: x)
    extend.implement(noisy_p, lambda x: x + 2.0**-20 * jnp.sin(jnp.arange(len(x)) ** 2)[:, None])
    extend.register_cuts(noisy_p, lambda x: [extend.Way([0], [0])])
    (choose, expected), x = WINNERS[name], np.ones((203, 1), np.float32)

    def f(x):
        return jax.grad(lambda bias: choose(noisy_p.bind(x) + bias).sum())(0.0)

    assert_close(jax.jit(jaxcau.chunked(f, chunk_size=size))(x), expected, rtol=1e-5)
    assert_close(jaxcau.streamed(f, chunk_size=size)(x), expected, rtol=1e-5)


def test_a_window_whose_first_value_is_no_identity_is_not_padded_with_it():
    def f(x):
        return lax.reduce_window(x, 5.0, lax.add, (3, 1), (2, 1), "SAME").sum()

    check(f, jaxcau.chunked(f, chunk_size=8), np.ones((53, 4), np.float32))


def test_a_last_chunk_reads_a_sharded_array_rightly():
    f = jax.grad(lambda x: jnp.sum(jnp.pad(x, [(7, 3), (0, 0)]).at[3].set(1.0) ** 2))
    x = np.arange(120, dtype=np.float32).reshape(60, 2)
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (AxisType.Auto,))):
        cut = jaxcau.chunked(f, chunk_size=4, axis_0_is_sharded=True)
        assert_equal(jax.jit(cut)(jax.device_put(x, jax.P("data"))), 2 * x)


def test_an_axis_that_is_a_numpy_integer_on_a_mesh():
    f, x = lambda x: jnp.sin(lax.rev(x, (np.int64(0),))).sum(1), normal(0, 64, 3)
    expected = jax.jit(f)(x)
    with jax.set_mesh(jax.make_mesh((2,), ("data",), (AxisType.Auto,))):
        cut = jaxcau.chunked(f, chunk_size=5, axis_0_is_sharded=True)
        assert_close(jax.jit(cut)(jax.device_put(x, jax.P("data"))), expected)


def test_a_foreign_primitive_with_neighbours():
    def halve(x):
        padded = jnp.pad(x, [(1, 1), (0, 0)], constant_values=7)
        return padded[:-2:2] - padded[1:-1:2] * padded[2::2]

    halve_p = Primitive("halve")
    halve_p.def_abstract_eval(lambda x: x.update(shape=((x.shape[0] + 1) // 2, *x.shape[1:])))
    extend.implement(halve_p, halve)
    apply = lambda piece, x: [x[:-2:2] - x[1:-1:2] * x[2::2]]
    extend.register_cuts(halve_p, lambda x: [extend.Way([extend.Near(0, -1, 0, 2, 7)], [0], apply)])

    f = lambda halve: lambda w, x: jnp.sin(halve(jnp.tanh(halve(x @ w)))).sum(1)
    cut = jaxcau.chunked(f(halve_p.bind), (None, 0), chunk_size=8)
    check(f(halve), cut, normal(0, 3, 4), normal(1, 101, 3))
    assert temporary_bytes(cut, shaped(3, WIDTH), shaped(2**15, 3)) < 2**15 * WIDTH


def test_a_foreign_mirror_image_gets_its_fill_at_the_right_end():
    def mirror(x):
        return jnp.concatenate([jnp.full(2, 7.0), x[:1:-1]])

    mirror_p = Primitive("mirror")
    mirror_p.def_abstract_eval(lambda x: x)
    extend.implement(mirror_p, mirror)
    way = extend.Way([extend.Near(0, 103, 103, -1, 7)], [0], lambda piece, x: [x[::-1]])
    extend.register_cuts(mirror_p, lambda x: [way])

    cut, x = jaxcau.chunked(lambda x: mirror_p.bind(jnp.sin(x)) * x, chunk_size=8), normal(0, 101)
    assert "holds whole" not in jaxcau.explain(cut, x)
    assert_close(cut(x), mirror(np.sin(x)) * x)


SMALL_DECODER = {"tokens": 251, "width": 8, "heads": 2, "hidden": 24, "layers": 2, "words": 301}


@pytest.mark.parametrize(
    ("program", "limit"),
    [
        (programs.stencil(211), 320 * 2**10),
        (programs.u_net(n=648, width=4), 5 * 2**20),
        (programs.decoder(**SMALL_DECODER), 512 * 2**10),
        (programs.decoder(batch=3, scan=False, **SMALL_DECODER), 800 * 2**10),
    ],
    ids=["stencil", "u-net in tiles", "decoder", "unrolled decoder"],
)
@pytest.mark.slow
def test_a_program_equals_itself_at_sizes_that_nothing_divides(program, limit):
    f, args = program[0], programs.filled(program[1], 0.4)
    fitted = jaxcau.chunked(f, "auto", memory_limit=limit)
    cut, whole = (jax.jit(own).lower(*args).compile() for own in (fitted, f))
    sizes = [own.memory_analysis().temp_size_in_bytes for own in (cut, whole)]
    assert sizes[0] <= limit < sizes[1] / 4
    assert_close(cut(*args), whole(*args), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("program", "limit", "most_work"),
    [
        (programs.stencil(), 128, None),
        (programs.u_net(), 1536, 1.35),
        (programs.decoder(), 1536, 1.6),
        (programs.decoder(batch=8, tokens=8192, layers=4, scan=False), 928, 1.5),
    ],
    ids=["stencil", "u-net", "decoder", "unrolled decoder"],
)
@pytest.mark.slow
def test_a_program_at_full_size(program, limit, most_work):
    f, shapes = program
    lowered = jax.jit(jaxcau.chunked(f, "auto", memory_limit=limit * 2**20)).lower(*shapes)
    assert lowered.compile().memory_analysis().temp_size_in_bytes <= limit * 2**20
    if most_work:
        assert count_products(lowered) <= most_work * count_products(jax.jit(f).lower(*shapes))
