"""Telling the user about a plan: in `explain`, in a warning, and when no plan fits."""

import collections
import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jaxcau.interpreters.cuts.costs import VIEWS, trips, work_of, work_of_step
from jaxcau.interpreters.cuts.graph import Graph, Node
from jaxcau.interpreters.cuts.program import Form, Program, Step, Total, Var, dependencies
from jaxcau.interpreters.cuts.ways import SUMMED
from jaxcau.interpreters.plan.condensing import NARROW, widest_inside
from jaxcau.interpreters.plan.memory import bytes_per_row, held_whole
from jaxcau.interpreters.plan.planner import Plan
from jaxcau.interpreters.plan.schedule import PlannedPass, Schedule, Sizes
from jaxcau.primitives.chunked import Chunking

# Below the first size nothing is worth a warning. Above the second, even what is narrow is.
SMALL, _LARGE = 2**16, 2**28
_MOST_LISTED = 4


class WholeBatchWarning(UserWarning):
    """Something large could not be cut into chunks. The result is still exact."""


class WholeArray(NamedTuple):
    """A temporary array that grows with the batch, and the operation that needs or makes it so."""

    var: Var
    node: Node

    def __str__(self) -> str:
        size, line = show_bytes(self.var.value.nbytes), self.node.user_line()
        return f"{_show_type(self.var)} ({size}), for {self.node.name} at {line}"


def show_bytes(count: float) -> str:
    for unit, name in (2**30, "GiB"), (2**20, "MiB"):
        if count >= unit:
            return f"{count / unit:,.1f} {name}"
    return f"{round(count):,} bytes"


def _show_type(var: Var, per_row: bool = False) -> str:
    shape, cut = list(var.value.shape), var.cut
    if per_row and cut:
        shape[cut.axis : cut.axis + 1] = [n for n in [cut.outer * cut.inner] if n > 1]
    return f"{var.value.aval.dtype}{shape}"


def whole_arrays(schedule: Schedule) -> list[WholeArray]:
    """The largest first. Arguments and results are not temporary, and are left out."""
    program, stored = schedule.program, (var for pass_ in schedule.passes for var in pass_.stored)
    found = {v: v.producer.node for v in stored if v.cut and v.producer and v.producer.runs_once}
    readers = collections.defaultdict(list)
    for step in program.steps:
        for var in dependencies(step):
            readers[var].append(step)
        found.update({var: step.node for var in step.stored_inputs() if var not in found})
    for step in program.steps:
        is_view = step.node.name in VIEWS and not any(
            r.rows for v in step.outputs for r in readers[v]
        )
        if not (step.rows or is_view):
            sizes = [var.value.nbytes for var in step.inputs if var.value in program.from_batch]
            for var in step.outputs:
                if var.value in program.from_batch or var.value.nbytes >= min(
                    sizes, default=_LARGE**2
                ):
                    found[var] = step.node
    outputs = set(program.outputs)
    arrays = [WholeArray(*pair) for pair in found.items() if pair[0] not in outputs]
    arrays += [array for body in schedule.inner.values() for array in whole_arrays(body)]
    return sorted(arrays, key=lambda array: -array.var.value.nbytes)


def widest_value(program: Program) -> int:
    inner = (widest_value(body) for step in program.steps for body in (*step.programs, *step.inner))
    hidden = map(widest_inside, program.steps)
    return max([0, *(value.nbytes for value in program.from_batch), *inner, *hidden])


def warn_of_whole_arrays(name: str, schedule: Schedule, arrays: Iterable[WholeArray]) -> None:
    least = max(SMALL, min(widest_value(schedule.program) // NARROW + 1, _LARGE))
    if large := [array for array in arrays if array.var.value.nbytes >= least]:
        warnings.warn(
            f"{name} must hold these for the whole batch, because the operation cannot be cut "
            f"along it:\n  {_some(map(str, large), chr(10) + '  ')}\nThe result is exact, but its "
            "memory grows with the batch. Apply the operation to something narrower, or "
            "outside. For a foreign primitive, see jaxcau.extend.register_cuts.",
            WholeBatchWarning,
            stacklevel=2,
        )


def _some(items: Iterable[str], separator: str = ", ") -> str:
    texts = list(items)
    rest = [f"and {len(texts) - _MOST_LISTED} more"] * (len(texts) > _MOST_LISTED)
    return separator.join([*texts[:_MOST_LISTED], *rest])


def largest_obstacles(plan: Plan) -> list[str]:
    """What takes the most memory in `plan`."""
    schedule, sizes = plan.schedule, plan.sizes
    found = {str(array): array.var.value.nbytes for array in whole_arrays(schedule)}
    found = {f"held whole: {text}": size for text, size in found.items()}
    for held in held_whole(schedule.program, schedule.items):
        if held.var.value not in schedule.program.from_batch and held.var.producer:
            found[f"kept between passes: {WholeArray(held.var, held.var.producer.node)}"] = (
                held.var.value.nbytes
            )
    for pass_ in schedule.passes:
        for var in (var for step in pass_.steps for var in step.outputs if var.producer):
            node = var.producer.node  # type: ignore[union-attr]
            if var.form is Form.PART and node.name not in (*VIEWS, "transpose"):
                found[f"each chunk's part of a total: {WholeArray(var, node)}"] = var.value.nbytes
            elif var in pass_.stored and var.cut:
                found[f"stored (recompute=True would not): {WholeArray(var, node)}"] = (
                    var.value.nbytes
                )
    if passes := schedule.passes:
        size = max(bytes_per_row(pass_) * sizes.chunk(pass_.rows) for pass_ in passes)
        found[f"the arrays of one chunk: about {show_bytes(size)}"] = round(size)
    return sorted(found, key=lambda text: -found[text])[:_MOST_LISTED]


def describe(graph: Graph, plan: Plan | None, chunking: Chunking) -> str:
    noun = "row" if chunking.name in ("chunked", "streamed") else "example"
    heading = f"{chunking.name}: {chunking.rows} {noun}s"
    if chunking.shards.names:
        heading += f" on {chunking.shards.count} devices"
    if plan is None:
        return f"{heading} at once"
    count = len(plan.schedule.passes)
    work = _work(plan.schedule) / max(sum(work_of(node).total for node in graph.nodes), 1)
    lines = [
        f"{heading} in chunks of {plan.sizes.chunk_size}",
        f"{count} pass{'es' * (count != 1)}, {work:.1f} times the work of one, "
        f"in about {show_bytes(plan.modelled_bytes)}",
        *_describe_passes(plan.schedule, plan.sizes, noun),
    ]
    held = whole_arrays(plan.schedule)
    lines += [f"holds whole {array}" for array in held[:_MOST_LISTED]]
    if rest := held[_MOST_LISTED:]:
        size = show_bytes(sum(array.var.value.nbytes for array in rest))
        lines.append(f"holds whole {len(rest)} more that are no larger ({size} in all, at most)")
    return "\n  ".join(lines)


def _work(schedule: Schedule) -> float:
    def of_step(step: Step) -> float:
        inner = sum(_work(schedule.inner[body]) for body in step.programs)
        return trips(step.node) * inner if step.programs else work_of_step(step).total

    groups = (item.steps if isinstance(item, PlannedPass) else [item] for item in schedule.items)
    return sum(of_step(step) for steps in groups for step in steps)


def _describe_passes(schedule: Schedule, sizes: Sizes, noun: str) -> Iterator[str]:
    passes = schedule.passes
    numbers = {total: n for n, pass_ in enumerate(passes, 1) for total, _ in pass_.terms}
    for item in schedule.items:
        if isinstance(item, PlannedPass):
            yield f"pass {passes.index(item) + 1}: {_goals(item, schedule.program, sizes, noun)}"
            if awaited := _awaited(item, numbers):
                yield f"  waits for {_some(dict.fromkeys(awaited))}"
        elif item.programs:
            yield f"on the whole batch: {item.node.name} at {item.node.user_line()}"
            for body in item.programs:
                lines = _describe_passes(schedule.inner[body], sizes, noun)
                yield from (f"  {line}" for line in lines)


def _goals(pass_: PlannedPass, program: Program, sizes: Sizes, noun: str) -> str:
    names = collections.Counter(
        _total_name(total) for total in dict.fromkeys(t for t, _ in pass_.terms)
    )
    goals = [f"pools {_some(f'{n} × ' * (n > 1) + name for name, n in names.items())}"] * bool(
        names
    )
    if returned := [var for var in pass_.written if var in program.outputs]:
        goals.append(f"returns {_some(_show_type(var, per_row=True) for var in returned)}")
    stored = [var for var in (*pass_.written, *pass_.stored) if var not in returned]
    if rows := [var for var in stored if var.cut]:
        size = show_bytes(sum(var.value.nbytes for var in rows))
        types = _some(_show_type(var, per_row=True) for var in rows)
        goals.append(f"stores {types} for each {noun} ({size})")
    if notes := [var for var in stored if not var.cut]:
        size = show_bytes(sizes.num_chunks(pass_.rows) * sum(var.value.nbytes for var in notes))
        goals.append(f"stores {_some(map(_show_type, notes))} for each chunk ({size})")
    return "; ".join(goals if stored else [*goals, "stores nothing"])


def _total_name(total: Total) -> str:
    if reduction := total.node.params.get("reduction"):
        return type(reduction).__name__.lower()
    return "sum" if total.combined is SUMMED else total.node.name.removeprefix("reduce_")


def _awaited(pass_: PlannedPass, numbers: dict[Total, int]) -> list[str]:
    """The latest totals, and the whole arrays, that the pass cannot start without."""
    totals: list[Total] = []
    rows: list[str] = []
    seen: set[Var] = set()
    stack = [(var, None) for var in (*pass_.shared, *(var for var, _ in pass_.sliced))]
    while stack:
        var, reader = stack.pop()
        if var in seen or not (step := var.producer):
            continue
        seen.add(var)
        if isinstance(step, Total):
            totals.append(step)
        elif step.rows:
            node = reader or next((s for s in pass_.steps if var in s.inputs), step).node
            rows.append(f"all the rows of {node.name}'s operand at {node.user_line()}")
        else:
            stack += [(source, step.node) for source in step.inputs]  # type: ignore[misc]
    last = max(map(numbers.__getitem__, totals), default=0)
    nodes = [_first_node(total) for total in reversed(totals) if numbers[total] == last]
    return [*(f"{node.name} at {node.user_line()}" for node in nodes), *rows]


def _first_node(total: Total) -> Node:
    """The operation that makes the parts, and not one that rearranges them."""
    step = total.terms[0][0].producer
    while step and step.inputs and step.inputs[0].form is Form.PART:
        step = step.inputs[0].producer
    return step.node if step else total.node
