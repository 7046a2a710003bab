"""Decides how to protect each tie, so that what was selected from a value still equals it.

`ties` finds a fork `v`, and paths from it that meet after a selection. The cheapest of three
protections that applies is taken:

- If the paths stay within the chunk, nothing on them is stored. They are computed again together,
  from one copy of `v`.
- If they leave it only for a maximum or minimum of `v` or `abs(v)` over the rows, each later copy
  of `v` is corrected to attain that: see `extremes`.
- Otherwise `v` is computed once, and stored for the passes that need it. A harmless tie is not
  worth that memory, and only keeps XLA from fusing `v` into its readers.

XLA may also skip the rounding of a bfloat16 value in one pass and not in another. One such digit
of a large logit changes its softmax by tens of percent. So all that leads to a fork which is
computed again in another pass is rounded explicitly.
"""

from collections.abc import Iterable

import jax.numpy as jnp

from jaxcau.interpreters.cuts.options.overlaps import Copy, OptionsTaken
from jaxcau.interpreters.cuts.ties.extremes import takes_largest
from jaxcau.interpreters.cuts.ties.finding import Read, Tie, is_one_by_one
from jaxcau.interpreters.graph.nodes import Graph, Node, Value
from jaxcau.interpreters.ways.chunks import Cut
from jaxcau.interpreters.ways.way import Combined


class Protections:
    """What the ties need of the nodes of one graph, if those run as `taken` says."""

    def __init__(
        self, graph: Graph, ties: Iterable[Tie], taken: OptionsTaken, overlapped: set[Copy]
    ) -> None:
        self.overlapped = overlapped
        self.forks: set[Value] = set()
        """Values of which one chunk must not see two copies."""
        self.transient: set[Value] = set()
        """Values that are never stored, but computed again wherever they are needed."""
        self.restored: dict[Read, list[Node]] = {}
        """For a read of a fork, the extremes to restore in it."""
        self.exact: set[Value] = set()
        """Values that are computed only once, and stored if a later pass needs them."""
        self.shielded: set[Value] = set()
        """Values that XLA might fuse into two readers in one pass, and round in two ways."""
        self.rounded: set[Value] = set()
        """Values that must be rounded to their dtype in every copy."""
        self.with_seams: set[Value] = set()
        """Values of which two chunks must not see two copies. `seams` finds them."""
        self._taken = taken
        self._order = {node: number for number, node in enumerate(graph.nodes)}
        self._around = {x: node for node in graph.nodes for x in _values_of(node)}
        for tie in ties:
            if source := self._around.get(tie.fork[0]):
                self._protect(tie, source)

    def _protect(self, tie: Tie, source: Node) -> None:
        """`source` computes the fork, perhaps in its body. Then its outputs stand for the fork."""
        forks = [value for value in source.outputs if value in tie.values]
        if not any(cut for value in forks for cut in self._made_as(value)):
            return  # What is whole is computed once.
        self.forks.update(forks)
        self.transient |= tie.values - set(forks) if len(forks) == 1 else tie.values
        reads = sorted(
            (r for r in tie.reads if r[0] in self._order), key=lambda r: self._order[r[0]]
        )
        extremes = [node for node, _ in reads if self._is_extreme_of(node, forks, tie)]
        magnitudes = [node.inputs[0].producer for node in extremes if node.inputs[0] not in forks]

        # Follow the paths that do not pass through those extremes.
        direct, stays = set(forks), not tie.is_open and all(map(self._has_rows_once, forks))
        for node, position in reads:
            if node.inputs[position] in direct and node not in extremes:
                stays &= self._stays_in_the_chunk(node, position)
                direct.update(node.outputs)
        readers = [
            (n, i) for n, i in reads if n.inputs[i] in forks and n not in (*extremes, *magnitudes)
        ]
        is_unprotected = not (stays and self._can_restore(forks[0], extremes, readers))
        if is_unprotected and not tie.is_harmless:
            self.exact.update(forks)
        elif self.exact.isdisjoint(forks) and (extremes or is_unprotected):
            self._round_up_to(forks)
            if not is_unprotected:
                self.restored |= dict.fromkeys(readers, extremes)
        # Any other node may read the fork in a kernel of its own.
        is_read_apart = not all(is_one_by_one(node) for node, _ in reads if node not in extremes)
        if is_unprotected or (is_read_apart and not tie.is_harmless):
            self.shielded.update(forks)

    def _round_up_to(self, forks: list[Value]) -> None:
        stack = list(forks)
        while stack:
            if (value := stack.pop()) not in self.rounded and value.producer:
                self.rounded.add(value)
                stack += value.producer.inputs

    def _made_as(self, value: Value) -> list[Cut | None]:
        """The cut of each copy of `value`, or None for one that is not computed in chunks."""
        assert value.producer
        position = value.producer.outputs.index(value)
        made = (option and option.outputs[position] for option in self._taken[value.producer])
        return [cut if isinstance(cut, Cut) else None for cut in made]

    def _has_rows_once(self, value: Value) -> bool:
        """Whether no two copies divide one axis among the same chunks, at different paces."""
        axes = [(cut.axis, cut.rows, cut.outer) for cut in self._made_as(value) if cut]
        return len(set(axes)) == len(axes)

    def _stays_in_the_chunk(self, node: Node, position: int) -> bool:
        made = self._made_as(node.inputs[position])
        return all(
            option and not option.way.carry and (cut := option.operands[position]) and cut in made
            for option in self._taken[node]
        )

    def _is_extreme_of(self, node: Node, forks: list[Value], tie: Tie) -> bool:
        """Whether `node` takes an extreme of the fork over its rows, or its largest magnitude."""
        option, *others = self._taken[node]
        if takes_largest(node) is None or others or not option:
            return False
        operand, before = node.inputs[0], node.inputs[0].producer
        if forks != [operand]:
            is_magnitude = before and before.name == "abs" and before.inputs == forks
            readers = [reader for reader, i in tie.reads if reader.inputs[i] is operand]
            if not (is_magnitude and takes_largest(node) and readers == [node]):
                return False
        return isinstance(option.outputs[0], Combined) and self._stays_in_the_chunk(node, 0)

    def _can_restore(self, fork: Value, extremes: list[Node], readers: list[Read]) -> bool:
        """Whether one correction serves each reader, and needs nothing that comes after it."""
        if not extremes:
            return True
        if not jnp.issubdtype(fork.aval.dtype, jnp.floating) or fork.aval.dtype.itemsize == 1:
            return False  # The correction needs a sign, an infinity, and a next lower number.
        cuts = self._made_as(fork)
        if any((fork, cut) in self.overlapped for cut in cuts):
            return False  # The correction goes by chunks, and a neighbour would not get it.
        # Two corrections in one direction would undo each other. A magnitude has both.
        is_one_each = len(set(map(takes_largest, extremes))) == len(extremes)
        is_one_each &= len(extremes) == 1 or all(node.inputs[0] is fork for node in extremes)
        first = min((self._order[node] for node, _ in readers), default=len(self._order))
        needed = (x.producer for node in extremes for x in node.inputs[1:] if x.producer)
        return len(cuts) == 1 and is_one_each and all(self._order[n] < first for n in needed)


def _values_of(node: Node) -> Iterable[Value]:
    yield from node.outputs
    for body in node.bodies:
        yield from body.inputs
        for inner in body.nodes:
            yield from _values_of(inner)
