"""On which rows each step of a pass runs, where some rows need their neighbours.

The goals of a pass need a chunk's own rows, so a total counts each row once. From there this goes
backward. A step runs on the windows that its readers need, and needs of each operand those same
windows, or what its `Near` makes of them:

    y = conv(h) + roll(h, 1)      y: own      h: own, widened by 1; and its last row

Windows that lie close together are joined, so most values have one. Rows beyond the ends of an
array are computed like any others, from arbitrary numbers. Only a `Near` way reads them, and it
puts its own padding in their place.
"""

import collections
import itertools
import math
from collections.abc import Iterable, Sequence
from fractions import Fraction

from jaxcau.interpreters.cuts.program import Step, Var
from jaxcau.interpreters.ways.chunks import OWN, Cut, Window

# Beyond this many, the windows of a value are joined however far apart they lie.
_MOST_WINDOWS = 8


class Windows:
    """Those of one chunk. The last has others, if some arrays have more entries than the rows."""

    def __init__(
        self, steps: Sequence[Step], goals: Iterable[Step], results: Iterable[Var], is_last: bool
    ) -> None:
        """The `goals` must run on the chunk's own rows, and the `results` must have those."""
        self._is_last = is_last
        self._needs: dict[tuple[Var, Cut | None], set[Window]] = collections.defaultdict(set)
        self.of_step: dict[Step, list[Window]] = {}
        own = set(goals)
        for var in results:
            self._needs[var, var.cut].add(self.own(var.cut))
        for step in reversed(steps):
            needs = {self.own(step.cut)} if step in own else set()
            for var in step.outputs:
                read = self._needs.pop((var, var.cut), set())
                needs |= read if var.cut or not read else {self.own(step.cut)}
            if any(var.has_seam for var in step.outputs):
                needs = _with_one_moving(needs)
            self.of_step[step] = _joined(_rounded(needs, step), step.cut)
            for window in self.of_step[step]:
                for position, pair in enumerate(zip(step.inputs, step.reads, strict=True)):
                    self._needs[pair].update(rows_needed(wanted(step, position, window), pair[1]))

    def own(self, cut: Cut | None) -> Window:
        if self._is_last and cut and not cut.is_all:
            return Window(0, Fraction(cut.extra, cut.inner))
        return OWN

    def of_source(self, var: Var, cut: Cut) -> list[Window]:
        """What the chunk reads of an array that it does not compute."""
        return _joined(self._needs.get((var, cut), ()), cut)


def wanted(step: Step, position: int, window: Window) -> Window:
    """The rows of an operand that `step` must be given, to run on `window`."""
    near, cut = step.nears[position] if step.nears else None, step.reads[position]
    if cut is None or cut.is_all:
        return OWN
    return window.for_operand(near, cut) if near else window


def rows_needed(window: Window, cut: Cut | None) -> list[Window]:
    """The rows that must be at hand, for those of `window` that exist to be taken from them."""
    if cut is None or cut.is_all:
        return [window]
    end, rows = Fraction(cut.entries, cut.inner), cut.rows.length
    if not window.sign:
        window = Window(max(window.low, 0), min(window.high, end), 0)
    first, last = window.low - rows * (window.sign < 0), window.high + rows * (window.sign > 0)
    return [window] if max(first, 0) < min(last, end) else []


def _rounded(windows: Iterable[Window], step: Step) -> list[Window]:
    """Widens `windows` to whole entries of the step's axis, and to starts that its strides fit."""
    inner = step.cut.inner if step.cut else 1
    grain = Fraction(math.lcm(*(near.stride.denominator for near in step.nears if near)), inner)
    return [
        Window(low // grain * grain, Fraction(math.ceil(high * inner), inner), sign)
        for low, high, sign in windows
    ]


def _with_one_moving(windows: set[Window]) -> set[Window]:
    """Then a chunk has all that it shares with earlier ones in common with the one before it."""
    if not (moving := {window for window in windows if window.sign > 0}):
        return windows
    return windows - moving | {Window(min(w.low for w in moving), max(w.high for w in moving))}


def _joined(windows: Iterable[Window], cut: Cut | None) -> list[Window]:
    """Joins those between which there are fewer rows than a second window would add."""
    joined = sorted(set(windows), key=lambda window: (-abs(window.sign), -window.sign, *window))
    while cut and len(joined) > 1:
        chunk = max(cut.rows.chunk_size or math.isqrt(cut.rows.local_length), 4)
        gaps = [
            (b.low - a.high - chunk * abs(a.sign), number)
            for number, (a, b) in enumerate(itertools.pairwise(joined))
            if a.sign == b.sign
        ]
        if not gaps or (min(gaps)[0] > 0 and len(joined) <= _MOST_WINDOWS):
            break
        number = min(gaps)[1]
        a, b = joined[number : number + 2]
        joined[number : number + 2] = [a._replace(high=max(a.high, b.high))]
    return joined


def rows_in(windows: Iterable[Window], cut: Cut) -> tuple[float, float]:
    """The share of a value that they hold: for each row of the chunk, and whatever its size."""
    if cut.is_all:
        return 0, 1
    row = cut.inner / cut.entries if cut.is_loose else 1 / cut.rows.length
    sizes = [(abs(window.sign), window.width) for window in windows]
    return row * sum(count for count, _ in sizes), row * float(sum(width for _, width in sizes))
