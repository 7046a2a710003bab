"""Embedding looks up rows, and never invents one."""

import jax
import numpy as np
import pytest
from flax import linen
from helpers import assert_close
from nn_helpers import KEY, build, with_gradients

from jaxcau import nn


def test_values_and_gradients_match_flax():
    layer, indices = build(nn.Embedding, 5, 3, key=KEY), np.array([[0, 4, 4], [2, 0, 1]])
    flax_embed = lambda m: linen.Embed(5, 3).apply({"params": {"embedding": m.weight}}, indices)
    assert_close(
        with_gradients(lambda m: jax.vmap(m)(indices), layer), with_gradients(flax_embed, layer)
    )


@pytest.mark.parametrize(
    "indices",
    [
        np.array([100, -1, -300, 300, 2**31 - 1], np.int32),
        np.array([100, 300, 2**32 - 1], np.uint32),
        np.array([100, -1], np.int8),
    ],
    ids=lambda indices: indices.dtype.name,
)
def test_an_index_out_of_range_gives_nan(indices):
    layer = build(nn.Embedding, 300, 2, key=KEY)
    rows = np.asarray(jax.jit(jax.vmap(layer))(indices))
    assert_close(rows[0], np.asarray(layer.weight)[100])
    assert np.isnan(rows[1:]).all()


@pytest.mark.parametrize("indices", [np.array([1.0]), np.array([True]), True])
def test_indices_must_be_integers(indices):
    with pytest.raises(TypeError, match="Embedding takes integer indices"):
        build(nn.Embedding, 5, 3, key=KEY)(indices)
