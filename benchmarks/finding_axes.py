"""What it costs to have the axis found, where one could be named: in work, and in planning."""

import functools
import time
from collections.abc import Iterator
from typing import Any

import jax

import jaxcau
from benchmarks import limits, whole_batch
from benchmarks import whole_batch_models as models
from benchmarks.counting import count_products
from benchmarks.measuring import MIB, Compiled, duration
from benchmarks.programs import Program

TITLE = '"auto" against the named axis'
COLUMNS = "Function", "Limit", "Work / named", "Planning / named"


def steps() -> Iterator[tuple[str, Program]]:
    for case in whole_batch.cases():
        args = case.params, case.rows(case.count), models.KEY
        yield case.title, (jax.value_and_grad(case.loss), args)
    for title, blocks in ("ResNet-18", 2), ("ResNet-178", 22):
        model = models.ResNet(blocks=(blocks,) * 4)
        yield title, (models.resnet_step(model), limits.shapes_for(model, 4096))
    for layers in 2, 20:
        loss = functools.partial(models.language_model_loss, balance=True)
        args = models.language_model_params(layers), whole_batch.sequences(256), models.KEY
        yield f"Language model of {layers} layers, with a balance loss", (jax.grad(loss), args)


def planned(f: Any, in_axes: Any, limit: float, args: Any) -> tuple[float, float]:
    """The operations of its products, and the seconds to trace and plan it, trials included."""
    jax.clear_caches()
    start = time.perf_counter()
    lowered = jax.jit(jaxcau.chunked(f, in_axes, memory_limit=limit)).lower(*args)
    seconds = time.perf_counter() - start
    return count_products(lowered), seconds


def run() -> Iterator[str]:
    for title, (f, args) in steps():
        limit = Compiled.of(f, *args).memory / 10
        named, found = (planned(f, axes, limit, args) for axes in ((None, 0, None), "auto"))
        cells = f"{limit / MIB:,.1f}", f"{found[0] / named[0]:.2f}"
        seconds = f"{found[1] / named[1]:.2f} × {duration(named[1])}"
        yield f"| {' | '.join([title, *cells, seconds])} |"
