"""What `jaxcau.jit` adds to `jax.jit`: to a compilation, and to a call."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jaxcau
from benchmarks import limits, programs
from benchmarks import whole_batch_models as models
from benchmarks.measuring import Row, best_times, check_agree, time_ratio
from benchmarks.whole_batch import minilm_weights, text_pairs
from examples import finetune

TITLE = "In place of `jax.jit`"


def steps() -> Iterator[tuple[str, programs.Program]]:
    resnet_50 = models.ResNet(blocks=(3, 4, 6, 3), bottleneck=True)
    for name, model in ("ResNet-18", models.ResNet()), ("ResNet-50", resnet_50):
        yield name, (models.resnet_step(model), limits.shapes_for(model, 4096))
    args = minilm_weights(), text_pairs(1024), models.KEY
    yield "MiniLM", (jax.value_and_grad(finetune.info_nce), args)
    yield "`decoder`", programs.decoder()


def compile_from_scratch(jit: Callable[..., Any], program: programs.Program) -> Any:
    jax.clear_caches()
    return jit(program[0]).lower(*program[1]).compile()


def planning() -> Iterator[Row]:
    for name, program in steps():
        whole = compile_from_scratch(jax.jit, program).memory_analysis()
        total = whole.argument_size_in_bytes + whole.output_size_in_bytes + whole.temp_size_in_bytes
        jits = {"ours": functools.partial(jaxcau.jit, memory=total / 10), "plain": jax.jit}
        calls = {
            n: functools.partial(compile_from_scratch, jit, program) for n, jit in jits.items()
        }
        times = best_times(calls, 2)
        yield time_ratio(f"Planning and compiling {name}", times["ours"], times["plain"])


def calls() -> Iterator[Row]:
    leaves = {f"w{i}": jnp.full(8, float(i)) for i in range(100)}
    functions = {
        "100 results": lambda tree: jax.tree.map(jnp.sin, tree),
        "one result": lambda tree: sum(tree.values()),
    }
    for name, f in functions.items():
        jitted = {"ours": jaxcau.jit(f), "plain": jax.jit(f)}
        check_agree({key: own(leaves) for key, own in jitted.items()})
        repeated = {key: functools.partial(own, leaves) for key, own in jitted.items()}
        times = best_times(repeated, 15, calls=200)
        yield time_ratio(f"A call with 100 leaves and {name}", times["ours"], times["plain"])


def run() -> Iterator[Row]:
    yield from calls()
    yield from planning()
