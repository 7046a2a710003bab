"""The plans for one program, and the one that is taken when there is no memory limit."""

import dataclasses
import functools
from collections.abc import Iterator

from jaxcau.interpreters.cuts.program import Program
from jaxcau.interpreters.plan.condensing import condense
from jaxcau.interpreters.plan.memory import Footprint, fixed_bytes
from jaxcau.interpreters.plan.schedule import Schedule, Sizes, spell_out
from jaxcau.interpreters.plan.stages import find_order
from jaxcau.interpreters.plan.storage import Search, Storage

# With L batch statistics in sequence, storing nothing costs O(L²) in work and in code to compile.
_MOST_WORK_BY_DEFAULT = 4
MOST_WORK = 16


class Planner:
    def __init__(self, program: Program, recompute: bool | None, devices: int) -> None:
        self.program, self._recompute, self._devices = program, recompute, devices
        self._order = find_order(program)
        self._problem = condense(program, self._order)
        self._fixed = fixed_bytes(program, self._order, devices)

    def _search(self) -> Search:
        return Search(self._problem, self._fixed, self._devices)

    @functools.cached_property
    def everything(self) -> Storage:
        return self._search().everything()

    def by_falling_memory(self, most_work: float = MOST_WORK) -> Iterator[Storage]:
        """The plans in order of falling memory.

        It ends before the first that takes more than `most_work` times the least work.
        """
        if self._recompute is not None:
            yield self.default()
            return
        most = most_work * self.everything.work
        for number, plan in enumerate(self._search().by_falling_memory(most)):
            if number and plan.work > most:
                return
            yield plan

    def only_narrow(self) -> Storage:
        return self._search().only_narrow()

    def default(self) -> Storage:
        if self._recompute is not None:
            return self._search().nothing() if self._recompute else self.everything
        narrow = self.only_narrow()
        if narrow.work <= _MOST_WORK_BY_DEFAULT * self.everything.work:
            return narrow
        return list(self.by_falling_memory(_MOST_WORK_BY_DEFAULT))[-1]

    @functools.cached_property
    def _inner(self) -> dict[Program, Schedule]:
        bodies = (body for step in self.program.steps for body in step.programs)
        planners = (Planner(body, self._recompute, self._devices) for body in bodies)
        return {planner.program: planner.schedule(planner.default()) for planner in planners}

    def schedule(self, storage: Storage) -> Schedule:
        items = spell_out(self.program, self._order, self._problem, storage)
        return Schedule(self.program, items, self._inner)


@dataclasses.dataclass(frozen=True)
class Plan:
    planner: Planner
    storage: Storage
    sizes: Sizes

    @functools.cached_property
    def schedule(self) -> Schedule:
        return self.planner.schedule(self.storage)

    @property
    def modelled_bytes(self) -> float:
        return Footprint(self.schedule, self.sizes.shards.count).at(self.sizes)
