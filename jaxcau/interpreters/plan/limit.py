"""Finding the plan with the least work that fits a memory limit.

The model in `memory` proposes a plan. The plan is compiled, and XLA's count of its temporary bytes
either accepts it or corrects the model. What to store is chosen first, at the *sane* chunk size:
the smallest that runs at a bearable speed. The chunk then grows into the room that is left, up to
the *best* size. So more memory never gives more work.
"""

import math
import sys
from collections.abc import Callable, Iterator

from jaxcau.interpreters.cuts.cutting import CutFunction
from jaxcau.interpreters.plan import speed
from jaxcau.interpreters.plan.memory import Footprint, least_whole_bytes
from jaxcau.interpreters.plan.planner import Plan, Planner
from jaxcau.interpreters.plan.report import largest_obstacles, show_bytes
from jaxcau.interpreters.plan.schedule import Sizes
from jaxcau.interpreters.plan.storage import Storage
from jaxcau.primitives.chunked import Chunking

Measure = Callable[[Plan | None], float | None]
"""Gives XLA's count of a plan's temporary bytes, or None if there is no count. Passing None in
place of a plan measures the function without chunks."""

# XLA may place a few buffers differently in the user's program than in ours, compiled alone.
_MARGIN = 1.02
_MOST_COMPILATIONS = 8
# A plan with less memory can have less work by luck, but not once the work has grown this much.
_LUCK = 1.25
# Two rows that need this many times the memory of one show that one row is a special case.
_CLIFF = 4


class NoPlanFitsError(ValueError):
    """Even the plan with the least memory exceeds `memory_limit`."""

    needed = 0
    """The least limit that would do."""


def fit(function: CutFunction, chunking: Chunking, measure: Measure, is_cpu: bool) -> Plan | None:
    """The plan for `chunking.memory_limit`, or None if the function fits without chunks."""
    return _Search(function, chunking, measure, is_cpu).run()


class _Search:
    """One search for a plan. It remembers the plans, models and measurements that it has made.

    Invariant: a plan is returned only if its bytes, as `_bytes` gives them, are within `_room`.
    """

    def __init__(
        self, function: CutFunction, chunking: Chunking, measure: Measure, is_cpu: bool
    ) -> None:
        assert chunking.memory_limit is not None
        self._function, self._chunking, self._measure = function, chunking, measure
        self._is_cpu = is_cpu
        self._room = (chunking.memory_limit - chunking.reserved) / _MARGIN
        self._least_whole = least_whole_bytes(function.graph) / chunking.shards.count
        self._planner = Planner(function.program, chunking.recompute, chunking.shards.count)
        self._unseen_plans = self._planner.by_falling_memory()
        self._seen_plans: list[Storage] = []
        self._footprints: dict[Storage, Footprint] = {}
        self._measured: dict[tuple[Storage, int], float] = {}
        self._measured_whole: float | None = None

    def run(self) -> Plan | None:
        chunking = self._chunking
        if self._least_whole <= self._room and self._bytes_whole() <= self._room:
            return None
        if chunking.chunk_size is None:
            schedule = self._planner.schedule(self._planner.everything)
            sane, best = speed.chunk_sizes(schedule, self._sizes(1), chunking.rows, self._is_cpu)
        else:
            sane = best = chunking.chunk_size

        # Each trial that does not fit shows by how much the model is too low. The next is planned
        # for that much less room, and a tenth more.
        model_error = 0.0
        for _ in range(_MOST_COMPILATIONS):
            room = self._room - model_error
            storage = self._least_work(sane, room)
            if storage is None:
                break
            size = self._largest_size(storage, sane, best, room)
            needed = self._bytes(storage, size)
            if needed <= self._room:
                return self._plan(storage, size)
            model_error = max(1.1 * (needed - self._model(storage, size)), 1.1 * model_error)
        return self._with_least_memory(sane)

    def _with_least_memory(self, sane: int) -> Plan | None:
        """The last resort, when no plan was found at a sane speed.

        It takes the plan with the least memory, and shrinks the chunk until XLA's count fits.
        """
        self._seen_plans += self._unseen_plans
        smallest = self._chunking.chunk_size or 1
        storage = min(self._seen_plans, key=lambda plan: (self._model(plan, smallest), plan.work))
        least = self._bytes(storage, smallest)
        if least > self._room:
            return self._whole_or_raise(self._plan(storage, smallest), least)
        size = sane
        while size > smallest:
            size = speed.dividing(self._sizes(1).local_rows(self._chunking.rows), size)
            if (needed := self._bytes(storage, size)) <= self._room:
                return self._plan(storage, size)
            # Memory is close to linear in the chunk size.
            size = int(min(0.9 * size * (self._room - least) / (needed - least), 0.8 * size))
        if sane > _CLIFF * smallest and self._bytes(storage, 2) > max(self._room, _CLIFF * least):
            # XLA can fuse one row's outer product into a weight's gradient, and so needs no buffer
            # for it. Such a plan fits, but reads and writes the whole gradient for each row.
            note = "With chunk_size=1 it would fit, but run many times slower."
            return self._whole_or_raise(self._plan(storage, sane), self._bytes(storage, sane), note)
        return self._plan(storage, smallest)

    def _plans_by_falling_memory(self) -> Iterator[Storage]:
        """The plans that were already found, and then new ones. Finding one can be slow."""
        yield from list(self._seen_plans)
        for storage in self._unseen_plans:
            self._seen_plans.append(storage)
            self._say(f"a plan that stores {show_bytes(storage.peak)}")
            yield storage

    def _least_work(self, size: int, room: float) -> Storage | None:
        """The plan with the least work that the model fits into `room` with chunks of `size`.

        Work mostly rises as memory falls, so the search stops soon after the first plan that fits.
        """
        fitting: list[Storage] = []
        for storage in self._plans_by_falling_memory():
            if fitting and storage.work > _LUCK * fitting[0].work:
                break
            if storage.peak <= room and self._model(storage, size) <= room:
                fitting.append(storage)
                if storage.products <= self._planner.everything.products:
                    break
        return min(fitting, key=lambda plan: (plan.products, plan.work), default=None)

    def _largest_size(self, storage: Storage, sane: int, best: int, room: float) -> int:
        """The largest chunk size up to `best` that the model fits into `room`, or else `sane`.

        It is then rounded down to a divisor of the rows, if there is one near.
        """
        # Bisection: `low` fits or is `sane`, and the answer is at most `high`.
        low, high = sane, best
        while low < high:
            middle = (low + high + 1) // 2
            if self._model(storage, middle, cautious=True) <= room:
                low = middle
            else:
                high = middle - 1
        rows = self._sizes(1).local_rows(self._chunking.rows)
        return self._chunking.chunk_size or speed.dividing(rows, low)

    def _sizes(self, chunk_size: int) -> Sizes:
        return Sizes(chunk_size, self._function.scales, self._chunking.shards)

    def _plan(self, storage: Storage, size: int) -> Plan:
        return Plan(self._planner, storage, self._sizes(size))

    def _model(self, storage: Storage, size: int, cautious: bool = False) -> float:
        """The model's bytes for a plan.

        Those of a chunk are the least certain part, so `cautious` counts them 1.5 times.
        """
        if storage not in self._footprints:
            schedule = self._planner.schedule(storage)
            self._footprints[storage] = Footprint(schedule, self._chunking.shards.count)
        modelled_size = size + size // 2 if cautious else size
        return self._footprints[storage].at(self._sizes(modelled_size))

    def _bytes(self, storage: Storage, size: int) -> float:
        """XLA's count of a plan's temporary bytes, or the cautious model's if there is no count."""
        if (storage, size) not in self._measured:
            self._say(f"compiling a trial in chunks of {size}")
            measured = self._measure(self._plan(storage, size))
            guess = self._model(storage, size, cautious=True)
            self._measured[storage, size] = guess if measured is None else measured
        return self._measured[storage, size]

    def _say(self, text: str) -> None:
        if self._chunking.progress:
            print(f"{self._chunking.name}, planning: {text}", file=sys.stderr, flush=True)

    def _bytes_whole(self) -> float:
        """The temporary bytes without chunks, or infinity if the user has named a chunk size."""
        if self._chunking.chunk_size is not None:
            return math.inf
        if self._measured_whole is None:
            self._say("trying it whole")
            measured = self._measure(None)
            self._measured_whole = 4 * self._least_whole if measured is None else measured
        return self._measured_whole

    def _whole_or_raise(self, smallest: Plan, least: float, *notes: str) -> Plan | None:
        """No plan in chunks fits: the `smallest` needs `least` bytes. The whole function may."""
        chunking = self._chunking
        if self._least_whole < least:
            least = min(least, self._bytes_whole())
        if least <= self._room:
            return None
        needed = int(_MARGIN * least) + 1 + chunking.reserved
        in_units = f" ({show_bytes(needed)})" if needed >= 2**20 else ""
        lines = [
            f"No plan fits memory_limit={chunking.memory_limit}. The smallest, with "
            f"chunk_size={smallest.sizes.chunk_size}, needs {needed} bytes{in_units}. "
            "Raise the limit to that, or change what takes the most:",
            *largest_obstacles(smallest),
        ]
        if chunking.reserved:
            lines.append(
                f"{show_bytes(chunking.reserved)} for the results, and what they hand to the "
                "derivative"
            )
        error = NoPlanFitsError("\n  ".join(lines))
        for note in notes:
            error.add_note(note)
        error.needed = needed
        raise error
