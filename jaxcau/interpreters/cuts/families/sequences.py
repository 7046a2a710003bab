"""Primitives that go along one axis: sorts, the top k, cumulative operations, and `scan`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxcau.interpreters.cuts.chunks import Piece, largest_position
from jaxcau.interpreters.cuts.families.reductions import widened
from jaxcau.interpreters.cuts.graph import Node
from jaxcau.interpreters.cuts.ways import (
    Carry,
    Combined,
    Way,
    other_axes,
    replaced,
    rule_for,
    same_axis,
)
from jaxcau.jaxprs import compat
from jaxcau.jaxprs.lists import split_at
from jaxcau.jaxprs.shardings import shard_axis, vary, varying_axes
from jaxcau.jaxprs.tracing import run
from jaxcau.primitives.reductions import MAX, MIN, accumulator_dtype, largest_entries


@rule_for("sort", "approx_top_k")
def sort(node: Node) -> Iterable[Way]:
    along = node.params["dimension" if node.name == "sort" else "reduction_dimension"]
    return same_axis(node, other_axes(node.inputs[0].ndim, [along]))


@rule_for("top_k")
def top_k(node: Node) -> Iterable[Way]:
    """Parts: the best k so far, and their positions. Among equals the first comes first."""
    axis, k, length = node.params["axis"], node.params["k"], node.inputs[0].shape
    nowhere = largest_position()

    def apply(piece: Piece, x: Array) -> list[Array]:
        values, local = piece.bind(x, k=min(k, piece.size))
        missing = replaced([(0, 0)] * x.ndim, axis, (0, k - values.shape[axis]))
        positions = jnp.pad(piece.positions[local], missing, constant_values=nowhere)
        return [jnp.pad(values, missing), positions]

    def best(parts: Sequence[Array]) -> list[Array]:
        values, positions = (jnp.concatenate(list(shard_axis(x, 0, None)), axis) for x in parts)
        return largest_entries(values, positions, positions == nowhere, k, axis)

    yield from same_axis(node, other_axes(len(length), [axis]))
    if 0 < k <= max(1024, length[axis] // 64):  # Every chunk sorts 2k entries.
        yield Way([axis], [Combined(best)] * 2, apply)


_CUMULATIVE: dict[str, tuple[Callable[..., Array], Callable[..., Any]]] = {
    "cumsum": (lax.add, lambda dtype: 0),
    "cumprod": (lax.mul, lambda dtype: 1),
    "cummax": (lax.max, MAX.identity),
    "cummin": (lax.min, MIN.identity),
    "cumlogsumexp": (jnp.logaddexp, MAX.identity),
}


@rule_for(*_CUMULATIVE)
def cumulative(node: Node) -> Iterable[Way]:
    """State: the total of the chunks before, and for a sum what rounding has lost of it."""
    axis, reverse, aval = node.params["axis"], node.params["reverse"], node.inputs[0].aval
    combine, identity = _CUMULATIVE[node.name]
    dtype, shape = accumulator_dtype(aval.dtype), replaced(aval.shape, axis, 1)
    compensates = node.name == "cumsum" and jnp.issubdtype(dtype, jnp.inexact)

    def start(_: None) -> list[Array]:
        first = vary(jnp.full(shape, identity(dtype), dtype), varying_axes([aval]))
        return [first] * (1 + compensates)

    def apply(piece: Piece, state: Sequence[Array], x: Array) -> Any:
        (own,) = piece.bind(widened(x))
        own = own + state[1] if compensates else own
        last = lax.index_in_dim(own, 0 if reverse else -1, axis)
        total = combine(state[0], last)
        lost = [jnp.where(jnp.isfinite(total), last - (total - state[0]), 0)] if compensates else []
        return [total, *lost], [combine(state[0], own).astype(x.dtype)]

    yield from same_axis(node, other_axes(aval.ndim, [axis]))
    yield Way([axis], [axis], apply, carry=Carry(start, reverse))


@rule_for("scan")
def along_its_steps(node: Node) -> Iterable[Way]:
    """A scan over the rows, such as `lax.map`, is a shorter scan for each chunk."""
    num_consts, num_carry = compat.scan_counts(node.eqn)
    num_whole, reverse = num_consts + num_carry, node.params["reverse"]

    def start(*operands: Array) -> Sequence[Array]:
        return operands[num_consts:num_whole]

    def apply(piece: Piece, state: Sequence[Array], *operands: Array) -> Any:
        def step(carry: list[Array], xs: Sequence[Array]) -> Any:
            results = run(node.params["jaxpr"], *operands[:num_consts], *carry, *xs)
            return tuple(split_at(results, num_carry))

        xs, unroll = operands[num_whole:], node.params["unroll"]
        return lax.scan(step, list(state), xs, piece.size, reverse, unroll)

    operands = [None] * num_whole + [0] * (len(node.inputs) - num_whole)
    results = [0] * (len(node.outputs) - num_carry)
    if num_carry:
        yield Way(operands, results, apply, carry=Carry(start, reverse, is_result=True))
    else:
        yield Way(operands, results, lambda piece, *operands: apply(piece, [], *operands)[1])
