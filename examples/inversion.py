"""Recover a field of wave speeds from recordings, by gradient descent through a simulation.

Pulses start near each edge of a square, and a ring of microphones records them. The simulation is a
plain `lax.scan` of thousands of steps with no checkpoint, so its gradient would keep the whole
field of each step. One line, in `main`, makes it fit.
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jaxcau

# In units in which the square's side and the usual speed are 1.
DURATION, FREQUENCY, BORDER, DAMPING = 1.6, 5.0, 0.12, 60.0
SOURCES = np.array([[0.15, 0.5], [0.85, 0.5], [0.5, 0.15], [0.5, 0.85]])
MICROPHONES = 32


def bump(n: int, centre: tuple[float, float], radius: float) -> np.ndarray:
    x, y = np.mgrid[:n, :n] / n
    return np.exp(-((x - centre[0]) ** 2 + (y - centre[1]) ** 2) / radius**2).astype(np.float32)


def true_speeds(n: int) -> np.ndarray:
    return 1 + 0.15 * bump(n, (0.4, 0.42), 0.1) - 0.1 * bump(n, (0.62, 0.6), 0.08)


def record(speeds: Array, steps: int) -> Array:
    """What each microphone hears of each source, at each step."""
    n, dt = len(speeds), DURATION / steps
    sources = np.stack([bump(n, centre, 0.02) for centre in SOURCES])
    angles = 2 * np.pi * np.arange(MICROPHONES) / MICROPHONES
    rows, columns = (n * (0.5 + 0.36 * np.stack([np.cos(angles), np.sin(angles)]))).astype(int)
    depth = np.maximum(np.abs(np.arange(n) / n - 0.5) - (0.5 - BORDER), 0) / BORDER
    friction = DAMPING * (depth[:, None] ** 2 + depth**2)  # It keeps the edges from echoing.

    def step(state: tuple[Array, Array], push: Array) -> tuple[tuple[Array, Array], Array]:
        u, velocity = state
        around = sum(jnp.roll(u, shift, axis) for shift in (1, -1) for axis in (1, 2))
        force = speeds**2 * n**2 * (around - 4 * u) + 1e4 * push * sources
        velocity += dt * (force - friction * velocity)
        u += dt * velocity
        return (u, velocity), u[:, rows, columns]

    phase = (np.pi * (FREQUENCY * dt * jnp.arange(steps) - 1)) ** 2
    rest = jnp.zeros(sources.shape)
    return jax.lax.scan(step, (rest, rest), (1 - 2 * phase) * jnp.exp(-phase))[1]


def misfit(speeds: Array, recordings: Array) -> Array:
    return jnp.sum((record(speeds, len(recordings)) - recordings) ** 2) / jnp.sum(recordings**2)


def main(n: int = 64, steps: int = 3000, updates: int = 30, memory: str = "16MiB") -> list[float]:
    """Return the misfit before each update."""
    if (least := int(2 * DURATION * n)) > steps:
        raise ValueError(f"A grid of {n} × {n} is unstable in {steps} steps. Take {least} or more.")
    truth, speeds = true_speeds(n), jnp.ones((n, n))
    recordings = jax.jit(functools.partial(record, steps=steps))(truth)
    gradient = jax.value_and_grad(misfit)

    fitted = jaxcau.chunked(gradient, "auto", memory_limit=memory)

    for name, function in ("whole", gradient), (f"under a limit of {memory}", fitted):
        compiled = jax.jit(function).lower(speeds, recordings).compile()
        size = compiled.memory_analysis().temp_size_in_bytes / 2**20
        print(f"Temporary memory for {steps:,} steps, {name}: {size:,.1f} MiB", flush=True)
    # No microphone can tell what lies outside their ring.
    is_inside = bump(n, (0.5, 0.5), 0.3) > np.exp(-1)
    optimizer = optax.adam(0.006)
    state, misfits = optimizer.init(speeds), []
    for number in range(updates):
        value, slopes = compiled(speeds, recordings)
        misfits.append(float(value))
        error = np.abs(speeds - truth).max()
        print(f"update {number}: misfit {value:.2e}, speeds off by up to {error:.3f}", flush=True)
        change, state = optimizer.update(slopes * is_inside, state)
        speeds += change
    return misfits


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--n", type=int, default=64, help="the grid's side")
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--updates", type=int, default=30)
    parser.add_argument("--memory", default="16MiB")
    main(**vars(parser.parse_args()))
