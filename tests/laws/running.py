"""Running a traced program once, as cheaply as possible."""

import functools
import re

import jax
import numpy as np
from jax.extend.mlir.dialects import stablehlo

NEEDS_XLA = re.compile(r'= "?(chlo|mhlo|sdy)\.|sdy\.mesh|custom_call')


def run_eagerly(function, inputs):
    return jax.device_get(function(jax.device_put(inputs)))


def run_compiled(function, inputs):
    return jax.device_get(jax.jit(function, compiler_options=_compiler_options())(inputs))


def run_interpreted(function, inputs):
    """Trace and lower as `jax.jit` does, and give the result to StableHLO's own interpreter.

    On arrays this small it takes a few milliseconds, where XLA compiles for half a second.
    """
    lowered = jax.jit(lambda: jax.jit(function)(inputs)).lower()
    if NEEDS_XLA.search(lowered.as_text()):
        return run_compiled(function, inputs)
    module = lowered.compiler_ir()
    with module.context:
        return lowered.out_tree.unflatten(map(np.array, stablehlo.eval_module(module, [])))


@functools.cache
def _compiler_options():
    """Options that only cut the time to compile. Not every XLA has the second."""
    options = {"xla_cpu_parallel_codegen_split_count": 1}
    faster = options | {"xla_cpu_use_fusion_emitters": False}
    try:
        jax.jit(lambda: 0).lower().compile(faster)
    except jax.errors.JaxRuntimeError:
        return options
    return faster
