"""Telling the user about a plan: in `explain`, in a warning, and when no plan fits."""

import collections
import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax

from jaxcau.interpreters.cuts.costs import VIEWS, trips, work_of, work_of_step
from jaxcau.interpreters.cuts.graph import Graph, Node
from jaxcau.interpreters.cuts.program import Form, Program, Step, Total, Var, dependencies
from jaxcau.interpreters.cuts.ways import SUMMED
from jaxcau.interpreters.plan.condensing import NARROW, widest_inside
from jaxcau.interpreters.plan.memory import bytes_per_row, held_whole
from jaxcau.interpreters.plan.planner import Plan
from jaxcau.interpreters.plan.schedule import PlannedPass, Schedule, Sizes
from jaxcau.jaxprs import known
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
        return f"{_show_type(self.var)} ({size}), for {self.node.title} at {line}"


def show_bytes(count: float) -> str:
    for unit, name in (2**30, "GiB"), (2**20, "MiB"):
        if count >= unit:
            return f"{count / unit:,.1f} {name}"
    return f"{round(count):,} bytes"


def _show_type(var: Var, per_row: bool = False) -> str:
    """Such as `float32[1000, 32]`, or with `per_row` the type of one row: `float32[32]`."""
    shape, cut = list(var.value.shape), var.cut
    if per_row and cut:
        length = cut.outer * cut.inner
        shape[cut.axis : cut.axis + 1] = [length] if length > 1 else []
    return f"{var.value.aval.dtype}{shape}"


def whole_arrays(schedule: Schedule) -> list[WholeArray]:
    """The arrays that grow with the batch and that no plan can avoid, the largest first.

    Arguments and results are not temporary, and are left out.
    """
    program = schedule.program
    found: dict[Var, Node] = {}

    # Rows that are stored because their step may not run twice.
    for pass_ in schedule.passes:
        for var in pass_.stored:
            if var.cut and var.producer and var.producer.runs_once:
                found[var] = var.producer.node

    # Rows that are computed in chunks, but read in another way.
    readers = collections.defaultdict(list)
    for step in program.steps:
        for var in dependencies(step):
            readers[var].append(step)
        for var in step.stored_inputs():
            found.setdefault(var, step.node)

    # Results of steps outside the passes. A view takes memory only if a pass reads it.
    for step in program.steps:
        if step.rows:
            continue
        its_readers = (reader for var in step.outputs for reader in readers[var])
        if step.node.name in VIEWS and not any(reader.rows for reader in its_readers):
            continue
        sizes = [var.value.nbytes for var in step.inputs if var.value in program.from_batch]
        smallest_input = min(sizes, default=_LARGE**2)
        for var in step.outputs:
            grows = var.value in program.from_batch or var.value.nbytes >= smallest_input
            if grows or any(_takes_its_rows_from(reader, var) for reader in readers[var]):
                found[var] = step.node

    outputs = set(program.outputs)
    arrays = [WholeArray(var, node) for var, node in found.items() if var not in outputs]
    arrays += [array for body in schedule.inner.values() for array in whole_arrays(body)]
    return _largest_first(arrays)


def _largest_first(arrays: Iterable[WholeArray]) -> list[WholeArray]:
    return sorted(arrays, key=lambda array: -array.var.value.nbytes)


def _takes_its_rows_from(step: Step, var: Var) -> bool:
    """Whether the rows that `step` gives are a part of the whole array, as in `tile(w, n)[:N]`."""
    sizes = [result.value.size for result in step.outputs if result.cut]
    return bool(sizes) and not any(step.reads) and var.value.size >= max(sizes)


def _as_long_as_the_batch(schedule: Schedule) -> Iterator[WholeArray]:
    """More arrays for `explain`, which cause no warning.

    A total is added up in a buffer of its own, even if it is a result. The table of a scatter, and
    the zeros that control flow gives as a gradient, get no cut, so only their length shows them.
    """
    program, lengths = schedule.program, {pass_.rows for pass_ in schedule.passes}
    for step in (step for step in program.steps if not step.rows):
        for var in step.outputs:
            is_long = not lengths.isdisjoint(var.value.shape)
            if isinstance(step, Total):
                is_table = step.node.name.startswith("scatter")
                is_listed = var.value in program.from_batch or (is_table and is_long)
            else:
                is_new = var.value.size > sum(source.value.size for source in step.inputs)
                is_temporary = var not in program.outputs
                is_listed = bool(step.node.bodies) and is_long and is_new and is_temporary
            if is_listed:
                yield WholeArray(var, step.node)


def _copied_results(schedule: Schedule) -> Iterator[WholeArray]:
    """Results that XLA holds twice, for `explain`.

    Rows that are merged with another axis are written apart from it, and reshaped at the end. If
    an inner axis has length one, XLA gives that reshape another layout, and so a copy.
    """
    for var in schedule.program.outputs:
        is_merged = var.cut and var.cut.outer * var.cut.inner > 1
        if is_merged and var.producer and 1 in var.value.shape[1:]:
            yield WholeArray(var, var.producer.node)


def widest_value(program: Program) -> int:
    """The bytes of the largest value that grows with the batch, at any depth of `program`."""
    inner = (widest_value(body) for step in program.steps for body in (*step.programs, *step.inner))
    hidden = map(widest_inside, program.steps)
    return max([0, *(value.nbytes for value in program.from_batch), *inner, *hidden])


def warn_of_whole_arrays(name: str, schedule: Schedule, arrays: Iterable[WholeArray]) -> None:
    """Warn of those `arrays` that are large enough to spoil the saving from chunks."""
    least = max(SMALL, min(widest_value(schedule.program) // NARROW + 1, _LARGE))
    if large := [array for array in arrays if array.var.value.nbytes >= least]:
        listed = _some(map(str, large), "\n  ")
        warnings.warn(
            f"{name} must hold these for the whole batch, because the operation cannot be cut "
            f"along it, or its result meets something that was selected from its rows:\n"
            f"  {listed}\nThe result is exact, but its memory grows with the batch. Apply the "
            "operation to something narrower, or outside. For a foreign primitive, see "
            "jaxcau.extend.register_cuts.",
            WholeBatchWarning,
            stacklevel=2,
        )


def warn_of_unknown_parameters(name: str, graph: Graph) -> None:
    for node in graph.all_nodes():
        if unknown := known.unknown_parameters(node.eqn):
            warnings.warn(
                f"{name} runs {node.title} at {node.user_line()} on whole arrays, because it does "
                f"not know the parameter {_some(unknown)} of JAX {jax.__version__}. The result is "
                "exact. Upgrade jaxcau to have it cut.",
                WholeBatchWarning,
                stacklevel=2,
            )


def _some(items: Iterable[str], separator: str = ", ") -> str:
    """Join the first few items, and count the rest: `a, b, c, d, and 2 more`."""
    texts = list(items)
    if len(texts) > _MOST_LISTED:
        texts = [*texts[:_MOST_LISTED], f"and {len(texts) - _MOST_LISTED} more"]
    return separator.join(texts)


def largest_obstacles(plan: Plan) -> list[str]:
    """A line for each of the few things that take the most memory in `plan`."""
    schedule, sizes = plan.schedule, plan.sizes
    bytes_of = {f"held whole: {array}": array.var.value.nbytes for array in whole_arrays(schedule)}

    def note(reason: str, var: Var, node: Node) -> None:
        bytes_of[f"{reason}: {WholeArray(var, node)}"] = var.value.nbytes

    for held in held_whole(schedule.program, schedule.items):
        if held.var.value not in schedule.program.from_batch and held.var.producer:
            note("kept between passes", held.var, held.var.producer.node)
    for pass_ in schedule.passes:
        for var in (var for step in pass_.steps for var in step.outputs):
            if not var.producer:
                continue
            node = var.producer.node
            if var.form is Form.PART and node.name not in (*VIEWS, "transpose"):
                note("each chunk's part of a total", var, node)
            elif var in pass_.stored and var.cut:
                note("stored (recompute=True would not)", var, node)
    if passes := schedule.passes:
        size = max(bytes_per_row(pass_) * sizes.chunk(pass_.rows) for pass_ in passes)
        bytes_of[f"the arrays of one chunk: about {show_bytes(size)}"] = round(size)
    return sorted(bytes_of, key=lambda text: -bytes_of[text])[:_MOST_LISTED]


def describe(graph: Graph, plan: Plan | None, chunking: Chunking) -> str:
    """The text that `jaxcau.explain` gives for one chunked call. Without a plan it runs whole."""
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
        f"{count} {'pass' if count == 1 else 'passes'}, {work:.1f} times the work of one, "
        f"in about {show_bytes(plan.modelled_bytes)}",
        *_describe_passes(plan.schedule, plan.sizes, noun),
    ]
    finders = _as_long_as_the_batch, _copied_results, whole_arrays
    arrays = [array for find in finders for array in find(plan.schedule)]
    held = _largest_first({array.var: array for array in arrays}.values())
    lines += [f"holds whole {array}" for array in held[:_MOST_LISTED]]
    if rest := held[_MOST_LISTED:]:
        size = show_bytes(sum(array.var.value.nbytes for array in rest))
        lines.append(f"holds whole {len(rest)} more that are no larger ({size} in all, at most)")
    return "\n  ".join(lines)


def _work(schedule: Schedule) -> float:
    """The work of all the steps of a schedule, counting a step again in each pass that runs it."""

    def of_step(step: Step) -> float:
        inner = sum(_work(schedule.inner[body]) for body in step.programs)
        return trips(step.node) * inner if step.programs else work_of_step(step).total

    groups = (item.steps if isinstance(item, PlannedPass) else [item] for item in schedule.items)
    return sum(of_step(step) for steps in groups for step in steps)


def _describe_passes(schedule: Schedule, sizes: Sizes, noun: str) -> Iterator[str]:
    """The lines for each pass, with those inside control flow indented."""
    passes = schedule.passes
    numbers = {total: n for n, pass_ in enumerate(passes, 1) for total, _ in pass_.terms}
    for item in schedule.items:
        if isinstance(item, PlannedPass):
            yield f"pass {passes.index(item) + 1}: {_goals(item, schedule.program, sizes, noun)}"
            if awaited := _awaited(item, numbers):
                yield f"  waits for {_some(dict.fromkeys(awaited))}"
        elif item.programs:
            yield f"on the whole batch: {item.node.title} at {item.node.user_line()}"
            for body in item.programs:
                lines = _describe_passes(schedule.inner[body], sizes, noun)
                yield from (f"  {line}" for line in lines)


def _goals(pass_: PlannedPass, program: Program, sizes: Sizes, noun: str) -> str:
    """What a pass is for, such as `pools sum; stores nothing`."""
    goals = []
    totals = dict.fromkeys(total for total, _ in pass_.terms)
    if counts := collections.Counter(map(_total_name, totals)):
        pooled = (f"{count} × {name}" if count > 1 else name for name, count in counts.items())
        goals.append(f"pools {_some(pooled)}")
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
    return "sum" if total.combined is SUMMED else total.node.title.removeprefix("reduce_")


def _awaited(pass_: PlannedPass, numbers: dict[Total, int]) -> list[str]:
    """The latest totals, and the whole arrays, that the pass cannot start without.

    They are found by going back from its inputs, through the steps on whole arrays. `numbers` gives
    the pass that completes each total.
    """
    totals: list[Total] = []
    rows: list[str] = []
    seen: set[Var] = set()
    inputs = [*pass_.shared, *(var for var, _ in pass_.sliced)]
    # Each variable comes with the node that reads it, or None if the pass itself does.
    stack: list[tuple[Var, Node | None]] = [(var, None) for var in inputs]
    while stack:
        var, reader = stack.pop()
        if var in seen or not (step := var.producer):
            continue
        seen.add(var)
        if isinstance(step, Total):
            totals.append(step)
        elif step.rows:
            node = reader or next((s for s in pass_.steps if var in s.inputs), step).node
            rows.append(f"all the rows of {node.title}'s operand at {node.user_line()}")
        else:
            stack += [(source, step.node) for source in step.inputs]
    last = max((numbers[total] for total in totals), default=0)
    nodes = [_first_node(total) for total in reversed(totals) if numbers[total] == last]
    return [*(f"{node.title} at {node.user_line()}" for node in nodes), *rows]


def _first_node(total: Total) -> Node:
    """The operation that makes the parts, and not one that rearranges them."""
    step = total.terms[0][0].producer
    while step and step.inputs and step.inputs[0].form is Form.PART:
        step = step.inputs[0].producer
    return step.node if step else total.node
