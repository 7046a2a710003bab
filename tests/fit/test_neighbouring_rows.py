"""Shifts, pads, strides and windows are cut along their own axis, and nothing changes."""

import jax
import numpy as np
import pytest
from helpers import assert_close, normal, shaped, temporary_bytes
from neighbour_programs import BETWEEN, MOVES, interleaved, random_chain, with_gradient

import jaxcau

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
def test_between_two_convolutions(name):
    f = with_gradient(MOVES["valid"], BETWEEN[name], MOVES["strided"])
    check(f, jaxcau.chunked(f, (None, 0), chunk_size=1), *arguments(53))
    assert holds_nothing_wide(f)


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
