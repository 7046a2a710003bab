"""Keeping a comparison true when one side of it is computed twice.

The derivative of `m = max(v)` looks for `v == m`. XLA may round `v` differently in another loop, and
then nothing equals `m` and the gradient vanishes. This module finds each comparison of a value with
something selected from it. `building` then does one of three things:

- `m` comes from the same chunk: it is never read back, but always computed again with `v`;
- `m` is a maximum or minimum over the rows: each chunk notes its own, and `snap` restores that;
- otherwise `v` is stored, and never computed again.
"""

import dataclasses
from collections.abc import Iterator

import jax.numpy as jnp
from jax import Array, lax

from jaxcau.interpreters.cuts.graph import Graph, Node, Value
from jaxcau.primitives.reductions import MOMENTS, SUM, Extreme

_COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge", "eq_to", "lt_to", "le_to"})
_VIEWS = frozenset(
    """broadcast_in_dim convert_element_type copy name optimization_barrier pvary reshape reshard
    sharding_constraint squeeze stop_gradient transpose""".split()  # noqa: SIM905
)
_SELECTIONS = frozenset(
    """approx_top_k clamp concatenate cummax cummin dynamic_slice dynamic_update_slice gather max min
    pad pmax pmin pool reduce reduce_max reduce_min reduce_window_max reduce_window_min rev scatter
    scatter-max scatter-min select_n slice sort split stack tile top_k unstack""".split()  # noqa: SIM905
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
        if node.name in _COMPARISONS and jnp.issubdtype(node.inputs[0].aval.dtype, jnp.inexact):
            for position, value in enumerate(node.inputs):
                while value.producer and value.producer.name in _VIEWS:
                    value = value.producer.inputs[0]
                if value.producer and (path := _path(value, node.inputs[1 - position])):
                    yield Tie(node, position, value, path)


def _path(source: Value, target: Value) -> list[Node]:
    """The nodes through which an element of `source` can reach `target` unchanged."""
    reached: dict[Value, bool] = {source: True}
    path: dict[Node, None] = {}

    def visit(value: Value, depth: int) -> bool:
        if value not in reached:
            node, reached[value] = value.producer, False
            if node and depth and _keeps_elements(node):
                operands = [x for x in node.inputs if jnp.issubdtype(x.aval.dtype, jnp.inexact)]
                if any([visit(x, depth - 1) for x in operands]):  # noqa: C419  (visits them all)
                    path[node], reached[value] = None, True
        return reached[value]

    visit(target, _LONGEST_PATH)
    return list(path)


def _keeps_elements(node: Node) -> bool:
    is_average = node.params.get("reduction") in (SUM, MOMENTS)
    return node.name in _VIEWS or (node.name in _SELECTIONS and not is_average)


def takes_largest(node: Node) -> bool | None:
    """True for a maximum over some axes, False for a minimum, and None for anything else."""
    if isinstance(reduction := node.params.get("reduction"), Extreme):
        return reduction.largest
    return {"reduce_max": True, "pmax": True, "reduce_min": False, "pmin": False}.get(node.name)


def snap(extreme: Node, x: Array, noted: Array) -> Array:
    """A chunk `x`, with exactly the extreme that was `noted` for it, in the place where it has its own.

    If it has rounded as it did before, this is `x`.
    """
    axes = tuple(axis for axis in extreme.params["axes"] if isinstance(axis, int))
    x, noted = lax.optimization_barrier(x), jnp.expand_dims(noted, axes).astype(x.dtype)
    if takes_largest(extreme):
        own, overtakes, behind = jnp.max(x, axes, keepdims=True), x >= noted, -jnp.inf
    else:
        own, overtakes, behind = jnp.min(x, axes, keepdims=True), x <= noted, jnp.inf
    return jnp.where(x == own, noted, jnp.where(overtakes, jnp.nextafter(noted, behind), x))
