"""Dividing the room between what passes store and their chunks.

What to store is chosen first, with the chunks at their *sane* size: the smallest that runs at a
bearable speed. They then grow into the room that is left, up to the *best* size. So more memory
never gives more work.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

from jaxcau.interpreters.plan import speed
from jaxcau.interpreters.plan.footprint import Footprint
from jaxcau.interpreters.plan.schedule import PlannedPass
from jaxcau.interpreters.plan.speed import Pace
from jaxcau.interpreters.ways.chunks import Rows

# Where sane chunks would take most of the room, thinner ones are cheaper than storing less. They
# are still given this much for each byte around them.
_SHARE_OF_THE_CHUNKS = 1 / 3
# The bytes of a chunk are the least certain part of the model. It grows as if it took this much.
_CAUTION = 1.5
_SIZES_PER_OCTAVE = 8


def least_room(footprint: Footprint, paces: Mapping[Rows, Pace], least_rows: int) -> float:
    """The room for which a schedule is worth taking, with at least `least_rows` in a chunk."""
    share, room = _SHARE_OF_THE_CHUNKS * footprint.floor, footprint.floor
    for pass_, chunk in footprint.chunks.items():
        sane = paces[pass_.rows].sane
        thinnest = sane if pass_.rows.chunk_size else 1
        needed = max(min(chunk.at(sane), share), least_rows * chunk.at(thinnest))
        room = max(room, footprint.around[pass_] + needed)
    return room


def largest_size(
    footprint: Footprint, passes: Sequence[PlannedPass], pace: Pace, room: float
) -> int | None:
    """The chunk size for the passes along one axis that is nearest to the best and fits."""
    rows = passes[0].rows

    def fits(size: int, caution: float = 1) -> bool:
        return all(
            footprint.around_chunks(p, size) + footprint.chunks[p].at(caution * size) <= room
            for p in passes
        )

    if rows.chunk_size:
        return pace.best if fits(pace.best) else None
    for size in _steps(pace.best, 1):
        if fits(size, _CAUTION if size > pace.sane else 1):
            even = speed.dividing(rows.local_length, size)
            return even if fits(even) else size
    # A carry leaves a state for each chunk, so fewer and larger ones may take less.
    return next(filter(fits, _steps(pace.best, max(rows.local_length // 2, pace.best))), None)


def _steps(first: int, last: int) -> Iterator[int]:
    """Sizes from `first` to `last`, evenly spaced on a logarithmic scale."""
    count = math.ceil(abs(math.log2(last / first)) * _SIZES_PER_OCTAVE)
    sizes = (round(first * (last / first) ** (step / max(count, 1))) for step in range(count + 1))
    return iter(dict.fromkeys(sizes))


def sizes_to_cut_again(rows: Rows, pace: Pace) -> list[int]:
    """The sizes to try for chunks that get a plan of their own."""
    if rows.chunk_size:
        return [pace.best]
    return list(
        dict.fromkeys(speed.dividing(rows.local_length, n) for n in (pace.best, pace.sane, 1))
    )


def border_of_chunk(pass_: PlannedPass, size: int) -> float:
    """The bytes of the rows and the parts that go into one chunk and come out."""
    passing = [(var, var.cut) for var in (*pass_.recalled, *pass_.written, *pass_.stored)]
    passing += pass_.sliced
    totals = dict(pass_.terms).values()
    return sum(var.value.nbytes for term in totals for var in term) + sum(
        var.value.nbytes * (size / cut.rows.length if cut else 1) for var, cut in passing
    )
