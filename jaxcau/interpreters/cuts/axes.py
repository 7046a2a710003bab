"""Finds the axes along which a graph can be cut, when the user has named none, or too few.

Each axis of each large value is followed through the graph, unless an earlier one already cuts it
finely. What counts as large goes down in *levels*, since a program mostly has a few sizes that lie
far apart. For attention the first level has the N × N scores, and the second the N × D activations.
"""

import collections
import functools
import heapq
from collections.abc import Iterator

from jaxcau.interpreters.cuts.control import through
from jaxcau.interpreters.cuts.options.propagation import Candidates, Propagation, Seeds
from jaxcau.interpreters.cuts.options.spreading import Spread
from jaxcau.interpreters.graph.costs import NARROW
from jaxcau.interpreters.graph.flattening import Rewrites
from jaxcau.interpreters.graph.memory import profile_of, widest
from jaxcau.interpreters.graph.nodes import Graph, Node, Value
from jaxcau.interpreters.ways.chunks import Cut, Rows


class Axes:
    """The axes of one graph, each as the `Candidates` that it gives."""

    def __init__(self, graph: Graph, seeds: Seeds, spread: Spread) -> None:
        """`seeds` give the `first` axis."""
        self.graph, self.spread = graph, spread
        self._propagation = Propagation(graph)
        self.seeds, self.first = self._followed(seeds)
        self.rewrites: dict[Candidates, Rewrites] = {
            self.first: through.find_options(graph, self.first)
        }
        """For each axis that has been followed, the control flow that stands in its way."""
        self._widest_values: dict[Node, list[Value]] = {}
        self._reached = _finely_cut(self.first)

    @functools.cached_property
    def _sizes(self) -> dict[Value, float]:
        """The bytes that a cut of each computed value would divide."""
        return {
            value: widest(node) if node.sample else value.nbytes
            for node in self.graph.all_nodes()
            for value in node.outputs
        }

    def levels(self) -> Iterator[tuple[float, float]]:
        """For each level: the bytes of its largest value, and of the next level's."""
        sizes = sorted(set(self._sizes.values()) - {0}, reverse=True)
        while sizes:
            largest, sizes = sizes[0], [size for size in sizes if NARROW * size <= sizes[0]]
            yield largest, max(sizes, default=0)

    def in_need(self, small: float) -> set[Node]:
        """The nodes that make a buffer of more than `small` bytes, or have one inside."""
        return {node for node, size in self._buffers.items() if size > small}

    @functools.cached_property
    def _buffers(self) -> dict[Node, float]:
        profile = profile_of(self.graph)
        sizes = {op.node: min(op.scratch, widest(op.node)) for op in profile.operations if op.node}
        for buffer in profile.buffers:
            node = self.graph.nodes[buffer.first]
            sizes[node] = max(sizes[node], buffer.size)
        return sizes

    def above(self, small: float) -> list[Candidates]:
        """The axes of the values of more than `small` bytes. Those that cut the most come first."""
        self._follow_all(small)
        bytes_cut = {found: self.bytes_cut(found, small) for found in self.rewrites}
        return sorted(filter(bytes_cut.get, bytes_cut), key=bytes_cut.__getitem__, reverse=True)

    def _follow_all(self, small: float) -> None:
        large = [value for value, size in self._sizes.items() if size > small]
        large.sort(key=lambda value: (-self._sizes[value], -value.ndim))
        # An argument's axes come first, since they have not been merged with others by a reshape.
        for value in *self.graph.inputs, *large:
            for axis, length in enumerate(value.shape):
                if length > 1 and (value, axis) not in self._reached:
                    self._follow(value, axis)

    def that_could_be_named(self) -> Iterator[tuple[Rows, dict[Value, int]]]:
        """Each axis that `in_axes` could name, and where the arguments have it, the best first.

        As there, it takes in the other arguments that have an axis of its length. The arguments'
        own bytes count here, since XLA may copy one to give a product the layout that it wants.
        """
        if not self.first.cuts:
            self._follow_all(0)
        ranked = []
        for found in [self.first] if self.first.cuts else self.rewrites:
            cuts = {x: cut for x in self.graph.inputs for cut in found.of(x)[:1]}
            rows = next((cut.rows for cut in cuts.values()), None)
            if rows and found.options and all(cut == Cut(cut.axis, rows) for cut in cuts.values()):
                rank = self.bytes_cut(found, 0) + sum(x.nbytes for x in cuts), rows.length
                ranked.append((rank, rows, {x: cut.axis for x, cut in cuts.items()}))
        ranked.sort(key=lambda each: each[0], reverse=True)
        plain, seen = [each[1:] for each in ranked], []
        for rows, own in plain:
            alike = (p for r, p in plain if (r.length, r.shards) == (rows.length, rows.shards))
            if (places := dict(collections.ChainMap(own, *alike))) not in seen:
                seen.append(places)
                yield rows, places

    def bytes_cut(self, found: Candidates, small: float) -> float:
        sizes = (self._sizes.get(value, 0) for value in found.cuts)
        return sum(size for size in sizes if size > small)

    def _follow(self, value: Value, axis: int) -> None:
        rows = Rows(value.shape[axis], shards=self.spread.along(value, axis))
        _, found = self._followed(Seeds([(value, Cut(axis, rows))]))
        self._reached |= {(value, axis), *_finely_cut(found)}

        def is_worth_it(node: Node) -> bool:
            return any(map(found.of, self._widest_in(node)))

        self.rewrites[found] = through.find_options(self.graph, found, is_worth_it)

    def _followed(self, seeds: Seeds) -> tuple[Seeds, Candidates]:
        """The devices work together where that is called for, unless it would cut less."""
        found = self._propagation.follow(seeds)
        if other := self.spread.together(self.graph, seeds, found):
            theirs = self._propagation.follow(other)
            if theirs.options.keys() >= found.options.keys():
                return other, theirs
        return seeds, found

    def _widest_in(self, node: Node) -> list[Value]:
        """The largest values of control flow. To cut through it helps only along an axis of one."""
        if node not in self._widest_values:
            values = *node.inputs, *node.outputs, *node.inner_values()
            self._widest_values[node] = heapq.nlargest(4, values, lambda x: self._sizes.get(x, 0))
        return self._widest_values[node]


def _finely_cut(found: Candidates) -> set[tuple[Value, int]]:
    """An axis that a reshape has left in a few long blocks is still worth following by itself."""
    return {
        (value, cut.axis)
        for value, cuts in found.cuts.items()
        for cut in cuts
        if cut.is_by_device or cut.rows.length >= cut.outer * cut.inner
    }
