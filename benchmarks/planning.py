"""Under a limit, ten times the program should take no more than about ten times as long to plan.

The trials are left out: they take XLA's time, and the limit is applied to the model instead.
"""

import contextlib
import functools
import gc
import time
from collections.abc import Callable, Iterator
from unittest import mock

import jax
import jax.numpy as jnp

import jaxcau
from benchmarks import programs
from benchmarks.measuring import MIB
from jaxcau.interpreters.fit.lowering import Call
from jaxcau.interpreters.fit.trials import Count
from jaxcau.interpreters.plan.plans import Plan

TITLE = "Tracing, planning and lowering under a limit, in seconds"
COLUMNS = "Program", "Usual size", "Ten times", "Ratio", "To refuse a limit of 1 kB"


def layers(count: int, scan: bool = False) -> tuple[programs.Program, int]:
    return programs.decoder(tokens=4096, layers=count, scan=scan), 32 * count * MIB


def steps(count: int) -> tuple[programs.Program, int]:
    return programs.rollout(steps=count), 64 * MIB


def unrelated_axes(count: int) -> tuple[programs.Program, int]:
    """Each sequence attends to itself, and then to the one before."""

    def attend(x: jax.Array, y: jax.Array) -> jax.Array:
        return jax.nn.softmax(x @ y.T) @ y

    def loss(sequences: list[jax.Array]) -> jax.Array:
        latest = sequences[0]
        for x in sequences:
            latest = attend(attend(x, x), latest)
        return jnp.mean(latest**2)

    shapes = [programs.shape(4096 + 20 * number, 16) for number in range(count)]
    return (jax.grad(loss), (shapes,)), (8 + 3 * count) * MIB


def pixels(count: int) -> tuple[programs.Program, int]:
    return programs.u_net(n=round(count**0.5 / 256) * 256), 4096 * MIB


CASES: list[tuple[str, Callable[[int], tuple[programs.Program, int]], int]] = [
    ("`decoder` of 320 layers, unrolled", layers, 320),
    ("`decoder` of 320 layers, in a `scan`", functools.partial(layers, scan=True), 320),
    ("`rollout` of 10⁶ steps", steps, 10**6),
    ("20 unrelated axes", unrelated_axes, 20),
    ("200 unrelated axes", unrelated_axes, 200),
    ("`u_net` on 2³⁰ pixels", pixels, 2**30),
]


def by_the_model(call: Call, plan: Plan | None) -> Count:
    return Count(plan.nbytes if plan else call.fitter.whole_bytes)


def seconds_to_lower(program: programs.Program, limit: int) -> float:
    jax.clear_caches()
    gc.collect()
    start = time.process_time()
    with mock.patch.object(Call, "measure", by_the_model):
        jax.jit(jaxcau.chunked(program[0], "auto", memory_limit=limit)).lower(*program[1])
    return time.process_time() - start


def seconds_to_refuse(program: programs.Program) -> float:
    start = time.process_time()
    with contextlib.suppress(jaxcau.NoPlanFitsError):
        seconds_to_lower(program, 1000)
        raise AssertionError("It was not refused.")
    return time.process_time() - start


def run() -> Iterator[str]:
    for title, build, size in CASES:
        usual, large = (seconds_to_lower(*build(own)) for own in (size // 10, size))
        # A refusal looks for the least limit, which takes several searches.
        refusing = seconds_to_refuse(build(size)[0])
        yield f"| {title} | {usual:.1f} | {large:.1f} | {large / usual:.1f} | {refusing:.0f} |"
