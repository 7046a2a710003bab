"""Sliding windows, as in pooling layers. Windows that overlap need neighbouring rows."""

from collections.abc import Iterable
from fractions import Fraction

import jax
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcau.interpreters.graph.nodes import Node
from jaxcau.interpreters.ways.chunks import Piece, padded_slice
from jaxcau.interpreters.ways.families.sliding import Sliding, spanned
from jaxcau.interpreters.ways.way import Along, Near, Way, replaced, rule_for
from jaxcau.jaxprs.tracing import is_tracer
from jaxcau.primitives.reductions import MAX, MIN

_PER_WINDOW_OPERAND = {"select_and_scatter_add": 0, "select_and_scatter": 1}
"""For the transposes of pooling: which operand has an element for each window."""


@rule_for(
    "reduce_window",
    "reduce_window_sum",
    "reduce_window_max",
    "reduce_window_min",
    "select_and_gather_add",
    *_PER_WINDOW_OPERAND,
)
def window(node: Node) -> Iterable[Way]:
    """Windows that tile an axis exactly make blocks, and that axis can be cut between blocks."""
    params, per_window = node.params, _PER_WINDOW_OPERAND.get(node.name)
    windowed = node.inputs[0] if per_window is None else node.outputs[0]
    for axis, width in enumerate(params["window_dimensions"]):
        dilations = [
            params[key][axis] for key in params.keys() & {"base_dilation", "window_dilation"}
        ]
        is_tiled = params["window_strides"][axis] == width and windowed.shape[axis] % width == 0
        if is_tiled and tuple(params["padding"][axis]) == (0, 0) and set(dilations) <= {1}:
            blocks = Along(axis, inner=width)
            operands: list[int | Along | None] = [blocks if x.ndim else None for x in node.inputs]
            if per_window is not None:
                operands[per_window] = axis
            yield Way(operands, [axis if per_window is None else blocks] * len(node.outputs))
        elif all(value.size for value in (*node.inputs, *node.outputs)):
            if node.name == "select_and_scatter_add":
                yield _spreading(node, axis)
            elif per_window is None and _can_be_padded(node, axis):
                yield _pooling(node, axis)


def _identity(node: Node) -> ArrayLike:
    """What a named pooling has beyond the ends."""
    dtype, order = node.outputs[0].aval.dtype, node.params.get("select_prim")
    if node.name == "reduce_window_sum":
        return 0
    is_largest = node.name == "reduce_window_max" or order is lax.ge_p
    return (MAX if is_largest else MIN).identity(dtype)


def _can_be_padded(node: Node, axis: int) -> bool:
    """XLA may skip padding. A piece has the first values there, which must then change nothing."""
    params, firsts = node.params, node.inputs[len(node.inputs) // 2 :]
    has_gaps = max(params["padding"][axis]) > 0 or params["base_dilation"][axis] > 1
    if node.name != "reduce_window" or not has_gaps:
        return True
    numbers = [value.constant for value in firsts]
    if any(x is None or is_tracer(x) for x in numbers):
        return False
    with jax.ensure_compile_time_eval():
        twice = jax.core.eval_jaxpr(params["jaxpr"], params["consts"], *numbers, *numbers)
        return all(map(np.array_equal, twice, numbers))


def _pooling(node: Node, axis: int) -> Way:
    params, count = node.params, sum(bool(value.ndim) for value in node.inputs)
    width = spanned(params["window_dimensions"][axis], params["window_dilation"][axis])
    steps = params["window_strides"][axis], params["base_dilation"][axis]
    sliding = Sliding(axis, params["padding"][axis][0], width, *steps)

    def apply(piece: Piece, *operands: Array) -> list[Array]:
        arrays, firsts = operands[:count], operands[count:]
        # The last operand is the one that is pooled. One before it has the tangents.
        fills = firsts or [0, _identity(node)][-count:]
        padded = (
            sliding.padded(piece, x, node.inputs[0].shape[axis], fill)
            for x, fill in zip(arrays, fills, strict=True)
        )
        padding = replaced(params["padding"], axis, (0, 0))
        dilation = replaced(params["base_dilation"], axis, 1)
        return piece.bind(*padded, *firsts, padding=padding, base_dilation=dilation)

    operands = [sliding.near() if value.ndim else None for value in node.inputs]
    return Way(operands, [axis] * len(node.outputs), apply)


def _spreading(node: Node, axis: int) -> Way:
    """The gradient of a maximum: a piece needs each window that touches it, and all their rows."""
    params = node.params
    width, stride = int(params["window_dimensions"][axis]), int(params["window_strides"][axis])
    padding = int(params["padding"][axis][0])
    low = -((width - 1 - padding) // stride)
    high = max((padding - 1) // stride + 1, low)
    windows = Near(axis, low, high, Fraction(1, stride))
    first = low * stride - padding
    rows = Near(axis, first, high * stride - padding + width - 1, fill=_identity(node))

    def apply(piece: Piece, source: Array, x: Array) -> list[Array]:
        x = lax.slice_in_dim(x, 0, (source.shape[axis] - 1) * stride + width, 1, axis)
        (spread,) = piece.bind(source, x, padding=replaced(params["padding"], axis, (0, 0)))
        return [padded_slice(spread, -first, piece.size, axis)]

    return Way([windows, rows], [axis], apply)
