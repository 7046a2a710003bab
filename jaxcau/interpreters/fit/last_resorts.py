"""The plans with the least memory, which are compiled before a limit is refused.

Invariant: they do not depend on the limit, but that a higher one adds some at the end. So the
limit that a refusal names is always enough.
"""

import dataclasses
import itertools
import math
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jaxcau.interpreters.fit.fitting import Fitter
from jaxcau.interpreters.fit.one_cutting import CuttingFitter
from jaxcau.interpreters.plan import speed
from jaxcau.interpreters.plan.footprint import Footprint
from jaxcau.interpreters.plan.plans import Plan

MOST_ERROR = 4
"""The model of memory is not expected to be off by more than this factor."""

_MOST_CUTTINGS = 3
# XLA's count does not fall steadily with the chunk size, so several are tried.
_SIZES = 1, 4, 8, sys.maxsize
_NAMED_SIZE, _NAMED_SIZES_AFTER_A_NEAR_MISS = 4, (1, 2, 3, 5, 6)
# The rooms at which the least plan is looked for lie this far apart.
_RUNG = 2 ** (1 / 8)


class LastResort(NamedTuple):
    plan: Plan
    fitter: Fitter
    """If the plan fits with room to spare, this may find a faster one like it."""


def last_resorts(fitter: Fitter, is_a_near_miss: Callable[[], bool]) -> Iterator[LastResort]:
    """`is_a_near_miss` is asked once, about all the plans before the optional ones at the end."""
    yield from (LastResort(plan, fitter) for plan in _along_axes_of_the_model(fitter))
    # What fits by a named axis must not be refused, however poorly the model thinks of it.
    yield from itertools.islice(_as_if_named(fitter, _NAMED_SIZE), _MOST_CUTTINGS)
    if is_a_near_miss() and not fitter.has_chunk_size:
        for size in _NAMED_SIZES_AFTER_A_NEAR_MISS:
            yield from itertools.islice(_as_if_named(fitter, size), 1)


def _as_if_named(fitter: Fitter, chunk_size: int) -> Iterator[LastResort]:
    """The plan for each axis of the arguments, had the user named it. The best comes first."""
    axes = fitter.cutter.axes
    for rows, places in axes.that_could_be_named():
        if rows.chunk_size or rows.local_length > chunk_size:
            sized = dataclasses.replace(rows, chunk_size=rows.chunk_size or chunk_size)
            for_any_size = fitter if axes.first.cuts else fitter.as_if_named(rows, places)
            yield LastResort(fitter.as_if_named(sized, places).default(), for_any_size)


def _along_axes_of_the_model(fitter: Fitter) -> Iterator[Plan]:
    if least := _least_by_the_model(fitter):
        yield least
    cuttings = {
        cutting: None
        for small in fitter.levels(math.inf, 0)
        for cutting in fitter.cutter.alternatives(small, math.inf)
        if cutting.chosen
    }
    lowest = min((cutting.largest_held for cutting in cuttings), default=0)
    hopeful = [c for c in cuttings if c.largest_held <= MOST_ERROR * lowest]
    hopeful.sort(key=lambda cutting: _with_single_rows(fitter.for_cutting(cutting).planner.bare))
    for cutting in hopeful[:_MOST_CUTTINGS]:
        yield from _with_least_storage(fitter.for_cutting(cutting))


def _with_single_rows(bare: Footprint) -> float:
    """A short axis leaves little around its chunks, but one row of it may be large."""
    plan = Plan(bare, dict.fromkeys(bare.schedule.by_rows, 1))
    return max([bare.floor, *map(plan.bytes_during, bare.schedule.passes)])


def _least_by_the_model(fitter: Fitter) -> Plan | None:
    """Bisects for the lowest rung on a ladder of rooms at which the model finds a plan."""
    low, high = 0, math.ceil(math.log(4 * fitter.whole_bytes + 1024, _RUNG))
    best = fitter.search(_RUNG**high)
    while best and high - low > 1:
        middle = max((low + high) // 2, high - 32)
        if plan := fitter.search(_RUNG**middle):
            best, high = plan, min(middle, math.ceil(math.log(plan.nbytes + 1, _RUNG)))
        else:
            low = middle
    return best


def _with_least_storage(fitter: CuttingFitter) -> Iterator[Plan]:
    planner, paces = fitter.planner, fitter.paces
    storage = planner.leanest()
    plan = fitter.with_default_bodies(planner.footprint(storage))
    for sizes in dict.fromkeys(
        tuple(
            plan.sizes[rows]
            if rows.chunk_size
            else speed.dividing(
                rows.local_length, min(most, paces[rows].sane), paces[rows].multiple
            )
            for rows in plan.sizes
        )
        for most in _SIZES
    ):
        yield Plan(plan.footprint, dict(zip(plan.sizes, sizes, strict=True)), {}, plan.bodies)
