"""The rules that list the ways to cut each primitive, one file for each family.

A rule takes a `Node` and returns its `Way`s. This is all that `transpose` needs:

    @rule_for("transpose")
    def transpose(node):
        return (Way([source], [axis]) for axis, source in enumerate(node.params["permutation"]))

Start with `elementwise` and `products`. Control flow is not here, since its ways depend on its
body: see `cuts/control/through`.
"""

from collections.abc import Iterable

from jaxcau.interpreters.graph.nodes import Node
from jaxcau.interpreters.ways.families import (
    elementwise,
    foreign,
    indexing,
    kernels,
    linalg,
    products,
    random_bits,
    reductions,
    rowwise,
    sequences,
    shapes,
    slices,
    windows,
)
from jaxcau.interpreters.ways.way import RULES, Way
from jaxcau.jaxprs import known

__all__ = [
    "elementwise",
    "foreign",
    "indexing",
    "kernels",
    "linalg",
    "products",
    "random_bits",
    "reductions",
    "rowwise",
    "sequences",
    "shapes",
    "slices",
    "ways_of",
    "windows",
]


def ways_of(node: Node) -> Iterable[Way]:
    """The ways to cut `node`, the better ones first.

    A node with side effects has none, since each chunk would repeat them. The exception is
    `rowwise_p`, whose effects happen once for each row.
    """
    registered = foreign.RULES.get(node.eqn.primitive)
    if node.has_effects and not node.sample:
        return ()
    if known.unknown_parameters(node.eqn) and not registered:
        return ()
    with node.eqn.ctx.manager:  # Such as `threefry_partitionable`, as it was for this equation.
        return list((registered or RULES.get(node.name, foreign.if_batching_says_so))(node))
