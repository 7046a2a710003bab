"""Primitives that treat each element by itself: every axis can be cut."""

from collections.abc import Iterable

from jaxcau.interpreters.cuts.graph import Node
from jaxcau.interpreters.cuts.ways import Way, rule_for, same_axis

_NAMES = """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bessel_i0e bessel_i1e cbrt ceil clamp clz complex conj convert_element_type copy cos cosh cospi
    digamma div eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma
    igamma_grad_a igammac imag integer_pow is_finite le le_to lgamma log log1p log2 log2p1 logistic
    lt lt_to max min mul mulhi name ne neg nextafter not one_minus_square optimization_barrier or
    philox2x32 philox4x32 polygamma polynomial population_count pow random_clone random_gamma_grad
    real reduce_precision regularized_incomplete_beta rem reshard round rsqrt select_n
    sharding_constraint shift_left shift_right_arithmetic shift_right_logical sign sin sinh sinpi
    sqrt square stage stop_gradient sub tan tanh tanpi threefry2x32 threefry4x32 xor zeta
    once pbroadcast ppermute pvary
"""


@rule_for(*_NAMES.split())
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
    if (
        len(node.inputs) > 1
        or node.inputs[0].aval.memory_space != node.outputs[0].aval.memory_space
    ):
        return ()
    return same_axis(node, range(node.inputs[0].ndim), lambda _, piece, x: [x])
