"""`streamed` over a memory map of 2 GiB, beside loops by hand."""

import functools
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxcau
from benchmarks.measuring import MIB, Row, duration, normal, race, time_ratio

TITLE = "Streaming from a file"
ROWS, WIDTH, CHUNK = 2**23, 64, 4096


def write_rows(path: Path) -> np.ndarray:
    rows, rng = (
        np.lib.format.open_memmap(path, "w+", np.float32, (ROWS, WIDTH)),
        np.random.default_rng(0),
    )
    for start in range(0, ROWS, 2**16):
        rows[start : start + 2**16] = 1 + rng.standard_normal((2**16, WIDTH), np.float32)
    rows.flush()
    return np.load(path, mmap_mode="r")


def layers(weights: Any, x: jax.Array, norm: Callable[[int, jax.Array], jax.Array]) -> jax.Array:
    """The loss of each row. The first feature is what the others must predict."""
    h = x[:, 1:]
    for number, w in enumerate(weights[:-1]):
        h = jnp.tanh(norm(number, h @ w))
    return (h @ weights[-1] - jnp.sin(x[:, 0] * x[:, 1])) ** 2


def loss_with_norms(weights: Any, x: jax.Array) -> jax.Array:
    def norm(_: int, h: jax.Array) -> jax.Array:
        mean = h.mean(0)
        return (h - mean) * jax.lax.rsqrt((h * h).mean(0) - mean**2 + 1e-5)

    return layers(weights, x, norm).mean()


def by_hand(step: Callable[..., Any], rows: np.ndarray, *args: Any) -> Any:
    """The mean of `step` over the chunks."""
    add = _adding(step)
    total = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, *args, rows[:CHUNK]))
    for start in range(0, len(rows), CHUNK):
        total = add(total, *args, np.array(rows[start : start + CHUNK]))
    return jax.tree.map(lambda x: x * (CHUNK / len(rows)), total)


@functools.cache
def _adding(step: Callable[..., Any]) -> Callable[..., Any]:
    return jax.jit(lambda total, *args: jax.tree.map(jnp.add, total, step(*args)), donate_argnums=0)


def gradient_in_float64(weights: Any, rows: np.ndarray) -> Any:
    """The chain rule through each layer's moments, with one pass for each link."""

    def next_mean(weights: Any, moments: list[Any], x: jax.Array) -> jax.Array:
        """Given the moments of some layers: those of the next, or after the last, the loss."""
        found = []

        def norm(number: int, h: jax.Array) -> jax.Array:
            found.append(jnp.stack([h.mean(0), (h * h).mean(0)]))
            mean, square = [*moments, *found[len(moments) :]][number]
            return (h - mean) / jnp.sqrt(square - mean**2 + 1e-5)

        found.append(layers(weights, x.astype(float), norm).mean())
        return found[len(moments)]

    def pull_back(cotangent: Any, weights: Any, moments: list[Any], x: jax.Array) -> Any:
        return jax.vjp(lambda *args: next_mean(*args, x), weights, moments)[1](cotangent)

    with jax.enable_x64():
        weights, moments = [np.asarray(w, np.float64) for w in weights], []
        for _ in weights[:-1]:
            moments.append(by_hand(next_mean, rows, weights, moments))
        gradient, cotangents = [0] * len(weights), [0] * len(moments) + [1.0]
        for count in reversed(range(len(weights))):
            own, earlier = by_hand(pull_back, rows, cotangents.pop(), weights, moments[:count])
            gradient, cotangents = jax.tree.map(np.add, (gradient, cotangents), (own, earlier))
        return gradient


class Watched:
    """At every hundredth read, it adds up the arrays on the device and two chunks in flight."""

    def __init__(self, rows: np.ndarray) -> None:
        self.rows, self.shape, self.dtype = rows, rows.shape, rows.dtype
        self.reads = self.peak = 0
        self._before = sum(x.nbytes for x in jax.live_arrays())

    def __getitem__(self, index: slice) -> np.ndarray:
        if self.reads % 100 == 0:
            alive = sum(x.nbytes for x in jax.live_arrays()) - self._before
            self.peak = max(self.peak, alive + 2 * self.rows[index].nbytes)
        self.reads += 1
        return self.rows[index]


def with_norms(weights: Any, rows: np.ndarray, folder: str) -> Iterator[Row]:
    step = jaxcau.streamed(
        jax.grad(loss_with_norms), (None, 0), memory_limit="16MiB", spill_to=folder
    )
    seconds = []
    for count in ROWS // 10, ROWS:
        step(weights, rows[:count])
        source, start = Watched(rows[:count]), time.perf_counter()
        gradient = jax.block_until_ready(step(weights, source))
        seconds.append(time.perf_counter() - start)
        title = f"BatchNorm MLP, {count:,} rows: arrays on the device"
        yield Row(title, source.peak / MIB, f"in {duration(seconds[-1])}", "MiB")
    yield time_ratio("Ten times the rows", *seconds[::-1])
    pairs = zip(gradient, gradient_in_float64(weights, rows), strict=True)
    error = max(np.abs(np.asarray(a) - b).max() / np.abs(b).max() for a, b in pairs)
    yield Row("Its gradient's error", error, "against float64, of each weight's largest entry", "")


def run() -> Iterator[Row]:
    weights = [normal(WIDTH - 1, 32) / 8, normal(32, 32) / 6, normal(32) / 6]
    with tempfile.TemporaryDirectory() as folder:
        rows = write_rows(Path(folder) / "rows.npy")
        step = jax.value_and_grad(lambda weights, x: layers(weights, x, lambda _, h: h).mean())
        contestants = {
            "jaxcau": functools.partial(
                jaxcau.streamed(step, (None, 0), chunk_size=CHUNK), weights, rows
            ),
            "by hand": functools.partial(by_hand, step, rows, weights),
        }
        yield time_ratio("No pooling, against a loop by hand", *race(contestants, 3).values())
        yield from with_norms(weights, rows, folder)
