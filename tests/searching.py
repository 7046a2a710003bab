"""What both random searches need: ways to run a program, of which one is cheap."""

import re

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
