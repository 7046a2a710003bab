"""The rules that list the ways to cut each primitive, one file for each family.

Start with `elementwise` and `products`. Control flow is not here, since its ways depend on its
body: see `cuts/control_flow`.
"""

from collections.abc import Iterable

from jaxcau.interpreters.cuts.families import (
    elementwise,
    indexing,
    linalg,
    products,
    random_bits,
    reductions,
    sequences,
    shapes,
    slices,
    windows,
)
from jaxcau.interpreters.cuts.graph import Node
from jaxcau.interpreters.cuts.ways import RULES, Way

__all__ = [
    "elementwise",
    "indexing",
    "linalg",
    "products",
    "random_bits",
    "reductions",
    "sequences",
    "shapes",
    "slices",
    "ways_of",
    "windows",
]


def ways_of(node: Node) -> Iterable[Way]:
    """The ways to cut `node`, the better ones first. An effect must see whole values."""
    if node.has_effects:
        return ()
    return RULES.get(node.name, elementwise.if_batching_says_so)(node)
