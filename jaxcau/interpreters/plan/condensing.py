"""Shrinking a program to the few values that are worth storing, for `storage` to search over.

Storing the output of a convolution is as good as storing the normalisation and the activation after
it, since those cost nearly nothing to repeat. So each light step is folded into the *units* that
read it. Sets of values are the bits of an integer.
"""

import collections
import dataclasses
from collections.abc import Hashable
from typing import NamedTuple

from jaxcau.interpreters.cuts.program import Form, Program, Step, Var
from jaxcau.interpreters.graph.costs import (
    NARROW,
    Work,
    add_up,
    is_light,
    rows_for_each_sampled,
)
from jaxcau.interpreters.plan.stages import Order, Pass, passes_of
from jaxcau.interpreters.ways.chunks import Rows
from jaxcau.jaxprs.lists import bits_of

_MOST_SOURCES = 8
_MOST_FOLDED_STEPS = 64
_MOST_WORK_PER_BYTE = 32


class Unit(NamedTuple):
    """A step, with the light steps that lead to it. `inputs` and `outputs` are sets of values."""

    work: float
    products: float
    inputs: int
    outputs: int


@dataclasses.dataclass
class Condensed:
    """A graph of units. Its values are numbered in program order, and value `i` is bit `i`."""

    vars: list[Var | None]
    """For each bit. None stands for a step with no output."""
    units: list[Unit]
    """For each bit, what computes it."""
    sizes: list[int]
    widest: list[int]
    """For each bit, the size of the largest value that it is computed from."""
    storable: int
    alike: list[int]
    """Each set of values that can take over each other's buffers."""
    goals: list[int]
    """For each pass."""
    given: list[int]
    """For each pass, what it can read back whatever the plan: that is stored in any case."""
    in_chunks: list[int]
    """For each pass, the values that have its rows. It can produce no others."""


def buffer_type(var: Var) -> Hashable:
    return var.cut, var.value.aval.update(weak_type=False)


def condense(program: Program, order: Order) -> Condensed:
    passes = passes_of(order)
    goals = {step for pass_ in passes for step in (*pass_.goals, *pass_.offered)}
    crossing = _crossing(passes)
    result = Condensed([], [], [], [], 0, [], [], [], [])
    masks: dict[Var | Step, int] = {}
    behind: dict[Step, tuple[int, frozenset[Step]]] = {}
    """For a step that is not a unit: the values that it starts from, and the steps since."""
    widest: dict[Step | None, int] = collections.defaultdict(int)
    for step in (step for step in program.steps if step.rows):
        sources, since = 0, {step}
        for var in step.local_inputs():
            if var in masks:
                sources |= masks[var]
            else:
                assert var.producer
                earlier_sources, earlier_steps = behind[var.producer]
                sources |= earlier_sources
                since |= earlier_steps
            widest[step] = max(widest[step], widest[var.producer])
        sizes = [var.value.nbytes for var, cut in zip(step.inputs, step.reads, strict=True) if cut]
        widest[step] = max([widest[step], *sizes, widest_inside(step)])
        work = add_up([earlier.work for earlier in since])
        size = sum(var.value.nbytes for var in step.outputs)
        is_crossing = any(var in crossing for var in step.outputs)
        if (
            step in goals
            or not is_light(step.node)
            or sources.bit_count() > _MOST_SOURCES
            or (
                is_crossing and (sources.bit_count() > 1 or work.total > _MOST_WORK_PER_BYTE * size)
            )
            or (is_crossing and NARROW * size <= widest[step])
            or len(since) > _MOST_FOLDED_STEPS
        ):
            _add_unit(result, masks, step, work, sources, widest[step])
        else:
            behind[step] = sources, frozenset(since)

    alike: dict[Hashable, int] = collections.defaultdict(int)
    for bit in bits_of(result.storable):
        alike[buffer_type(result.vars[bit])] |= 1 << bit  # type: ignore[arg-type]
    result.alike = list(alike.values())
    _add_passes(result, masks, program, order)
    return result


def widest_inside(step: Step) -> int:
    """The size that the largest value inside `step` would have for the whole batch."""
    if step.rows and step.node.bodies and not step.inner:  # A scan over the rows.
        sizes = [value.nbytes for node in step.node.bodies[0].all_nodes() for value in node.outputs]
        return max(sizes, default=0) * step.node.params["length"]
    if sample := step.node.sample:
        sizes = [value.nbytes for node in sample.all_nodes() for value in node.outputs]
        return round(max(sizes, default=0) * rows_for_each_sampled(step.node))
    inner = [inner_step for body in step.inner for inner_step in body.steps]
    sizes = [var.value.nbytes for inner_step in inner for var in inner_step.outputs if var.cut]
    return max([*sizes, *map(widest_inside, inner)], default=0)


def _add_unit(
    result: Condensed,
    masks: dict[Var | Step, int],
    step: Step,
    work: Work,
    inputs: int,
    widest: int,
) -> None:
    outputs: list[Var | None] = [*step.outputs] or [None]
    first = len(result.vars)
    masks[step] = ((1 << len(outputs)) - 1) << first
    for bit, var in enumerate(outputs, first):
        result.vars.append(var)
        result.units.append(Unit(*work, inputs, masks[step]))
        result.sizes.append(var.value.nbytes if var else 0)
        result.widest.append(widest)
        if var:
            masks[var] = 1 << bit
            if var.form is Form.ROWS and not (var.is_transient or step.runs_once):
                result.storable |= 1 << bit


def _crossing(passes: list[Pass]) -> set[Var]:
    """The values that a later pass would read back, if nothing were computed twice."""
    crossing, first_pass = set(), {}
    for pass_ in passes:
        stack = [*pass_.goals, *pass_.offered]
        while stack:
            step = stack.pop()
            if step not in first_pass:
                first_pass[step] = pass_
                for var in step.local_inputs():
                    assert var.producer
                    if first_pass.get(var.producer, pass_) is not pass_:
                        crossing.add(var)
                    stack.append(var.producer)
    return crossing


def _last_whole_reads(program: Program, order: Order) -> dict[Var, int]:
    """For each value that exists whole: how many passes have started when it is last read so.

    A step in a pass may be repeated, so what it reads must last until the end.
    """
    count, last = 0, {}
    for item in order:
        if isinstance(item, Pass):
            count += 1
        else:
            last.update(dict.fromkeys(item.inputs, count))
    for step in program.steps:
        last.update(dict.fromkeys(step.stored_inputs() if step.rows else (), count))
    return last | dict.fromkeys(program.outputs, count)


def _add_passes(
    result: Condensed, masks: dict[Var | Step, int], program: Program, order: Order
) -> None:
    last_reads = _last_whole_reads(program, order)
    expiring: dict[int, int] = collections.defaultdict(int)
    by_rows: dict[Rows, int] = collections.defaultdict(int)
    for bit, var in enumerate(result.vars):
        if var and var.cut:
            by_rows[var.cut.rows] |= 1 << bit
    given = 0
    for number, pass_ in enumerate(passes_of(order)):
        result.in_chunks.append(by_rows[pass_.rows])
        given &= ~expiring[number]
        result.given.append(given)
        goals = 0
        for var in *pass_.written, *(var for _, term in pass_.terms for var in term):
            goals |= masks[var]
        for step in pass_.offered:
            goals |= masks[step]
        for var in pass_.written:
            if masks[var] & result.storable and last_reads[var] > number + 1:
                given |= masks[var]
                expiring[last_reads[var]] |= masks[var]
        for step in pass_.goals:
            if step.runs_once:
                goals |= masks[step]
                given |= masks[step]
        result.goals.append(goals)
