"""Primitives that go along one axis: sorts, the top k, cumulative operations, and `scan`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxcau.interpreters.graph.nodes import Node
from jaxcau.interpreters.ways.chunks import Piece, largest_position
from jaxcau.interpreters.ways.families.reductions import widened
from jaxcau.interpreters.ways.way import (
    Carried,
    Carry,
    Combined,
    Way,
    other_axes,
    replaced,
    rule_for,
    same_axis,
)
from jaxcau.jaxprs import compat
from jaxcau.jaxprs.shardings import shard_axis, vary, varying_axes
from jaxcau.jaxprs.tracing import run
from jaxcau.primitives.reductions import MAX, MIN, accumulator_dtype, largest_entries


@rule_for("sort", "approx_top_k")
def sort(node: Node) -> Iterable[Way]:
    along = node.params["dimension" if node.name == "sort" else "reduction_dimension"]
    return same_axis(node, other_axes(node.inputs[0].ndim, [along]))


@rule_for("top_k")
def top_k(node: Node) -> Iterable[Way]:
    """Along the searched axis, each piece gives its best k values and their positions.

    As in the primitive, equal values are listed in the order of their positions.
    """
    axis, k, shape = node.params["axis"], node.params["k"], node.inputs[0].shape
    nowhere = largest_position()

    def apply(piece: Piece, x: Array) -> list[Array]:
        values, local = piece.bind(x, k=min(k, piece.size))
        missing = replaced([(0, 0)] * x.ndim, axis, (0, k - values.shape[axis]))
        positions = jnp.pad(piece.positions[local], missing, constant_values=nowhere)
        return [jnp.pad(values, missing), positions]

    def best(parts: Sequence[Array]) -> list[Array]:
        values, positions = (jnp.concatenate(list(shard_axis(x, 0, None)), axis) for x in parts)
        return largest_entries(values, positions, positions == nowhere, k, axis)

    yield from same_axis(node, other_axes(len(shape), [axis]))
    if 0 < k <= max(1024, shape[axis] // 64):  # Every chunk sorts 2k entries.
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
    """Along its axis, `result = combine(total of the earlier chunks, prefixes of this chunk)`.

    The state is that total. A floating-point sum also carries what rounding has lost of it, as in
    Kahan summation.
    """
    axis, reverse, aval = node.params["axis"], node.params["reverse"], node.inputs[0].aval
    combine, identity = _CUMULATIVE[node.name]
    dtype, shape = accumulator_dtype(aval.dtype), replaced(aval.shape, axis, 1)
    compensates = node.name == "cumsum" and jnp.issubdtype(dtype, jnp.inexact)

    def start(_: None) -> list[Array]:
        first = vary(jnp.full(shape, identity(dtype), dtype), varying_axes([aval]))
        return [first] * (1 + compensates)

    def apply(piece: Piece, state: Sequence[Array], x: Array) -> Carried:
        (prefixes,) = piece.bind(widened(x))
        prefixes = prefixes + state[1] if compensates else prefixes
        last = lax.index_in_dim(prefixes, 0 if reverse else -1, axis)
        total = combine(state[0], last)
        lost = [jnp.where(jnp.isfinite(total), last - (total - state[0]), 0)] if compensates else []
        return [total, *lost], [combine(state[0], prefixes).astype(x.dtype)]

    yield from same_axis(node, other_axes(aval.ndim, [axis]))
    yield Way([axis], [axis], apply, carry=Carry(start, reverse))


@rule_for("scan")
def along_its_steps(node: Node) -> Iterable[Way]:
    """A scan over the rows, such as `lax.map`, is a shorter scan for each chunk."""
    num_consts, num_carry = compat.scan_counts(node.eqn)
    num_whole, reverse = num_consts + num_carry, node.params["reverse"]

    def start(*operands: Array) -> Sequence[Array]:
        return operands[num_consts:num_whole]

    def apply(piece: Piece, state: Sequence[Array], *operands: Array) -> Carried:
        def step(carry: list[Array], xs: Sequence[Array]) -> tuple[list[Array], list[Array]]:
            results = run(node.params["jaxpr"], *operands[:num_consts], *carry, *xs)
            return results[:num_carry], results[num_carry:]

        xs, unroll = operands[num_whole:], node.params["unroll"]
        return lax.scan(step, list(state), xs, piece.size, reverse, unroll)

    operands = [None] * num_whole + [0] * (len(node.inputs) - num_whole)
    results = [0] * (len(node.outputs) - num_carry)
    if num_carry:
        yield Way(operands, results, apply, carry=Carry(start, reverse, is_result=True))
    else:
        yield Way(operands, results, lambda piece, *operands: apply(piece, [], *operands)[1])
