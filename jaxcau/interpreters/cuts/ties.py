"""Keeps a comparison true when one side of it is computed twice.

The derivative of `m = max(v)` looks for `v == m`. If a later pass computes `v` again, XLA may fuse
and round it differently. Then nothing equals `m`, and the gradient vanishes. In the same way
`sqrt(m - v)` could turn into NaN.

A *tie* is a place where a value `v` is compared with, subtracted from or divided by a value `m`
that was selected from it. The invariant to keep is that `m` equals the element of `v` that it came
from. There are three protections:

- If `m` comes from the same chunk, it is never stored, but always computed again together with `v`.
- If `m` is a maximum or minimum over the rows, its pass records which chunks attain it. In a later
  pass, `restore_extreme` sets the largest element of those chunks to exactly `m`.
- Otherwise, for a comparison, `v` is stored and never computed again.
"""

import dataclasses
import numbers
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxcau.interpreters.cuts.choosing import Choices
from jaxcau.interpreters.cuts.chunks import Chunk, largest_position
from jaxcau.interpreters.cuts.graph import Graph, Node, Value
from jaxcau.interpreters.cuts.ways import Combined
from jaxcau.jaxprs.shardings import vary, varying_axes
from jaxcau.jaxprs.tracing import types_of
from jaxcau.primitives.reductions import LOG_SUM_EXP, MOMENTS, SUM, Extreme, accumulator_dtype

_COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge", "eq_to", "lt_to", "le_to"})
_VIEWS = frozenset(
    """broadcast_in_dim convert_element_type copy name once optimization_barrier pvary
    reshape reshard sharding_constraint squeeze stop_gradient transpose""".split()  # noqa: SIM905
)
_SELECTIONS = frozenset(
    """approx_top_k clamp concatenate cummax cummin dynamic_slice
    dynamic_update_slice gather max min pad pmax pmin pool reduce reduce_max
    reduce_min reduce_window_max reduce_window_min rev scatter scatter-max
    scatter-min select_n slice sort split stack tile top_k unstack""".split()  # noqa: SIM905
)
_LONGEST_PATH = 24


@dataclasses.dataclass(frozen=True)
class Tie:
    comparison: Node
    position: int
    """Of the compared value among the comparison's operands."""
    source: Value
    """That value, or the one that it is a view of."""
    path: list[Node]
    """From `source` to the other operand."""


def find_ties(graph: Graph) -> Iterator[Tie]:
    """Finds each operation that has a value on one side, and a selection from it on the other."""
    for node in graph.nodes:
        is_comparison = node.name in _COMPARISONS
        if (is_comparison or node.name in ("sub", "div")) and _is_inexact(node.inputs[0]):
            for position, value in enumerate(node.inputs):
                while value.producer and value.producer.name in _VIEWS:
                    value = value.producer.inputs[0]
                path = value.producer and _path(value, node.inputs[1 - position])
                # A softmax subtracts a maximum under `stop_gradient`, and needs no exact one.
                if path and (is_comparison or not _stops_gradient(path)):
                    yield Tie(node, position, value, path)


def _stops_gradient(path: Sequence[Node]) -> bool:
    return any(node.name == "stop_gradient" for node in path)


def _is_inexact(value: Value) -> bool:
    return jnp.issubdtype(value.aval.dtype, jnp.inexact)


def _path(source: Value, target: Value) -> list[Node]:
    """The nodes through which an element of `source` can reach `target` unchanged."""
    reached: dict[Value, bool] = {source: True}
    path: dict[Node, None] = {}

    def visit(value: Value, depth: int) -> bool:
        if value not in reached:
            node, reached[value] = value.producer, False
            if node and depth and _keeps_elements(node):
                operands = filter(_is_inexact, node.inputs)
                if any([visit(x, depth - 1) for x in operands]):  # noqa: C419  (visits them all)
                    path[node], reached[value] = None, True
        return reached[value]

    visit(target, _LONGEST_PATH)
    return list(path)


def _keeps_elements(node: Node) -> bool:
    """Whether each element of its output is a copy of an element of an operand."""
    is_average = node.params.get("reduction") in (SUM, MOMENTS, LOG_SUM_EXP)
    return node.name in _VIEWS or (node.name in _SELECTIONS and not is_average)


class Protections:
    """The protections that the ties of a graph need. `building` applies them."""

    def __init__(self, graph: Graph, chosen: Choices) -> None:
        self.transient: set[Node] = set()
        """Nodes whose outputs are never stored, but computed again wherever they are needed."""
        self.restored: dict[tuple[Node, int], Node] = {}
        """Maps a comparison and an operand's position to the max or min to restore in it."""
        self.exact: set[Value] = set()
        """Values that are computed only once, and stored if a later pass needs them."""
        for tie in find_ties(graph):
            self.transient.update(tie.path)
            if _leaves_the_chunk(tie, chosen):
                if extreme := _extreme_over_rows(tie, chosen):
                    self.restored[tie.comparison, tie.position] = extreme
                elif tie.comparison.name in _COMPARISONS:
                    self.exact.add(tie.source)


def _leaves_the_chunk(tie: Tie, chosen: Choices) -> bool:
    """Whether anything between the source and the comparison is not computed row by row."""
    nodes = {tie.source.producer, *tie.path}
    for node in *tie.path, tie.comparison:
        read = chosen.get(node)
        for position, value in enumerate(node.inputs):
            if (producer := value.producer) and producer in nodes:
                made = chosen.get(producer)
                cut = made and made.outputs[producer.outputs.index(value)]
                if not (cut and read and cut == read.operands[position]) or read.way.carry:
                    return True
    return False


def _extreme_over_rows(tie: Tie, chosen: Choices) -> Node | None:
    """The node that takes the compared value's max or min over the rows, if the tie is that."""
    compared, comparison = tie.comparison.inputs[tie.position], chosen.get(tie.comparison)
    readers = [node for node in tie.path if compared in node.inputs]
    if len(readers) != 1 or _takes_largest(readers[0]) is None or not comparison:
        return None
    option = chosen.get(readers[0])
    if not option or not isinstance(option.outputs[0], Combined):
        return None
    is_same_cut = option.operands[0] == comparison.operands[tie.position]
    return readers[0] if is_same_cut and readers[0].inputs[0] is compared else None


def _takes_largest(node: Node) -> bool | None:
    """True for a maximum over some axes, False for a minimum, and None for anything else."""
    if isinstance(reduction := node.params.get("reduction"), Extreme):
        return reduction.largest
    return {"reduce_max": True, "pmax": True, "reduce_min": False, "pmin": False}.get(node.name)


def _toward_largest(extreme: Node, x: Array) -> Array:
    """Negates `x` if `extreme` is a minimum, so that the code below deals only with maxima."""
    return x if _takes_largest(extreme) else -x


def locate_extreme(extreme: Node, chunk: Chunk, best: Array) -> list[Array]:
    """One chunk's parts of `(extreme value, first chunk with it, last chunk with it, count)`.

    `best` is the extreme within this chunk. A chunk is identified by its start.
    """
    start = vary(jnp.broadcast_to(chunk.start, best.shape), varying_axes(types_of([best])))
    return [_toward_largest(extreme, best), start, start, jnp.ones_like(start)]


def _combine_locations(parts: Sequence[Array]) -> list[Array]:
    values, firsts, lasts, counts = parts
    attains = values == (best := values.max(0))
    first = jnp.where(attains, firsts, largest_position()).min(0)
    return [best, first, jnp.where(attains, lasts, -1).max(0), jnp.where(attains, counts, 0).sum(0)]


LOCATIONS = Combined(_combine_locations)

# Only the first and last chunk that attain the extreme are recorded. If there are more, those in
# between are recognised by a value this close to it.
_TOLERANCE_IN_ULPS = 16


def restore_extreme(extreme: Node, chunk: Chunk, x: Array, *location: Array) -> list[Array]:
    """Corrects a recomputed chunk `x`, so that it equals the extreme where it did at first.

    Everywhere else it is kept strictly short of the extreme. If `x` was rounded as it was the first
    time, it is returned unchanged. `location` holds the totals of `locate_extreme`.
    """
    # A `pmax` also has names, and `vmap` turns positions into NumPy integers.
    axes = tuple(int(axis) for axis in extreme.params["axes"] if isinstance(axis, numbers.Integral))
    best, first, last, count = (jnp.expand_dims(part, axes) for part in location)
    x, best = _toward_largest(extreme, lax.optimization_barrier(x)), best.astype(x.dtype)
    chunk_best = jnp.max(x, axes, keepdims=True)
    tolerance = _TOLERANCE_IN_ULPS * float(jnp.finfo(accumulator_dtype(x.dtype)).eps)
    is_close = (chunk_best == best) | (jnp.abs(chunk_best - best) < tolerance * jnp.abs(best))
    is_between = (count > 2) & (first < chunk.start) & (chunk.start < last)
    attains = (chunk.start == first) | (chunk.start == last) | (is_between & is_close)
    below = jnp.where(x >= best, jnp.nextafter(best, -jnp.inf), x)
    # Even here XLA may compute `x` twice, so the equality alone could find nothing.
    is_chunk_best = (x == chunk_best) | _is_argmax(x, axes)
    return [_toward_largest(extreme, jnp.where(attains & is_chunk_best, best, below))]


def _is_argmax(x: Array, axes: tuple[int, ...]) -> Array:
    """True at the first largest entry over `axes`, which is found by position."""
    is_argmax = jnp.asarray(True)
    for axis in sorted(axes, reverse=True):
        position = lax.broadcasted_iota(int, x.shape, axis)
        is_argmax &= position == jnp.argmax(x, axis, keepdims=True)
        x = jnp.max(x, axis, keepdims=True)
    return is_argmax
