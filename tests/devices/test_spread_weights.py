"""Where the weights are spread over the rows' devices, those work on each chunk together."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from function_cases import FLAT, with_gradient
from helpers import assert_close, normal
from jax import lax
from meshes import AXIS_TYPES, collectives, is_sharded_like, make_mesh, place

import jaxcau
from jaxcau.interpreters.cuts.options import spreading


@pytest.mark.parametrize("axis_type", AXIS_TYPES)
@pytest.mark.parametrize("tool", ["chunked", "jit"])
@pytest.mark.slow
def test_a_scan_over_layers_never_gathers_them_all(axis_type, tool):
    def step(weights, x, gathered=lambda w: w):
        def loss(weights):
            layer = jax.checkpoint(lambda h, w: (jnp.tanh(h @ gathered(w)), None))
            h = lax.scan(layer, x, weights)[0]
            return jnp.mean((h - h.mean(0)) ** 2 * jax.random.uniform(jax.random.key(0), h.shape))

        return jax.value_and_grad(loss)(weights)

    weights, x, mesh = normal(0, 20, 128, 128) / 10, normal(1, 4 * 1001, 128), make_mesh(axis_type)
    expected, args = (
        jax.jit(step)(weights, x),
        (place(mesh, weights, None, "data"), place(mesh, x, "data")),
    )
    f = lambda *xs: (
        step(*xs, lambda w: jax.reshard(w, jax.P())) if axis_type == "Explicit" else step(*xs)
    )
    with jax.set_mesh(mesh):
        by_size = jax.jit(jaxcau.chunked(f, (None, 0), chunk_size=100, axis_0_is_sharded=True))
        compiled = (
            (by_size if tool == "chunked" else jaxcau.jit(f, memory="5MiB")).lower(*args).compile()
        )
        actual = compiled(*args)
    assert_close(actual, expected, atol=1e-6)
    assert is_sharded_like(actual[1], mesh, None, "data")
    assert max(own.size for own in collectives(compiled)) < weights.size / 4


@pytest.mark.filterwarnings("ignore::jaxcau.WholeBatchWarning")
@pytest.mark.parametrize("name", list(FLAT)[::4])
def test_any_function_gives_the_same(name, monkeypatch):
    monkeypatch.setattr(spreading, "_MOST_GATHERED", 0)
    f, w, x, mesh = (
        with_gradient(FLAT[name], 0),
        normal(0, 4, 4) / 2,
        normal(1, 24, 4),
        make_mesh("Auto", data=2),
    )
    expected = jax.jit(f)(w, x)
    with jax.set_mesh(mesh):
        cut = jax.jit(jaxcau.chunked(f, (None, 0), chunk_size=5, axis_0_is_sharded=True))
        assert_close(
            cut(place(mesh, w, "data"), place(mesh, x, "data")), expected, rtol=1e-3, atol=1e-3
        )


EXTREMES = {
    "max": lambda x: x.max(0),
    "min": lambda x: x.min(0),
    "argmax": lambda x: x.argmax(0),
    "argmin": lambda x: x.argmin(0),
    "the gradient of max": jax.grad(lambda x: jnp.sin(jnp.tanh(x).max(0)).sum()),
    "pmax": jax.vmap(lambda x: lax.pmax(x, "rows"), axis_name="rows"),
    "segment_max": lambda x: jax.ops.segment_max(x, np.arange(12) % 2, 2),
    "segment_min": lambda x: jax.ops.segment_min(x, np.arange(12) % 2, 2),
}


@pytest.mark.parametrize("name", EXTREMES)
def test_a_nan_on_any_device_wins(name, monkeypatch):
    """XLA drops it from a maximum over devices. Each row has one, in a column of its own."""
    monkeypatch.setattr(spreading, "_MOST_GATHERED", 0)
    f, mesh = lambda w, x: EXTREMES[name](x * w.sum()), make_mesh("Auto", data=2)
    w, x = normal(0, 4), np.where(np.eye(12, 13), np.nan, normal(1, 12, 13))
    expected = jax.jit(f)(w, x)
    with jax.set_mesh(mesh):
        cut = jaxcau.chunked(f, (None, 0), chunk_size=2, axis_0_is_sharded=True)
        actual = cut(place(mesh, w, "data"), place(mesh, x, "data"))
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
