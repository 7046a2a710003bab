"""Ten times the usual size gives the right answer. `benchmarks/scaling.py` times it."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close

import jaxcau
from jaxcau import nn

XS = np.array([1.0, 2.0, 6.0], np.float32)


class AddMean(jaxcau.Layer):
    seen: jax.Array = jaxcau.state(default=0.0)

    def _call_and_update(self, x):
        mean = jaxcau.batch_mean(x)
        return x + mean / 1000, self.replace(seen=mean)


def nested(depth):
    model = AddMean()
    for _ in range(depth - 1):
        model = nn.Sequential(AddMean(), model)
    return model


@pytest.mark.parametrize(
    ("count", "build"), [(1000, lambda n: nn.Sequential(*[AddMean()] * n)), (50, nested)]
)
def test_many_layers(count, build):
    ys, model = jax.vmap(build(count).call_and_update, out_axes=(0, None))(XS)
    assert_close(ys, XS - 3 + 3 * 1.001**count)
    assert_close(np.array(jax.tree.leaves(model)), 3 * 1.001 ** np.arange(count))


def test_nesting_beyond_the_stack_says_what_to_do():
    with pytest.raises(RecursionError, match="nested too deeply"):
        nested(200).call(1.0)
    assert_close(jax.vmap(nested(2).call)(XS), XS - 3 + 3 * 1.001**2)


def test_a_million_examples_in_chunks():
    xs = 100 + np.random.default_rng(0).standard_normal(1_000_003, np.float32)

    def pooled(x):
        return (
            jaxcau.batch_moments(x),
            jaxcau.batch_size(x),
            jaxcau.batch_max(jaxcau.batch_index(x)),
        )

    moments, *counts = jaxcau.vmap_chunked(pooled, out_axes=None, chunk_size=256)(xs)
    assert_close(moments, (xs.mean(dtype=np.float64), xs.var(dtype=np.float64)))
    assert counts == [1_000_003, 1_000_002]


def test_ten_thousand_objects_of_two_hundred_kinds():
    objects = [(float(i), str(i % 200)) for i in range(10_000)]
    stack = jaxcau.ObjectStack(*objects)
    assert len(stack.kinds) == 200
    centered = stack.vmap(lambda o: o[0] - jaxcau.batch_mean(o[0]))()
    assert_close(centered, np.arange(10_000) - 4999.5, atol=1e-2)


def test_chunks_and_objects_traced_from_several_threads():
    def gradient(number):
        def loss(xs):
            layer = nested(2)
            chunked = jaxcau.vmap_chunked(layer.call, chunk_size=2)(xs)
            stacked = jaxcau.ObjectStack(xs[:1], xs[1:]).vmap(lambda x: layer.call(x.sum()))()
            return number * (chunked.sum() + stacked.sum())

        return jax.jit(jax.grad(loss))(XS)

    with ThreadPoolExecutor(6) as pool:
        gradients = list(pool.map(gradient, range(6)))
    assert_close(jnp.array(gradients), np.outer(range(6), np.full(3, 2 * 1.001**2)))
