"""Sliding windows, as in pooling layers. An axis can be cut if no window reaches along it."""

from collections.abc import Iterable

from jaxcau.interpreters.graph.nodes import Node
from jaxcau.interpreters.ways.way import Along, Way, rule_for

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
