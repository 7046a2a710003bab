"""Rough costs of equations. They steer the planner, and never affect a result."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxcau.interpreters.graph.nodes import Graph, Node
from jaxcau.jaxprs import traits

NARROW = 8
"""A value is narrow beside one that is this many times its size."""

_PER_ELEMENT = {
    **dict.fromkeys(traits.VIEWS, 0),
    **dict.fromkeys(("exp", "log", "tanh", "logistic", "erf", "sin", "cos", "pow", "log1p"), 16),
    **dict.fromkeys(("random_bits", "random_split", "raw_bits", "erf_inv", "fft", "sort"), 128),
    **dict.fromkeys(traits.KERNELS, 128),
}
# The cost for each element of any other primitive. Only matrix products run at the peak rate.
_ORDINARY = 4
_TRIPS_OF_A_WHILE_LOOP = 10
_TOKENS_BEFORE_HEADS = 0


class Work(NamedTuple):
    """An estimate of time, in units of one floating-point operation of a matrix product."""

    total: float = 0
    products: float = 0
    """The floating-point operations of matrix products and convolutions alone."""


def add_up(costs: Sequence[Work], times: float = 1) -> Work:
    return Work(times * sum(c.total for c in costs), times * sum(c.products for c in costs))


def trips(node: Node) -> float:
    """How often each body of `node` runs."""
    if node.name == "cond":
        return 1 / len(node.bodies)
    return _TRIPS_OF_A_WHILE_LOOP if node.name == "while" else node.params.get("length", 1)


def rows_for_each_sampled(node: Node) -> float:
    """For `rowwise_p`: its number of rows, over the number that `node.sample` was traced for."""
    function = node.params["function"]
    return function.rows_in([value.aval for value in node.inputs]) / function.sample_rows


def work_of(node: Node) -> Work:
    name, params = node.name, node.params
    if node.sample:
        return add_up(list(map(work_of, node.sample.nodes)), rows_for_each_sampled(node))
    if node.bodies:
        return add_up([work_of(inner) for body in node.bodies for inner in body.nodes], trips(node))
    if name in traits.FUSED_ATTENTION:
        return _work_of_attention(node)
    if name in ("dot_general", "scaled_dot"):
        terms = math.prod(node.inputs[0].shape[i] for i in params["dimension_numbers"][0][0])
    elif name == "conv_general_dilated":
        kernel = node.inputs[1]
        terms = kernel.size // max(kernel.shape[params["dimension_numbers"].rhs_spec[0]], 1)
    elif name == "ragged_dot_general":
        terms = node.inputs[0].shape[-1]
    else:
        if name.startswith("scatter"):  # It touches only as much of the table as it has updates.
            touched = node.inputs[2:]
        elif name in ("gather", "slice", "dynamic_slice"):
            touched = node.outputs
        else:
            touched = [*node.inputs[:1], *node.outputs]
        size = max((value.size for value in touched), default=0)
        return Work(_PER_ELEMENT.get(name, _ORDINARY) * size)
    size = node.outputs[0].size
    return Work((2 * terms + _ORDINARY) * size, 2 * terms * size)


def _work_of_attention(node: Node) -> Work:
    """It has two products with the scores, and its gradient has five."""
    query, key = node.inputs[:2]
    keys = key.shape[1 if node.params["layout"] == _TOKENS_BEFORE_HEADS else 2]
    count = 2 * query.size * keys * (5 if len(node.outputs) > 2 else 2)
    return Work(count, count)


def work_of_graph(graph: Graph) -> Work:
    return add_up(list(map(work_of, graph.nodes)))


def is_cheap(node: Node) -> bool:
    """Whether XLA would rather compute it again for each reader than keep its result."""
    return is_light(node) and _PER_ELEMENT.get(node.name, 0) <= _ORDINARY


def is_light(node: Node) -> bool:
    """Whether XLA can fuse it, so that it makes no array of its own."""
    is_heavy = node.name in traits.PRODUCTS or _PER_ELEMENT.get(node.name, 0) > 16
    return not (is_heavy or node.bodies or node.sample)
