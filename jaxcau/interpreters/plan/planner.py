"""What one program may store, and what it does store when there is no memory limit."""

import functools
from collections.abc import Hashable, Iterator

from jaxcau.interpreters.cuts.program import Program
from jaxcau.interpreters.plan.condensing import condense
from jaxcau.interpreters.plan.footprint import Footprint, StoredRows
from jaxcau.interpreters.plan.narrow import keeping_what_is_narrow
from jaxcau.interpreters.plan.schedule import Schedule, spell_out
from jaxcau.interpreters.plan.stages import find_order
from jaxcau.interpreters.plan.storage import Search, Storage, keeping_everything
from jaxcau.jaxprs.lists import Remembered

# With L batch statistics in sequence, storing nothing costs O(L²) in work and in code to compile.
_MOST_WORK_BY_DEFAULT = 4
MOST_WORK = 16
# To save the last of this share of the memory would take a deep network most of the search's time.
_NEGLIGIBLE = 0.01


class Planner:
    def __init__(self, program: Program, recompute: bool | None) -> None:
        self.program, self._recompute = program, recompute
        self._order = find_order(program)
        self._problem = condense(program, self._order)
        self._footprints: dict[tuple[int, ...], Footprint] = {}
        self._storages = Remembered(self._by_falling_memory(MOST_WORK))

    @functools.cached_property
    def everything(self) -> Storage:
        problem = self._problem
        return Search(problem, [0] * len(problem.goals), keeping_everything(problem)).plan()

    @functools.cached_property
    def bare(self) -> Footprint:
        """The memory that is in use whatever is stored."""
        return Footprint(self.footprint(self.everything).schedule, _is_unavoidable)

    @functools.cached_property
    def _fixed(self) -> list[float]:
        return [self.bare.around[pass_] for pass_ in self.bare.schedule.passes]

    def _search(self, from_nothing: bool) -> Search:
        """It starts with nothing stored, or else with everything."""
        kept = self.everything.kept
        return Search(self._problem, self._fixed, [0] * len(kept) if from_nothing else kept)

    def by_falling_memory(self) -> Iterator[Storage]:
        """The choices of what to store, in order of falling memory. Finding one can be slow."""
        return iter(self._storages)

    def _by_falling_memory(self, most_work: float) -> Iterator[Storage]:
        """It ends before the first that takes more than `most_work` times the least work."""
        if self._recompute is not None:
            yield self.default()
            return
        most = most_work * self.everything.work
        for number, plan in enumerate(self._search(from_nothing=False).by_falling_memory(most)):
            if number and plan.work > most:
                return
            yield plan

    def leanest(self) -> Storage:
        """The one with the least memory, or the first with hardly more than any can have."""
        for storage in self.by_falling_memory():
            if storage.peak <= (1 + _NEGLIGIBLE) * max(self._fixed, default=0):
                break
        return storage

    def only_narrow(self) -> Storage:
        kept = keeping_what_is_narrow(self._problem, self.everything.work)
        return Search(self._problem, self._fixed, kept).plan()

    def default(self) -> Storage:
        if self._recompute is not None:
            return self._search(from_nothing=self._recompute).plan()
        narrow = self.only_narrow()
        if narrow.work <= _MOST_WORK_BY_DEFAULT * self.everything.work:
            return narrow
        return list(self._by_falling_memory(_MOST_WORK_BY_DEFAULT))[-1]

    def footprint(self, storage: Storage) -> Footprint:
        """The schedule that stores this, with its memory."""
        if storage.kept not in self._footprints:
            items = spell_out(self.program, self._order, self._problem, storage)
            self._footprints[storage.kept] = Footprint(Schedule(self.program, items))
        return self._footprints[storage.kept]


def _is_unavoidable(buffer: Hashable) -> bool:
    return not isinstance(buffer, StoredRows) or bool(
        buffer.var.producer and buffer.var.producer.runs_once
    )
