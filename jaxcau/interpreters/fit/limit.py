"""Finding a plan that keeps a memory limit, by the compiler's count and not the model's.

`fitting` proposes a plan for some room. The plan is compiled, and XLA's count either accepts it or
shows how far the model is off. The next proposal has thinner chunks, and the one after that is for
a room that makes up for the error. If none is accepted, the function itself and the
`last_resorts` are compiled whatever the model says, since XLA may fuse away what the model counts.

Invariant: a plan is returned only if its bytes, as `_bytes` gives them, are within the limit.
The one exception is announced: a limit that leaves no room for cuBLAS's own workspace.
"""

import itertools
import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

from jaxcau.interpreters.fit.comparing import has_more_products
from jaxcau.interpreters.fit.fitting import Fitter
from jaxcau.interpreters.fit.last_resorts import MOST_ERROR, LastResort, last_resorts
from jaxcau.interpreters.fit.reports.refusing import (
    MARGIN,
    margin_of,
    refusal,
    warn_of_the_workspace,
)
from jaxcau.interpreters.fit.reports.wording import show_chunks
from jaxcau.interpreters.fit.trials import Count
from jaxcau.interpreters.graph.memory import least_bytes
from jaxcau.interpreters.plan.plans import Plan

Measure = Callable[[Plan | None], Count | None]
"""Compiles a plan, or for None the function without chunks. It gives None if it cannot."""

_MOST_CORRECTIONS = 6
# More plans are tried if the last resorts take less than this multiple of the room.
_NEAR_MISS = 1.25
_MOST_SLOWDOWN_WHEN_THINNER = 1.25
# A graph this small is quick to compile whole, even if the model gives that no chance.
_FEW_NODES = 100
# A model that is this much too high is worth correcting.
_WORTH_CORRECTING = 1.05
# Where nothing can be compiled, the model is taken to be this much too low.
_CAUTION_WITHOUT_A_TRIAL = 1.5


class Choice(NamedTuple):
    """Enough to find a plan again without any trial. With no field, it runs whole."""

    room: float | None = None
    """The room for which the model gives the plan."""
    lean: int | None = None
    """Its place among the last resorts. With a `room` too, that one's fitter gives the plan."""
    thinned: float | None = None
    """The argument of `Plan.thinner`, if that was applied to it."""


def choose_plan(fitter: Fitter, measure: Measure) -> tuple[Choice, Plan | None]:
    """The plan for the call's `memory_limit`. It is None if the function fits without chunks."""
    return _Search(fitter, measure).run()


def recall_plan(fitter: Fitter, choice: Choice) -> Plan | None:
    if choice.lean is not None:
        lean, fitter = next(itertools.islice(last_resorts(fitter, lambda: True), choice.lean, None))
        if choice.room is None:
            return lean
    plan = None if choice.room is None else fitter.search(choice.room)
    multiple = fitter.context.machine.multiple
    return plan.thinner(choice.thinned, multiple) if plan and choice.thinned else plan


class _Search:
    def __init__(self, fitter: Fitter, measure: Measure) -> None:
        chunking = fitter.context.chunking
        assert chunking.memory_limit is not None
        self._fitter, self._measure, self._chunking = fitter, measure, chunking
        self._room = (chunking.memory_limit - chunking.reserved) / margin_of(chunking)
        self._measured: dict[Hashable, float] = {}
        self._workspace = 0.0

    def run(self) -> tuple[Choice, Plan | None]:
        fitter, together = self._fitter, self._fitter.cutter.devices_of_the_weights()
        devices = max(self._chunking.shards.count, together)
        may_be_whole = self._chunking.chunk_size is None
        if may_be_whole and least_bytes(fitter.graph) / devices <= self._room and self._fits(None):
            return Choice(), None
        if found := self._corrected(self._room * together, None):
            is_worth_a_try = (
                self._could_be_better(found[1])
                and len(list(fitter.graph.all_nodes())) <= _FEW_NODES
            )
            return (
                (Choice(), None) if may_be_whole and is_worth_a_try and self._fits(None) else found
            )
        if may_be_whole and self._fits(None):
            return Choice(), None
        least: Plan | None = None
        resorts = last_resorts(fitter, lambda: self._bytes(least) < _NEAR_MISS * self._room)
        for number, resort in enumerate(resorts):
            plan = resort.plan
            if least and plan.nbytes > MOST_ERROR * self._bytes(least):
                continue
            if self._fits(plan):
                return self._improved(resort, number)
            least = min(least or plan, plan, key=self._bytes)
        whole, needed = self._bytes(None), self._bytes(least)
        if needed - self._workspace <= self._room:
            warn_of_the_workspace(self._chunking, self._workspace)
            self._room += self._workspace
            return self.run()
        if least is None or (may_be_whole and whole < needed):
            raise refusal(self._chunking, fitter.uncut(), whole, whole)
        raise refusal(self._chunking, least, needed, whole)

    def _improved(self, resort: LastResort, number: int) -> tuple[Choice, Plan]:
        """Uses the room that a last resort leaves."""
        is_own, self._fitter = resort.fitter is self._fitter, resort.fitter
        aim = resort.plan.nbytes * self._ratio(resort.plan)
        lean = Choice(lean=number), resort.plan
        choice, plan = self._corrected(aim, lean) or lean
        return choice if is_own else choice._replace(lean=number), plan

    def _corrected(
        self, aim: float, best: tuple[Choice, Plan] | None
    ) -> tuple[Choice, Plan] | None:
        """Tries the model's plan for the room `aim`, and then corrects that room either way.

        `best` is a plan that is known to fit. Another replaces it only if it is clearly better.
        """
        too_large = math.inf
        for number in range(_MOST_CORRECTIONS):
            plan = self._fitter.search(aim)
            if plan is None or (best and not self._is_worth_a_trial(plan, best[1])):
                break
            ratio = self._ratio(plan)
            if ratio >= 1:
                best = Choice(room=aim), plan
                # The model may be too high, and so keep a plan with less work out.
                higher = min(plan.nbytes * min(ratio, MOST_ERROR), too_large)
                if higher < _WORTH_CORRECTING * aim or not self._could_be_better(plan):
                    break
                aim = higher
                continue
            # The error may be this plan's alone, so at first only half of it is made up for.
            factor = max(ratio, 1 / MOST_ERROR) ** (1 if number else 0.5)
            lower = min(aim, plan.nbytes) * factor / MARGIN
            if thinner := self._thinned(aim, plan, lower):
                return thinner if not best or self._is_worth_a_trial(thinner[1], best[1]) else best
            too_large = aim = lower
        return best

    def _ratio(self, plan: Plan) -> float:
        """Of the room to the plan's bytes, leaving out of both what no plan can save."""
        size = self._bytes(plan)
        fixed = self._workspace if self._workspace < min(size, self._room) else 0
        return (self._room - fixed) / max(size - fixed, 1)

    def _thinned(self, aim: float, plan: Plan, lower: float) -> tuple[Choice, Plan] | None:
        """A chunk's bytes are the least certain. Thinner ones mostly cost less than the plan for a
        `lower` room does.
        """
        above = (self._bytes(plan) - self._room) / 2
        machine = self._fitter.context.machine
        thinner = plan.thinner(above, machine.multiple)
        is_as_fast = thinner.time(machine) <= _MOST_SLOWDOWN_WHEN_THINNER * plan.time(machine)
        rival = None if is_as_fast else self._fitter.search(lower)
        is_found = self._fitter.judge.better(rival, thinner) is thinner and self._fits(thinner)
        return (Choice(room=aim, thinned=above), thinner) if is_found else None

    def _could_be_better(self, plan: Plan) -> bool:
        machine = self._fitter.context.machine
        is_slow = plan.time(machine) > machine.gain**3 * machine.time_of(self._fitter.whole_work)
        return is_slow or has_more_products(plan.work, self._fitter.whole_work)

    def _is_worth_a_trial(self, new: Plan, old: Plan) -> bool:
        machine = self._fitter.context.machine
        is_faster = machine.gain * new.time(machine) < old.time(machine)
        is_no_worse = not has_more_products(new.work, old.work)
        return has_more_products(old.work, new.work) or (is_faster and is_no_worse)

    def _fits(self, plan: Plan | None) -> bool:
        return self._bytes(plan) <= self._room

    def _bytes(self, plan: Plan | None) -> float:
        """XLA's count of a plan's temporary bytes, or a cautious model's if there is no count."""
        key = plan and plan.key
        if key not in self._measured:
            self._fitter.context.say(
                f"compiling a trial {show_chunks(plan)}" if plan else "trying it whole"
            )
            measured = self._measure(plan)
            guess = _CAUTION_WITHOUT_A_TRIAL * (plan.nbytes if plan else self._fitter.whole_bytes)
            self._workspace = max(self._workspace, measured.workspace if measured else 0)
            self._measured[key] = guess if measured is None else measured.binding
        return self._measured[key]
