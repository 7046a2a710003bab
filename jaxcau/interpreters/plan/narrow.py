"""What to store when there is no limit: only what is far smaller than the values behind it.

It starts with nothing stored, and decides on each value once, from the last to the first. With
nothing stored, every pass of a deep network reaches back to the inputs. So the passes are not
followed one by one, as in `storage`. Each unit has the set of those that run it, as bits.
"""

import heapq
from collections.abc import Iterable, Sequence

from jaxcau.interpreters.graph.costs import NARROW
from jaxcau.interpreters.plan.condensing import Condensed
from jaxcau.jaxprs.lists import bits_of

# A value is stored only if that saves this share of the work.
_LEAST_SAVING = 0.02


def keeping_what_is_narrow(problem: Condensed, least_work: float) -> list[int]:
    """For the start of each pass, the values that are in memory, such as an embedding."""
    runs, kept = _Runs(problem), [0] * (len(problem.goals) + 1)
    for bit in bits_of(problem.storable):
        share = problem.sizes[bit] / max(problem.widest[bit], 1)
        if NARROW * share <= 1:
            for p in runs.keep_if_it_saves(bit, least_work * max(_LEAST_SAVING, share)):
                kept[p] |= 1 << bit
    return kept


class _Runs:
    """Which passes run each unit. A unit goes by the number of its last output."""

    def __init__(self, problem: Condensed) -> None:
        units = self._units = problem.units
        self._goal_in = _by_value(problem.goals, len(units))
        self._at_hand_in = _by_value(problem.given, len(units))
        self._unit_of = [unit.outputs.bit_length() - 1 for unit in units]
        self._outputs = {number: list(bits_of(units[number].outputs)) for number in self._unit_of}
        self._inputs = {number: list(bits_of(units[number].inputs)) for number in self._unit_of}
        self._readers: list[list[int]] = [[] for _ in units]
        for number, inputs in self._inputs.items():
            for bit in inputs:
                self._readers[bit].append(number)
        self._run_in = dict.fromkeys(self._unit_of, 0)
        self._update(self._run_in)

    def keep_if_it_saves(self, bit: int, least_saving: float) -> range:
        """Keeps a value from the first pass that computes it. Returns those that start with it."""
        number, at_hand = self._unit_of[bit], self._at_hand_in[bit]
        passes = self._run_in[number]
        first = passes & -passes
        self._at_hand_in[bit] |= passes ^ first
        before = self._update([number])
        saving = sum(
            self._units[spared].work * (old ^ self._run_in[spared]).bit_count()
            for spared, old in before.items()
        )
        if saving <= least_saving:
            self._at_hand_in[bit] = at_hand
            self._run_in |= before
            return range(0)
        readers = self._needed_in(bit) & (1 << passes.bit_length()) - 1
        return range(first.bit_length(), readers.bit_length())

    def _needed_in(self, bit: int) -> int:
        passes = self._goal_in[bit]
        for reader in self._readers[bit]:
            passes |= self._run_in[reader]
        return passes

    def _update(self, numbers: Iterable[int]) -> dict[int, int]:
        """Updates these units and those behind them. Returns the old passes where they changed."""
        seen, before = set(numbers), {}
        last_first = sorted(-number for number in seen)
        while last_first:
            number, passes = -heapq.heappop(last_first), 0
            for bit in self._outputs[number]:
                passes |= self._needed_in(bit) & ~self._at_hand_in[bit]
            if passes != self._run_in[number]:
                before[number], self._run_in[number] = self._run_in[number], passes
                for bit in self._inputs[number]:
                    if (source := self._unit_of[bit]) not in seen:
                        seen.add(source)
                        heapq.heappush(last_first, -source)
        return before


def _by_value(by_pass: Sequence[int], count: int) -> list[int]:
    """Turns a set of values for each pass into a set of passes for each value."""
    passes = [0] * count
    for p, values in enumerate(by_pass):
        for bit in bits_of(values):
            passes[bit] |= 1 << p
    return passes
