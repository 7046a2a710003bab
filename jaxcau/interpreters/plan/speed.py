"""Which chunk sizes run at a good speed.

Each chunk has a fixed cost: starting its operations, reading the weights, adding to their
gradients, and computing its overlaps. A chunk should be large enough to hide that. On a CPU it
should be no larger, so that its arrays stay in the cache.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxcau.interpreters.cuts.program import Form, Step
from jaxcau.interpreters.graph.costs import VIEWS, trips
from jaxcau.interpreters.plan.footprint import Footprint
from jaxcau.interpreters.plan.schedule import PlannedPass
from jaxcau.interpreters.ways.chunks import Rows


class Machine(NamedTuple):
    """A rough model of a device. The unit of cost is one operation of a matrix product."""

    launch: float
    """The cost of starting one step."""
    near_byte: float
    """The cost of each byte that a step touches whatever the chunk size, such as a weight's."""
    far_byte: float
    """The same, in an array that is larger than the cache."""
    cache_bytes: float
    """The bytes that the arrays of one chunk should stay within."""
    per_chunk: float = 0
    """The cost of going from one chunk to the next."""


CPU = Machine(launch=2e4, near_byte=8, far_byte=48, cache_bytes=16 * 2**20)
ACCELERATOR = Machine(launch=5e7, near_byte=50, far_byte=50, cache_bytes=math.inf)

# XLA's arrays for a chunk mostly take this much more than the model's.
_CAUTION = 1.25


class Pace(NamedTuple):
    """The chunk sizes for one axis."""

    sane: int
    """The smallest that runs at a bearable speed."""
    best: int


def paces(footprint: Footprint, machine: Machine) -> dict[Rows, Pace]:
    return {
        rows: _pace(rows, passes, footprint, machine)
        for rows, passes in footprint.schedule.by_rows.items()
    }


def _pace(
    rows: Rows, passes: Sequence[PlannedPass], footprint: Footprint, machine: Machine
) -> Pace:
    """With chunks of `size` rows, the passes cost

        work + overhead * rows / size

    The sane size makes the two terms equal. The best is 8 to 64 times that, as the cache allows.
    Neither is more than half of a device's rows.
    """
    if rows.chunk_size:
        return Pace(*[min(rows.chunk_size, rows.local_length)] * 2)
    work = 1 + sum(pass_.work.total for pass_ in passes)
    widest = max(1, *(footprint.chunks[pass_].per_row for pass_ in passes))
    break_even = sum(overhead(pass_, machine) for pass_ in passes) * rows.length / work
    best = max(min(64 * break_even, machine.cache_bytes / _CAUTION / widest), 8 * break_even)
    most = max(rows.local_length // 2, 1)
    return Pace(*(min(max(math.ceil(size), 1), most) for size in (break_even, best)))


def overhead(pass_: PlannedPass, machine: Machine) -> float:
    """What a pass costs for each chunk, however few rows the chunk has."""
    starting = machine.per_chunk + sum(_overhead_of(step, machine) for step in pass_.steps)
    return starting + pass_.overlap_work.total


def _overhead_of(step: Step, machine: Machine) -> float:
    if step.inner:
        inner_steps = (inner for body in step.inner for inner in body.steps)
        return trips(step.node) * sum(_overhead_of(inner, machine) for inner in inner_steps)
    if step.is_helper or step.node.name in VIEWS:
        return 0
    # Indexing touches only a few elements of a large operand.
    if step.node.name.startswith(("gather", "scatter")) or step.node.name.endswith("slice"):
        return machine.launch
    shared = [var for var, cut in zip(step.inputs, step.reads, strict=True) if not cut]
    parts = [var for var in step.outputs if var.form is Form.PART]
    return machine.launch + sum(
        size * (machine.near_byte if size <= machine.cache_bytes else machine.far_byte)
        for size in (var.value.nbytes for var in (*shared, *parts))
    )


def dividing(total: int, most: int) -> int:
    """The largest divisor of `total` that is at most `most` and near it, or else `most`.

    A chunk size that leaves no remainder halves the code to compile. For example, 1000 rows with
    at most 300 in a chunk give 250.
    """
    too_small = max(most // 2, most - 10_000)
    for size in range(most, too_small, -1):
        if total % size == 0:
            return size
    return most
