"""What both random searches need: endless distinct programs, and a cheap way to run one."""

import itertools
import re

import hypothesis
import jax
import numpy as np
from jax.extend.mlir import passmanager
from jax.extend.mlir.dialects import stablehlo

NEEDS_XLA = re.compile(
    r'= "?(mhlo|sdy)\.|sdy\.mesh|custom_call'
    r"|convolution|rng_bit_generator|complex<f32>"  # The interpreter aborts the process on these,
    r"|tensor<\d{3,}x\d\d"  # and is slower than compiling on these.
)
stablehlo.register_stablehlo_passes()


def distinct(strategy, seed, parts_of):
    """Endless draws, no two of which share one of their parts. The same for the same arguments."""
    seen = set()
    for round_number in itertools.count():
        # Hypothesis starts with the simplest, and follows each draw with variations of it.
        for program in _draw(strategy, f"{seed} {round_number}")[::-2]:
            if seen.isdisjoint(parts := parts_of(program)):
                seen.update(parts)
                yield program


def _draw(strategy, seed):
    drawn = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=50,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(strategy)
    def collect(program):
        drawn.append(program)

    collect()
    return drawn


def run_eagerly(function, *args):
    return jax.device_get(function(*jax.device_put(args)))


def run_compiled(function, *args):
    return jax.device_get(jax.jit(function)(*args))


def run_interpreted(function, *args):
    """Trace and lower as `jax.jit` does, and give the result to StableHLO's own interpreter.

    On arrays this small it takes a few milliseconds, where XLA compiles for half a second.
    """
    function = jax.jit(function)
    lowered = jax.jit(lambda: function(*args)).lower()
    if NEEDS_XLA.search(lowered.as_text()):
        return run_compiled(function, *args)
    module = lowered.compiler_ir()
    with module.context:
        expand = "builtin.module(func.func(chlo-legalize-to-stablehlo))"
        passmanager.PassManager.parse(expand).run(module.operation)
        return lowered.out_tree.unflatten(map(np.array, stablehlo.eval_module(module, [])))
