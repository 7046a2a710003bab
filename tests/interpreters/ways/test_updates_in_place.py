"""XLA may write an update into a chunk while it still reads that update from there.

Under plain `jit` it does so too for some of these, so the reference runs one operation at a time.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal, optimised
from jax import lax

import jaxcau

IDENTITY, XS = np.eye(40, dtype=np.float32), normal(0, 6, 40)


def part(h, start):
    return lax.dynamic_slice_in_dim(h, start, 20, h.ndim - 1)


READS = {
    "a slice": lambda h, start: h[..., 2:22],
    "a dynamic slice": lambda h, start: part(h, start - 1),
    "the same place, reversed": lambda h, start: part(h, start)[..., ::-1],
    "a gather": lambda h, start: h[..., start - 1 + jnp.arange(20)],
}
WRITES = {
    "set": lambda h, new, start: h.at[..., 3:23].set(new),
    "add": lambda h, new, start: h.at[..., 3:23].add(new),
    "dynamic": lambda h, new, start: lax.dynamic_update_slice_in_dim(h, new, start, h.ndim - 1),
}


@pytest.mark.parametrize("is_mapped", [False, True], ids=["plain", "under vmap"])
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("read", READS)
def test_an_update_from_an_overlapping_part_of_its_own_target(read, write, is_mapped):
    def move(x, start):
        h = (x @ IDENTITY)[..., None, :]  # XLA reshapes this axis away, for the write alone.
        return WRITES[write](h, 2 * READS[read](h, start), start)[..., 0, :] @ IDENTITY

    f = jax.vmap(move, (0, None)) if is_mapped else move
    in_chunks = jaxcau.chunked(f, (0, None), chunk_size=2)
    assert_close(optimised(in_chunks, XS, 3), f(XS, jnp.int32(3)))


def test_a_loop_that_fills_a_table_from_its_earlier_rows_holds_one_table():
    def f(xs):
        def step(t, table):
            return table.at[:, t + 1].set(jnp.sin(table[:, t] + jnp.roll(table[:, t], 1, 1)))

        return lax.fori_loop(0, 499, step, jnp.zeros((6, 500, 40)).at[:, 0].set(xs) * 1).sum(1)

    in_chunks = jax.jit(jaxcau.chunked(f, chunk_size=2)).lower(XS / 9).compile()
    assert in_chunks.memory_analysis().temp_size_in_bytes < 1.5 * (2 * 500 * 40 * 4)
    assert_close(in_chunks(XS / 9), jax.jit(f)(XS / 9))
