"""XLA may write an update into a chunk while it still reads that update from there."""

import jax
import numpy as np
from helpers import assert_close, normal
from jax import lax

import jaxcau


def test_an_update_from_an_overlapping_slice_of_its_own_target():
    identity, xs = np.eye(97, dtype=np.float32), np.array(normal(0, 6, 97))

    def move(row, start):
        h = (row @ identity)[None]
        doubled = 2 * lax.dynamic_slice_in_dim(h, start, 50, 1)
        return lax.dynamic_update_slice_in_dim(h, doubled, start + 1, 1)[0] @ identity

    expected = xs.copy()
    expected[:, 4:54] = 2 * xs[:, 3:53]
    in_chunks = jaxcau.chunked(jax.vmap(move, (0, None)), (0, None), chunk_size=2)
    assert_close(jax.jit(in_chunks)(xs, 3), expected)
