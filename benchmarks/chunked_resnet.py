"""ResNet-18 at 32×32 with exact BatchNorm in chunks: time against memory.

A CPU would need hours for a batch of 4096, so there the times are those of a smaller problem. The
memory at full size needs only the compiler.
"""

import os
from collections.abc import Iterator
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np

from benchmarks import models
from benchmarks.measuring import MIB, ON_CPU, Compiled, Row, duration, memory_ratio, normal, race

TITLE = "Chunked ResNet-18"
WIDTH, COUNT = (8, 256) if ON_CPU else (64, 4096)
LIMITS = {"a third": (3, 6), "a tenth": (10, 12)}
"""The share of vmap's memory, and the most time for it."""


def plans(whole_memory: int) -> dict[str, dict[str, Any]]:
    limited = {name: {"memory_limit": whole_memory // n} for name, (n, _) in LIMITS.items()}
    return limited | {
        f"default, chunk {COUNT // 16}": {"chunk_size": COUNT // 16},
        f"default, chunk {COUNT // 64}": {"chunk_size": COUNT // 64},
        f"store all, chunk {COUNT // 16}": {"chunk_size": COUNT // 16, "recompute": False},
        f"recompute all, chunk {COUNT // 16}": {"chunk_size": COUNT // 16, "recompute": True},
    }


def plot(points: dict[str, tuple[float, float]], path: str) -> None:
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    for name, point in points.items():
        label = f"memory_limit: {name}" if name in LIMITS else name
        axes.scatter(*point, s=50, label=label, marker="D" if name in LIMITS else "o")
    axes.set(xscale="log", xlabel="temporary memory / vmap's", ylabel="time / vmap's", ylim=0)
    axes.set_title(
        f"ResNet-18 value and gradient: width {WIDTH}, batch {COUNT}, {jax.default_backend()}"
    )
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=100)


def timed() -> Iterator[Row]:
    args = models.resnet(WIDTH), normal(COUNT, 32, 32, 3)
    whole = Compiled.of(models.training_step(), *args)
    compiled = {"vmap": whole} | {
        name: Compiled.of(models.training_step(**options), *args)
        for name, options in plans(whole.memory).items()
    }
    times = race(compiled, 3)
    points = {n: (c.memory / whole.memory, times[n] / times["vmap"]) for n, c in compiled.items()}
    if path := os.environ.get("JAXCAU_PLOT"):
        plot(points, path)

    def against_vmap(name: str, most: float | None = None) -> Row:
        source = f"{duration(times[name])} / {duration(times['vmap'])}; "
        source += f"{compiled[name].memory / MIB:.0f} / {whole.memory / MIB:.0f} MiB"
        return Row(f"Width {WIDTH}, batch {COUNT}, {name}: time", points[name][1], most, source)

    by_hand = [name for name in compiled if name not in LIMITS]
    yield from map(against_vmap, by_hand[1:])
    for name, (share, most) in LIMITS.items():
        limit = whole.memory // share
        yield against_vmap(name, most)
        yield memory_ratio("Its memory, against the limit", compiled[name].memory, limit, 1)
        if fitting := [other for other in by_hand if compiled[other].memory <= limit]:
            best = min(fitting, key=times.__getitem__)
            measure = "Its time, against the best plan above that fits"
            yield Row(measure, times[name] / times[best], 1.3, best)


def memory_at_full_size() -> Iterator[Row]:
    args = jax.eval_shape(models.resnet), jax.ShapeDtypeStruct((4096, 32, 32, 3), np.float32)
    whole = Compiled.of(models.training_step(), *args).memory
    limited = Compiled.of(models.training_step(memory_limit=whole // 10), *args).memory
    yield memory_ratio("Width 64, batch 4096, a tenth: memory against vmap", limited, whole, 0.1)


def run() -> Iterator[Row]:
    yield from timed()
    if ON_CPU:
        yield from memory_at_full_size()
