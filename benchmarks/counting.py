"""Counting work in a lowered program, with no help from jaxcau."""

import math
import re
from typing import Any


def count_products(lowered: Any) -> float:
    """The operations of matrix products and convolutions, each loop counted by its trips."""
    module = lowered.compiler_ir("stablehlo")
    functions = {
        own.attributes["sym_name"].value: own for own in module.body if "sym_name" in own.attributes
    }
    counted: dict[str, float] = {}

    def in_function(name: str) -> float:
        if name not in counted:
            counted[name] = in_region(functions[name].regions[0])
        return counted[name]

    def in_region(region: Any) -> float:
        return sum(in_operation(own.operation) for block in region for own in block)

    def in_operation(operation: Any) -> float:
        if operation.name == "func.call":
            return in_function(operation.attributes["callee"].value)
        if operation.name == "stablehlo.while":
            body = in_region(operation.regions[1])
            return body and body * _trips(operation)
        if operation.name in ("stablehlo.dot_general", "stablehlo.convolution"):
            return 2 * _terms(operation) * math.prod(operation.results[0].type.shape)
        return max(map(in_region, operation.regions), default=0)

    return in_function("main")


def _terms(operation: Any) -> float:
    """How many products each element of the result adds up."""
    lhs, rhs = (operand.type.shape for operand in operation.operands)
    if operation.name == "stablehlo.convolution":
        kernel = re.search(r"x\[(.*?)\]->", str(operation.attributes["dimension_numbers"]))
        return math.prod(rhs) / rhs[kernel[1].split(", ").index("o")]
    numbers = str(operation.attributes["dot_dimension_numbers"])
    summed = re.search(r"lhs_contracting_dimensions = \[(.*?)\]", numbers)
    return math.prod(lhs[int(axis)] for axis in summed[1].split(",")) if summed else 1


def _trips(loop: Any) -> int:
    """A scan counts from zero up to a constant in its condition."""
    constants = [
        own for own in loop.regions[0].blocks[0] if own.operation.name == "stablehlo.constant"
    ]
    (bound,) = constants
    return int(re.search(r"dense<(\d+)>", str(bound.attributes["value"]))[1])
