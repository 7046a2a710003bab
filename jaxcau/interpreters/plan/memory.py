"""A model of the temporary bytes of a plan. XLA's count has the last word: see `limit`.

A plan needs as much as its largest pass, and for each pass

    bytes = whole arrays + stored rows + the largest part of a total + chunk size * bytes per row

`Footprint` adds these up. Arguments and results are not temporary, and are not counted.
"""

import dataclasses
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxcau.interpreters.cuts.costs import VIEWS, is_light
from jaxcau.interpreters.cuts.graph import Graph
from jaxcau.interpreters.cuts.program import Form, Program, Step, Var
from jaxcau.interpreters.plan.condensing import last_whole_reads
from jaxcau.interpreters.plan.schedule import PlannedPass, Schedule, Sizes
from jaxcau.interpreters.plan.stages import Order, Pass


@dataclasses.dataclass(frozen=True)
class Held:
    """An array that exists whole from pass number `first` to pass number `last`, inclusive."""

    var: Var
    first: int
    last: int


def held_whole(program: Program, order: Order) -> Iterator[Held]:
    """The temporary arrays that exist whole whatever the plan, with the passes that they span."""
    last_reads = last_whole_reads(program, order)
    outputs = set(program.outputs)
    num_passes = sum(isinstance(item, Pass) for item in order)
    read_in_passes = {var for step in program.steps if step.rows for var in step.inputs}
    # A total takes memory from the first pass that adds to it.
    started: dict[Step, int] = {}
    passes_done = 0
    for item in order:
        if isinstance(item, Pass):
            once = [var for step in item.goals if step.runs_once for var in step.outputs]
            made = [*item.written, *(var for var in once if var.form is Form.ROWS)]
            last_reads.update(dict.fromkeys(once, num_passes))
            for total, _ in item.terms:
                started.setdefault(total, passes_done)
            first = passes_done
            passes_done += 1
        else:
            made = item.outputs
            first = started.get(item, passes_done)
        for var in dict.fromkeys(made):
            is_shared = var.form is Form.WHOLE and var in read_in_passes
            end = num_passes if is_shared else last_reads.get(var, passes_done)
            if var not in outputs and end > first:
                yield Held(var, first, end - 1)


def fixed_bytes(program: Program, order: Order, devices: int) -> list[float]:
    """For each pass, the bytes on one device that are in use whatever the plan stores."""
    totals = [0.0] * sum(isinstance(item, Pass) for item in order)
    for held in held_whole(program, order):
        size = held.var.value.nbytes / (devices if held.var.form is Form.ROWS else 1)
        for number in range(held.first, held.last + 1):
            totals[number] += size
    return totals


class _Operation(NamedTuple):
    """A step or an equation, as far as its memory goes."""

    inputs: Iterable[Hashable]
    outputs: Mapping[Hashable, float]
    """The bytes of each output."""
    is_fused: bool
    """Whether XLA is expected to fuse it into its readers, so that its outputs need no buffer."""
    scratch: float
    """The bytes that it needs only while it runs."""


def _peak(operations: Sequence[_Operation]) -> float:
    """The most bytes that are alive at once when `operations` run in order.

    A buffer is alive from the operation that makes it to the last that reads it. To read the output
    of a fused operation is to read the buffers that it is computed from:

        buffers(x) = the union of buffers(input) over its inputs   if x's operation is fused
        buffers(x) = {x}                                           otherwise
    """
    buffers: dict[Hashable, frozenset[Hashable]] = {}
    last_read: dict[Hashable, int] = {}
    for number, operation in enumerate(operations):
        read = frozenset().union(*(buffers.get(x, ()) for x in operation.inputs))
        last_read.update(dict.fromkeys(read, number))
        for x in operation.outputs:
            buffers[x] = read if operation.is_fused else frozenset([x])

    # `change[n]` is the bytes alive during operation n, less those during the one before.
    change = [0.0] * (len(operations) + 1)
    for number, operation in enumerate(operations):
        if not operation.is_fused:
            for x, size in operation.outputs.items():
                change[number] += size
                change[last_read.get(x, number) + 1] -= size
        change[number] += operation.scratch
        change[number + 1] -= operation.scratch
    peak = alive = 0.0
    for delta in change:
        alive += delta
        peak = max(peak, alive)
    return peak


def _working_bytes(steps: Sequence[Step], first: Iterable[Var] = ()) -> float:
    """The most bytes alive at once in `steps`, for each row. `first` is alive at the start."""
    readers: dict[Var, list[Step]] = {}
    for step in steps:
        for var in step.inputs:
            readers.setdefault(var, []).append(step)

    def per_row(var: Var) -> float:
        return var.value.nbytes / var.cut.rows if var.cut else 0

    def is_fused(step: Step) -> bool:
        users = [user for var in step.outputs for user in readers.get(var, ())]
        is_cheap = step.node.name in VIEWS or (len(users) == 1 and is_light(step.node))
        return is_cheap and all(is_light(user.node) for user in users)

    operations = [
        _Operation(
            inputs=step.inputs,
            outputs={var: per_row(var) for var in step.outputs},
            is_fused=is_fused(step),
            scratch=max(
                (_working_bytes(body.steps) for body in step.inner), default=_hidden_bytes(step)
            ),
        )
        for step in steps
    ]
    start = _Operation((), {var: per_row(var) for var in first}, is_fused=False, scratch=0)
    return _peak([start, *operations])


def _hidden_bytes(step: Step) -> float:
    """The bytes for each row inside a `rowwise` equation, judged from its trace on a few rows."""
    sample = step.node.sample
    if not sample:
        return 0
    return 2 * least_whole_bytes(sample) / step.node.params["function"].sample_rows


def bytes_per_row(pass_: PlannedPass) -> float:
    """The most bytes that a pass holds at once, for each row of its chunk."""
    sliced = sum(var.value.nbytes / cut.rows for var, cut in pass_.sliced if var.form is Form.WHOLE)
    read_back = [*pass_.recalled, *(var for var, _ in pass_.sliced if var.form is Form.ROWS)]
    return sliced + _working_bytes(pass_.steps, read_back)


def part_bytes(pass_: PlannedPass) -> int:
    """The largest part of a total, such as one chunk's gradient of the largest weight."""
    parts = (var for _, term in pass_.terms for var in term)
    # A step that folds into its total updates it directly, and makes no separate part.
    separate = (var for var in parts if not (var.producer and var.producer.folds_into))
    return max((var.value.nbytes for var in separate), default=0)


class Footprint:
    """The bytes of a schedule, as a function of the chunk size."""

    def __init__(self, schedule: Schedule, devices: int) -> None:
        self._inner = [Footprint(body, devices) for body in schedule.inner.values()]
        # For each pass: its rows, its bytes whatever the chunk size, and its bytes for each row.
        self._passes: list[tuple[int, float, float]] = []
        # The bytes of the stored values. One that overwrites a freed buffer takes no more room
        # during its pass, so it is counted when the pass ends.
        alive = 0.0
        fixed = fixed_bytes(schedule.program, schedule.items, devices)
        for pass_, held in zip(schedule.passes, fixed, strict=True):
            taken_over = {new for new, _ in pass_.reused_buffers()}
            alive += _stored_bytes(set(pass_.stored) - taken_over, devices)
            self._passes.append(
                (pass_.rows, held + alive + part_bytes(pass_), bytes_per_row(pass_))
            )
            alive += _stored_bytes(taken_over, devices) - _stored_bytes(pass_.freed, devices)

    def at(self, sizes: Sizes) -> float:
        """The bytes on one device, with chunks of these `sizes`."""
        by_pass = [fixed + sizes.chunk(rows) * per_row for rows, fixed, per_row in self._passes]
        return max(by_pass, default=0) + max((inner.at(sizes) for inner in self._inner), default=0)


def _stored_bytes(variables: Iterable[Var], devices: int) -> float:
    """The bytes of these stored values on one device, but for those that `held_whole` counts."""
    rows = (var for var in variables if var.cut and not (var.producer and var.producer.runs_once))
    return sum(var.value.nbytes for var in rows) / devices


def least_whole_bytes(graph: Graph) -> float:
    """Roughly the least that XLA could need to run `graph` without chunks."""
    heavy = {x for node in graph.nodes if not is_light(node) for x in (*node.inputs, *node.outputs)}
    results = set(graph.outputs)
    operations = [
        _Operation(
            inputs=node.inputs,
            outputs={value: 0 if value in results else value.nbytes for value in node.outputs},
            is_fused=heavy.isdisjoint(node.outputs),
            scratch=max(map(least_whole_bytes, node.bodies), default=0),
        )
        for node in graph.nodes
    ]
    return _peak(operations) / 2
