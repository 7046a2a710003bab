"""Choosing what to store between passes.

With L pooling points in sequence, recomputing everything costs O(L²) and storing everything saves
no memory. Two kinds of value are worth storing:

- *narrow* ones, much smaller than what they were computed from (embeddings, local energies);
- a *cut*: all that is alive at one place in the program, so that later passes start from there.

Cuts are chosen by dynamic programming, for a `price` of storage in work for each byte.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from jaxcau.interpreters.costs import size_in_bytes
from jaxcau.interpreters.graph import Group, Program, Step, Value
from jaxcau.interpreters.stages import Everything, Pass, Schedule, passes_of, schedule

_NARROW_RATIO = 8
# By default, cuts are stored only to keep the work, and so the code, linear in the depth.
_MOST_WORK = 6


@dataclasses.dataclass(frozen=True)
class Plan:
    chunk_size: int | None
    """None runs each group under one vmap."""
    recompute: bool | None = None
    """True stores nothing that can be recomputed, and False recomputes nothing."""
    price: float | None = None
    """Stores only the cuts that are worth it. None also stores what is narrow, and picks the
    highest price at which the work stays within bounds."""
    progress: bool = False


def total_work(items: Schedule) -> float:
    return sum(own.group.size * step.work for own in passes_of(items) for step in own.steps)


def stored_bytes(items: Schedule) -> int:
    """What the passes keep for the whole batch, outputs included."""
    written = [(own.group, value) for own in passes_of(items) for value in own.written]
    return sum(group.size * size_in_bytes(value.aval) for group, value in written if value.mapped)


class Planner:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._without_repeats = schedule(program, Everything())

    def schedule(self, plan: Plan) -> Schedule:
        if plan.chunk_size is None or plan.recompute is False:
            return self._without_repeats
        if plan.recompute:
            return schedule(self._program, ())
        if plan.price is not None:
            return schedule(self._program, self._cuts_at(plan.price))
        budget = _MOST_WORK * total_work(self._without_repeats)
        # The chain's estimate is quick, and never too low.
        if self._estimated_work(math.inf) <= budget or total_work(self._at(math.inf)) <= budget:
            return self._at(math.inf)
        return self._at(next((p for p in self._prices() if self._estimated_work(p) <= budget), 0))

    def distinct_prices(self) -> list[float]:
        """A price for each different choice of cuts, from storing least to storing most."""
        distinct: dict[float, float] = {}
        for price in self._prices():
            distinct.setdefault(self._estimated_work(price), price)
        return list(distinct.values())

    @functools.cached_property
    def _chains(self) -> list["_Chain"]:
        by_group: dict[Group, list[Pass]] = {}
        for own in passes_of(self._without_repeats):
            by_group.setdefault(own.group, []).append(own)
        return [_Chain(passes) for passes in by_group.values() if len(passes) > 1]

    def _prices(self) -> list[float]:
        highest = max((chain.highest_price for chain in self._chains), default=0.0)
        return [math.inf, *(highest / 1.5**k for k in range(60))]

    def _estimated_work(self, price: float) -> float:
        return sum(chain.work(price) for chain in self._chains)

    def _cuts_at(self, price: float) -> set[Value]:
        return {value for chain in self._chains for value in chain.values_to_store(price)}

    def _at(self, price: float) -> Schedule:
        return schedule(self._program, self._cuts_at(price) | set(_narrow_values(self._program)))


def _narrow_values(program: Program) -> Iterator[Value]:
    widest_before: dict[Value, float] = {}
    for step in program.nodes:
        if isinstance(step, Step) and step.group:
            behind = [widest_before.get(value, 0) for value in step.inputs]
            behind += [size_in_bytes(value.aval) for value in step.inputs if value.mapped]
            widest = max([*behind, step.scratch])
            for value in step.outputs:
                widest_before[value] = widest
                if size_in_bytes(value.aval) * _NARROW_RATIO <= widest:
                    yield value


class _Chain:
    """One group's steps, in the order in which they are first needed, as a chain."""

    def __init__(self, passes: list[Pass]) -> None:
        self._group_size = passes[0].group.size
        self._steps = [step for own in passes for step in own.steps]
        ends = list(itertools.accumulate(len(own.steps) for own in passes))
        self._last_use = {v: place for place, step in enumerate(self._steps) for v in step.inputs}
        for own, end in zip(passes, ends, strict=True):
            for value in (part for _, contribution in own.pooled for part in contribution.parts):
                self._last_use[value] = max(self._last_use.get(value, 0), end - 1)

        # A cut at `place` lies before that step.
        change = np.zeros(len(self._steps) + 2)
        for place, step in enumerate(self._steps):
            for value in step.outputs:
                if value.mapped and self._last_use.get(value, 0) > place:
                    change[place + 1] += size_in_bytes(value.aval)
                    change[self._last_use[value] + 1] -= size_in_bytes(value.aval)
        widths = np.cumsum(change)

        # In each pass but the last, a place is a candidate if it is narrower than all after it.
        candidates = [(0, -1)]
        for number, (start, end) in enumerate(itertools.pairwise([0, *ends[:-1]])):
            narrowest, own_places = math.inf, []
            for place in range(end, start, -1):
                if widths[place] < narrowest:
                    narrowest = widths[place]
                    own_places.append((place, number))
            candidates += reversed(own_places)
        candidates.append((len(self._steps), len(passes) - 1))
        self._places, self._numbers = np.array(candidates).T
        self._widths = widths[self._places]
        self._widths[[0, -1]] = 0
        done = np.cumsum([0, *(step.work for step in self._steps)])
        self._done = done[self._places]
        self._done_by_passes = np.cumsum([0, *done[ends]])[self._numbers + 1]
        self.highest_price = (
            done[-1] * len(passes) / max(self._widths[self._widths > 0].min(initial=1e18), 1)
        )
        self._solutions: dict[float, tuple[list[int], float]] = {}

    def _solve(self, price: float) -> tuple[list[int], float]:
        """The cheapest cuts, and the work for one example with them."""
        if price in self._solutions:
            return self._solutions[price]
        count = len(self._places)
        cost, previous, work = np.zeros(count), np.zeros(count, int), np.zeros(count)
        for i in range(1, count):
            # The passes after the cut j, up to that of i, each run from j to their own end.
            num_passes = self._numbers[i] - self._numbers[:i]
            between = (
                self._done_by_passes[i] - self._done_by_passes[:i] - num_passes * self._done[:i]
            )
            j = previous[i] = np.argmin(np.where(num_passes > 0, cost[:i] + between, math.inf))
            storage = price * self._widths[i] if self._widths[i] else 0
            cost[i], work[i] = cost[j] + between[j] + storage, work[j] + between[j]
        places, i = [], previous[-1]
        while i:
            places.append(int(self._places[i]))
            i = previous[i]
        self._solutions[price] = places, float(work[-1])
        return self._solutions[price]

    def work(self, price: float) -> float:
        return self._group_size * self._solve(price)[1]

    def values_to_store(self, price: float) -> Iterator[Value]:
        cuts = np.array(sorted(self._solve(price)[0]), int)
        for place, step in enumerate(self._steps):
            next_cut = cuts[np.searchsorted(cuts, place, side="right") :][:1]
            for value in step.outputs:
                if len(next_cut) and self._last_use.get(value, 0) >= next_cut[0]:
                    yield value
