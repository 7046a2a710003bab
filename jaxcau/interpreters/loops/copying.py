"""What a rewrite of a loop may compute twice, and what the rewrites share."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from jax import Array

from jaxcau.interpreters.cuts.axes import Axes
from jaxcau.interpreters.cuts.options.propagation import Candidates, Seeds
from jaxcau.interpreters.cuts.options.spreading import Spread
from jaxcau.interpreters.cuts.ties.finding import Tie, find_ties
from jaxcau.interpreters.graph.flattening import graph_in_place_of
from jaxcau.interpreters.graph.nodes import Graph, Node, Reader, Value
from jaxcau.interpreters.ways.chunks import Cut, Rows
from jaxcau.jaxprs import compat
from jaxcau.jaxprs.lists import split_at


class Rewritten(NamedTuple):
    graph: Graph
    notes: Sequence[str]
    """What was done, for `explain`."""


def rewritten(
    graph: Graph, instead: Mapping[Node, Callable[[Reader], Sequence[Array]]], notes: Sequence[str]
) -> Rewritten | None:
    """`graph`, with a function `instead` of some nodes. None if there are no such nodes."""
    if not instead:
        return None
    return Rewritten(graph_in_place_of(graph, functools.partial(graph.run, instead=instead)), notes)


class Operands(NamedTuple):
    """Those of a scan, or the inputs of its body."""

    constants: list[Value]
    carries: list[Value]
    xs: list[Value]


class Scan(NamedTuple):
    """A `scan` node, taken apart."""

    node: Node
    body: Graph
    outer: Operands
    inner: Operands
    new_carries: list[Value]
    ys: dict[Value, Value]
    """For each stacked output, the body's value."""

    @classmethod
    def of(cls, node: Node) -> "Scan":
        (body,), counts = node.bodies, compat.scan_counts(node.eqn)
        outer, inner = (Operands(*split_at(own, *counts)) for own in (node.inputs, body.inputs))
        ys = dict(zip(node.outputs[counts[1] :], body.outputs[counts[1] :], strict=True))
        return cls(node, body, outer, inner, body.outputs[: counts[1]], ys)

    @property
    def length(self) -> int:
        return self.node.params["length"]

    @property
    def options(self) -> tuple[int, bool, int]:
        """The last arguments of `lax.scan`."""
        return self.length, self.node.params["reverse"], self.node.params["unroll"]


def can_repeat(node: Node, pinned: set[Value]) -> bool:
    """Whether running `node` again gives the same, goes unnoticed, and copies nothing `pinned`."""
    if not pinned.isdisjoint([*node.outputs, *node.inner_values()]):
        return False
    inner = (own for body in node.bodies for own in body.all_nodes())
    return not any(own.may_differ for own in (node, *inner))


@dataclasses.dataclass(eq=False)
class _Everywhere(Candidates):
    """With these, `ties` takes any value for one that may be computed again."""

    stand_in: Sequence[Cut] = (Cut(0, Rows(0)),)

    def of(self, value: Value) -> Sequence[Cut]:
        return self.cuts.get(value) or self.stand_in


class Ties:
    """The ties of a graph, found when they are first needed. See `cuts/ties/finding`."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    @functools.cached_property
    def all(self) -> list[Tie]:
        axes = Candidates.merged(Axes(self._graph, Seeds(), Spread()).above(0))
        # A loop reads an operand at each step, and each step might get a copy of its own.
        read = [value for node in self._graph.nodes if node.bodies for value in node.inputs]
        return find_ties(self._graph, _Everywhere(axes.cuts), forks=read)

    def broken_by(self, copied: Collection[Value], is_safe: Callable[[Tie], bool]) -> set[Value]:
        """The `copied` values that must stay single: forks, unless their tie `is_safe`."""
        ties = (tie for tie in self.all if any(value in copied for value in tie.fork))
        return {value for tie in ties if not is_safe(tie) for value in tie.fork}


def bytes_of(values: Collection[Value]) -> int:
    return sum(value.nbytes for value in set(values))
