"""Decides which neighbouring rows a chunk computes itself, and which it reads back.

A way with a `Near` operand needs more rows of it than the chunk's own. So does all that the operand
is computed from, and those values are *overlapped*. `plan/windows` works out by how much:

    h = conv(x)       rows -1 to +1 of h need rows -2 to +2 of x
    y = conv(h)       a chunk of y needs rows -1 to +1 of h

That ends at a read that is *apart*. Its value is written whole by an earlier pass, from which any
rows can be had. There are two reasons for one. The producer may be unable to give a row twice, as
with a callback or a cumulative sum. Or the overlap may have grown too wide: the depth of the graph
is then divided into *stretches*, and each starts again from what the one before has written.
"""

import collections
import dataclasses
from collections.abc import Container, Iterator

from jaxcau.interpreters.cuts.options.propagation import Option, takes_any_rows
from jaxcau.interpreters.graph.nodes import Graph, Node, Value
from jaxcau.interpreters.ways.chunks import Cut

OptionsTaken = dict[Node, list[Option | None]]
"""For each node, the options that it runs under. None means that it runs on whole arrays."""

Copy = tuple[Value, Cut]
"""A value, as it is computed along one cut."""


def can_overlap(node: Node, option: Option) -> bool:
    """Whether a chunk may run it on other rows than its own."""
    has_only_rows = all(isinstance(cut, Cut) for cut in option.results)
    return has_only_rows and not option.way.carry and takes_any_rows(node)


def with_reads_apart(
    graph: Graph, taken: OptionsTaken, exact: Container[Value], stretches: int
) -> tuple[OptionsTaken, set[Copy]]:
    """`taken`, with the reads marked that must be apart; and the copies that are overlapped.

    Values in `exact` are computed only once.
    """
    options = [(node, option) for node in graph.nodes for option in taken[node] if option]
    if not any(option.way.nears for _, option in options):
        return taken, set()
    makers = {
        copy: (node, option) for node, option in options for copy in copies_made(node, option)
    }
    depths = _depths(options)
    length = 1.001 * max(depths.values(), default=0) / stretches or 1
    overlapped: set[Copy] = set()
    marked: dict[Option, Option] = {}
    for node, option in reversed(options):
        operands = list(option.operands)
        is_overlapped = not overlapped.isdisjoint(copies_made(node, option))
        nears = option.way.nears or [None] * len(operands)
        for position, (value, cut, near) in enumerate(
            zip(node.inputs, operands, nears, strict=True)
        ):
            if not (cut and (near or is_overlapped) and (value, cut) in makers):
                continue
            maker, depth = makers[value, cut], depths[value, cut]
            is_border = (depth + _reach(option, position)) // length > depth // length
            is_single = not can_overlap(*maker) or any(x in exact for x in maker[0].outputs)
            if is_single or (is_border and stretches > 1 and depth and not cut.is_loose):
                operands[position] = cut._replace(is_apart=True)
            else:
                overlapped.add((value, cut))
        marked[option] = dataclasses.replace(option, operands=operands)
    return {
        n: [option and marked[option] for option in own] for n, own in taken.items()
    }, overlapped


def copies_made(node: Node, option: Option) -> Iterator[Copy]:
    pairs = zip(node.outputs, option.outputs, strict=True)
    return ((value, cut) for value, cut in pairs if isinstance(cut, Cut))


def _reach(option: Option, position: int) -> float:
    """The share of an operand by which the rows that a piece needs of it differ from its own."""
    near, cut = option.way.nears[position] if option.way.nears else None, option.operands[position]
    if not (near and cut) or cut.is_loose or near.stride <= 0:
        return 0
    return (max(near.high, 0) - min(near.low, 0)) / cut.entries


def _depths(options: list[tuple[Node, Option]]) -> dict[Copy, float]:
    """For each copy, how far its overlap would reach into the arrays that it is computed from."""
    depths: dict[Copy, float] = collections.defaultdict(float)
    for node, option in options:
        reads = enumerate(zip(node.inputs, option.operands, strict=True))
        depth = max((depths[x, cut] + _reach(option, i) for i, (x, cut) in reads if cut), default=0)
        depths.update(dict.fromkeys(copies_made(node, option), depth))
    return depths
