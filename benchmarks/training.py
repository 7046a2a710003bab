"""A training step under plain vmap: the time to run it, and to trace it."""

import functools
from collections.abc import Iterator
from typing import Any

import jax

from benchmarks import models, peer_models
from benchmarks.measuring import (
    ON_CPU,
    Compiled,
    Row,
    best_times,
    check_agree,
    memory_ratio,
    normal,
    time_ratio,
)

TITLE = "Training under vmap"
BATCH_SIZE = 16 if ON_CPU else 512


def contestants(model: Any, network: peer_models.Network) -> dict[str, peer_models.Step]:
    return {
        "jaxcau": (models.training_step(), model),
        "hand-batched": peer_models.hand_batched_step(network),
        "Flax": peer_models.nnx_step(network),
        "Equinox": peer_models.equinox_step(network),
    }


def trace(step: Any, *args: Any) -> None:
    jax.jit(lambda *args: step(*args)).trace(*args)


def forget_traces() -> None:
    jax.clear_caches()  # jaxcau's caches are keyed on an entry of JAX's, so they go too.


def tracing(name: str, steps: dict[str, peer_models.Step], xs: jax.Array) -> Iterator[Row]:
    tracers = {who: functools.partial(trace, *step, xs) for who, step in steps.items()}
    times = best_times(tracers, before=forget_traces)
    for peer in "hand-batched", "Flax", "Equinox":
        yield time_ratio(f"Tracing {name}, against {peer}", times["jaxcau"], times[peer])


def run() -> Iterator[Row]:
    model, images = models.resnet(), normal(BATCH_SIZE, 32, 32, 3)
    steps = contestants(model, peer_models.resnet_like(model))
    compiled = {name: Compiled.of(*step, images) for name, step in steps.items()}
    check_agree({name: peer_models.summarise(step()) for name, step in compiled.items()})
    times = best_times(compiled, 11)
    for peer in "hand-batched", "Flax", "Equinox":
        measure = f"ResNet-18 step, batch {BATCH_SIZE}, against {peer}"
        yield time_ratio(measure, times["jaxcau"], times[peer])
    memories = compiled["jaxcau"].memory, compiled["hand-batched"].memory
    yield memory_ratio("Its memory, against hand-batched", *memories)
    yield from tracing("that step", steps, images)

    deep = models.mlp([32] * 201)
    yield from tracing(
        "a 200-layer MLP", contestants(deep, peer_models.mlp_like(deep)), normal(8, 32)
    )
