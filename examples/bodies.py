"""Fit a star's radial velocities with a system of unlike bodies, by gradient descent.

The bodies differ in type, in their fields and in the shapes of their arrays. An ObjectStack maps
over them with one vmap for each kind, and is itself the pytree that optax updates.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxcau import ObjectStack


class CircularPlanet(NamedTuple):
    amplitude: Any
    period: Any
    phase: Any

    def velocity(self, times: jax.Array) -> jax.Array:
        return self.amplitude * jnp.cos(2 * jnp.pi * times / self.period + self.phase)


class EccentricPlanet(NamedTuple):
    amplitude: Any
    period: Any
    phase: Any
    eccentricity: Any
    periastron: Any

    def velocity(self, times: jax.Array) -> jax.Array:
        e, mean_anomaly = self.eccentricity, 2 * jnp.pi * times / self.period + self.phase
        anomaly = mean_anomaly
        for _ in range(4):  # Newton's method on Kepler's equation.
            anomaly -= (anomaly - e * jnp.sin(anomaly) - mean_anomaly) / (1 - e * jnp.cos(anomaly))
        angle = jnp.arctan2(jnp.sqrt(1 - e**2) * jnp.sin(anomaly), jnp.cos(anomaly) - e)
        return self.amplitude * (jnp.cos(angle + self.periastron) + e * jnp.cos(self.periastron))


class DistantCompanion(NamedTuple):
    """Too slow for a whole orbit to be seen: a polynomial drift of any degree."""

    coefficients: Any

    def velocity(self, times: jax.Array) -> jax.Array:
        return jnp.polyval(self.coefficients, times / 100)


TRUTH = [
    CircularPlanet(3.0, 7.3, 0.5),
    EccentricPlanet(5.0, 31.0, 1.0, 0.35, 0.8),
    DistantCompanion(np.float32([1.5, -2.0, 0.5])),
    CircularPlanet(1.5, 12.9, -1.0),
]
# The periods are roughly known, as from a periodogram.
GUESS = [
    CircularPlanet(1.0, 7.31, 0.0),
    EccentricPlanet(2.0, 30.5, 0.7, 0.1, 0.5),
    DistantCompanion(np.zeros(3, np.float32)),
    CircularPlanet(1.0, 12.95, -0.5),
]


def total_velocity(system: ObjectStack[Any], times: jax.Array) -> jax.Array:
    return system.vmap(lambda body, times: body.velocity(times), in_axes=None)(times).sum(0)


def training_step(optimizer: optax.GradientTransformation) -> Callable[..., Any]:
    @jax.jit
    def step(
        system: ObjectStack[Any], opt_state: Any, times: jax.Array, observed: jax.Array
    ) -> Any:
        loss, grads = jax.value_and_grad(
            lambda system: jnp.mean((total_velocity(system, times) - observed) ** 2)
        )(system)
        updates, opt_state = optimizer.update(grads, opt_state)
        return optax.apply_updates(system, updates), opt_state, loss

    return step


def main(steps: int = 1500, noise: float = 0.2) -> ObjectStack[Any]:
    """Fit the guess to noisy observations of the truth, and return the fitted system."""
    rng = np.random.default_rng(0)
    times = jnp.asarray(rng.uniform(-100, 100, 400))
    observed = sum(body.velocity(times) for body in TRUTH) + rng.normal(0, noise, len(times))
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, steps))
    step = training_step(optimizer)

    system = ObjectStack(*GUESS)
    opt_state = optimizer.init(system)
    for _ in range(steps):
        system, opt_state, loss = step(system, opt_state, times, observed)

    print(f"{system}: residual {np.sqrt(loss):.3f}, for noise of {noise}")
    for bodies in zip(TRUTH, system, strict=True):
        for label, body in zip(("true", "fitted"), bodies, strict=True):
            print(f"{label:>7}", jax.tree.map(lambda x: np.float64(x).round(2).tolist(), body))
    return system


if __name__ == "__main__":
    main()
