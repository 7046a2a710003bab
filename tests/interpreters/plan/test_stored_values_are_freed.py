"""A stored value gives up its buffer when its last reader has run, and no sooner."""

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_close, normal, shaped, temporary_bytes

import jaxcau


def chain(weights, h):
    for weight in weights:
        h = jnp.tanh(h @ weight)
        h = h - h.mean(0)
    return jnp.mean(h**2)


@pytest.mark.parametrize("step", [chain, jax.grad(chain)], ids=["value", "gradient"])
def test_a_buffer_that_is_taken_over_changes_no_number(step):
    weights, xs = list(normal(0, 4, 16, 16) / 4), normal(1, 14, 16)
    stored = jaxcau.chunked(step, (None, 0), chunk_size=4, recompute=False)
    assert_close(stored(weights, xs), jax.jit(step)(weights, xs))


def test_a_chain_holds_one_stored_value_at_a_time():
    stored = jaxcau.chunked(chain, (None, 0), chunk_size=16, recompute=False)
    one_value = 4096 * 16 * 4
    used = temporary_bytes(stored, [shaped(16, 16)] * 4, shaped(4096, 16))
    assert one_value < used < 1.5 * one_value
