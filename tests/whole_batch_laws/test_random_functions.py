"""A seeded sample of the long search, and the programs in which it has found a fault."""

import pytest

from .checking import check
from .programs import Program, draw

SHRUNK = {
    "a minimum whose operand XLA computes twice in one pass": (
        [("binary", 0, 4, 32), ("reduce", 0, 3, 784)],
        (6, 4, 4),
        0,
        "chunked",
        3,
        None,
        (),
        ("grad",),
    ),
    "a maximum whose axes vmap has made NumPy integers": (
        [("cond", 0, 4, 220), ("select", 0, 0, 294)],
        (8, 8),
        1,
        "apply_chunked",
        5,
        None,
        ("vmap",),
        (),
    ),
}


@pytest.mark.parametrize("name", SHRUNK)
def test_a_shrunk_program_agrees(name):
    assert check(Program(*SHRUNK[name])) == ("agrees", "")


@pytest.mark.parametrize("seed", range(6))
def test_a_random_program_agrees(seed):
    assert check(draw(seed)) == ("agrees", "")
