"""A model of the temporary bytes of a plan. XLA's own count has the last word: see `limit`."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from jaxcau.interpreters.cuts.costs import VIEWS, is_light
from jaxcau.interpreters.cuts.graph import Graph
from jaxcau.interpreters.cuts.program import Form, Program, Step, Total, Var
from jaxcau.interpreters.plan.condensing import last_whole_reads
from jaxcau.interpreters.plan.schedule import PlannedPass, Schedule, Sizes
from jaxcau.interpreters.plan.stages import Order, Pass


@dataclasses.dataclass(frozen=True)
class Held:
    """An array that exists whole, or for every chunk, from one pass to another."""

    var: Var
    first: int
    last: int


def held_whole(program: Program, order: Order) -> Iterator[Held]:
    """The temporary arrays that exist whole whatever the plan, with the passes that they span."""
    last_reads, outputs, count = last_whole_reads(program, order), set(program.outputs), 0
    end = sum(isinstance(item, Pass) for item in order)
    in_passes = {var for step in program.steps if step.rows for var in step.inputs}
    started: dict[Total, int] = {}
    for item in order:
        first = count
        if isinstance(item, Pass):
            once = [var for step in item.goals if step.runs_once for var in step.outputs]
            made = [*item.written, *(var for var in once if var.form is Form.ROWS)]
            last_reads.update(dict.fromkeys(once, end))
            started = {total: count for total, _ in item.terms} | started
            count += 1
        else:
            made, first = item.outputs, started.get(item, count)  # type: ignore[call-overload]
        for var in dict.fromkeys(made):
            is_shared = var.form is Form.WHOLE and var in in_passes
            last = end if is_shared else last_reads.get(var, count)
            if var not in outputs and last > first:
                yield Held(var, first, last - 1)


def fixed_bytes(program: Program, order: Order, devices: int) -> list[float]:
    """For each pass, the bytes on one device that are in use whatever the plan stores."""
    totals = [0.0] * sum(isinstance(item, Pass) for item in order)
    for held in held_whole(program, order):
        size = held.var.value.nbytes / (devices if held.var.form is Form.ROWS else 1)
        for number in range(held.first, held.last + 1):
            totals[number] += size
    return totals


def _peak(operations: Sequence[tuple[Iterable[object], dict[object, float], bool, float]]) -> float:
    """The most bytes alive at once. An operation is `(inputs, outputs with their bytes, whether it
    is fused into its readers, scratch bytes)`. What a fused operation reads lives on in its
    place."""
    sources: dict[object, frozenset[object]] = {}
    last_read: dict[object, int] = {}
    for number, (inputs, outputs, is_fused, _) in enumerate(operations):
        read = frozenset().union(*(sources.get(x, ()) for x in inputs))
        last_read.update(dict.fromkeys(read, number))
        sources.update({x: read if is_fused else frozenset([x]) for x in outputs})
    change = [0.0] * (len(operations) + 1)
    for number, (_, outputs, is_fused, scratch) in enumerate(operations):
        for x, size in {**({} if is_fused else outputs), None: scratch}.items():
            change[number] += size
            change[last_read.get(x, number) + 1] -= size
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
        (
            step.inputs,
            {var: per_row(var) for var in step.outputs},
            is_fused(step),
            max((_working_bytes(body.steps) for body in step.inner), default=_hidden_bytes(step)),
        )
        for step in steps
    ]
    return _peak([((), {var: per_row(var) for var in first}, False, 0), *operations])  # type: ignore[list-item]


def _hidden_bytes(step: Step) -> float:
    sample = step.node.sample
    return 2 * least_whole_bytes(sample) / step.node.params["function"].sample_rows if sample else 0


def bytes_per_row(pass_: PlannedPass) -> float:
    """What a pass holds for each row of its chunk."""
    sliced = sum(var.value.nbytes / cut.rows for var, cut in pass_.sliced if var.form is Form.WHOLE)
    read_back = [*pass_.recalled, *(var for var, _ in pass_.sliced if var.form is Form.ROWS)]
    return sliced + _working_bytes(pass_.steps, read_back)


def part_bytes(pass_: PlannedPass) -> int:
    """The largest part of a total, such as one chunk's gradient of the largest weight."""
    parts = (var for _, term in pass_.terms for var in term)
    return max(
        (v.value.nbytes for v in parts if not (v.producer and v.producer.folds_into)), default=0
    )


class Footprint:
    """The bytes of a schedule, as a function of the chunk size."""

    def __init__(self, schedule: Schedule, devices: int) -> None:
        self._inner = [Footprint(body, devices) for body in schedule.inner.values()]
        self._passes: list[tuple[int, float, float]] = []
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
        by_pass = [fixed + sizes.chunk(rows) * per_row for rows, fixed, per_row in self._passes]
        return max(by_pass, default=0) + max((inner.at(sizes) for inner in self._inner), default=0)


def _stored_bytes(variables: Iterable[Var], devices: int) -> float:
    rows = (var for var in variables if var.cut and not (var.producer and var.producer.runs_once))
    return sum(var.value.nbytes for var in rows) / devices


def least_whole_bytes(graph: Graph) -> float:
    """Roughly the least that XLA could need to run `graph` without chunks."""
    heavy = {x for node in graph.nodes if not is_light(node) for x in (*node.inputs, *node.outputs)}
    free = set(graph.outputs)
    operations = [
        (
            node.inputs,
            {value: 0 if value in free else value.nbytes for value in node.outputs},
            heavy.isdisjoint(node.outputs),
            max(map(least_whole_bytes, node.bodies), default=0),
        )
        for node in graph.nodes
    ]
    return _peak(operations) / 2  # type: ignore[arg-type]
