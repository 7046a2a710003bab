"""Progress bars: one that compiled code can draw, and one for a loop in Python."""

import dataclasses
import datetime
import sys
import time
from collections.abc import Callable, Sequence
from typing import SupportsInt

_WIDTH = 30


@dataclasses.dataclass(frozen=True)
class Bar:
    """A callback. Equal bars compare equal, so that a program with one is compiled only once."""

    title: str
    total: int

    def __call__(self, chunks_done: SupportsInt) -> None:
        done = int(chunks_done)
        if 100 * done // self.total == 100 * (done - 1) // self.total and done != 1:
            return
        _draw(self.title, done, self.total, f"{done}/{self.total}")


class RowsBar:
    """Shows the pass, its rows, and the time left for all passes, going by their work."""

    def __init__(self, work: Sequence[float], rows: Sequence[int]) -> None:
        self._work, self._rows, self._started = work, rows, time.monotonic()

    def for_pass(self, number: int) -> Callable[[int], None]:
        """A function to call with the size of each chunk that is done."""
        done, total = 0, self._rows[number]

        def report(size: int) -> None:
            nonlocal done
            done += size
            if done == size or 100 * done // total > 100 * (done - size) // total:
                share = (sum(self._work[:number]) + self._work[number] * done / total) / sum(
                    self._work
                )
                seconds = round((time.monotonic() - self._started) * (1 / share - 1))
                text = f"{done:,}/{total:,} rows, {datetime.timedelta(seconds=seconds)} left"
                _draw(f"pass {number + 1} of {len(self._rows)}", done, total, text)

        return report


def _draw(title: str, done: int, total: int, text: str) -> None:
    filled = _WIDTH * done // total
    line = f"\r{title} [{'#' * filled}{' ' * (_WIDTH - filled)}] {text}"
    print(line, end="\n" if done == total else "", file=sys.stderr, flush=True)
