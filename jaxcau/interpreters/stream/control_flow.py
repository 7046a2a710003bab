"""Runs a `scan`, `while` or `cond` from Python, so that its bodies can make passes over a file."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxcau.interpreters.graph.nodes import Node, Value
from jaxcau.interpreters.stream.host import from_host, host_type, to_host
from jaxcau.interpreters.stream.sources import Source
from jaxcau.jaxprs import compat
from jaxcau.jaxprs.lists import split_at

RunBody = Callable[[int, Sequence[Any]], list[Any]]
"""Runs the body with this number. Each operand or result is an array, or a `Source` on the host."""


def run_from_python(node: Node, run: RunBody, operands: Sequence[Any]) -> list[Any]:
    if node.name == "cond":
        return run(
            int(np.clip(on_device(operands[0], node.inputs[0]), 0, len(node.bodies) - 1)),
            operands[1:],
        )
    if node.name == "scan":
        return _scan(node, run, operands)
    for_test, for_body, carry = split_at(
        operands, node.params["cond_nconsts"], node.params["body_nconsts"]
    )
    while run(0, [*for_test, *carry])[0]:
        carry = run(1, [*for_body, *carry])
    return carry


def on_device(x: Any, value: Value) -> Any:
    return from_host(x.read_all(), value.aval) if isinstance(x, Source) else x


def _scan(node: Node, run: RunBody, operands: Sequence[Any]) -> list[Any]:
    constants, carry, xs = split_at(operands, *compat.scan_counts(node.eqn))
    stacked = node.outputs[len(carry) :]
    ys = [np.empty(aval.shape, aval.dtype) for aval in (host_type(x.aval) for x in stacked)]
    steps = range(node.params["length"])
    for step in reversed(steps) if node.params["reverse"] else steps:
        slices = [x.at(step) if isinstance(x, Source) else jnp.asarray(x)[step] for x in xs]
        carry, results = split_at(run(0, [*constants, *carry, *slices]), len(carry))
        for y, x in zip(ys, results, strict=True):
            y[step] = x.read_all() if isinstance(x, Source) else to_host(jnp.asarray(x))
    pairs = zip(ys, stacked, strict=True)
    return [*carry, *(Source(y, host_type(value.aval), 0, "a stacked value") for y, value in pairs)]
