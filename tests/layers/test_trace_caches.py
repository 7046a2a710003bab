"""A hook is traced once for each structure and type, and the caches keep nothing alive."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal

import jaxcau
from jaxcau import nn
from layers.small_layers import Apply, BatchedCenter, Center, centered, jitted, over_batch

XS = normal(0, 3)


def test_a_hook_is_traced_once_for_each_structure_and_type():
    traces = []

    class Counted(jaxcau.Layer):
        scale: jax.Array

        def _call_and_update(self, x):
            traces.append(None)
            return self.scale * jaxcau.batch_mean(x), self

    def count_after(function, *args):
        jax.eval_shape(function, *args)
        return len(traces)

    layer, other = Counted(XS[0]), Counted(XS[1])
    assert count_after(nn.Sequential(layer, other, layer), XS[0]) == 1
    assert count_after(jax.vmap(other), XS) == 1
    assert count_after(jax.vmap(jax.grad(other)), XS[:2]) == 1
    assert count_after(layer, XS) == 2
    assert count_after(layer, np.int32(1)) == 3
    assert count_after(layer.eval(), XS[0]) == 4


def test_a_trace_is_not_reused_under_other_flags():
    layer = Apply(lambda x: x + jnp.zeros(()))
    assert layer(XS).dtype == jnp.float32
    with jax.enable_x64(True):
        assert layer(XS).dtype == jnp.float64


def test_functions_with_other_closures_do_not_share_a_trace():
    scaled = lambda factor: Apply(lambda x: factor * x)
    assert [float(scaled(factor)(1.0)) for factor in range(4)] == [0, 1, 2, 3]


def test_an_unhashable_argument_is_read_again():
    class Settings:
        __hash__ = None
        factor = 2

    layer, settings = Apply(lambda x, settings: x * settings.factor), Settings()
    assert layer(1.0, settings) == 2
    settings.factor = 3
    assert layer(1.0, settings) == 3


def test_a_rebound_array_is_seen_as_under_jit():
    offset = jnp.asarray(XS + 1)

    class Shift(jaxcau.Layer):
        def _call_and_update(self, x):
            return x + offset, self

    assert_close(Shift()(XS), 2 * XS + 1)
    offset = offset + 1
    gc.collect()
    assert_close(Shift()(XS), 2 * XS + 1)
    with jax.disable_jit():
        assert_close(Shift()(XS), 2 * XS + 2)
        kept, offset = offset, offset + 1
        assert_close(Shift()(XS), XS + kept + 1)


def as_field(array):
    return Center(array)


def in_batched_hook(array):
    return nn.Sequential(lambda x: jnp.full(5, x), BatchedCenter(array, jnp.zeros(5)))


def in_closure(array):
    return nn.Sequential(lambda x: x * array, Center(1.0, jnp.zeros(5)))


def beside_a_batched_hook(array):
    return nn.Sequential(lambda x: x * array, BatchedCenter(1.0, jnp.zeros(5)))


def in_whole_batch(array):
    return Apply(jaxcau.whole_batch(lambda xs: xs[:, None] * array))


@pytest.mark.parametrize(
    "build", [as_field, in_batched_hook, in_closure, beside_a_batched_hook, in_whole_batch]
)
def test_no_array_outlives_its_layer(build):
    array = normal(1, 5)
    layer, reference = build(array), weakref.ref(array)
    jax.eval_shape(jax.vmap(jax.grad(lambda x, layer=layer: layer.call(x).sum())), XS)
    del array, layer
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("build", [as_field, in_batched_hook, in_closure, beside_a_batched_hook])
def test_no_tracer_outlives_its_trace(build):
    def loss(array):
        return jnp.sum(jax.vmap(build(array).call)(XS) ** 2)

    array = normal(1, 5)
    with jax.checking_leaks():
        assert_close(jitted(jax.grad(loss), array), 2 * array * np.sum(centered(XS) ** 2))


def test_threads_share_the_caches():
    batches = [normal(seed, 3) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda xs: over_batch(Center(1.0), xs)[0], batches))
    assert_close(results, list(map(centered, batches)))
