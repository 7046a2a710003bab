"""Batches of 10⁸ rows are traced from their shapes, and nothing wraps at 2³¹ or 2³²."""

import math
import re
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, assert_equal, shaped

import jaxcau
from jaxcau.interpreters.graph.flattening import flatten
from jaxcau.interpreters.ways.chunks import Chunk, Cut, Piece, Rows
from jaxcau.interpreters.ways.families.random_bits import draw

KEY = jax.random.key(20)


def whole_batch_loss(xs):
    h = (xs - xs.mean(0)) * jax.random.bernoulli(KEY, 0.9, xs.shape)
    return jax.nn.log_softmax(h)[jnp.arange(len(h)), h.argmax(1)].mean() + h.max()


def one_example(x):
    noise = jax.random.normal(jaxcau.example_key(KEY, x))
    return x - jaxcau.batch_mean(x) + noise * jaxcau.batch_index(x)


STEPS = {
    "chunked": jaxcau.chunked(jax.grad(whole_batch_loss), chunk_size=100),
    "vmap_chunked": jaxcau.vmap_chunked(one_example, chunk_size=100),
    "apply_chunked": jaxcau.apply_chunked(lambda xs: jnp.sin(xs - xs.mean(0)), chunk_size=100),
}


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_a_hundred_million_rows_are_traced_from_their_shape(step):
    few, many = shaped(10**7, 16), shaped(10**8, 16)
    lines = jax.jit(step).lower(few).as_text().count("\n")
    tracemalloc.start()
    try:
        text, plan = jax.jit(step).lower(many).as_text(), jaxcau.explain(step, many)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 10**8 / 8  # Less than a bit for each row.
    assert text.count("\n") == lines
    assert re.search("100000000 (rows|examples) in chunks of 100", plan)


@pytest.mark.parametrize("transform", [jaxcau.chunked, jaxcau.vmap_chunked, jaxcau.apply_chunked])
def test_more_rows_than_int32_holds_need_x64(transform):
    step = transform(jnp.sin, chunk_size=1024)
    jax.jit(step).lower(shaped(2**31 - 1))
    with pytest.raises(ValueError, match=r"2,147,483,648 rows .* Enable jax_enable_x64"):
        jax.jit(step).lower(shaped(2**31))
    with jax.enable_x64(True):
        assert "xi32>" not in (text := jax.jit(step).lower(shaped(2**33)).as_text())
        assert "<i32>" not in text


def test_streaming_more_rows_than_int32_holds_raises_before_it_reads():
    rows = np.broadcast_to(np.float32(1), (2**32 + 5,))
    with pytest.raises(ValueError, match=r"4,294,967,301 rows .* Enable jax_enable_x64"):
        jaxcau.streamed(jnp.sum, chunk_size=2**20)(rows)


def test_a_position_among_more_elements_than_int32_holds_raises():
    with pytest.raises(ValueError, match="6,400,000,000 entries, which int32 cannot hold"):
        jax.jit(jaxcau.chunked(jnp.argmax, chunk_size=100)).lower(shaped(10**8, 64))


@pytest.mark.parametrize(
    "pick",
    [lambda x: x[5:7], lambda x: jax.lax.dynamic_slice(x, [5], [2], allow_negative_indices=False)],
)
def test_a_slice_of_more_elements_than_int32_holds_raises(pick):
    step = jaxcau.chunked(lambda xs: pick(jnp.sin(xs).ravel()), chunk_size=100)
    with pytest.raises(ValueError, match="int32 cannot hold"):
        jax.jit(step).lower(shaped(10**8, 64))


def over_pairs(f):
    """`f` on a batch of 2³² + 2¹⁶ ones, on two axes. XLA sums a broadcast by multiplying."""
    options = {"in_axes": None, "out_axes": None, "axis_name": jaxcau.BATCH}
    over_columns = jax.vmap(f, axis_size=2**16 + 1, **options)
    over_rows = jaxcau.vmap_chunked(
        over_columns, out_axes=None, axis_name=jaxcau.BATCH, chunk_size=16
    )
    return over_rows(jnp.ones(2**16))


def test_the_mean_of_more_examples_than_int32_holds():
    assert_close(over_pairs(jaxcau.batch_mean), 1.0)


@pytest.mark.parametrize(
    "f", [jaxcau.batch_size, lambda x: jaxcau.batch_min(jaxcau.batch_index(x))]
)
def test_counting_more_examples_than_int32_holds_raises(f):
    with pytest.raises(ValueError, match="4,295,032,832 examples cannot be counted in int32"):
        over_pairs(f)


@pytest.mark.parametrize("f", [jaxcau.batch_size, jaxcau.batch_index])
def test_counting_more_examples_than_int32_holds_on_all_the_devices_raises(f):
    def trace(rows):
        on_device = jax.vmap(lambda x: f(x, axis_name="rows"))
        mesh = jax.make_mesh((4,), ("rows",), (jax.sharding.AxisType.Auto,))
        spread = jax.shard_map(
            on_device, mesh=mesh, in_specs=jax.P("rows"), out_specs=jax.P("rows")
        )
        return jax.eval_shape(spread, jax.ShapeDtypeStruct((rows,), np.float32))

    assert trace(2**31 - 4).shape == (2**31 - 4,)
    with pytest.raises(ValueError, match="2,147,483,648 examples cannot be counted in int32"):
        trace(2**31)


def threefry_bits(positions):
    """Threefry-2x32 with 20 rounds, of 64-bit counters, and its two words joined by xor."""
    first, second = np.asarray(jax.random.key_data(KEY))
    keys = first, second, first ^ second ^ np.uint32(0x1BD11BDA)
    x, y = (positions >> 32).astype(np.uint32) + first, positions.astype(np.uint32) + second
    for group in range(1, 6):
        for turn in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            x = x + y
            y = (y << turn | y >> 32 - turn) ^ x
        x, y = x + keys[group % 3], y + keys[(group + 1) % 3] + np.uint32(group)
    return x ^ y


def test_the_reference_draws_what_jax_does():
    assert_equal(threefry_bits(np.arange(12, dtype=np.uint64)), jax.random.bits(KEY, (12,)))


@pytest.mark.parametrize(
    ("shape", "axis", "start", "x64"),
    [
        ((2**26, 64), 0, 2**26 - 4, False),  # The last bits that 32-bit positions reach.
        ((10**8, 77), 0, 2**32 // 77 - 2, False),  # The carry comes from an addition.
        ((2**31 - 1, 5, 7), 0, 2**31 - 5, False),
        ((3, 2 * 10**9, 2), 1, 2**31 - 2 * 10**9 - 2, False),
        ((2**33 + 9,), 0, 2**32 - 2, True),
        ((3, 2**32 + 9, 2), 1, 2**32 - 2, True),
    ],
)
def test_a_piece_of_a_draw_of_more_than_two_to_the_32(shape, axis, start, x64):
    with jax.enable_x64(x64):
        jaxpr = jax.make_jaxpr(lambda key: jax.random.bits(key, shape, np.uint32))(KEY)
        (node,) = (node for node in flatten(jaxpr).nodes if node.name == "random_bits")
        way = list(draw(node))[axis]

        @jax.jit
        def four_rows(start):
            return way.apply(Piece(node, Chunk(start, 4), Cut(axis, Rows(shape[axis]))), KEY)[0]

        bits = four_rows(start)
    ranges = [range(start, start + 4) if i == axis else range(n) for i, n in enumerate(shape)]
    positions = np.ravel_multi_index(np.ix_(*ranges), shape).astype(np.uint64)
    assert positions.max() >= min(2**32, math.prod(shape) - 1)
    assert_equal(bits, threefry_bits(positions))
