"""A tanh MLP, 64-512-512-512-1, in chunks of 128."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import folx
import jax
import netket
import optax
from jax import lax

import jaxcau
from benchmarks import models
from benchmarks.measuring import (
    MIB,
    Compiled,
    Row,
    best_times,
    memory_ratio,
    normal,
    race,
    time_ratio,
)

TITLE = "Chunked MLP"
SIZES, CHUNK, COUNT = (64, 512, 512, 512, 1), 128, 40_960

MAPS: dict[str, Callable[..., Any]] = {
    "jaxcau": lambda f: jaxcau.vmap_chunked(f, chunk_size=CHUNK),
    "lax.map": lambda f: functools.partial(lax.map, f, batch_size=CHUNK),
    "NetKet": lambda f: netket.jax.vmap_chunked(f, chunk_size=CHUNK, axis_0_is_sharded=False),
    "folx": lambda f: folx.batched_vmap(f, CHUNK),
    "optax": lambda f: optax.microbatching.micro_vmap(f, microbatch_size=CHUNK),
}


def plain(model: Any, x: jax.Array) -> jax.Array:
    """The model without jaxcau, for the peers."""
    for layer in model:
        x = x @ layer.weight + layer.bias if hasattr(layer, "weight") else layer(x)
    return x


def loss_with(name: str, checkpoint: bool = True) -> Callable[..., jax.Array]:
    def loss(model: Any, xs: jax.Array) -> jax.Array:
        f = functools.partial(plain, model)
        f = model.call if name == "jaxcau" else jax.checkpoint(f) if checkpoint else f
        return models.loss_of(MAPS[name](f)(xs))

    return loss


def without_pooling(xs: jax.Array) -> Iterator[Row]:
    model = models.mlp(SIZES)
    for what, transform in ("Value", lambda f: f), ("Gradient", jax.value_and_grad):
        compiled = {name: Compiled.of(transform(loss_with(name)), model, xs) for name in MAPS}
        times = race(compiled, 9)
        for peer in list(MAPS)[1:]:
            row = time_ratio(f"{what}, against {peer}", times["jaxcau"], times[peer])
            memories = f"{compiled['jaxcau'].memory / MIB:.1f} / {compiled[peer].memory / MIB:.1f}"
            yield Row(row.measure, row.value, f"{row.source}; {memories} MiB")
    unchecked = Compiled.of(jax.value_and_grad(loss_with("lax.map", False)), model, xs).memory
    source = f"{unchecked / MIB:.0f} MiB for `lax.map` with no checkpoint"
    yield Row("Gradient memory", compiled["jaxcau"].memory / MIB, source, "MiB")


def with_batch_norm(xs: jax.Array) -> Iterator[Row]:
    model, step = models.mlp(SIZES, norm=True), models.training_step(chunk_size=CHUNK)
    chunked, whole = Compiled.of(step, model, xs), Compiled.of(models.training_step(), model, xs)
    times = race({"chunks": chunked, "vmap": whole}, 3)
    yield time_ratio("With BatchNorm: gradient, against vmap", *times.values())
    source = f"{whole.memory / MIB:.0f} MiB for vmap"
    yield Row("With BatchNorm: gradient memory", chunked.memory / MIB, source, "MiB")
    memories = (Compiled.of(step, model, normal(n, 64)).memory for n in (COUNT + 1, COUNT // 10))
    yield memory_ratio("With BatchNorm: memory at N = 40,961 against 4,096", *memories)

    def input_gradient(xs: jax.Array) -> jax.Array:
        mapped = jaxcau.vmap_chunked(model.call, chunk_size=CHUNK)
        return jax.grad(lambda xs: models.loss_of(mapped(xs)))(xs)

    sizes = {str(n): Compiled.of(input_gradient, xs[:n]) for n in (COUNT, COUNT // 10)}
    yield time_ratio(
        "Input gradient: time at N = 40,960 against 4,096", *best_times(sizes, 2).values()
    )

    def compile_at(count: int) -> None:
        Compiled.of(step, model, jax.ShapeDtypeStruct((count, 64), xs.dtype))

    compilers = {str(n): functools.partial(compile_at, n) for n in (1000 * COUNT, COUNT // 10)}
    times = best_times(compilers, 3, before=jax.clear_caches)
    yield time_ratio("Trace and compile: N = 40,960,000 against 4,096", *times.values())


def run() -> Iterator[Row]:
    xs = normal(COUNT, 64)
    yield from without_pooling(xs)
    yield from with_batch_norm(xs)
