"""Timing, memory and agreement, measured the same way for every contestant."""

import contextlib
import dataclasses
import gc
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from benchmarks.counting import count_products

MIB = 2**20
ON_CPU = jax.default_backend() == "cpu"


@dataclasses.dataclass(frozen=True)
class Row:
    measure: str
    value: float
    source: str = ""
    unit: str = "×"

    def __str__(self) -> str:
        return f"| {self.measure} | {self.value:.3g} {self.unit} | {self.source} |"


def time_ratio(measure: str, ours: float, theirs: float) -> Row:
    return Row(measure, ours / theirs, f"{duration(ours)} / {duration(theirs)}")


def memory_ratio(measure: str, ours: float, theirs: float) -> Row:
    return Row(measure, ours / theirs, f"{ours / MIB:,.1f} / {theirs / MIB:,.1f} MiB")


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def best_times(
    contestants: Mapping[str, Callable[[], Any]],
    rounds: int = 7,
    *,
    calls: int = 1,
    before: Callable[[], Any] = lambda: None,
) -> dict[str, float]:
    """The least time of a call over the rounds. The contestants take turns, to share the noise."""
    best = dict.fromkeys(contestants, float("inf"))
    for _ in range(rounds):
        for name, function in contestants.items():
            before()
            gc.collect()
            start = time.perf_counter()
            for _ in range(calls):
                result = function()
            jax.block_until_ready(result)
            best[name] = min(best[name], (time.perf_counter() - start) / calls)
    return best


@dataclasses.dataclass(frozen=True)
class Compiled:
    """A function compiled for its arguments, which may be shapes if it is never called."""

    executable: Any
    args: tuple[Any, ...]
    lowered: Any

    @classmethod
    def of(cls, function: Callable[..., Any], *args: Any) -> "Compiled":
        lowered = jax.jit(function).lower(*args)
        return cls(lowered.compile(), args, lowered)

    def __call__(self) -> Any:
        return self.executable(*self.args)

    @property
    def memory(self) -> int:
        return self.executable.memory_analysis().temp_size_in_bytes

    @property
    def products(self) -> float:
        return count_products(self.lowered)


def check_agree(results: Mapping[str, Any], tolerance: float = 1e-3) -> None:
    """Raise unless all results have the leaves of the first, relative to its largest value."""
    (first, expected), *others = ((name, jax.tree.leaves(tree)) for name, tree in results.items())
    scale = max(float(np.abs(leaf).max()) for leaf in expected)
    if not ON_CPU:
        tolerance *= 30  # Matrix products round to TF32 or bfloat16.
    for name, leaves in others:
        error = max(float(np.abs(a - b).max()) for a, b in zip(leaves, expected, strict=True))
        if not error < tolerance * scale:
            raise AssertionError(f"{name} differs from {first} by {error:.2g} of {scale:.2g}.")


def race(contestants: Mapping[str, Callable[[], Any]], rounds: int = 7) -> dict[str, float]:
    """`best_times`, after a first call of each that checks that they agree."""
    check_agree({name: function() for name, function in contestants.items()})
    return best_times(contestants, rounds)


@contextlib.contextmanager
def compilations() -> Iterator[list[str]]:
    events: list[str] = []

    def listener(name: str, *_: Any, **__: Any) -> None:
        events.extend([name] * name.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listener)
    yield events
    jax.monitoring.unregister_event_duration_listener(listener)


def normal(*shape: int) -> jax.Array:
    return jax.numpy.asarray(np.random.default_rng(0).standard_normal(shape, np.float32))
