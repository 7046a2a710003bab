"""Choosing what a streamed function stores, and the size of its chunks.

Stored values are off the device, so the two choices are apart: the room on the host, and the time
to move a value there, decide what is stored, and the memory limit decides only the chunk size.
"""

import dataclasses
import math

import jax

from jaxcau.interpreters.cuts.cutting import cut
from jaxcau.interpreters.cuts.graph import Graph
from jaxcau.interpreters.cuts.program import Var
from jaxcau.interpreters.plan import report, speed
from jaxcau.interpreters.plan.memory import bytes_per_row
from jaxcau.interpreters.plan.planner import Planner
from jaxcau.interpreters.plan.schedule import Schedule, Sizes
from jaxcau.interpreters.stream.compiling import CompiledPass, CompiledSteps, compile_schedule
from jaxcau.primitives.chunked import Chunking, RowAxes
from jaxcau.primitives.shards import Shards

# What Python and a transfer cost for each chunk, in operations of a matrix product.
_WORK_PER_CALL = 1e7
_BYTES_WITHOUT_A_LIMIT = 2**28
# What it costs to write a byte and read it back, in the same unit. Small files never reach the
# disk.
_PRICE_IN_MEMORY, _PRICE_ON_DISK = 16, 200
_BYTES_IN_THE_PAGE_CACHE = 2**29


@dataclasses.dataclass(frozen=True)
class StreamPlan:
    schedule: Schedule
    sizes: Sizes
    compiled: list[CompiledPass | CompiledSteps]


def plan_stream(
    graph: Graph, in_axes: RowAxes, chunking: Chunking, room: float, spills: bool
) -> StreamPlan:
    """`room` is the bytes that may be stored, in files if it `spills` and otherwise in memory."""
    report.warn_of_unknown_parameters(chunking.name, graph)
    function = cut(graph, in_axes, (None,) * len(graph.outputs), chunking, is_on_device=False)
    schedule = _fastest_schedule(Planner(function.program, chunking.recompute, 1), room, spills)
    inputs = zip(function.program.inputs, in_axes, strict=True)
    sources = {var for var, axis in inputs if axis is not None}
    held = _on_the_device(schedule, sources)
    sizes = Sizes(chunking.chunk_size or 1, function.scales, Shards())

    if chunking.memory_limit is None:
        report.warn_of_whole_arrays(chunking.name, schedule, held)
    left = chunking.memory_limit or math.inf
    left -= _most_at_once(schedule, held)
    if left < 0:
        raise ValueError(
            f"No plan fits memory_limit={chunking.memory_limit}: streamed must hold whole on the "
            f"device {held[0]}, which cannot be cut along the rows. Raise the limit, or apply that "
            "operation to something narrower."
        )
    size = chunking.chunk_size or _first_size(schedule, sizes, chunking.rows, left)
    while True:
        sizes = dataclasses.replace(sizes, chunk_size=size)
        compiled = compile_schedule(schedule, sizes, sources)
        passes = [
            item for item in compiled if isinstance(item, CompiledPass) and chunking.memory_limit
        ]
        needed = max((item.chunk_bytes() for item in passes), default=0)
        if needed <= left:
            return StreamPlan(schedule, sizes, compiled)
        if chunking.chunk_size or size == 1:
            raise ValueError(
                f"No plan fits memory_limit={chunking.memory_limit}. With chunk_size={size}, "
                f"streamed needs {needed + _most_at_once(schedule, held)} bytes on the device, for "
                "two chunks in flight and the totals. Raise the limit."
            )
        size = max(int(0.9 * size * left / needed), 1)


def _fastest_schedule(planner: Planner, room: float, spills: bool) -> Schedule:
    """Of the plans that fit, the one with the least `work + price × bytes stored`.

    If none fits, it is the one that stores the least.
    """
    best, least_cost = None, math.inf
    for storage in planner.by_falling_memory():  # From the least work and the most memory.
        if storage.work >= least_cost:
            break
        if storage.peak <= room:
            schedule = planner.schedule(storage)
            stored = sum(v.value.nbytes for p in schedule.passes for v in p.stored if v.cut)
            reaches_disk = spills and stored > _BYTES_IN_THE_PAGE_CACHE
            cost = storage.work + stored * (_PRICE_ON_DISK if reaches_disk else _PRICE_IN_MEMORY)
            if cost < least_cost:
                best, least_cost = schedule, cost
    return best or planner.schedule(storage)


def _on_the_device(schedule: Schedule, sources: set[Var]) -> list[report.WholeArray]:
    """All that grows with the rows and must be whole there, sources and results included."""
    found = {array.var: array for array in report.whole_arrays(schedule)}
    for step in schedule.program.steps:
        for var, read in zip(step.inputs, step.reads, strict=True):
            if read is None and (var in sources or var.cut):
                found.setdefault(var, report.WholeArray(var, step.node))
        for var in step.outputs:
            if not step.rows and var.value in schedule.program.from_batch:
                found.setdefault(var, report.WholeArray(var, step.node))
    stored = {var for p in schedule.passes for var in p.stored if var not in p.written}
    return sorted(
        (array for array in found.values() if array.var not in stored),
        key=lambda array: -array.var.value.nbytes,
    )


def _most_at_once(schedule: Schedule, held: list[report.WholeArray]) -> int:
    """Taken to be the operands and results of the one operation that has the most."""
    sizes = {array.var: array.var.value.nbytes for array in held}
    touched = ({*step.inputs, *step.outputs} for step in schedule.program.steps)
    return max((sum(sizes.get(var, 0) for var in group) for group in touched), default=0)


def _first_size(schedule: Schedule, sizes: Sizes, rows: int, room: float) -> int:
    """The fastest chunk size of which two should fit. XLA's count may then lower it."""
    is_cpu = jax.default_backend() == "cpu"
    _, best = speed.chunk_sizes(schedule, sizes, rows, is_cpu, _WORK_PER_CALL)
    widths = (bytes_per_row(p) * float(sizes.scales.get(p.rows, 1)) for p in schedule.passes)
    most = min(room, _BYTES_WITHOUT_A_LIMIT) / (2 * max(widths, default=0) + 1)
    return max(min(best, int(most)), 1)
