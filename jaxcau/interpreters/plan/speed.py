"""Which chunk sizes run at a good speed.

Each chunk has a fixed cost: starting its operations, reading the weights, adding to their
gradients, and computing its overlaps. A chunk should be large enough to hide that. On a CPU it
should be no larger, so that its arrays stay in the cache. On an accelerator larger is never slower.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxcau.interpreters.cuts.program import Form, Step
from jaxcau.interpreters.graph.costs import Work, trips
from jaxcau.interpreters.plan.footprint import Footprint
from jaxcau.interpreters.plan.schedule import PlannedPass
from jaxcau.interpreters.ways.chunks import Rows
from jaxcau.jaxprs import traits
from jaxcau.jaxprs.surroundings import is_for_a_cpu


class Machine(NamedTuple):
    """A rough model of a device. The unit of cost is one operation of a matrix product."""

    per_second: float
    light: float
    """The cost of each unit of `Work` that is not in a product."""
    launch: float
    """The cost of starting one step."""
    near_byte: float
    """The cost of each byte that a step touches whatever the chunk size, such as a weight's."""
    far_byte: float
    """The same, in an array that is larger than the cache."""
    host_byte: float
    """The cost of storing a byte in the host's memory, and of reading it back."""
    cache_bytes: float
    """The bytes that the arrays of one chunk should stay within."""
    multiple: int
    """Its matrix units are full if the rows are a multiple of this."""
    gain: float
    """A plan that is this many times as fast is worth compiling. The model is no more exact."""
    per_chunk: float = 0
    """The cost of going from one chunk to the next."""

    def time_of(self, work: Work) -> float:
        return work.products + self.light * (work.total - work.products)


CPU = Machine(1e11, 1, 2e4, 8, 48, host_byte=16, cache_bytes=16 * 2**20, multiple=1, gain=1.25)

# An H100's published rates: products in TensorFloat-32, its memory, and PCIe 5 in one direction.
_PRODUCTS, _MEMORY, _PCIE = 495e12, 3.35e12, 64e9
# The compiler makes a kernel of about this many steps, and a fused one moves this many bytes for
# each unit of work. `benchmarks/h100.py` checks both. A kernel is taken to start in 3 µs.
_STEPS_PER_KERNEL, _BYTES_PER_LIGHT_WORK = 3, 0.75
ACCELERATOR = Machine(
    per_second=_PRODUCTS,
    light=_BYTES_PER_LIGHT_WORK * _PRODUCTS / _MEMORY,
    launch=3e-6 * _PRODUCTS / _STEPS_PER_KERNEL,
    near_byte=_PRODUCTS / _MEMORY,
    far_byte=_PRODUCTS / _MEMORY,
    host_byte=2 * _PRODUCTS / _PCIE,
    cache_bytes=math.inf,
    multiple=128,
    gain=1.005,
)

# XLA's arrays for a chunk mostly take this much more than the model's.
_CAUTION = 1.25


def machine() -> Machine:
    """The one that the present call is for."""
    return CPU if is_for_a_cpu() else ACCELERATOR


class Pace(NamedTuple):
    """The chunk sizes for one axis."""

    sane: int
    """The smallest that runs at a bearable speed."""
    best: int
    most: int
    """The largest that is no slower. A limit that has room for it gets it."""
    multiple: int = 1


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
    None is more than half of a device's rows.
    """
    if rows.chunk_size:
        return Pace(*[min(rows.chunk_size, rows.local_length)] * 3)
    work = 1 + sum(machine.time_of(pass_.work) for pass_ in passes)
    widest = max(1, *(footprint.chunk(pass_).per_row for pass_ in passes))
    break_even = sum(overhead(pass_, machine) for pass_ in passes) * rows.length / work
    best = max(min(64 * break_even, machine.cache_bytes / _CAUTION / widest), 8 * break_even)
    half = max(rows.local_length // 2, 1)
    sizes = break_even, best, half if machine.cache_bytes == math.inf else best
    sane, best, most = (min(max(math.ceil(size), 1), half) for size in sizes)
    return Pace(sane, best, most, machine.multiple)


def overhead(pass_: PlannedPass, machine: Machine) -> float:
    """What a pass costs for each chunk, however few rows the chunk has."""
    starting = machine.per_chunk + sum(_overhead_of(step, machine) for step in pass_.steps)
    return starting + machine.time_of(pass_.overlap_work)


def _overhead_of(step: Step, machine: Machine) -> float:
    if step.inner:
        inner_steps = (inner for body in step.inner for inner in body.steps)
        return trips(step.node) * sum(_overhead_of(inner, machine) for inner in inner_steps)
    if step.is_helper or step.node.name in traits.VIEWS:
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


def dividing(total: int, most: int, multiple: int = 1) -> int:
    """A chunk size of at most `most` and near it. If it can, it divides `total`.

    One that leaves no remainder halves the code to compile. For example, 1000 rows with at most 300
    in a chunk give 250. But it is a `multiple` first, or of as large a power of two as is near.
    """
    unit = unit_for(most, multiple)
    most, too_small = most // unit * unit, max(most // 2, most - 10_000 * unit)
    return next((size for size in range(most, too_small, -unit) if total % size == 0), most)


def unit_for(size: int, multiple: int) -> int:
    return min(multiple, 1 << max(size.bit_length() - 3, 0))
