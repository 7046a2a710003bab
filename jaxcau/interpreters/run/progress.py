"""A progress bar that compiled code can draw."""

import dataclasses
import sys
from typing import Any

_WIDTH = 30


@dataclasses.dataclass(frozen=True)
class Bar:
    """A callback. Equal bars compare equal, so that a program with one is compiled only once."""

    title: str
    total: int

    def __call__(self, chunks_done: Any) -> None:
        done = int(chunks_done)
        if 100 * done // self.total == 100 * (done - 1) // self.total and done != 1:
            return
        filled = _WIDTH * done // self.total
        line = f"\r{self.title} [{'#' * filled}{' ' * (_WIDTH - filled)}] {done}/{self.total}"
        print(line, end="\n" if done == self.total else "", file=sys.stderr, flush=True)
