"""Makes two chunks agree on a choice that both of them make.

The gradient of a maximum goes to whichever element wins. Where chunks overlap, both pick a winner,
each from its own copy of the rows. If some are equal, as in a flat part of an image, and XLA rounds
the copies apart, one window's gradient would be lost or counted twice.

So the value that the choice is made from gets a *seam*: each chunk takes the rows that it shares
from the chunk before it (see `run/windowed`). Where the other copy is not in the chunk before, as
on a mesh or in a mirror image, the value is computed once and stored.
"""

import collections
from collections.abc import Iterable
from typing import NamedTuple

from jaxcau.interpreters.cuts.options.overlaps import Copy, OptionsTaken, copies_made
from jaxcau.interpreters.cuts.ties.finding import is_exact, is_inexact
from jaxcau.interpreters.graph.nodes import Graph, Node, Value
from jaxcau.interpreters.ways.chunks import Cut, are_few
from jaxcau.interpreters.ways.way import Near
from jaxcau.jaxprs import traits
from jaxcau.jaxprs.traits import COMPARISONS

_RANKINGS = "approx_top_k", "argmax", "argmin", "reduce_window", "sort", "top_k"
_POOLED_OPERAND = {"select_and_gather_add": 1, "select_and_scatter": 0, "select_and_scatter_add": 1}


class Seams(NamedTuple):
    joined: set[Value]
    stored: set[Value]


def find_seams(
    graph: Graph, taken: OptionsTaken, overlapped: set[Copy], forks: set[Value]
) -> Seams:
    """If a choice has a seam, so have the `forks` of ties, or they would not match its source."""
    values = {value for value, _ in overlapped}
    repeated = (n for n in graph.nodes if not values.isdisjoint([*n.outputs, *_pooled(n)]))
    sources = {source for node in repeated for source in _chosen_from(node, values)}
    sources |= forks & values if sources else set()
    stored = sources & _shared_from_afar(graph, taken) if sources else set()
    return Seams(sources - stored, stored)


def _pooled(node: Node) -> list[Value]:
    return [node.inputs[_POOLED_OPERAND[node.name]]] if node.name in _POOLED_OPERAND else []


def _contestants(node: Node) -> list[Value]:
    operands = node.inputs if node.name in (*_RANKINGS, *COMPARISONS) else _pooled(node)
    arrays = [value for value in operands if value.ndim and is_inexact(value)]
    return [] if node.name in COMPARISONS and len(arrays) < 2 else arrays


def _chosen_from(node: Node, overlapped: set[Value]) -> Iterable[Value]:
    """The rounded values among whose elements `node` chooses."""
    if any(_contestants(inner) for body in node.bodies for inner in body.all_nodes()):
        return overlapped.intersection(node.outputs)
    values, sources, is_mixed = _contestants(node), set(), node.name not in COMPARISONS
    for value in values:
        if value not in overlapped or not (source := value.producer):
            continue
        if is_exact(source) or source.name in ("reduce_window_max", "reduce_window_min"):
            values += (x for x in source.inputs if is_inexact(x) and x not in values)
            is_mixed |= source.name not in traits.ELEMENTWISE and any(x.ndim for x in source.inputs)
        else:
            sources.add(value)
    # An element that only meets itself, as in the gradient of `maximum(x, 0)`, has no rival.
    return sources if is_mixed or len(sources) > 1 else ()


def _shared_from_afar(graph: Graph, taken: OptionsTaken) -> set[Value]:
    """The values of which a row may be computed by two chunks that do not follow each other."""
    far: set[Value] = set()
    copies: collections.Counter[Value] = collections.Counter()
    options = [(node, option) for node in graph.nodes for option in taken[node] if option]
    for node, option in reversed(options):
        for value, cut in copies_made(node, option):
            copies[value] += 1
            if cut.rows.shards.names or cut.is_loose or copies[value] > 1:
                far.add(value)
        is_far = not far.isdisjoint(node.outputs) and not option.cut.is_all
        nears = option.way.nears or [None] * len(node.inputs)
        for value, read, near in zip(node.inputs, option.operands, nears, strict=True):
            if read and not read.is_apart and (is_far or _reaches_far(near, read)):
                far.add(value)
    return far


def _reaches_far(near: Near | None, cut: Cut) -> bool:
    if near is None or near.stride == 0 or cut.is_all:
        return False
    return near.stride < 0 or not are_few(max(near.low, -near.high), cut.entries)
