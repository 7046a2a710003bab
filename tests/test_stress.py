"""Ten times the usual size gives the right answer. `benchmarks/scaling.py` times it."""

import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal, shaped

import jaxcau
from jaxcau import nn
from jaxcau.interpreters.plan.storage import Search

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


def transformer_loss(weights, h, np=jnp):
    """As small as a layer can be: linear attention, and one dense map."""
    for attention, dense in weights:
        scores = np.einsum("nsd,ntd->nst", h @ attention, h)
        h = h + np.tanh(scores @ h @ dense) / 32
    return np.mean(h**2)


def centred_loss(weights, h, np=jnp):
    for weight in weights:
        h = h + np.tanh(h @ weight) / 8
        h = h - h.mean(0) / 8
    return np.mean(h**2)


@pytest.mark.slow
def test_a_transformer_of_a_hundred_layers():
    """The gradient is checked along one direction, by a complex step in NumPy."""
    weights, direction = (np.asarray(normal(seed, 100, 2, 2, 2)) / 2 for seed in (0, 1))
    xs = np.asarray(normal(2, 8, 3, 2))
    step = jaxcau.chunked(jax.value_and_grad(transformer_loss), (None, 0), chunk_size=4)
    layers = [list(layer) for layer in weights]
    shallow, deep = (jax.jit(step).lower(layers[:depth], xs) for depth in (10, 100))
    assert deep.as_text().count("\n") < 10.5 * shallow.as_text().count("\n")
    loss, gradient = deep.compile()(layers, xs)
    expected = transformer_loss(weights + 1e-20j * direction.astype(float), xs, np)
    assert_close((loss, np.vdot(gradient, direction)), (expected.real, 1e20 * expected.imag))


@pytest.mark.slow
def test_two_hundred_pooling_points():
    weights, xs = list(np.asarray(normal(0, 200, 2, 2))), np.asarray(normal(1, 8, 2))
    step = jaxcau.chunked(centred_loss, (None, 0), chunk_size=4, recompute=False)
    assert_close(jax.jit(step)(weights, xs), centred_loss(weights, xs.astype(float), np))


def chain_loss(weights, h):
    for weight in weights:
        h = h @ weight
        h = h - h.sum(0)
    return jnp.vdot(h, h)


@pytest.mark.parametrize(
    ("step", "passes", "method", "most_growth"),
    [
        (chain_loss, 1, "_saving", 15),
        # Each of these looks at ten times the passes. The number of budgets grows as a logarithm.
        (jax.grad(chain_loss), 2, "_possible_spans", 2.5),
    ],
    ids=["value", "gradient"],
)
@pytest.mark.slow
def test_the_search_for_a_plan_grows_with_the_pooling_points(
    monkeypatch, step, passes, method, most_growth
):
    original, calls = getattr(Search, method), []

    def counted(*args):
        calls[-1] += 1
        return original(*args)

    monkeypatch.setattr(Search, method, counted)
    step = jaxcau.chunked(step, (None, 0), chunk_size=16)
    for points in 20, 200:
        calls.append(0)
        plan = jaxcau.explain(step, [shaped(32, 32)] * points, shaped(4096, 32))
        found, work = re.search(r"(\d+) passes, ([\d.]+) times the work", plan).groups()
        assert int(found) == passes * points + 1
        assert float(work) <= 4
    assert calls[1] < most_growth * calls[0]


def scaled_loss(scale):
    def loss(weight, xs):
        h = jnp.tanh(scale * xs @ weight)
        return jnp.mean((h - h.mean(0)) ** 2)

    return loss


IN_THREADS = {
    "chunked": lambda f: jaxcau.chunked(jax.grad(f), (None, 0), chunk_size=100),
    "grad outside": lambda f: jax.jit(jax.grad(jaxcau.chunked(f, (None, 0), chunk_size=128))),
    "memory_limit": lambda f: jaxcau.chunked(jax.grad(f), (None, 0), memory_limit="32KiB"),
    "streamed": lambda f: jaxcau.streamed(jax.grad(f), (None, 0), chunk_size=128),
    "jacfwd": lambda f: jaxcau.jacfwd_chunked(f, chunk_size=16),
    "jacrev": lambda f: jaxcau.jacrev_chunked(f, chunk_size=16),
}


@pytest.mark.parametrize("gradient_of", IN_THREADS.values(), ids=IN_THREADS)
def test_functions_traced_from_several_threads_at_once(gradient_of):
    """Two threads share a function, a third has an equal one, and a fourth differs by a number."""
    scales = 1.0, 1.0, 1.0, 0.5
    functions = [gradient_of(scaled_loss(scale)) for scale in scales]
    functions[1] = functions[0]
    weight, batches = normal(0, 2, 32), np.asarray(normal(1, 4, 512, 2))
    barrier, interval = threading.Barrier(4, timeout=600), sys.getswitchinterval()

    def run(function, xs):
        barrier.wait()
        return function(weight, xs)

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            gradients = list(pool.map(run, functions, batches))
    finally:
        sys.setswitchinterval(interval)
    for gradient, scale, xs in zip(gradients, scales, batches.astype(float), strict=True):
        h = np.tanh(scale * xs @ np.asarray(weight))
        assert_close(
            gradient, scale * xs.T @ (2 * (h - h.mean(0)) * (1 - h**2)) / h.size, atol=1e-7
        )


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
