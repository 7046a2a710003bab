"""The error of `vmap_chunked` for a result that has `out_axes=None` and differs by example."""

import jax
import jax.numpy as jnp
import pytest

import jaxcau


def test_the_error_gives_advice_on_the_state_of_a_layer():
    step = jax.vmap(jaxcau.nn.BatchNorm(3).call_and_update, out_axes=(0, None))
    chunked = jaxcau.vmap_chunked(lambda x: ("static", step(x)[1]), out_axes=None, chunk_size=2)
    with pytest.raises(ValueError, match=r"None for result\[1\].*state of BatchNorm.*jaxcau.BATCH"):
        chunked(jnp.ones((4, 5, 3)))


def test_the_error_gives_no_such_advice_on_a_plain_array():
    with pytest.raises(ValueError, match=r"Pool it, or give it an axis\.$"):
        jaxcau.vmap_chunked(jnp.sin, out_axes=None, chunk_size=2)(jnp.ones(4))
