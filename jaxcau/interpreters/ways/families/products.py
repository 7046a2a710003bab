"""Matrix products and convolutions. A contracted axis gives a sum, as in a weight's gradient."""

import functools
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxcau.interpreters.graph.nodes import Node
from jaxcau.interpreters.ways.chunks import Piece
from jaxcau.interpreters.ways.families.sliding import Sliding, spanned
from jaxcau.interpreters.ways.way import SUMMED, Along, Way, other_axes, replaced, rule_for
from jaxcau.jaxprs.surroundings import is_for_a_cpu
from jaxcau.primitives.reductions import accumulator_dtype


def _contract(piece: Piece, *operands: Array, **changes: Any) -> list[Array]:
    """Contracts one piece. The result is a part of a sum, so it is kept in more than 16 bits."""
    dtype = piece.node.outputs[0].aval.dtype
    if accumulator_dtype(dtype) == dtype:
        return piece.bind(*operands, **changes)
    # cuDNN would convolve copies in float32. A part in bfloat16 is rounded, but cannot overflow.
    if piece.node.name == "conv_general_dilated" and dtype == jnp.bfloat16 and not is_for_a_cpu():
        return [x.astype(accumulator_dtype(dtype)) for x in piece.bind(*operands, **changes)]
    return piece.bind(*operands, preferred_element_type=accumulator_dtype(dtype), **changes)


def _sources_of_the_result(node: Node) -> list[tuple[int | None, int | None]]:
    """The result's axes are the batch axes, the free ones of `lhs`, and the free ones of `rhs`."""
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = node.params["dimension_numbers"]
    lhs, rhs = node.inputs[:2]
    sources: list[tuple[int | None, int | None]] = list(zip(lhs_batch, rhs_batch, strict=True))
    sources += [(axis, None) for axis in other_axes(lhs.ndim, [*lhs_summed, *lhs_batch])]
    return sources + [(None, axis) for axis in other_axes(rhs.ndim, [*rhs_summed, *rhs_batch])]


@rule_for("dot_general")
def dot_general(node: Node) -> Iterable[Way]:
    summed = zip(*node.params["dimension_numbers"][0], strict=True)
    yield from (Way(pair, [axis]) for axis, pair in enumerate(_sources_of_the_result(node)))
    yield from (Way(pair, [SUMMED], _contract) for pair in summed)


@rule_for("scaled_dot")
def scaled_dot(node: Node) -> Iterable[Way]:
    """Each operand has scales, which are as long as it is along all but the contracted axes."""
    return (Way(pair * 2, [axis]) for axis, pair in enumerate(_sources_of_the_result(node)))


@rule_for("ragged_dot_general")
def ragged_dot(node: Node) -> Iterable[Way]:
    """Along the ragged axis, each chunk counts how many of its own rows each group has."""
    numbers = node.params["ragged_dot_dimension_numbers"]
    (lhs_summed, rhs_summed), (lhs_batch, _) = numbers.dot_dimension_numbers
    (ragged,), (lhs, _, sizes) = numbers.lhs_ragged_dimensions, node.inputs

    def apply(is_summed: bool, piece: Piece, lhs: Array, rhs: Array, sizes: Array) -> list[Array]:
        ends = jnp.searchsorted(piece.positions, jnp.cumsum(sizes), method="compare_all")
        counts = jnp.diff(ends, prepend=0).astype(sizes.dtype)
        return _contract(piece, lhs, rhs, counts) if is_summed else piece.bind(lhs, rhs, counts)

    if sizes.ndim > 1 or lhs_batch or node.params["group_offset"] is not None:
        return
    if ragged in lhs_summed:
        operands = [ragged, rhs_summed[lhs_summed.index(ragged)], None]
        yield Way(operands, [SUMMED], functools.partial(apply, True))
    else:
        axis = other_axes(lhs.ndim, lhs_summed).index(ragged)
        yield Way([ragged, None, None], [axis], functools.partial(apply, False))


@rule_for("conv_general_dilated")
def convolution(node: Node) -> Iterable[Way]:
    """With G feature groups and B batch groups, of which one is 1, the axes are

    lhs: (B × batch, G × in)      rhs: (G × B × out, in)      result: (batch, G × B × out)
    """
    params, (lhs, rhs) = node.params, node.inputs
    numbers = params["dimension_numbers"]
    batch, feature, *spaces = numbers.lhs_spec
    out, into, *_ = numbers.rhs_spec
    out_batch, out_feature, *_ = numbers.out_spec
    groups, batch_groups = params["feature_group_count"], params["batch_group_count"]
    all_groups = groups * batch_groups
    yield Way([Along(batch, batch_groups), None], [out_batch])
    yield Way([None, Along(out, all_groups)], [Along(out_feature, all_groups)])
    yield Way([Along(feature, groups), into], [SUMMED], _contract)

    def with_fewer_groups(key: str, piece: Piece, *operands: Array) -> list[Array]:
        return piece.bind(*operands, **{key: piece.size})

    # `vmap` over the kernel makes a group of each example.
    for key, axis in ("feature_group_count", feature), ("batch_group_count", batch):
        if params[key] > 1:
            width = rhs.shape[out] // params[key]
            operands = [Along(axis, 1, lhs.shape[axis] // params[key]), Along(out, 1, width)]
            apply = functools.partial(with_fewer_groups, key)
            yield Way(operands, [Along(out_feature, 1, width)], apply)

    for number in range(len(spaces)) if lhs.size and rhs.size and node.outputs[0].size else ():
        yield _along_a_space(node, number)


def _along_a_space(node: Node, number: int) -> Way:
    """Along the rows of the result, or of the kernel if it has more, as in a kernel's gradient.

    The two play the same part: result row `r` and kernel row `k` meet at the operand's position

        r * stride + k * kernel's dilation - padding
    """
    params, numbers = node.params, node.params["dimension_numbers"]
    space, tap, out = (spec[2 + number] for spec in numbers)
    taps, rows = node.inputs[1].shape[tap], node.outputs[0].shape[out]
    stride, spacing = params["window_strides"][number], params["rhs_dilation"][number]
    padding, dilation = params["padding"][number], params["lhs_dilation"][number]
    is_summed = taps > rows
    step, width = (
        (spacing, spanned(rows, stride)) if is_summed else (stride, spanned(taps, spacing))
    )
    sliding = Sliding(space, padding[0], width, step, dilation)
    bind = _contract if is_summed else Piece.bind

    def apply(piece: Piece, lhs: Array, rhs: Array) -> list[Array]:
        own = replaced(params["padding"], number, sliding.padding_for(piece, lhs))
        return bind(piece, lhs, rhs, padding=own)

    is_row_by_row = (*padding, width, step, dilation) == (0, 0, 1, 1, 1)
    is_row_by_row &= node.inputs[0].shape[space] == max(taps, rows)
    operands = [space if is_row_by_row else sliding.near(fill=0), tap if is_summed else None]
    return Way(operands, [SUMMED if is_summed else out], bind if is_row_by_row else apply)
