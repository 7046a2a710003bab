"""ObjectStack on three interleaved kinds, beside jaxoplanet's."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jaxoplanet.core import kepler
from jaxoplanet.object_stack import ObjectStack as TheirStack

import jaxcau
from benchmarks.measuring import Compiled, Row, best_times, race, time_ratio

TITLE = "Unlike objects"
TIMES = jnp.linspace(0, 1, 256)


def bodies(count: int) -> list[dict[str, float]]:
    """Circular orbits, eccentric ones, and eccentric ones that are tilted."""
    kinds = {}, {"eccentricity": 0.3}, {"eccentricity": 0.3, "inclination": 1.0}
    return [{"period": 1 + i / count, "phase": i / count} | kinds[i % 3] for i in range(count)]


def signal(body: dict[str, jax.Array], times: jax.Array) -> jax.Array:
    anomaly = 2 * jnp.pi * times / body["period"] + body["phase"]
    if "eccentricity" not in body:
        return jnp.sin(anomaly)
    sine, cosine = kepler(anomaly, body["eccentricity"])
    return sine / (1 + body["eccentricity"] * cosine) * jnp.cos(body.get("inclination", 0.0))


def ours(stack: Any, times: jax.Array) -> jax.Array:
    return stack.vmap(signal, in_axes=None)(times)


def theirs(objects: Any, times: jax.Array) -> jax.Array:
    return TheirStack(*objects).vmap(signal, in_axes=None)(times)


def run() -> Iterator[Row]:
    def compiler(count: int) -> Any:
        return functools.partial(Compiled.of, ours, jaxcau.ObjectStack(*bodies(count)), TIMES)

    objects = jax.tree.map(jnp.float32, bodies(300))
    compilers = {str(count): compiler(count) for count in (30, 300, 3000)}
    compilers["jaxoplanet"] = functools.partial(Compiled.of, theirs, objects, TIMES)
    times = best_times(compilers, 7, before=jax.clear_caches)
    yield time_ratio("Trace and compile: 3,000 objects against 30", times["3000"], times["30"])
    measure = "Trace and compile 300, against jaxoplanet"
    yield time_ratio(measure, times["300"], times["jaxoplanet"])
    times = race({name: compilers[name]() for name in ("300", "jaxoplanet")}, 50)
    yield time_ratio("Run 300, against jaxoplanet", *times.values())

    for name, many in ("Python numbers", bodies(10_000)), ("JAX arrays", objects * 34):
        (seconds,) = best_times(
            {name: functools.partial(jaxcau.ObjectStack, *many[:10_000])}, 3
        ).values()
        yield Row(f"Build a stack of 10,000 objects of {name}", seconds, unit="s")
