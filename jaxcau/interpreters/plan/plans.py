"""A plan: a schedule, the size of its chunks, and the plans inside it."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxcau.interpreters.cuts.program import Step
from jaxcau.interpreters.graph.costs import Work, add_up, trips, work_of_graph
from jaxcau.interpreters.graph.memory import bytes_of_a_step, profile_of
from jaxcau.interpreters.graph.nodes import Graph
from jaxcau.interpreters.plan.footprint import Footprint, Item, bytes_in_step
from jaxcau.interpreters.plan.schedule import PlannedPass, Schedule
from jaxcau.interpreters.plan.speed import Machine, dividing, overhead
from jaxcau.interpreters.ways.chunks import Rows

Replan = Callable[[Graph], "Plan | None"]
"""Gives the plan for the graph of one chunk, or None if that is to run whole."""


class Recut(NamedTuple):
    """Says that each chunk of a pass is cut again."""

    plan: "Plan"
    """For a full chunk."""
    border: float
    """The bytes of the chunk's own operands and results."""
    replan: Replan
    """For the chunk as it is traced in the end, which may be the short one, or on a mesh."""


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    footprint: Footprint
    sizes: Mapping[Rows, int]
    """For each axis, the rows of a full chunk on one device."""
    recuts: Mapping[PlannedPass, Recut] = dataclasses.field(default_factory=dict)
    bodies: Mapping[Graph, "Plan"] = dataclasses.field(default_factory=dict)
    """For the control flow that stays outside the passes. A body without a plan runs whole."""
    notes: Sequence[str] = ()
    """How the graph was rewritten before it was cut."""

    @property
    def schedule(self) -> Schedule:
        return self.footprint.schedule

    @functools.cached_property
    def key(self) -> Hashable:
        """Equal for two plans that are the same."""
        inner = tuple(plan.key for plan in self._inner())
        return self.footprint, *map(tuple, (self.sizes.values(), self.recuts, self.bodies)), inner

    def _inner(self) -> Iterator["Plan"]:
        yield from (recut.plan for recut in self.recuts.values())
        yield from self.bodies.values()

    def all_plans(self) -> Iterator["Plan"]:
        """This one, and those inside it at any depth."""
        yield self
        for plan in self._inner():
            yield from plan.all_plans()

    def thinner(self, above: float, multiple: int) -> "Plan":
        """The same with half the rows in each chunk that takes more than `above` bytes."""
        sizes, footprint = dict(self.sizes), self.footprint
        for rows, passes in self.schedule.by_rows.items():
            is_free = not any(footprint.states[p] or p in self.recuts for p in passes)
            widest = max(footprint.chunk(p).per_row for p in passes) * sizes[rows]
            if is_free and not rows.chunk_size and widest > above:
                sizes[rows] = dividing(rows.local_length, -(-sizes[rows] // 2), multiple)
        bodies = {body: plan.thinner(above, multiple) for body, plan in self.bodies.items()}
        return dataclasses.replace(self, sizes=sizes, bodies=bodies)

    @functools.cached_property
    def nbytes(self) -> float:
        """The temporary bytes on one device, by the model."""
        return max([self.footprint.floor, *map(self.bytes_during, self.schedule.items)])

    def bytes_during(self, item: Item) -> float:
        footprint = self.footprint
        if isinstance(item, PlannedPass):
            size, recut = self.sizes[item.rows], self.recuts.get(item)
            chunk = recut.border + recut.plan.nbytes if recut else footprint.chunk(item).at(size)
            return footprint.around_chunks(item, size) + chunk
        if not self.has_plans_in(item):
            return footprint.around[item] + bytes_in_step(item)
        inside = max(
            self.bodies[body].nbytes if body in self.bodies else profile_of(body).peak
            for body in item.bodies
        )
        return footprint.around[item] + bytes_of_a_step(item.node) + inside

    def has_plans_in(self, step: Step) -> bool:
        return any(body in self.bodies for body in step.bodies)

    @functools.cached_property
    def work(self) -> Work:
        """Of all its steps, counting a step again each time that it runs."""
        return add_up(list(map(self._work_of, self.schedule.items)))

    def _work_of(self, item: Item) -> Work:
        if isinstance(item, PlannedPass):
            recut, share = self.recuts.get(item), item.rows.length / self.sizes[item.rows]
            each = add_up([recut.plan.work if recut else item.overlap_work], share)
            return each if recut else add_up([item.work, each])
        if not self.has_plans_in(item):
            return item.work
        bodies = [
            self.bodies[b].work if b in self.bodies else work_of_graph(b) for b in item.bodies
        ]
        return add_up(bodies, trips(item.node))

    def time(self, machine: Machine) -> float:
        """Its work, and what its chunks cost besides."""
        return sum(self._time_of(item, machine) for item in self.schedule.items)

    def _time_of(self, item: Item, machine: Machine) -> float:
        if isinstance(item, PlannedPass):
            return time_of_pass(item, self.sizes[item.rows], self.recuts.get(item), machine)
        plans = (self.bodies[body] for body in item.bodies if body in self.bodies)
        besides = sum(plan.time(machine) - machine.time_of(plan.work) for plan in plans)
        return machine.time_of(self._work_of(item)) + trips(item.node) * besides


def time_of_pass(pass_: PlannedPass, size: int, recut: Recut | None, machine: Machine) -> float:
    count = pass_.rows.length / size
    inside = machine.time_of(pass_.work)
    if recut:  # The plan of a chunk has its overlaps in it, and so has the overhead.
        inside = count * (recut.plan.time(machine) - machine.time_of(pass_.overlap_work))
    return inside + count * overhead(pass_, machine)
