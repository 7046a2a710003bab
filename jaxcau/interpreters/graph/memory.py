"""The model of temporary bytes. XLA's count has the last word: see `fit/limit`.

Whatever runs in order is a list of `Activity`s: the nodes of a graph, the steps of one chunk, or
the passes of a plan with the steps between them. A buffer is alive from the operation that makes it
to the last that reads it. XLA *fuses* a light operation into its readers, which then read what it
was computed from:

    buffers(x) = the union of buffers(input) over its inputs   if x's operation is fused
    buffers(x) = {x}                                           otherwise

Arguments and results are not temporary, and are not counted.
"""

import collections
import dataclasses
import statistics
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

from jaxcau.interpreters.graph.costs import is_cheap, is_light, rows_for_each_sampled
from jaxcau.interpreters.graph.nodes import Graph, Node, Value
from jaxcau.jaxprs import compat, known, traits
from jaxcau.primitives.chunked import chunked_p

_ALIASES = traits.VIEWS - {"broadcast_in_dim", "once"}
# These read their operands from memory. On a CPU a reduction does.
_UNFUSED_READERS = "reduce", "arg", "cum", "scatter", "select_and", "top_k", "pool", "once"
# These can write over an operand that nothing else needs.
_IN_PLACE = traits.ELEMENTWISE | {"dynamic_update_slice", "scatter", "scatter-add", "scan", "while"}
_MOST_FUSED_BUFFERS = 16
_LEAST_SHARE_PACKED, _MOST_PACKED = 1 / 32, 500


class Activity(NamedTuple):
    node: Node | None
    """None for what is no equation, such as a pass. That reads and writes buffers."""
    inputs: Collection[Hashable]
    outputs: Mapping[Hashable, float]
    """The bytes of each output."""
    scratch: float = 0
    """The bytes that it needs only while it runs."""
    continues: Mapping[Hashable, Hashable] = {}
    """Further outputs, each of which is an earlier value under a new name."""


@dataclasses.dataclass(slots=True)
class Buffer:
    """It is alive from operation number `first` to number `last`, inclusive."""

    key: Hashable
    size: float
    first: int
    last: int


_ORDERS: list[Callable[[Buffer], int]] = [
    lambda buffer: buffer.first,
    lambda buffer: -buffer.first,
    lambda buffer: buffer.last - buffer.first,
    lambda buffer: buffer.first - buffer.last,
]


class Profile:
    """The buffers of some operations, and the bytes that are `alive` during each, less scratch."""

    def __init__(
        self,
        operations: Sequence[Activity],
        results: Collection[Hashable] = (),
        *,
        is_hopeful: bool = False,
    ) -> None:
        """`is_hopeful` takes every light operation to be fused into every other."""
        self.operations = operations
        self.buffers = _buffers(operations, results, is_hopeful)
        change = [0.0] * (len(operations) + 1)
        dying = collections.Counter((buffer.last, buffer.size) for buffer in self.buffers)
        dying.subtract((b.last, b.size) for b in self.buffers if b.first == b.last)
        for buffer in self.buffers:
            node, place = operations[buffer.first].node, (buffer.first, buffer.size)
            takes_over = bool(node and node.name in _IN_PLACE and dying[place] > 0)
            dying[place] -= takes_over
            change[buffer.first + takes_over] += buffer.size
            change[buffer.last + 1] -= buffer.size
        self.alive: list[float] = []
        total = 0.0
        for delta in change[:-1]:
            total += delta
            self.alive.append(max(total, 0))

    @property
    def peak(self) -> float:
        pairs = zip(self.alive, self.operations, strict=True)
        return max((alive + operation.scratch for alive, operation in pairs), default=0)

    def packed(self, counts: Callable[[Buffer], bool]) -> float:
        """The bytes that the larger buffers span when each has a fixed address, as XLA gives them.

        It places the largest first, each in the smallest gap that is free for all its life. Gaps
        remain, so this can be a quarter more than is ever alive. Much depends on its order among
        buffers of one size, which cannot be foreseen. So this is the median of a few orders.
        """
        least = _LEAST_SHARE_PACKED * max(self.alive, default=0)
        large = [buffer for buffer in self.buffers if buffer.size >= least and counts(buffer)]
        return statistics.median(_span(sorted(large, key=order)) for order in _ORDERS)


def _span(buffers: Sequence[Buffer]) -> float:
    placed: list[tuple[float, Buffer]] = []
    for new in sorted(buffers, key=lambda buffer: -buffer.size)[:_MOST_PACKED]:
        meeting = ((at, b) for at, b in placed if b.first <= new.last and new.first <= b.last)
        gaps, end = [], 0.0
        for start, size in sorted((at, buffer.size) for at, buffer in meeting):
            gaps += [(start - end, end)] if start - end >= new.size else []
            end = max(end, start + size)
        placed.append((min(gaps)[1] if gaps else end, new))
    return max((at + buffer.size for at, buffer in placed), default=0)


def _buffers(
    operations: Sequence[Activity], results: Collection[Hashable], is_hopeful: bool
) -> list[Buffer]:
    def fuses(node: Node | None) -> bool:
        return bool(node and is_light(node) and (is_hopeful or _is_sure_to_fuse(node)))

    # From the end: how many operations read each value, and which must find it in memory. A view
    # hands both on to its operand. A result is written where the caller wants it.
    readers: collections.Counter[Hashable] = collections.Counter()
    in_memory, outside = set(results), set(results)
    for node, inputs, outputs, *_ in reversed(operations):
        if node and node.name in _ALIASES:
            readers.update(dict.fromkeys(inputs, sum(readers[x] for x in outputs)))
            for marked in in_memory, outside:
                marked.update(() if marked.isdisjoint(outputs) else inputs)
        else:
            readers.update(set(inputs))
            in_memory.update(() if fuses(node) else inputs)

    buffers: list[Buffer] = []
    sources: dict[Hashable, dict[Hashable, Buffer]] = {}
    for number, (node, inputs, outputs, _, continues) in enumerate(operations):
        sources |= {new: sources.get(old, {}) for new, old in continues.items()}
        read = {key: buffer for x in inputs for key, buffer in sources.get(x, {}).items()}
        for buffer in read.values():
            buffer.last = number
        for x, size in outputs.items():
            can_fuse = fuses(node) and x not in in_memory and len(read) <= _MOST_FUSED_BUFFERS
            is_repeated = node and is_cheap(node) and sum(b.size for b in read.values()) <= size
            if (node and node.name in _ALIASES) or (
                can_fuse and (readers[x] < 2 or is_repeated or is_hopeful)
            ):
                sources[x] = read
            elif size and x not in outside:
                buffers.append(Buffer(x, size, number, number))
                sources[x] = {x: buffers[-1]}
    return buffers


def _is_sure_to_fuse(node: Node) -> bool:
    return node.name in known.PARAMETERS and not node.name.startswith(_UNFUSED_READERS)


def profile_of(graph: Graph) -> Profile:
    """The memory of `graph` without chunks."""
    operations = [
        Activity(node, node.inputs, {x: x.nbytes for x in node.outputs}, bytes_inside(node))
        for node in graph.nodes
    ]
    return Profile(operations, set(graph.outputs))


def least_bytes(graph: Graph) -> float:
    """Roughly the least that XLA could need for `graph`, if it fused all but the heavy nodes."""
    operations = [
        Activity(
            node,
            node.inputs,
            {x: x.nbytes for x in node.outputs},
            0 if node.name == chunked_p.name else max(map(least_bytes, node.bodies), default=0),
        )
        for node in graph.nodes
    ]
    return Profile(operations, set(graph.outputs), is_hopeful=True).peak / 2


def bytes_inside(node: Node) -> float:
    """The bytes that `node` needs while it runs whole, besides its operands and outputs."""
    if node.name == "random_bits":  # Two words of a counter, and two of its hash.
        return 16 * node.outputs[0].size
    if node.sample:
        return profile_of(node.sample).peak * rows_for_each_sampled(node)
    inside = max((profile_of(body).peak for body in node.bodies), default=0)
    if node.eqn.primitive is chunked_p:
        chunking = node.params["chunking"]
        share = chunking.chunk_size / max(chunking.rows, 1) if chunking.chunk_size else 1
        return min(inside * min(share, 1), chunking.memory_limit or inside)
    return inside + bytes_of_a_step(node)


def bytes_of_a_step(node: Node) -> float:
    """For a loop: the slices of one step, and a new carry that cannot yet replace the old."""
    if node.name == "while":
        return max((x.nbytes for x in node.outputs), default=0)
    if node.name != "scan":
        return 0
    (body,), (consts, count) = node.bodies, compat.scan_counts(node.eqn)
    slices = sum(x.nbytes for x in body.inputs[consts + count :])
    return slices + max((x.nbytes for x in body.outputs), default=0)


def widest(node: Node) -> float:
    """The bytes of the largest temporary value that `node` reads, makes, or has inside."""
    values: list[Value] = [*(x for x in node.inputs if x.producer), *node.outputs]
    size: float = max((x.nbytes for x in (*values, *node.inner_values())), default=0)
    if node.sample and node.sample.nodes:
        size = max(size, max(map(widest, node.sample.nodes)) * rows_for_each_sampled(node))
    return size
