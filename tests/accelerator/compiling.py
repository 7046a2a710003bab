import collections
import re

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.described import placed

MIB = 2**20
ONLY_CUBLAS = {"xla_gpu_enable_triton_gemm": False}


def on_h100(*shape, dtype=jnp.float32):
    return placed(jax.ShapeDtypeStruct(shape, dtype))


def compiled(f, *args, **options):
    return jax.jit(f, **options).lower(*args).compile()


def temporary(executable):
    return executable.memory_analysis().temp_size_in_bytes


def library_calls(executable):
    return collections.Counter(re.findall(r'custom_call_target="(.*?)"', executable.as_text()))


def mapped_by_hand(f, size):
    def mapped(w, x):
        ys = lax.map(lambda rows: f(w, rows), x.reshape(-1, size, *x.shape[1:]))
        return ys.reshape(-1, *ys.shape[2:])

    return mapped
