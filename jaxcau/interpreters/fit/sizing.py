"""Dividing the room between what passes store and their chunks.

What to store is chosen first, with the chunks at their *sane* size: the smallest that runs at a
bearable speed. They then grow into the room that is left, as far as that helps. So more memory
never gives more work.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from jaxcau.interpreters.plan import speed
from jaxcau.interpreters.plan.footprint import Footprint, bytes_of_seams, share_read
from jaxcau.interpreters.plan.schedule import PlannedPass
from jaxcau.interpreters.plan.speed import Pace
from jaxcau.interpreters.ways.chunks import Rows

# Where sane chunks would take most of the room, thinner ones are cheaper than storing less. They
# are still given this much for each byte around them.
_SHARE_OF_THE_CHUNKS = 1 / 3
# The bytes of a chunk are the least certain part of the model. It grows as if it took this much.
_CAUTION = 1.5
_SIZES_PER_OCTAVE = 8
_MOST_LEVELS, _LEVELS_TRIED = 32, 3


def leaves_room(
    footprint: Footprint, paces: Mapping[Rows, Pace], least_rows: int, room: float
) -> bool:
    """Whether a schedule is worth taking in `room`, with at least `least_rows` in a chunk."""

    def needed(pass_: PlannedPass) -> float:
        chunk, sane = footprint.chunk(pass_), paces[pass_.rows].sane
        thinnest = sane if pass_.rows.chunk_size else 1
        share = _SHARE_OF_THE_CHUNKS * footprint.floor
        return max(min(chunk.at(sane), share), least_rows * chunk.at(thinnest))

    fullest = sorted(footprint.schedule.passes, key=lambda pass_: -footprint.around[pass_])
    return footprint.floor <= room and all(footprint.around[p] + needed(p) <= room for p in fullest)


def largest_size(
    footprint: Footprint, passes: Sequence[PlannedPass], pace: Pace, room: float
) -> int | None:
    """The chunk size for the passes along one axis that is nearest to the best and fits."""
    rows = passes[0].rows

    def fits(size: int, caution: float = 1) -> bool:
        return all(
            footprint.around_chunks(p, size) + footprint.chunk(p).at(caution * size) <= room
            for p in passes
        )

    if rows.chunk_size:
        return pace.best if fits(pace.best) else None
    downward = (n for n in _steps(pace.most, 1) if fits(n, _CAUTION if n > pace.sane else 1))
    # A carry leaves a state for each chunk, so fewer and larger ones may take less.
    upward = filter(fits, _steps(pace.most, max(rows.local_length // 2, pace.most)))
    if not (size := next(itertools.chain(downward, upward), None)):
        return None
    length, unit = rows.local_length, speed.unit_for(size, pace.multiple)
    even = speed.dividing(length, size, pace.multiple), _dividing_upward(length, size)
    good = [*(n for n in even if length % n == n % unit == 0), size // unit * unit]
    return next((n for n in good if fits(n, 1 if n <= size else _CAUTION)), size)


def _steps(first: int, last: int) -> Iterator[int]:
    """Sizes from `first` to `last`, evenly spaced on a logarithmic scale."""
    count = math.ceil(abs(math.log2(last / first)) * _SIZES_PER_OCTAVE)
    sizes = (round(first * (last / first) ** (step / max(count, 1))) for step in range(count + 1))
    return iter(dict.fromkeys(sizes))


def sizes_to_cut_again(
    footprint: Footprint, passes: Sequence[PlannedPass], pace: Pace, room: float
) -> list[int]:
    """The sizes to try for chunks that get a plan of their own.

    If a carry leaves a state for each chunk, there are so few chunks that those take a third of
    the room, or a quarter, and so on. The levels inside then have as much each.
    """
    rows = passes[0].rows
    if rows.chunk_size:
        return [pace.best]
    sizes = [
        speed.dividing(rows.local_length, size, pace.multiple) for size in (pace.best, pace.sane, 1)
    ]
    if state := max(footprint.states[pass_] for pass_ in passes):
        most = (room - max(footprint.around[pass_] for pass_ in passes)) / state
        levels = (n for n in range(3, _MOST_LEVELS) if (most / n) ** n >= rows.length)
        counts = [most / n for n in itertools.islice(levels, _LEVELS_TRIED)] + [2] * (most > 2)
        fewest = [_dividing_upward(rows.length, math.ceil(rows.length / int(n))) for n in counts]
        sizes += (speed.dividing(rows.length, size) for size in fewest[:1])
        sizes = [size for size in sizes if rows.num_chunks(size) <= most / 2] + fewest
    return [size for size in dict.fromkeys(sizes) if size < rows.length]


def sizes_for_tiles(rows: Rows, plain: int, pace: Pace) -> list[int]:
    """Strips that are several times as wide as their overlap, if that is more than `plain`."""
    sizes = (speed.dividing(rows.local_length, n * pace.sane, pace.multiple) for n in (5, 12))
    return (
        []
        if rows.chunk_size
        else [n for n in dict.fromkeys(sizes) if plain < n <= rows.local_length / 2]
    )


def _dividing_upward(total: int, least: int) -> int:
    """A divisor of `total` a little above `least`, if there is one, or else `least`."""
    return next(
        (n for n in range(least, least + min(least // 4, 10_000) + 1) if total % n == 0), least
    )


def border_of_chunk(pass_: PlannedPass, size: int) -> float:
    """The bytes of the rows and the parts that go into one chunk and come out."""
    # A carry's state is updated where it lies, and the chunk's own plan counts one that it recalls.
    terms = {total: term for total, term in pass_.terms if not total.start}
    total: float = sum(var.value.nbytes for term in terms.values() for var in term)
    for var in *pass_.recalled, *pass_.written, *pass_.stored:
        total += var.value.nbytes * size / var.cut.rows.length if var.cut else 0
    for var, cut in pass_.sliced:
        per_row, overlap = share_read(pass_, var, cut)
        total += var.value.nbytes * (size * per_row + overlap)
    return total + bytes_of_seams(pass_)
