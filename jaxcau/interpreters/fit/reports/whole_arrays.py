"""The arrays that a plan holds whole though they grow with the batch, and the warnings."""

import collections
import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax

from jaxcau.interpreters.cuts.program import Program, Step, Total, Var, dependencies
from jaxcau.interpreters.fit.reports.wording import show_bytes, some
from jaxcau.interpreters.graph.costs import NARROW
from jaxcau.interpreters.graph.nodes import Graph, Node
from jaxcau.interpreters.plan.condensing import widest_inside
from jaxcau.interpreters.plan.plans import Plan
from jaxcau.interpreters.plan.schedule import Schedule
from jaxcau.interpreters.ways.families.foreign import EQUINOX_REDUCTIONS
from jaxcau.jaxprs import known, traits

# Below the first size nothing is worth a warning. Above the second, even what is narrow is.
SMALL, _LARGE = 2**16, 2**28


class WholeBatchWarning(UserWarning):
    """Something large could not be cut into chunks. The result is still exact."""


class WholeArray(NamedTuple):
    """A temporary array that grows with the batch, and the operation that needs or makes it so."""

    var: Var
    node: Node

    def __str__(self) -> str:
        size, line = show_bytes(self.var.value.nbytes), self.node.user_line()
        return f"{self.var.value} ({size}), for {self.node.title} at {line}"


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
        if step.node.name in traits.VIEWS and not any(reader.rows for reader in its_readers):
            continue
        sizes = [var.value.nbytes for var in step.inputs if var.value in program.from_batch]
        smallest_input = min(sizes, default=_LARGE**2)
        for var in step.outputs:
            grows = var.value in program.from_batch or var.value.nbytes >= smallest_input
            if grows or any(_takes_its_rows_from(reader, var) for reader in readers[var]):
                found[var] = step.node

    outputs = set(program.outputs)
    return largest_first(WholeArray(var, node) for var, node in found.items() if var not in outputs)


def in_plan(plan: Plan) -> list[WholeArray]:
    """The same for a plan, with the bodies of its control flow."""
    inner = (array for body in plan.bodies.values() for array in in_plan(body))
    return largest_first([*whole_arrays(plan.schedule), *inner])


def worth_listing(plan: Plan) -> list[WholeArray]:
    """For `explain`: those, and a few kinds that cause no warning."""
    schedule = plan.schedule
    arrays = [
        *_as_long_as_the_batch(schedule),
        *_copied_results(schedule),
        *_results_of_a_step(plan),
        *whole_arrays(schedule),
        *(array for body in plan.bodies.values() for array in worth_listing(body)),
    ]
    return largest_first({array.var: array for array in arrays}.values())


def _as_long_as_the_batch(schedule: Schedule) -> Iterator[WholeArray]:
    """Totals and tables with an entry for each row.

    A total is added up in a buffer of its own, even if it is a result. The table of a scatter, and
    the zeros that control flow gives as a gradient, get no cut, so only their length shows them.
    """
    program, lengths = schedule.program, {pass_.rows.length for pass_ in schedule.passes}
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
    """Results that XLA holds twice.

    Rows that are merged with another axis are written apart from it, and reshaped at the end. If
    an inner axis has length one, XLA gives that reshape another layout, and so a copy.
    """
    for var in schedule.program.outputs:
        is_merged = var.cut and var.cut.outer * var.cut.inner > 1
        if is_merged and var.producer and 1 in var.value.shape[1:]:
            yield WholeArray(var, var.producer.node)


def _results_of_a_step(plan: Plan) -> Iterator[WholeArray]:
    """A step of a loop makes its rows in a buffer of its own, even if they go on to a result."""
    results = set(plan.schedule.program.outputs)
    for step in plan.schedule.whole_steps:
        if step.node.name in ("scan", "while") and not results.isdisjoint(step.outputs):
            for body in filter(plan.bodies.get, step.bodies):
                program = plan.bodies[body].schedule.program
                made = (x for x in program.outputs if x.producer and x.value in program.from_batch)
                yield from (WholeArray(var, step.node) for var in made)


def on_the_device(schedule: Schedule, sources: set[Var], loops: list[Step]) -> list[WholeArray]:
    """For `streamed`: all that grows with the rows and must be whole there, sources too."""
    nodes = {step.node for step in loops}
    found = {array.var: array for array in whole_arrays(schedule) if array.node not in nodes}
    for step in (step for step in schedule.program.steps if step not in loops):
        for var, read in zip(step.inputs, step.reads, strict=True):
            if read is None and (var in sources or var.cut):
                found.setdefault(var, WholeArray(var, step.node))
        for var in step.outputs:
            if not step.rows and var.value in schedule.program.from_batch:
                found.setdefault(var, WholeArray(var, step.node))
    stored = {var for p in schedule.passes for var in p.stored if var not in p.written}
    return largest_first(array for array in found.values() if array.var not in stored)


def largest_first(arrays: Iterable[WholeArray]) -> list[WholeArray]:
    return sorted(arrays, key=lambda array: -array.var.value.nbytes)


def _takes_its_rows_from(step: Step, var: Var) -> bool:
    """Whether the rows that `step` gives are a part of the whole array, as in `tile(w, n)[:N]`."""
    sizes = [result.value.size for result in step.outputs if result.cut]
    return bool(sizes) and not any(step.reads) and var.value.size >= max(sizes)


def widest_value(program: Program) -> int:
    """The bytes of the largest value that grows with the batch, at any depth of `program`."""
    inner = (widest_value(body) for step in program.steps for body in step.inner)
    hidden = map(widest_inside, program.steps)
    return max([0, *(value.nbytes for value in program.from_batch), *inner, *hidden])


def holds_something_wide(plan: Plan) -> bool:
    return any(
        array.var.value.nbytes >= _least_worth_a_warning(plan) for array in in_plan(plan)[:1]
    )


def _least_worth_a_warning(plan: Plan) -> int:
    """The bytes from which an array that is held whole spoils the saving from chunks."""
    widest = max(widest_value(own.schedule.program) for own in plan.all_plans())
    return max(SMALL, min(widest // NARROW + 1, _LARGE))


def advice_on_solvers(plan: Plan) -> list[str]:
    """A line for the first loop of `plan` that is whole because its rows decide together."""
    for step in (step for own in plan.all_plans() for step in own.schedule.whole_steps):
        inner = (node for body in step.bodies for node in body.all_nodes())
        if step.node.name == "while" and any(node.name in EQUINOX_REDUCTIONS for node in inner):
            return [
                f"The while at {step.node.user_line()} asks all its rows whether to go on, so no "
                "chunk can run it alone. If it is a solver under jax.vmap, use "
                "jaxcau.vmap_chunked in place of that."
            ]
    return []


def warn_of_whole_arrays(name: str, plan: Plan, arrays: Iterable[WholeArray]) -> None:
    """Warn of those `arrays` that are large enough to spoil the saving from chunks."""
    least = _least_worth_a_warning(plan)
    if large := [array for array in arrays if array.var.value.nbytes >= least]:
        listed = some(map(str, large), "\n  ")
        warnings.warn(
            f"{name} must hold these for the whole batch, because the operation cannot be cut "
            f"along it, or its result meets something that was selected from its rows:\n"
            f"  {listed}\nThe result is exact, but its memory grows with the batch. Apply the "
            "operation to something narrower, or outside. For a foreign primitive, see "
            + " ".join(["jaxcau.extend.register_cuts.", *advice_on_solvers(plan)]),
            WholeBatchWarning,
            stacklevel=2,
        )


def warn_of_unknown_parameters(name: str, graph: Graph) -> None:
    for node in graph.all_nodes():
        if unknown := known.unknown_parameters(node.eqn):
            warnings.warn(
                f"{name} runs {node.title} at {node.user_line()} on whole arrays, because it does "
                f"not know the parameter {some(unknown)} of JAX {jax.__version__}. The result is "
                "exact. Upgrade jaxcau to have it cut.",
                WholeBatchWarning,
                stacklevel=2,
            )
