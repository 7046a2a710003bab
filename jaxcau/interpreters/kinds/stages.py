"""Ordering a program: each kind's steps between two pooling points make one *segment*.

A value's *stage* is the number of pooling points, one after another, that must finish before it can
be computed. There is one segment, and so one vmap, for each stage and group.
"""

import collections
import dataclasses

from jaxcau.interpreters.kinds.graph import (
    Contribution,
    Group,
    GroupStep,
    JointProgram,
    Pool,
    Symbol,
    Task,
)
from jaxcau.primitives.reductions import SUM


@dataclasses.dataclass(eq=False)
class Segment:
    group: Group
    steps: list[GroupStep] = dataclasses.field(default_factory=list)
    pooled: list[tuple[Pool, Contribution]] = dataclasses.field(default_factory=list)
    kept: list[Symbol] = dataclasses.field(default_factory=list)
    """The values that are read after it."""


def _needs_segment(pool: Pool, contribution: Contribution) -> bool:
    """Whether the contribution needs a vmap. A sum of shared values is only a product."""
    return pool.reduction != SUM or any(part.group for part in contribution.parts)


def schedule(program: JointProgram) -> list[Task | Segment]:
    """Return the segments and the tasks that run once, in the order in which to run them.

    Within a stage, the tasks that run once come before the segments. So, with `s` the largest stage
    among a task's inputs, the stage of its outputs is:

        s      for a step of a group, which joins that group's segment of stage s
        s + 1  for a pool, whose contributions the segments of stage s reduce (s if none needs to)
        the largest of stage[x] + (1 if a segment computes x) over the inputs x, for other tasks
    """
    stage: dict[Symbol, int] = collections.defaultdict(int)
    once: dict[int, list[Task]] = collections.defaultdict(list)
    segments: dict[int, dict[Group, Segment]] = collections.defaultdict(dict)
    segment_of: dict[Symbol, Segment] = {}
    kept = dict.fromkeys(program.outputs)

    def segment_that_reads(number: int, group: Group, values: list[Symbol]) -> Segment:
        segment = segments[number].setdefault(group, Segment(group))
        kept.update({value: None for value in values if segment_of.get(value) is not segment})
        return segment

    for task in program.tasks:
        number = max((stage[value] for value in task.inputs), default=0)
        if isinstance(task, GroupStep) and task.group is not None:
            segment = segment_that_reads(number, task.group, task.inputs)
            segment.steps.append(task)
            segment_of.update(dict.fromkeys(task.outputs, segment))
        else:
            if isinstance(task, Pool):
                accumulated = [
                    contribution
                    for contribution in task.contributions
                    if _needs_segment(task, contribution)
                ]
                for contribution in accumulated:
                    segment_that_reads(
                        number, contribution.group, contribution.parts
                    ).pooled.append((task, contribution))
                number += bool(accumulated)
            else:
                number = max(
                    (stage[value] + (value in segment_of) for value in task.inputs), default=0
                )
                kept.update(dict.fromkeys(task.inputs))
            once[number].append(task)
        stage.update(dict.fromkeys(task.outputs, number))
    for value in kept:
        if value in segment_of:
            segment_of[value].kept.append(value)
    ordered: list[Task | Segment] = []
    for number in sorted({*once, *segments}):
        ordered += [*once[number], *segments[number].values()]
    return ordered
