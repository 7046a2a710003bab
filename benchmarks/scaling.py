"""Ten times the work should take no more than about ten times as long."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jaxcau
from benchmarks import models
from benchmarks.measuring import Compiled, Row, best_times, memory_ratio, normal, time_ratio
from jaxcau import nn

TITLE = "Scaling"
XS = normal(64, 8)


def trace_deep(depth: int) -> Callable[[], Any]:
    model = models.mlp([8] * (depth + 1), norm=True)
    return lambda: jax.jit(models.training_step()).trace(model, XS)


def trace_nested(depth: int) -> Callable[[], Any]:
    model = nn.Sequential()
    for _ in range(depth):
        model = nn.Sequential(nn.Linear(8, 8, key=models.KEY), nn.BatchNorm(8), model)
    return lambda: jax.jit(models.training_step()).trace(model, XS)


def compile_chunked(points: int) -> Callable[[], Any]:
    model = models.mlp([8] * (points + 2), norm=True)
    return lambda: Compiled.of(models.training_step(chunk_size=16), model, XS)


def lower_step(loss: Callable[..., jax.Array], weights: Any, xs: Any) -> Callable[[], Any]:
    step = jaxcau.chunked(jax.value_and_grad(loss), (None, 0), chunk_size=16)
    return functools.partial(jax.jit(step).lower, weights, xs)


def lower_transformer(depth: int) -> Callable[[], Any]:
    def loss(weights: Any, h: jax.Array) -> jax.Array:
        for query, key, value, up, down in weights:
            x = jax.nn.standardize(h)
            h += jax.nn.softmax(jnp.einsum("nsd,ntd->nst", x @ query, x @ key)) @ x @ value
            h += jax.nn.relu(jax.nn.standardize(h) @ up) @ down
        return jnp.mean(h**2)

    return lower_step(loss, [[normal(8, 8)] * 5] * depth, normal(4096, 6, 8))


def lower_chain(points: int) -> Callable[[], Any]:
    def loss(weights: Any, h: jax.Array) -> jax.Array:
        for weight in weights:
            h = jnp.tanh(h @ weight)
            h -= h.mean(0)
        return jnp.mean(h**2)

    return lower_step(loss, [normal(32, 32)] * points, normal(4096, 32))


def run_chunked(count: int) -> Compiled:
    model = models.mlp([8, 32, 32, 1], norm=True)
    return Compiled.of(models.training_step(chunk_size=256), model, normal(count, 8))


def centered_sums(stack: Any) -> jax.Array:
    return stack.vmap(lambda x: x.sum() - jaxcau.batch_mean(x.sum()))()


def build_and_map(count: int) -> Callable[[], Any]:
    objects = [jnp.ones(1), jnp.ones(2), jnp.ones(3)] * (count // 3)
    mapped = jax.jit(centered_sums)
    return lambda: mapped(jaxcau.ObjectStack(*objects))


def stack_of(kinds: int) -> Any:
    return jaxcau.ObjectStack(*[jnp.ones(size + 1) for size in range(kinds)] * 2)


def trace_kinds(kinds: int) -> Callable[[], Any]:
    return functools.partial(jax.jit(centered_sums).lower, stack_of(kinds))


def compile_kinds(kinds: int) -> Callable[[], Any]:
    return functools.partial(Compiled.of, centered_sums, stack_of(kinds))


CASES = [
    ("Tracing a step: {} layers against {}", trace_deep, 1000),
    ("Tracing a step: nested {} deep against {}", trace_nested, 50),
    ("Planning and lowering a chunked transformer: {} layers against {}", lower_transformer, 100),
    ("Planning and lowering a chunked step: {} pooling points against {}", lower_chain, 200),
    ("Compiling a chunked step: {} pooling points against {}", compile_chunked, 50),
    ("Running a chunked step: {:,} examples against {:,}", run_chunked, 1_000_000),
    ("Stacking and mapping {:,} objects against {:,}", build_and_map, 10_000),
    ("Tracing and lowering {} kinds against {}", trace_kinds, 200),
    ("The same, with XLA's compilation: {} against {}", compile_kinds, 200),
]


def run() -> Iterator[Row]:
    for measure, make, size in CASES:
        large, small = make(size), make(size // 10)
        is_cold = not isinstance(large, Compiled) and make is not build_and_map
        before = jax.clear_caches if is_cold else lambda: None
        times = best_times({"large": large, "small": small}, 2, before=before)
        yield time_ratio(measure.format(size, size // 10), *times.values())
        if isinstance(large, Compiled):
            yield memory_ratio("Its memory", large.memory, small.memory)
