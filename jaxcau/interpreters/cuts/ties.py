"""Keeping a comparison true when one side of it is computed twice.

The derivative of `m = max(v)` looks for `v == m`. XLA may round `v` differently in another loop,
and then nothing equals `m` and the gradient vanishes. In the same way `sqrt(m - v)` could turn into
NaN. This module finds each place where a value meets something that was selected from it, and picks
one of three cures:

- `m` comes from the same chunk: it is never read back, but always computed again with `v`;
- `m` is a maximum or minimum over the rows: it notes which chunks hold it, and `snap` restores
  that;
- otherwise `v` is stored, and never computed again.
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
from jaxcau.primitives.reductions import LOG_SUM_EXP, MOMENTS, SUM, Extreme, accumulator_dtype

_COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge", "eq_to", "lt_to", "le_to"})
_VIEWS = frozenset(
    """broadcast_in_dim convert_element_type copy name optimization_barrier pvary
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
    for node in graph.nodes:
        is_comparison = node.name in _COMPARISONS
        if (is_comparison or node.name in ("sub", "div")) and _is_inexact(node.inputs[0]):
            for position, value in enumerate(node.inputs):
                while value.producer and value.producer.name in _VIEWS:
                    value = value.producer.inputs[0]
                path = value.producer and _path(value, node.inputs[1 - position])
                # A softmax subtracts a maximum that it does not differentiate. Any would do.
                if path and (is_comparison or all(own.name != "stop_gradient" for own in path)):
                    yield Tie(node, position, value, path)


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
    is_average = node.params.get("reduction") in (SUM, MOMENTS, LOG_SUM_EXP)
    return node.name in _VIEWS or (node.name in _SELECTIONS and not is_average)


class Cures:
    def __init__(self, graph: Graph, chosen: Choices) -> None:
        self.transient: set[Node] = set()
        """Their rows are never read back."""
        self.snapped: dict[tuple[Node, int], Node] = {}
        """For an operand of a comparison, the extreme whose winners are restored in it."""
        self.exact: set[Value] = set()
        """They are computed only once."""
        for tie in find_ties(graph):
            self.transient.update(tie.path)
            if _leaves_the_chunk(tie, chosen):
                if extreme := _extreme_over_rows(tie, chosen):
                    self.snapped[tie.comparison, tie.position] = extreme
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
    """The maximum or minimum of the compared value, if the path is no more than that."""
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
    return x if _takes_largest(extreme) else -x


def winners_in(extreme: Node, chunk: Chunk, best: Array) -> list[Array]:
    """Parts: the best value, the first and the last chunk that hold it, and how many do."""
    start = jnp.broadcast_to(chunk.start, best.shape)
    return [_toward_largest(extreme, best), start, start, jnp.ones_like(start)]


def _combine_winners(parts: Sequence[Array]) -> list[Array]:
    values, firsts, lasts, counts = parts
    wins = values == (best := values.max(0))
    first = jnp.where(wins, firsts, largest_position()).min(0)
    return [best, first, jnp.where(wins, lasts, -1).max(0), jnp.where(wins, counts, 0).sum(0)]


WINNERS = Combined(_combine_winners)

# Of three or more tied chunks, those in the middle are known by their value, to this many ulps.
_DRIFT = 16


def snap(extreme: Node, chunk: Chunk, x: Array, *winners: Array) -> list[Array]:
    """A chunk `x`, which equals the extreme where it did before, and is short of it elsewhere.

    If it has rounded as it did before, this is `x`.
    """
    # A `pmax` also has names, and `vmap` turns positions into NumPy integers.
    axes = tuple(int(axis) for axis in extreme.params["axes"] if isinstance(axis, numbers.Integral))
    best, first, last, count = (jnp.expand_dims(part, axes) for part in winners)
    x, best = _toward_largest(extreme, lax.optimization_barrier(x)), best.astype(x.dtype)
    own = jnp.max(x, axes, keepdims=True)
    tolerance = _DRIFT * float(jnp.finfo(accumulator_dtype(x.dtype)).eps)
    is_close = (own == best) | (jnp.abs(own - best) < tolerance * jnp.abs(best))
    is_between = (count > 2) & (first < chunk.start) & (chunk.start < last)
    wins = (chunk.start == first) | (chunk.start == last) | (is_between & is_close)
    short = jnp.where(x >= best, jnp.nextafter(best, -jnp.inf), x)
    return [_toward_largest(extreme, jnp.where(wins & (x == own), best, short))]
