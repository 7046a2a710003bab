"""Finding the passes over the batch, and giving each goal to one.

A *pass* is one loop over the chunks. A *goal* is a result that is complete only when a pass ends:
a term of a total, or rows that some step reads as a whole array. A step's *stage* is the number of
passes that must finish, one after another, before it can run:

    stage(step) = max over its inputs of stage(producer) + (1 if the input is a goal, else 0)

In `h - h.sum(0)`, the chunks' sums are a goal of stage 0, so the subtraction has stage 1.

A goal may go in any pass from its earliest stage to the last that is in time for its readers. It
goes where it adds the least work. So the loss of a masked mean joins the gradient's pass, which
runs the model anyway, and not the one that counts the mask. Likewise an earlier pass *offers* the
row sums of an N × N value that it has in any case, and `storage` may keep those for later.
"""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxcau.interpreters.cuts.program import Form, Program, Step, Total, Var
from jaxcau.interpreters.ways.chunks import Rows

# A goal that is free to move is offered this many passes at each end of its range.
_PASSES_TRIED = 4
# A step whose result is this many times smaller than its operand is worth offering.
_MUCH_NARROWER = 64


class Goal(NamedTuple):
    step: Step
    var: Var | None = None
    """Rows to write whole, or the first part of a term. None for a step that just has to run."""


@dataclasses.dataclass(eq=False)
class Pass:
    rows: Rows
    reverse: bool | None = None
    goals: list[Step] = dataclasses.field(default_factory=list)
    terms: list[tuple[Total, list[Var]]] = dataclasses.field(default_factory=list)
    written: list[Var] = dataclasses.field(default_factory=list)
    """The rows that it writes into whole arrays."""
    offered: list[Step] = dataclasses.field(default_factory=list)
    """Steps that only a later pass needs, but that cost less in this one."""


Order = Sequence[Step | Pass]
"""The passes, and between them the steps on whole arrays."""


def passes_of(order: Order) -> list[Pass]:
    return [item for item in order if isinstance(item, Pass)]


def find_order(program: Program) -> Order:
    """Find each goal's range of stages, choose one in it, and group the goals into passes."""
    goals = _Goals(program)
    earliest, directions = _stages(program, goals, None)
    latest = _from_the_end(program, goals, earliest, lambda goal, last: last)
    placer = _Placer(
        program, earliest, {goal for goal, last in latest.items() if last == earliest[goal.step]}
    )
    chosen = _from_the_end(program, goals, earliest, placer.place)
    stages, _ = _stages(program, goals, chosen)

    whole: dict[int, list[Step]] = collections.defaultdict(list)
    passes: dict[int, dict[Rows, Pass]] = collections.defaultdict(dict)
    for step in program.steps:
        if not step.rows:
            whole[stages[step]].append(step)
            continue
        for goal in goals.of[step]:
            key = chosen[goal], step.rows
            pass_ = passes[key[0]].setdefault(step.rows, Pass(step.rows, directions.get(key)))
            pass_.goals.append(step)
            if goal in goals.terms:
                pass_.terms.append(goals.terms[goal])
            elif goal.var:
                pass_.written.append(goal.var)
    for step in filter(_narrows, program.steps):
        if step.rows and (stage := placer.earlier_stage(step, stages[step])) is not None:
            passes[stage][step.rows].offered.append(step)
    ordered: list[Step | Pass] = []
    for number in sorted({*whole, *passes}):
        ordered += [*whole[number], *passes[number].values()]
    return ordered


def _narrows(step: Step) -> bool:
    size = max((var.value.nbytes for var in step.local_inputs()), default=0)
    return not step.runs_once and all(
        var.form is Form.ROWS and _MUCH_NARROWER * var.value.nbytes <= size for var in step.outputs
    )


class _Goals:
    def __init__(self, program: Program) -> None:
        self.terms: dict[Goal, tuple[Total, list[Var]]] = {}
        self.of: dict[Step, dict[Goal, None]] = collections.defaultdict(dict)
        for step in program.steps:
            if step.runs_once:
                self.of[step][Goal(step)] = None
            for term in step.terms if isinstance(step, Total) else ():
                self.terms[_goal_for(term[0])] = step, term  # type: ignore[assignment]
            for goal in self.awaited_by(step):
                self.of[goal.step][goal] = None
        for goal in (_goal_for(var) for var in program.outputs if var.form is Form.ROWS):
            self.of[goal.step][goal] = None

    @staticmethod
    def awaited_by(step: Step) -> Iterator[Goal]:
        yield from map(_goal_for, step.stored_inputs())
        if isinstance(step, Total):
            yield from (_goal_for(term[0]) for term in step.terms)


def _goal_for(var: Var) -> Goal:
    assert var.producer is not None
    return Goal(var.producer, var)


def _stages(
    program: Program, goals: _Goals, chosen: dict[Goal, int] | None
) -> tuple[dict[Step, int], dict[tuple[int, Rows], bool]]:
    """The first stage of each step, and whether each pass that has a carry runs in reverse."""
    stages: dict[Step, int] = {}
    directions: dict[tuple[int, Rows], bool] = {}
    effect: Step | None = None
    for step in program.steps:
        after = [stages[var.producer] for var in step.inputs if var.producer]
        after += [(chosen[g] if chosen else stages[g.step]) + 1 for g in goals.awaited_by(step)]
        if step.node.has_effects and not step.is_helper:
            after += [stages[effect] + _gap(effect, step)] if effect else []
            effect = step
        stage = max(after, default=0)
        if chosen and step.runs_once:
            stage = chosen[Goal(step)]
        if step.rows and step.folds_into and (reverse := step.folds_into.reverse) is not None:
            while directions.setdefault((stage, step.rows), reverse) != reverse:
                stage += 1
        stages[step] = stage
    return stages, directions


def _gap(first: Step, second: Step) -> int:
    """How many stages apart two effects must be, to keep their order."""
    return int(bool(first.rows) and first.rows != second.rows)


def _from_the_end(
    program: Program, goals: _Goals, earliest: dict[Step, int], place: Callable[[Goal, int], int]
) -> dict[Goal, int]:
    """The stage of each goal. `place(goal, last)` picks one, given the last that is in time."""
    final = max((earliest[step] for step, its_goals in goals.of.items() if its_goals), default=0)
    needed: dict[Step | Goal, float] = collections.defaultdict(lambda: math.inf)
    chosen: dict[Goal, int] = {}
    effect: Step | None = None
    for step in reversed(program.steps):
        for goal in goals.of[step]:
            last = earliest[step] if step.runs_once else int(min(needed[goal], final))
            chosen[goal] = place(goal, last)
            needed[step] = min(needed[step], chosen[goal])
        if step.node.has_effects and not step.is_helper:
            needed[step] = min(
                needed[step], needed[effect] - _gap(step, effect) if effect else math.inf
            )
            effect = step
        for producer in filter(None, (var.producer for var in step.inputs)):
            needed[producer] = min(needed[producer], needed[step])
        for goal in goals.awaited_by(step):
            needed[goal] = min(needed[goal], needed[step] - 1)
    return chosen


class _Placer:
    """Puts each goal in the pass that already computes most of what it needs.

    Passes are compared as if nothing were stored. A set of steps is the bits of an integer:
    `_upstream[step]` has the step and all that it needs from the same chunk.
    """

    def __init__(self, program: Program, earliest: dict[Step, int], fixed: set[Goal]) -> None:
        steps = [step for step in program.steps if step.rows]
        self._earliest = earliest
        self._work = np.array([step.work.total for step in steps], float)
        self._upstream: dict[Step | None, int] = {}
        for number, step in enumerate(steps):
            self._upstream[step] = 1 << number
            for var in step.local_inputs():
                self._upstream[step] |= self._upstream[var.producer]
        self._in_pass: dict[Rows | None, dict[int, int]] = collections.defaultdict(dict)
        for goal in fixed:
            self._add(goal.step, earliest[goal.step])

    def _add(self, step: Step, stage: int) -> None:
        passes = self._in_pass[step.rows]
        passes[stage] = passes.get(stage, 0) | self._upstream[step]

    def place(self, goal: Goal, last: int) -> int:
        step, passes = goal.step, self._in_pass[goal.step.rows]
        stages = [stage for stage in sorted(passes) if self._earliest[step] <= stage <= last]
        if len(stages) > 2 * _PASSES_TRIED:
            del stages[_PASSES_TRIED:-_PASSES_TRIED]
        added = functools.partial(self._added_work, step)
        stage = min(stages, key=added) if len(stages) > 1 else [*stages, self._earliest[step]][0]
        self._add(step, stage)
        return stage

    def earlier_stage(self, step: Step, first: int) -> int | None:
        """A pass from stage `first` on, before any that runs `step`, with most of what it needs."""
        passes = self._in_pass[step.rows]
        stages = (stage for stage in sorted(passes) if stage >= first)
        before = list(itertools.takewhile(lambda n: self._upstream[step] & ~passes[n], stages))
        is_worth_it = before and 2 * self._added_work(step, before[-1]) < self._added_work(step, -1)
        return before[-1] if is_worth_it else None

    def _added_work(self, step: Step, stage: int) -> float:
        new = self._upstream[step] & ~self._in_pass[step.rows].get(stage, 0)
        first, end = max((new & -new).bit_length() - 1, 0), new.bit_length()
        as_bytes = (new >> first).to_bytes((end - first) // 8 + 1, "little")
        is_new = np.unpackbits(np.frombuffer(as_bytes, np.uint8), None, end - first, "little")
        return float(self._work[first:end][is_new.view(bool)].sum())
