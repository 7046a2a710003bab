"""Ordering a program into passes over the batch.

A value's *stage* is the number of pooling points, one after another, that must finish before it can
be computed. There is one pass for each stage and group. What a pass needs from an earlier stage is
either stored for the whole batch or computed again.
"""

import collections
import dataclasses
from collections.abc import Container

from jaxcau.interpreters.graph import (
    Contribution,
    Group,
    Node,
    Pool,
    Program,
    Step,
    Value,
    is_computed_in_passes,
)
from jaxcau.primitives.reductions import SUM


@dataclasses.dataclass(eq=False)
class Pass:
    group: Group
    written: dict[Value, None] = dataclasses.field(default_factory=dict)
    """What it keeps for the whole group, in order."""
    pooled: list[tuple[Pool, Contribution]] = dataclasses.field(default_factory=list)
    steps: list[Step] = dataclasses.field(default_factory=list)
    repeated: set[Step] = dataclasses.field(default_factory=set)
    """The steps that an earlier pass has run."""

    @property
    def results(self) -> list[Value]:
        return [*self.written, *(part for _, own in self.pooled for part in own.parts)]


Schedule = list[Node | Pass]
"""Passes, and between them the nodes that run once."""


class Everything:
    def __contains__(self, value: object) -> bool:
        return True


def needs_pass(pool: Pool, contribution: Contribution) -> bool:
    """A sum of shared values is a product."""
    return pool.reduction != SUM or any(part.group for part in contribution.parts)


def schedule(program: Program, stored: Container[Value]) -> Schedule:
    """The order in which to run `program`, reading back the values in `stored`."""
    order = {node: position for position, node in enumerate(program.nodes)}
    first_pass: dict[Value, Pass] = {}

    def is_read_back(value: Value, step: Step) -> bool:
        earlier = first_pass.get(value)
        if earlier is None or not (value in stored or value in earlier.written or not step.repeat):
            return False
        earlier.written[value] = None
        return True

    items = _demands(program)
    for current in passes_of(items):
        steps = set(current.steps)
        wanted = [*current.results, *(value for step in steps for value in step.inputs)]
        while wanted:
            value = wanted.pop()
            step = value.producer
            is_local = isinstance(step, Step) and step.group is not None and step not in steps
            if isinstance(step, Step) and is_local and not is_read_back(value, step):
                steps.add(step)
                wanted += step.inputs
        current.steps = sorted(steps, key=order.__getitem__)
        current.repeated = {s for s in steps if s.outputs and s.outputs[0] in first_pass}
        for step in steps - current.repeated:
            first_pass.update(dict.fromkeys(step.outputs, current))
    for current in passes_of(items):
        current.written = dict.fromkeys(
            value for step in current.steps for value in step.outputs if value in current.written
        )
    return items


def _demands(program: Program) -> Schedule:
    """The nodes that run once, and the passes with only their goals filled in."""
    stage: dict[Value, int] = collections.defaultdict(int)
    once: dict[int, list[Node]] = collections.defaultdict(list)
    passes: dict[int, dict[Group, Pass]] = collections.defaultdict(dict)

    def pass_at(number: int, group: Group) -> Pass:
        return passes[number].setdefault(group, Pass(group))

    def available_whole(value: Value) -> int:
        """The first stage that can see all of `value` at once."""
        if value.group is None or not is_computed_in_passes(value):
            return stage[value]
        pass_at(stage[value], value.group).written[value] = None
        return stage[value] + 1

    for node in program.nodes:
        number = max((stage[value] for value in node.inputs), default=0)
        if isinstance(node, Step) and node.group is not None:
            if node.has_effects:
                pass_at(number, node.group).steps.append(node)
        else:
            if isinstance(node, Pool):
                accumulated = [own for own in node.contributions if needs_pass(node, own)]
                for own in accumulated:
                    pass_at(number, own.group).pooled.append((node, own))
                number += bool(accumulated)
            else:
                number = max(map(available_whole, node.inputs), default=0)
            once[number].append(node)
        stage.update(dict.fromkeys(node.outputs, number))
    for value in program.outputs:
        available_whole(value)
    items: Schedule = []
    for number in sorted({*once, *passes}):
        items += [*once[number], *passes[number].values()]
    return items


def passes_of(items: Schedule) -> list[Pass]:
    return [item for item in items if isinstance(item, Pass)]
