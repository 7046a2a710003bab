"""Kernels that jaxcau cannot see into: those of cuDNN, of Pallas, and of `ffi_call`.

Each is cut only along an axis that it declares independent, or that `vmap` has given it.
"""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax import Array
from jax.interpreters import batching

from jaxcau.interpreters.graph.nodes import Node
from jaxcau.interpreters.ways.chunks import Piece
from jaxcau.interpreters.ways.families.reductions import widened
from jaxcau.interpreters.ways.way import SUMMED, Way, replaced, rule_for
from jaxcau.jaxprs import compat, known, traits
from jaxcau.jaxprs.shardings import with_length


@rule_for(*traits.FUSED_ATTENTION)
def cudnn_attention(node: Node) -> Iterable[Way]:
    """Along the batch, unless dropout, packing, paging or a function of the scores ties it up."""
    query, _, _, bias, *_ = node.inputs
    is_tied = node.params["dropout_rate"] or node.params.get("score_mod")
    if is_tied or any(table.size for table in node.inputs[6:10]):
        return
    is_shared = bias.shape[0] != query.shape[0]
    # What is not given is an empty array.
    operands = [0 if value.size else None for value in node.inputs]
    operands[3] = None if is_shared else 0

    def with_part_of_the_bias(piece: Piece, *xs: Array) -> list[Array]:
        *gradients, of_bias = piece.bind(*xs)
        return [*gradients, widened(of_bias)]

    if is_shared and len(node.outputs) == 4:
        yield Way(operands, [0, 0, 0, SUMMED], with_part_of_the_bias)
    else:
        yield Way(operands, [0] * len(node.outputs))


@rule_for("pallas_call")
def pallas_call(node: Node) -> Iterable[Way]:
    """Along each axis of the grid that `vmap` has added. The kernel itself cannot see those."""
    grid = node.params["grid_mapping"]
    # Its batching rule would take the traced kernel to a mesh of other types.
    is_explicit = bool(jax.sharding.get_abstract_mesh().explicit_axes) or any(
        value.aval.sharding.mesh.explicit_axes for value in node.inputs
    )
    for dimension in grid.vmapped_dims:
        axes = [_axis_of_block(block, dimension) for block in grid.block_mappings]
        operands, results = axes[: grid.num_inputs], axes[grid.num_inputs :]
        if isinstance(grid.grid[dimension], int) and None not in results:
            scalars = [None] * (len(node.inputs) - grid.num_inputs)
            apply = functools.partial(_on_a_shorter_grid, dimension, axes)
            own = [axis or 0 for axis in results]
            yield Way([*scalars, *operands], own, apply, needs_one_device=is_explicit)


def _axis_of_block(block: Any, dimension: int) -> int | None:
    """The axis of an array whose index is the position along a `dimension` of the grid."""
    index_map = compat.bare(block.index_map_jaxpr)
    position = index_map.invars[dimension]
    # A `Slice` of a block is two numbers.
    indices = block.index_map_out_tree.unflatten(index_map.outvars)
    return next((axis for axis, index in enumerate(indices) if index is position), None)


def _on_a_shorter_grid(
    dimension: int, axes: Sequence[int | None], piece: Piece, *operands: Array
) -> list[Array]:
    grid, out_avals = piece.node.params["grid_mapping"], piece.node.params["out_avals"]

    def shorter(aval: Any, axis: int | None) -> Any:
        return aval if axis is None else with_length(aval, axis, piece.size)

    blocks = tuple(
        block.replace(array_aval=shorter(block.array_aval, axis))
        for block, axis in zip(grid.block_mappings, axes, strict=True)
    )
    return piece.bind(
        *operands,
        grid_mapping=grid.replace(
            grid=replaced(grid.grid, dimension, piece.size), block_mappings=blocks
        ),
        out_avals=tuple(map(shorter, out_avals, axes[grid.num_inputs :])),
    )


@rule_for("ffi_call")
def ffi_call(node: Node) -> Iterable[Way]:
    """Along the leading axes that `vmap` has added, which `_noting_the_axis` has recorded."""

    def apply(axis: int, piece: Piece, *operands: Array) -> list[Array]:
        avals = (with_length(aval, axis, piece.size) for aval in node.params["result_avals"])
        return piece.bind(*operands, result_avals=tuple(avals))

    ranks = {int(rank) for rank in _NOTE.findall(str(node.eqn.source_info.name_stack))}
    for axis in sorted(node.outputs[0].ndim - rank for rank in ranks):
        length = node.outputs[0].shape[axis]
        operands = [axis if x.shape[axis] == length else None for x in node.inputs]
        yield Way(operands, [axis] * len(node.outputs), functools.partial(apply, axis))


_NOTE = re.compile(r"\bffi_mapped_to_rank_(\d+)")


def _noting_the_axis(rule: Any, axis: Any, args: Any, dims: Any, **params: Any) -> Any:
    """JAX's batching rule for `ffi_call`, which also names the scope of the new equation.

    Nothing else tells a kernel that was mapped over vectors from one that works on a matrix.
    """
    is_mapped = any(dim is not None for dim in dims) and params["result_avals"]
    if not (is_mapped and params["vmap_method"] in ("expand_dims", "broadcast_all")):
        return rule(axis, args, dims, **params)
    with jax.named_scope(f"ffi_mapped_to_rank_{params['result_avals'][0].ndim + 1}"):
        return rule(axis, args, dims, **params)


_ffi_call_p = known.primitive_named("ffi_call")
batching.fancy_primitive_batchers[_ffi_call_p] = functools.partial(
    _noting_the_axis, batching.fancy_primitive_batchers[_ffi_call_p]
)
