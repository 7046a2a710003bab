"""Simulations, solvers and chains under `chunked(f, "auto")`, beside an expert's version."""

import functools
import time
from collections.abc import Iterator

import equinox.internal as eqxi
import jax
import jax.numpy as jnp

import jaxcau
from benchmarks import no_axis, programs
from benchmarks.measuring import MIB, duration
from benchmarks.no_axis import Case, measure

TITLE = "Loops"
COLUMNS = no_axis.COLUMNS


def rollout_or_equinox(by_hand: bool = False, steps: int = 10_000) -> programs.Program:
    """In place of the version by hand, it has Equinox's checkpointed scan."""
    f, shapes = programs.rollout(steps=steps)

    def loss(u: jax.Array) -> jax.Array:
        return jnp.sum(eqxi.scan(programs.diffuse, u, None, steps, kind="checkpointed")[0] ** 2)

    return jax.value_and_grad(loss) if by_hand else f, shapes


def cases() -> Iterator[Case]:
    uncounted = functools.partial(Case, has_products=False)
    yield uncounted("`rollout`", programs.rollout, 64 * MIB)
    yield uncounted("in less", programs.rollout, 16 * MIB)
    yield uncounted("beside Equinox", rollout_or_equinox, 64 * MIB)
    yield uncounted("`bodies`", programs.bodies, 24 * MIB, is_timed=False)
    yield uncounted("10 steps", functools.partial(programs.bodies, steps=10), 24 * MIB)
    yield uncounted("`gaussian_process`", programs.gaussian_process, 16 * MIB, is_timed=False)
    smaller = functools.partial(programs.gaussian_process, n=6000)
    yield uncounted("6,000 points", smaller, 16 * MIB)
    yield Case("`hidden_markov`", programs.hidden_markov, 8 * MIB)
    yield Case("`spectral_chain`", programs.spectral_chain, 1100 * MIB)


def seconds_to_compile(steps: int) -> float:
    f, shapes = programs.rollout(steps=steps)
    jax.clear_caches()
    start = time.perf_counter()
    jax.jit(jaxcau.chunked(f, "auto", memory_limit="1GiB")).lower(*shapes).compile()
    return time.perf_counter() - start


def run() -> Iterator[str]:
    for case in cases():
        yield measure(case)
        jax.clear_caches()
    few, many = (duration(seconds_to_compile(steps)) for steps in (10_000, 100_000))
    yield f"\nCompiling `rollout` for 1 GiB takes {few}, and {many} at ten times the steps."
