"""Which chunk sizes run at a good speed.

Each chunk has a fixed cost: starting its operations, reading the weights, and adding to their
gradients. A chunk should be large enough to hide that. On a CPU it should be no larger, so that its
arrays stay in the cache.
"""

import math
from typing import NamedTuple

from jaxcau.interpreters.cuts.costs import VIEWS, trips, work_of_step
from jaxcau.interpreters.cuts.program import Form, Step
from jaxcau.interpreters.plan.memory import bytes_per_row
from jaxcau.interpreters.plan.schedule import PlannedPass, Schedule, Sizes


class _Machine(NamedTuple):
    """A rough model of a device. The unit of cost is one operation of a matrix product."""

    launch: float
    """The cost of starting one step."""
    shared_byte: float
    """The cost of each byte that a step touches whatever the chunk size, such as a weight's."""
    cache_bytes: float
    """The bytes that the arrays of one chunk should stay within."""


_CPU = _Machine(launch=2e4, shared_byte=8, cache_bytes=16 * 2**20)
_ACCELERATOR = _Machine(launch=5e7, shared_byte=50, cache_bytes=math.inf)


def chunk_sizes(
    schedule: Schedule, sizes: Sizes, rows: int, is_cpu: bool, per_chunk: float = 0
) -> tuple[int, int]:
    """The smallest chunk size that runs at a bearable speed, and the best size.

    With chunks of `size` rows, the schedule costs

        work + fixed * rows / size

    where `fixed` is the cost that each chunk pays, including `per_chunk` in each pass. The smallest
    size makes the two terms equal. The best is 8 to 64 times that, as the cache allows. Neither is
    more than half of a device's rows.
    """
    machine = _CPU if is_cpu else _ACCELERATOR
    fixed, work, widest = 0.0, 1.0, 1.0
    for pass_ in _all_passes(schedule):
        scale = float(sizes.scales.get(pass_.rows, 1))
        costs = per_chunk + sum(_fixed_cost(step, machine) for step in pass_.steps)
        fixed += costs * pass_.rows / rows / scale
        work += sum(work_of_step(step).total for step in pass_.steps)
        widest = max(widest, bytes_per_row(pass_) * scale)
    break_even = fixed * rows / work  # At this size the fixed costs equal the work.
    best = max(min(64 * break_even, machine.cache_bytes / widest), 8 * break_even)
    most = max(sizes.local_rows(rows) // 2, 1)
    return min(math.ceil(break_even), most), min(math.ceil(best), most)


def _all_passes(schedule: Schedule) -> list[PlannedPass]:
    """The passes of `schedule`, and those inside its control flow."""
    inner = [pass_ for body in schedule.inner.values() for pass_ in _all_passes(body)]
    return [*schedule.passes, *inner]


def _fixed_cost(step: Step, machine: _Machine) -> float:
    """What `step` costs for each chunk, however few rows the chunk has."""
    if step.inner:
        inner_steps = (inner for body in step.inner for inner in body.steps)
        return trips(step.node) * sum(_fixed_cost(inner, machine) for inner in inner_steps)
    if step.is_helper or step.node.name in VIEWS:
        return 0
    # Indexing touches only a few elements of a large operand.
    is_sparse = step.node.name.startswith(("gather", "scatter")) or step.node.name.endswith("slice")
    shared = [var for var, cut in zip(step.inputs, step.reads, strict=True) if not cut]
    parts = [var for var in step.outputs if var.form is Form.PART]
    touched = 0 if is_sparse else sum(var.value.nbytes for var in (*shared, *parts))
    return machine.launch + machine.shared_byte * touched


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
