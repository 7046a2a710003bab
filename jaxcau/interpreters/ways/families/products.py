"""Matrix products and convolutions. A contracted axis gives a sum, as in a weight's gradient."""

import functools
from collections.abc import Iterable

import jax.numpy as jnp
from jax import Array

from jaxcau.interpreters.graph.nodes import Node
from jaxcau.interpreters.ways.chunks import Piece
from jaxcau.interpreters.ways.way import SUMMED, Along, Way, other_axes, rule_for
from jaxcau.primitives.reductions import accumulator_dtype


def _contract(piece: Piece, *operands: Array) -> list[Array]:
    """Contracts one piece. The result is a part of a sum, so it is not yet rounded to 16 bits."""
    dtype = piece.node.outputs[0].aval.dtype
    if accumulator_dtype(dtype) == dtype:
        return piece.bind(*operands)
    return piece.bind(*operands, preferred_element_type=accumulator_dtype(dtype))


@rule_for("dot_general")
def dot_general(node: Node) -> Iterable[Way]:
    """The result's axes are the batch axes, the free ones of `lhs`, and the free ones of `rhs`."""
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = node.params["dimension_numbers"]
    lhs, rhs = node.inputs
    sources: list[tuple[int | None, int | None]] = list(zip(lhs_batch, rhs_batch, strict=True))
    sources += [(axis, None) for axis in other_axes(lhs.ndim, [*lhs_summed, *lhs_batch])]
    sources += [(None, axis) for axis in other_axes(rhs.ndim, [*rhs_summed, *rhs_batch])]
    yield from (Way(operands, [axis]) for axis, operands in enumerate(sources))
    yield from (Way(pair, [SUMMED], _contract) for pair in zip(lhs_summed, rhs_summed, strict=True))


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
    out, into, *taps = numbers.rhs_spec
    out_batch, out_feature, *out_spaces = numbers.out_spec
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

    # A spatial axis can be cut if the kernel has width 1 along it, or covers all of it.
    for i, (space, tap, out_space) in enumerate(zip(spaces, taps, out_spaces, strict=True)):
        steps = params["window_strides"][i], params["lhs_dilation"][i], params["rhs_dilation"][i]
        if steps == (1, 1, 1) and tuple(params["padding"][i]) == (0, 0):
            if rhs.shape[tap] == 1:
                yield Way([space, None], [out_space])
            elif rhs.shape[tap] == lhs.shape[space]:
                yield Way([space, tap], [SUMMED], _contract)
