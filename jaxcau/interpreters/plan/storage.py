"""Choosing which values each pass leaves for later ones, and which are computed again.

`kept[p]` is the set of values that are in memory when pass p starts. The pass computes its goals,
and whatever is new in `kept[p + 1]`, from `kept[p]` and the inputs:

    work(p)   = the units between those
    memory(p) = the bytes of kept[p] ∪ kept[p + 1], where a new value takes a dying one's buffer

On a chain this is the checkpointing problem that Griewank's *revolve* solves. A general graph has
no such recurrence, so this is a local search. It starts with everything stored, and lowers the
budget a step at a time. For each budget it drops stored values until the plan fits (`_evict`),
uses the room that is left (`_fill`), and tries exchanges (`_improve`). The result is a sequence of
plans with less and less memory, which does not depend on any limit.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxcau.interpreters.plan.condensing import Condensed
from jaxcau.jaxprs.lists import bits_of

# Writing a byte and reading it back takes about as long as this many operations of a product.
_WORK_PER_STORED_BYTE = 2
_STEP_DOWN = 0.93
# To price all the spans again after each drop would take a deep network quadratic time.
_PRICES_FOR_EACH_DROP = 64
_EXCHANGES_PER_BUDGET = 24
# Each move looks at every value. With more than this, there are fewer exchanges and fewer budgets.
_MANY_VALUES = 600
# A value that takes this many units to compute again is dear, however many more it takes.
_LONG_WAY = 300
# Exchanges are slow where a pass is long, as in a transformer. Their effort is counted in units
# visited, and not in seconds, so that every host finds the same plan.
_EFFORT_PER_BUDGET = 20_000
# Exchanges are not expected to divide the work by more than this.
_MOST_GAIN = 4
# Where they save less than this share of it, they pause for more and more budgets.
_LEAST_GAIN, _LONGEST_PAUSE = 0.004, 8


@dataclasses.dataclass(frozen=True)
class Storage:
    kept: tuple[int, ...]
    work: float
    products: float
    peak: float
    """The most bytes in any pass, including those that are there whatever the plan."""


class _Run(NamedTuple):
    """The cost of one pass, and the sets of values that it reads back and computes."""

    work: float
    products: float
    read: int
    computed: int


class _Span(NamedTuple):
    """A value, kept from the end of pass `first` to the start of pass `last`."""

    bit: int
    first: int
    last: int


def _passes(start: int, end: int) -> int:
    """The set of the passes from `start` up to `end`, as bits."""
    return (1 << end) - (1 << start)


def _first_of(members: int) -> int:
    return _last_of(members & -members)


def _last_of(members: int) -> int:
    """-1 for the empty set."""
    return members.bit_length() - 1


def _run(problem: Condensed, needed: int, available: int, most_units: int = -1) -> _Run:
    """What it takes to get `needed` from `available`, or the last `most_units` of that."""
    units, work, products, computed = problem.units, 0.0, 0.0, 0
    missing = needed & ~available
    while missing and most_units:
        most_units -= 1
        own_work, own_products, inputs, outputs = units[_last_of(missing)]
        work += own_work
        products += own_products
        computed |= outputs
        needed |= inputs
        missing = needed & ~(available | computed)
    return _Run(work, products, needed & available, computed)


def keeping_everything(problem: Condensed) -> list[int]:
    """The plan in which no unit runs twice."""
    done, runs = [0], []
    for goals, given in zip(problem.goals, problem.given, strict=True):
        runs.append(_run(problem, goals, done[-1] | given))
        done.append(done[-1] | runs[-1].computed & problem.storable)
    kept = [0] * len(done)
    for p in reversed(range(len(runs))):
        # A pass can store what it is given, but only if that is cut into its own chunks.
        renewable = problem.given[p] & problem.in_chunks[p]
        kept[p] = (kept[p + 1] | runs[p].read) & done[p] & ~renewable
    return kept


class Search:
    """A plan that is changed one span at a time.

    The state is `_kept`, and the rest is derived from it. For each pass p, `_runs[p]` is what it
    reads back and computes, and `_memory[p]` is its bytes. `_read_in`, `_computed_in` and
    `_kept_at` hold the same facts by value. Whatever changes `_kept` updates the rest, for the
    passes that the change affects.
    """

    def __init__(self, problem: Condensed, fixed: Sequence[float], kept: Sequence[int]) -> None:
        """`fixed` has, for each pass, the bytes that are in use whatever is stored.

        The search starts from the plan `kept`.
        """
        self._problem, self._fixed, self._count = problem, list(fixed), len(problem.goals)
        self._sizes = [var.local_bytes if var else 0 for var in problem.vars]
        self._alike = [(mask, self._sizes[_last_of(mask)]) for mask in problem.alike]
        self._alike_to = {bit: mask for mask in problem.alike for bit in bits_of(mask)}
        self._kept = [0] * len(kept)
        self._runs = [_Run(0, 0, 0, 0)] * self._count
        self._memory = np.zeros(self._count)
        self._readers: dict[int, collections.Counter[int]] = {}
        self._savings: dict[int, dict[int, float]] = collections.defaultdict(dict)
        self._effort, self._haste = 0, max(len(self._sizes) / _MANY_VALUES, 1)
        # For each value, as bits over the passes: those that read it back, that compute it, and
        # at whose start it is kept.
        self._read_in, self._computed_in, self._kept_at = ([0] * len(self._sizes) for _ in range(3))
        self._replace_kept(kept)
        for p in range(self._count):
            self._refresh(p)

    # Plans

    def by_falling_memory(self, most_work: float) -> Iterator[Storage]:
        """Plans with less and less memory, down to one that stores nothing.

        Those with far more than `most_work` are not improved. They would be of no use, and in a
        chain of L passes that stores nothing, looking for exchanges takes O(L³).
        """
        self._drop_what_is_cheap()
        floor = max(self._fixed, default=0)
        step_down = _STEP_DOWN ** math.sqrt(self._haste)
        next_try = pause = 0
        for number in itertools.count():
            yield (plan := self.plan())
            if plan.peak <= floor:
                return
            budget = floor + step_down * (plan.peak - floor)
            self._evict(budget)
            self._fill(budget)
            if number >= next_try and (before := self._work()) <= _MOST_GAIN * most_work:
                self._improve(budget)
                has_paid = before - self._work() > _LEAST_GAIN * before
                pause = 0 if has_paid else min(pause + 1, _LONGEST_PAUSE)
                next_try = number + pause

    # The state

    def plan(self) -> Storage:
        products = sum(run.products for run in self._runs)
        return Storage(tuple(self._kept), self._work(), products, self._memory.max(initial=0))

    def _work(self) -> float:
        return sum(run.work for run in self._runs)

    def _needs(self, p: int) -> tuple[int, int]:
        """The values that pass `p` must produce, and those that it can read back."""
        kept = self._kept
        return self._problem.goals[p] | kept[p + 1] & ~kept[p], kept[p] | self._problem.given[p]

    def _bytes(self, p: int, before: int, after: int) -> float:
        either = before | after
        return self._fixed[p] + sum(
            size * max((before & mask).bit_count(), (after & mask).bit_count())
            for mask, size in self._alike
            if either & mask
        )

    def _refresh(self, p: int) -> None:
        old, new = self._runs[p], _run(self._problem, *self._needs(p))
        self._runs[p] = new
        self._readers.pop(p, None)
        self._savings.pop(p, None)
        self._effort += new.computed.bit_count()
        self._memory[p] = self._bytes(p, self._kept[p], self._kept[p + 1])
        for bit in bits_of(old.read ^ new.read):
            self._read_in[bit] ^= 1 << p
        for bit in bits_of(old.computed ^ new.computed):
            self._computed_in[bit] ^= 1 << p

    def _load(self, kept: Sequence[int]) -> None:
        for p in {q - back for q in self._replace_kept(kept) for back in (1, 0)}:
            self._refresh(p)

    def _replace_kept(self, kept: Sequence[int]) -> list[int]:
        """Returns the passes that now start with other values."""
        changed = [p for p, values in enumerate(kept) if values != self._kept[p]]
        for p in changed:
            for bit in bits_of(kept[p] ^ self._kept[p]):
                self._kept_at[bit] ^= 1 << p
        self._kept = list(kept)
        return changed

    def _set(self, span: _Span, is_kept: bool) -> None:
        """Keep a value over a span, or stop keeping it. Then free what nothing reads any more."""
        bit, first, last = span
        for p in range(first + 1, last + 1):
            self._kept[p] = self._kept[p] | 1 << bit if is_kept else self._kept[p] & ~(1 << bit)
        starts = _passes(first + 1, last + 1)
        self._kept_at[bit] = (
            self._kept_at[bit] | starts if is_kept else self._kept_at[bit] & ~starts
        )
        self._memory[first + 1 : last] += self._sizes[bit] * (1 if is_kept else -1)
        readers = self._computed_in[bit] & starts if is_kept else 0
        touched = {first, last, *bits_of(readers)}
        for p in touched:
            self._refresh(p)
        for p in touched:
            while unread := self._kept[p] & ~self._kept[p + 1] & ~self._runs[p].read:
                self._set(self._span_at(_last_of(unread), p), False)

    def _span_at(self, bit: int, p: int) -> _Span:
        """The stretch around the start of pass `p` in which a kept value is not used."""
        read, kept = self._read_in[bit], self._kept_at[bit]
        # It begins in the last pass before `p` that reads the value, or starts without it.
        before = (read | ~kept) & _passes(0, p)
        # It ends in the first pass from `p` on that reads the value, or does not hand it on.
        after = (read | ~kept >> 1) & _passes(p, self._count + 1)
        return _Span(bit, _last_of(before), _first_of(after))

    def _cost(self, span: _Span) -> float:
        """The work that is added if a value is not kept over `span`. A long way is cut short."""
        available = self._needs(span.last)[1] | self._runs[span.last].computed
        return _run(self._problem, 1 << span.bit, available & ~(1 << span.bit), _LONG_WAY).work

    def _saving(self, bit: int, p: int) -> float:
        """The work that pass `p` is spared if it can read a value back.

        A unit is spared when the last reader of its outputs is, so this visits only those units.
        """
        if bit in self._savings[p]:
            return self._savings[p][bit]
        readers = self._readers_in(p)
        lost = collections.Counter({bit: readers[bit]})
        stack, spared, saving = [bit] if readers[bit] else [], 0, 0.0
        while stack:
            unit = self._problem.units[stack.pop()]
            if unit.outputs & spared or any(lost[b] < readers[b] for b in bits_of(unit.outputs)):
                continue
            spared, saving = spared | unit.outputs, saving + unit.work
            for operand in bits_of(unit.inputs):
                lost[operand] += 1
                if lost[operand] == readers[operand]:
                    stack.append(operand)
        self._savings[p][bit] = saving
        return saving

    def _readers_in(self, p: int) -> collections.Counter[int]:
        """For each value that pass `p` has to compute, how many of its units and goals need it."""
        if p not in self._readers:
            needed, available = self._needs(p)
            units = map(self._problem.units.__getitem__, bits_of(self._runs[p].computed))
            operands = {unit.outputs: unit.inputs for unit in units}.values()
            self._readers[p] = collections.Counter(
                bit for mask in (needed, *operands) for bit in bits_of(mask & ~available)
            )
            self._effort += len(operands)
        return self._readers[p]

    # Moves

    def _drop_what_is_cheap(self) -> None:
        for p in reversed(range(self._count)):
            for bit in bits_of(self._kept[p] & ~self._kept[p + 1]):
                if self._kept[p] >> bit & 1:
                    span = self._span_at(bit, p)
                    if self._cost(span) < _WORK_PER_STORED_BYTE * self._problem.sizes[bit]:
                        self._set(span, False)

    def _evict(self, budget: float, protected: int = 0) -> bool:
        """Drop the spans that cost least for the excess that they remove, until the plan fits."""
        while (excess := self._memory - budget).max() > 1e-3:
            p = int(excess.argmax())
            relief: dict[float, list[float]] = {}

            def price(span: _Span) -> float:
                size = self._sizes[span.bit]
                if size not in relief:  # noqa: B023
                    relief[size] = [0, *np.cumsum(excess.clip(0, size)).tolist()]  # noqa: B023
                sums = relief[size]  # noqa: B023
                inside = sums[span.last] - sums[span.first + 1]
                # At its two ends a span may share a buffer, and then frees nothing.
                gain = (inside + sums[span.last + 1] - sums[span.first]) / 2
                return self._cost(span) / (gain + 1e-9)

            spans = [
                self._span_at(b, q) for q in (p, p + 1) for b in bits_of(self._kept[q] & ~protected)
            ]
            if not spans:
                return False
            prices = {span: price(span) for span in dict.fromkeys(spans)}
            self._effort += len(prices)
            count = 1 + len(prices) // _PRICES_FOR_EACH_DROP
            cheapest, *others = sorted(prices, key=prices.__getitem__)[:count]
            self._set(cheapest, False)
            for span in others:
                # A drop may have freed another span too, or made it dearer.
                is_kept = self._kept[span.last] >> span.bit & 1
                is_as_it_was = is_kept and self._span_at(span.bit, span.last) == span
                if is_as_it_was and self._memory[p] > budget and price(span) <= prices[span]:
                    self._set(span, False)
        return True

    def _possible_spans(self, budget: float | None) -> list[tuple[float, _Span]]:
        """Spans that would save work, and fit `budget`, the best for their bytes first."""
        problem, found = self._problem, []
        for p, run in enumerate(self._runs):
            for bit in bits_of(run.computed & problem.storable & ~self._kept[p]):
                first = _last_of((self._computed_in[bit] | self._kept_at[bit]) & _passes(0, p))
                span = _Span(bit, first, p)
                if first >= 0 and (budget is None or self._fits(span, budget)):
                    saving = self._saving(bit, p) - _WORK_PER_STORED_BYTE * problem.sizes[bit]
                    if saving > 0:
                        found.append((saving / (self._sizes[bit] * (p - first + 1) + 1), span))
        return sorted(found, reverse=True)

    def _fits(self, span: _Span, budget: float) -> bool:
        (bit, first, last), kept = span, self._kept
        alike, size = self._alike_to[bit], self._sizes[bit]
        for p, side, other in (first, first + 1, first), (last, last, last + 1):
            has_no_spare = (kept[side] & alike).bit_count() >= (kept[other] & alike).bit_count()
            grows = has_no_spare and not kept[side] >> bit & 1
            if self._memory[p] + size * grows > budget:
                return False
        return last == first + 1 or self._memory[first + 1 : last].max() + size <= budget

    def _is_open(self, span: _Span) -> bool:
        """Whether the value is still at hand in the first pass, and not kept in between."""
        bit, first, last = span
        at_hand = (self._computed_in[bit] | self._kept_at[bit]) & _passes(first, first + 1)
        return bool(at_hand) and not self._kept_at[bit] & _passes(first + 1, last + 1)

    def _fill(self, budget: float) -> None:
        """Use the room that is left."""
        while spans := self._possible_spans(budget):
            before = self._work()
            for _, span in spans:
                worth = _WORK_PER_STORED_BYTE * self._problem.sizes[span.bit]
                is_possible = self._is_open(span) and self._fits(span, budget)
                if is_possible and self._saving(span.bit, span.last) > worth:
                    self._set(span, True)
            if self._work() >= before:
                return

    def _improve(self, budget: float) -> None:
        """Force in a span that does not fit, make room for it, and keep a better outcome."""
        tried: set[_Span] = set()
        most_tried = int(_EXCHANGES_PER_BUDGET / self._haste**2)
        spans = self._possible_spans(None) if most_tried else []
        most_effort = self._effort + _EFFORT_PER_BUDGET
        while len(tried) < most_tried and self._effort < most_effort:
            span = next((span for _, span in spans if span not in tried), None)
            if span is None:
                return
            tried.add(span)
            before = self.plan()
            self._set(span, True)
            if fits := self._evict(budget, protected=1 << span.bit):
                self._fill(budget)
            if fits and self._work() < before.work:
                spans = self._possible_spans(None)
            else:
                self._load(before.kept)
