"""Picks one option for each node, so that as few bytes as possible are held whole.

A value must be held whole if it is a total, or if it is produced along one axis and read along
another. Only the nodes around a value with several cuts, such as the N × N scores of a contrastive
loss, have a choice.

The search is greedy. It takes the undecided node with the largest value, and tries each of its
options. An option fixes the cuts of the node's values, so the neighbours take the options that
agree with those, and so on, over the largest values first. The outcome that holds the fewest bytes
is kept. Invariant: a node that has been decided is never changed.
"""

import collections
import heapq
import itertools
from collections.abc import Iterator, Mapping

from jaxcau.interpreters.cuts.chunks import Cut
from jaxcau.interpreters.cuts.graph import Graph, Node, Value
from jaxcau.interpreters.cuts.propagation import Candidates, Option, cuts_under

Choices = Mapping[Node, Option]


def choose(graph: Graph, candidates: Candidates, fixed: Mapping[Value, Cut]) -> Choices:
    """An option for each node that has any. Those next to a `fixed` value follow its cut."""
    chooser = _Chooser(graph, candidates)
    chosen = {
        node: options[0] for node in graph.nodes if len(options := chooser.options(node)) == 1
    }
    for value, cut in fixed.items():
        chosen |= chooser.implied_options(chosen, [(value, cut)])
    for node in sorted(graph.nodes, key=_largest_value, reverse=True):
        if node not in chosen and chooser.options(node):
            outcomes = [
                chooser.try_option(chosen, node, option) for option in chooser.options(node)
            ]
            chosen |= min(outcomes, key=lambda new: chooser.held_bytes(chosen, new))
    return chosen


def _largest_value(node: Node) -> int:
    return max((value.size for value in (*node.inputs, *node.outputs)), default=0)


class _Chooser:
    def __init__(self, graph: Graph, candidates: Candidates) -> None:
        self._candidates, self._readers = candidates, graph.readers()

    def options(self, node: Node) -> list[Option]:
        return self._candidates.options.get(node, [])

    def _neighbours(self, value: Value) -> Iterator[Node]:
        yield from [value.producer] if value.producer else []
        yield from (node for node, _ in self._readers.get(value, ()))

    def try_option(self, chosen: Choices, node: Node, option: Option) -> dict[Node, Option]:
        """The new choices if `node` takes `option`: that one, and all that it implies."""
        first = {node: option}
        decided = collections.ChainMap(first, chosen)  # type: ignore[arg-type]
        return first | self.implied_options(decided, cuts_under(node, option))

    def implied_options(
        self, chosen: Choices, sources: list[tuple[Value, Cut]]
    ) -> dict[Node, Option]:
        """The options of undecided nodes that follow if the values in `sources` have those cuts."""
        new: dict[Node, Option] = {}
        heap: list[tuple[int, int, Value, Cut]] = []
        order, seen = itertools.count(), set()

        def offer(pairs: list[tuple[Value, Cut]]) -> None:
            for value, cut in pairs:
                if len(self._candidates.of(value)) > 1 and value not in seen:
                    seen.add(value)
                    heapq.heappush(heap, (-value.size, next(order), value, cut))

        offer(sources)
        while heap:
            *_, value, cut = heapq.heappop(heap)
            for node in self._neighbours(value):
                if node not in chosen and node not in new:
                    for option in self.options(node):
                        if (value, cut) in cuts_under(node, option):
                            new[node] = option
                            offer(cuts_under(node, option))
                            break
        return new

    def held_bytes(self, chosen: Choices, new: Choices) -> int:
        """The cost of the choices `new`: the bytes of the values around them that are whole."""

        def option_of(node: Node) -> Option | None:
            return new.get(node) or chosen.get(node)

        def can_read(node: Node, position: int, cut: Cut) -> bool:
            if option := option_of(node):
                return option.operands[position] == cut
            return bool(self.options(node))  # It is undecided, and may yet agree.

        def is_held(value: Value) -> bool:
            producer = value.producer
            if producer is None or (made := option_of(producer)) is None:
                return False
            cut = made.outputs[producer.outputs.index(value)]
            if not isinstance(cut, Cut):
                return True
            readers = self._readers.get(value, ())
            return not all(can_read(node, position, cut) for node, position in readers)

        values = {value for node in new for value in (*node.inputs, *node.outputs)}
        return sum(value.nbytes for value in values if is_held(value))
