"""Side effects happen once for each real example, however many passes there are."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close
from jax.experimental import io_callback

import jaxcau
from jaxcau import vmap_chunked

XS = jnp.arange(5.0)


def noting(note):
    def f(w, x):
        note(x)
        h = jnp.sin(w * x)
        return h * jaxcau.batch_mean(h)

    return vmap_chunked(f, (None, 0), chunk_size=2, recompute=True)


def test_a_debug_callback_fires_once_under_grad():
    seen = []
    chunked = noting(lambda x: jax.debug.callback(lambda x: seen.append(float(x)), x))
    jax.jit(jax.grad(lambda w: chunked(w, XS).sum()))(1.0).block_until_ready()
    jax.effects_barrier()
    assert sorted(seen) == XS.tolist()


def test_the_result_of_an_io_callback_is_stored_and_not_asked_for_again():
    seen = []

    def read(x):
        seen.append(float(x))
        return np.float32(2 * x)

    def f(x):
        h = io_callback(read, jax.ShapeDtypeStruct((), np.float32), x)
        return h - jaxcau.batch_mean(h)

    assert_close(vmap_chunked(f, chunk_size=2, recompute=True)(XS), 2 * XS - 4)
    assert sorted(seen) == XS.tolist()


def test_a_ref_is_read_as_under_vmap():
    ref = jax.new_ref(jnp.ones(()))
    assert_close(vmap_chunked(lambda x: x + ref[...], chunk_size=2)(XS), XS + 1)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_progress_draws_a_bar_for_each_pass(transform, capsys):
    center = vmap_chunked(lambda x: x - jaxcau.batch_mean(x), chunk_size=2, progress=True)
    assert_close(transform(center)(XS), XS - 2)
    jax.effects_barrier()
    bars = capsys.readouterr().err
    assert f"pass 1 of 2 [{'#' * 10}{' ' * 20}] 1/3" in bars
    assert f"pass 2 of 2 [{'#' * 30}] 3/3" in bars
