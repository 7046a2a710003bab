"""A seeded sample of the long search, for each way to batch."""

import collections
from itertools import islice

import pytest

from .checking import check
from .programs import resolve, ways_to_batch
from .strategies import WAYS, distinct_programs

PROGRAMS_PER_WEIGHT = 2.75


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.slow
def test_programs_give_the_right_answer_or_a_documented_error(way):
    programs = list(islice(distinct_programs(0, way), max(int(WAYS[way] * PROGRAMS_PER_WEIGHT), 4)))
    agreeing = collections.Counter()
    for program in programs:
        verdict = check(program)
        assert verdict.outcome != "fails", f"{verdict.kind}\n{program}\n{verdict.details}"
        if verdict.outcome == "agrees":
            agreeing.update(ways_to_batch(resolve(program)[1]))
    assert agreeing[way] >= len(programs) / 2, "Too few programs pooled and were compared."
