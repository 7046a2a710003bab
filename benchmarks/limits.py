"""`chunked` of an unchanged Flax ResNet under a `memory_limit`, beside a checkpoint on each block.

A CPU would need many minutes for one step at full size, so there the times are those of a narrower
network. Memory and work need only the compiler.
"""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import jaxcau
from benchmarks import whole_batch_models as models
from benchmarks.measuring import MIB, ON_CPU, Compiled, Row, duration, normal, race, time_ratio
from benchmarks.whole_batch import integers

TITLE = "Under a memory limit"
SHARES = {"40%": 2.5, "1/4": 4, "1/7": 7, "1/10": 10, "1/15": 15}
TIMED = (16, 512) if ON_CPU else (64, 4096)


def limited(step: Any, limit: float) -> Any:
    return jaxcau.chunked(step, (None, 0, None), memory_limit=limit)


def shapes_for(model: models.ResNet, count: int) -> Any:
    rows = jax.ShapeDtypeStruct((count, 32, 32, 3), np.float32), integers(10, count)
    return jax.eval_shape(model.init, models.KEY, rows[0]), rows, models.KEY


def contestants(width: int, args: Any) -> dict[str, Compiled]:
    step = models.resnet_step(models.ResNet(width))
    whole = Compiled.of(step, *args)
    blocks = Compiled.of(models.resnet_step(models.ResNet(width, checkpoint=True)), *args)
    limits = {
        name: Compiled.of(limited(step, whole.memory / n), *args) for name, n in SHARES.items()
    }
    return {"whole": whole, "checkpoint": blocks} | limits


def described(name: str) -> str:
    return "a checkpoint on each block" if name == "checkpoint" else f"a limit of {name}"


def work_at_full_size() -> Iterator[Row]:
    compiled = contestants(64, shapes_for(models.ResNet(), 4096))
    whole = compiled["whole"]
    for name in list(compiled)[1:]:
        source = f"{compiled[name].memory / MIB:,.0f} / {whole.memory / MIB:,.0f} MiB"
        work = compiled[name].products / whole.products
        yield Row(f"ResNet-18, batch 4,096, {described(name)}: work", work, source)


def time_at_a_smaller_size() -> Iterator[Row]:
    width, count = TIMED
    rows = normal(count, 32, 32, 3), integers(10, count)
    compiled = contestants(
        width, (jax.jit(models.ResNet(width).init)(models.KEY, rows[0][:1]), rows, models.KEY)
    )
    whole, times = compiled["whole"], race(compiled, 3)
    for name in list(compiled)[1:]:
        source = f"{duration(times[name])} / {duration(times['whole'])}; "
        source += f"{compiled[name].memory / MIB:,.0f} / {whole.memory / MIB:,.0f} MiB"
        ratio = times[name] / times["whole"]
        yield Row(f"Width {width}, batch {count}, {described(name)}: time", ratio, source)
    yield time_ratio("A limit of 1/4, against the checkpoints", times["1/4"], times["checkpoint"])


def run() -> Iterator[Row]:
    yield from work_at_full_size()
    yield from time_at_a_smaller_size()
