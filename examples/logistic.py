"""Logistic regression over a file that the device never holds, by full-batch L-BFGS.

The loss is ordinary whole-batch code, and standardises its features by the mean and deviation of
the whole file. Each evaluation streams the file, so the optimiser's loop runs in Python.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxcau

FEATURES = 16
PENALTY = 1e-4


def write_data(folder: Path, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Features of very different scales, and labels that follow a noisy linear rule."""
    rng = np.random.default_rng(0)
    scales, rule = np.logspace(-2, 2, FEATURES), rng.normal(size=FEATURES)
    x = np.lib.format.open_memmap(folder / "x.npy", "w+", np.float32, (count, FEATURES))
    y = np.lib.format.open_memmap(folder / "y.npy", "w+", bool, (count,))
    for start in range(0, count, 2**16):
        rows = rng.normal(size=(min(2**16, count - start), FEATURES))
        x[start : start + 2**16] = (rows + 3) * scales
        y[start : start + 2**16] = rows @ rule + 1 > rng.logistic(size=len(rows))
    return x, y


def loss(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
    logits = (x - x.mean(0)) / x.std(0) @ params["weight"] + params["bias"]
    penalty = PENALTY / 2 * jnp.sum(params["weight"] ** 2)
    return optax.sigmoid_binary_cross_entropy(logits, y).mean() + penalty


def minimise(evaluate: Callable[[Any], Any], params: Any, steps: int) -> Iterator[Any]:
    """Yields the loss and the parameters. Optax's own line searches trace the loss, so this one
    halves the step in Python until the loss falls enough."""
    optimiser = optax.lbfgs(linesearch=None)
    state, update = optimiser.init(params), jax.jit(optimiser.update)
    value, gradient = evaluate(params)
    for _ in range(steps):
        direction, state = update(gradient, state, params)
        slope = optax.tree.vdot(gradient, direction)
        for length in 0.5 ** np.arange(6, dtype=np.float32):
            trial = optax.tree.add_scale(params, length, direction)
            new_value, new_gradient = evaluate(trial)
            if new_value < value + 1e-4 * length * slope:
                break
        else:
            return  # It is as low as float32 can tell.
        params, value, gradient = trial, new_value, new_gradient
        yield float(value), params


def fit(x: np.ndarray, y: np.ndarray, steps: int = 30) -> Any:
    step = jaxcau.streamed(jax.value_and_grad(loss), (None, 0, 0), memory_limit="8MiB")
    first = last = {"weight": jnp.zeros(FEATURES), "bias": jnp.zeros(())}
    for number, (value, params) in enumerate(minimise(lambda p: step(p, x, y), first, steps), 1):
        print(f"step {number}: loss {value:.6f}")
        last = params
    return last


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4_000_000)
    with tempfile.TemporaryDirectory() as folder:
        x, y = write_data(Path(folder), parser.parse_args().rows)
        print(f"{len(x):,} rows in a file of {x.nbytes / 2**20:,.0f} MiB, with 8 MiB on the device")
        fit(x, y)


if __name__ == "__main__":
    main()
