"""Picks one option for each node that is to be cut.

The search is greedy. It takes the undecided node with the largest value, and tries each of its
options. An option fixes the cuts of the node's values, so the neighbours take the options that
agree with those, and so on, over the largest values first. That is a *region*. The one that needs
the fewest bytes, for those that it cuts, is kept. A region needs:

- each value that it makes along one axis and reads along another, or not in chunks;
- its totals, and the operands that each chunk reads whole;
- what it must go through twice, because it waits for a total of its own, as a softmax along the
  rows does.

A region ends at values that are `small` enough to be held, so the next can take another axis. At
last all regions grow over those values together, until they meet. Invariant: a node that has been
decided is never changed.
"""

import collections
import heapq
import itertools
import math
from collections.abc import Container, Iterator, Mapping, Sequence

from jaxcau.interpreters.cuts.options.propagation import Candidates, Option, cuts_under
from jaxcau.interpreters.graph.memory import widest
from jaxcau.interpreters.graph.nodes import Graph, Node, Value
from jaxcau.interpreters.ways.chunks import Cut

Choices = Mapping[Node, Option]

# A value that is held whole is worse than a total of its size: it is written, and read back.
_WEIGHT_OF_HELD = 2
_MOST_STEPS_BACK_TO_THE_ROWS = 32
# Regions are compared by this much of each. One that loses in every layer may span the whole graph.
_MOST_NODES_COMPARED = 1000


def choose(
    graph: Graph, candidates: Candidates, fixed: Mapping[Value, Cut], small: float = 0
) -> Choices:
    """An option for each node that has any. Those next to a `fixed` value follow its cut."""
    chooser = _Chooser(graph, candidates)
    chosen = {
        node: options[0] for node in graph.nodes if len(options := chooser.options(node)) == 1
    }
    for value, cut in fixed.items():
        chosen |= chooser.implied_options(chosen, [(value, cut)], 0)
    chooser.add_regions(chosen, graph.nodes, small)
    return chosen


def choose_more(
    graph: Graph, candidates: Candidates, chosen: Choices, wanted: Container[Node], small: float
) -> Choices:
    """`chosen`, and options for the `wanted` nodes and for what their regions reach."""
    more = dict(chosen)
    _Chooser(graph, candidates).add_regions(more, [n for n in graph.nodes if n in wanted], small)
    return more


class _Chooser:
    def __init__(self, graph: Graph, candidates: Candidates) -> None:
        self._candidates, self._readers = candidates, graph.readers()

    def options(self, node: Node) -> list[Option]:
        return self._candidates.options.get(node, [])

    def add_regions(self, chosen: dict[Node, Option], nodes: Sequence[Node], small: float) -> None:
        """Adds to `chosen` a region around each of `nodes` that is undecided."""
        widths = {node: widest(node) for node in nodes if self.options(node) and node not in chosen}
        for least in dict.fromkeys([small, 0]):
            edges: list[tuple[Value, Cut]] = []
            for node in sorted(widths, key=widths.__getitem__, reverse=True):
                if node not in chosen and (widths[node] > least or not least):
                    new = self._best_region(chosen, node, least)
                    edges += (pair for item in new.items() for pair in cuts_under(*item))
                    chosen |= new
            chosen |= self.implied_options(chosen, [pair for pair in edges if pair[0].producer], 0)

    def _neighbours(self, value: Value) -> Iterator[Node]:
        yield from [value.producer] if value.producer else []
        yield from (node for node, _ in self._readers.get(value, ()))

    def _best_region(self, chosen: Choices, node: Node, small: float) -> dict[Node, Option]:
        regions = (
            self._region(chosen, node, option, small, _MOST_NODES_COMPARED)
            for option in self.options(node)
        )
        best = min(regions, key=lambda new: self._cost(chosen, new))
        is_complete = len(best) <= _MOST_NODES_COMPARED
        return best if is_complete else self._region(chosen, node, best[node], small, math.inf)

    def _region(
        self, chosen: Choices, node: Node, option: Option, small: float, most: float
    ) -> dict[Node, Option]:
        """The new choices if `node` takes `option`: that one first, and all that it implies."""
        first = {node: option}
        decided = collections.ChainMap(first, chosen)  # type: ignore[arg-type]
        return first | self.implied_options(decided, _through(node, option, small), small, most)

    def implied_options(
        self,
        chosen: Choices,
        sources: list[tuple[Value, Cut]],
        small: float,
        most: float = math.inf,
    ) -> dict[Node, Option]:
        """The options of undecided nodes that follow if the values in `sources` have those cuts.

        It stops when it has `most` of them.
        """
        new: dict[Node, Option] = {}
        heap: list[tuple[int, int, Value, Cut]] = []
        order, seen = itertools.count(), set()

        def offer(pairs: list[tuple[Value, Cut]]) -> None:
            for value, cut in pairs:
                if value not in seen:
                    seen.add(value)
                    heapq.heappush(heap, (-value.size, next(order), value, cut))

        offer(sources)
        while heap and len(new) < most:
            *_, value, cut = heapq.heappop(heap)
            for node in self._neighbours(value):
                # A value with one cut says nothing about which of several options is better.
                is_telling = len(self._candidates.of(value)) > 1 or len(self.options(node)) == 1
                if is_telling and node not in chosen and node not in new:
                    for option in self.options(node):
                        if (value, cut) in cuts_under(node, option):
                            new[node] = option
                            offer(_through(node, option, small))
                            break
        return new

    def _cost(self, chosen: Choices, new: Choices) -> float:
        """The bytes that the region `new` needs, over those that it cuts."""

        def options_of(node: Node) -> list[Option]:
            decided = new.get(node) or chosen.get(node)
            return [decided] if decided else self.options(node)

        def is_held(value: Value, cut: Cut) -> bool:
            if not (producer := value.producer):
                return False
            position = producer.outputs.index(value)
            is_made = any(option.outputs[position] == cut for option in options_of(producer))
            return not is_made or not all(
                any(_can_read(option.operands[i], cut) for option in options_of(node))
                for node, i in self._readers.get(value, ())
            )

        seed, its_option = next(iter(new.items()))
        needed, covered = widest(seed) / its_option.cut.rows.length, widest(seed) + 1
        whole: set[Value] = set()
        for value, cut in dict.fromkeys(pair for item in new.items() for pair in cuts_under(*item)):
            needed += _WEIGHT_OF_HELD * value.nbytes * is_held(value, cut)
            covered += value.nbytes
        for node, option in new.items():
            whole.update(x for x, cut in zip(node.inputs, option.operands, strict=True) if not cut)
            for value, made in zip(node.outputs, option.outputs, strict=True):
                if not isinstance(made, Cut):
                    whole.add(value)
                    needed += widest(node) * self._is_awaited(value, new)
        return (needed + sum(value.nbytes for value in whole)) / covered

    def _is_awaited(self, total: Value, region: Choices) -> bool:
        """Whether the region reads `total`, or something small that soon follows from it."""
        values = [total]
        for value in itertools.islice(values, _MOST_STEPS_BACK_TO_THE_ROWS):
            for node, _ in self._readers.get(value, ()):
                if node in region:
                    return True
                values += (x for x in node.outputs if x.size <= total.size and x not in values)
        return False


def _can_read(read: Cut | None, made: Cut) -> bool:
    """What is read along a loose cut can be computed along that too."""
    return read == made or bool(read and read.extra and read.axis == made.axis and read.is_loose)


def _through(node: Node, option: Option, small: float) -> list[tuple[Value, Cut]]:
    """The values through which a region grows on. An argument is whole, and binds no reader."""
    return [(x, cut) for x, cut in cuts_under(node, option) if x.producer and x.nbytes > small]
