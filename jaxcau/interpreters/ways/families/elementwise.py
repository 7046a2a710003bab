"""Primitives that treat each element by itself: every axis can be cut."""

from collections.abc import Iterable

from jax import Array

from jaxcau.interpreters.graph.nodes import Node
from jaxcau.interpreters.ways.chunks import Piece
from jaxcau.interpreters.ways.way import Way, rule_for, same_axis
from jaxcau.jaxprs import traits
from jaxcau.jaxprs.shardings import in_memory


@rule_for(*traits.ELEMENTWISE)
def elementwise(node: Node) -> Iterable[Way]:
    """An operand that is broadcast along the axis is read whole."""
    shape = node.outputs[0].shape
    for axis, length in enumerate(shape):
        operands = [axis if x.ndim and x.shape[axis] == length else None for x in node.inputs]
        yield Way(operands, [axis] * len(node.outputs))


@rule_for("bitcast_convert_type", "random_wrap", "random_unwrap")
def on_leading_axes(node: Node) -> Iterable[Way]:
    """These may add or remove a last axis, which holds the words of one element."""
    return same_axis(node, range(min(node.inputs[0].ndim, node.outputs[0].ndim)))


@rule_for("device_put")
def device_put(node: Node) -> Iterable[Way]:
    """Inside a compiled program it is a hint, unless it moves the array to another memory."""

    def apply(axis: int, piece: Piece, x: Array) -> list[Array]:
        return [in_memory(x, node.outputs[0].aval.memory_space)]

    return same_axis(node, range(node.inputs[0].ndim), apply) if len(node.inputs) == 1 else ()
