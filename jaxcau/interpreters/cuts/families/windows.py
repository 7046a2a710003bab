"""Sliding windows, as in pooling layers. An axis can be cut if no window reaches along it."""

from collections.abc import Iterable

from jaxcau.interpreters.cuts.graph import Node
from jaxcau.interpreters.cuts.ways import Along, Way, rule_for

_OF_THE_RESULT_SHAPE = {"select_and_scatter_add": 0, "select_and_scatter": 1}
"""For the transposes: the operand that has an element for each window."""


@rule_for(
    "reduce_window",
    "reduce_window_sum",
    "reduce_window_max",
    "reduce_window_min",
    "select_and_gather_add",
    *_OF_THE_RESULT_SHAPE,
)
def window(node: Node) -> Iterable[Way]:
    """Windows that tile an axis exactly make blocks, and that axis can be cut between blocks."""
    params, small = node.params, _OF_THE_RESULT_SHAPE.get(node.name)
    large = node.inputs[0] if small is None else node.outputs[0]
    for axis, width in enumerate(params["window_dimensions"]):
        dilations = [
            params[key][axis] for key in params.keys() & {"base_dilation", "window_dilation"}
        ]
        is_tiled = params["window_strides"][axis] == width and large.shape[axis] % width == 0
        if is_tiled and tuple(params["padding"][axis]) == (0, 0) and set(dilations) <= {1}:
            blocks = Along(axis, inner=width)
            operands = [
                None if not value.ndim else axis if position == small else blocks
                for position, value in enumerate(node.inputs)
            ]
            yield Way(operands, [axis if small is None else blocks] * len(node.outputs))
