"""Rewrites a few patterns so that they do not copy what every chunk reads whole.

`a @ b.T` can read `b` as it lies, as XLA has it do. In a loop over the rows of `a`, it could no
longer, and would hold a transposed copy.

`zeros((V, D)).at[i].add(x)` under `vmap` gives each of N examples a table of its own. If these are
only added up, as for an embedding's gradient, one (V, D) table does instead of an (N, V, D) array.
The transpose gathers from N broadcast copies of a table, and can gather from the table itself.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcau.interpreters.graph.nodes import Node, Value
from jaxcau.jaxprs.tracing import FlatFunction

Shortcut = tuple[FlatFunction, list[Value]]
"""A function that replaces a node, and its operands."""

# Indices that were unique or sorted within each table need not be so in a shared one.
_NO_PROMISES = {"unique_indices": False, "indices_are_sorted": False}
_MOST_TERMS_IN_SEQUENCE = 2**20


def find(node: Node, inputs: Sequence[Value]) -> Shortcut | None:
    """A function that computes the outputs of `node` with smaller arrays, and its operands."""
    if same := _unchanged_operand(node, inputs):
        return lambda x: [x], [same]
    if node.name == "gather":
        return _gather_from_copies(node, *inputs)
    if node.name == "device_put" and len(inputs) > 1:  # Each may then be cut in its own way.
        return functools.partial(_put_one_by_one, node), list(inputs)
    if node.name == "split" and len(set(node.params["sizes"])) > 1:  # Likewise.
        return functools.partial(_slice_one_by_one, node), list(inputs)
    if node.name == "dot_general":
        return _without_a_transpose(node, inputs)
    source = inputs[0].producer if node.name == "reduce_sum" else None
    return _sum_of_tables(node, source) if source and source.name == "scatter-add" else None


def _unchanged_operand(node: Node, inputs: Sequence[Value]) -> Value | None:
    """XLA drops these and merges what follows, as the two solves in a gradient of `y @ cg(y)`.

    `h - stop_gradient(h)` is exactly zero only if it reads one copy of `h`.
    """
    if node.name in ("copy", "name", "stop_gradient"):
        kept = inputs
    elif node.name == "device_put":
        kept = inputs if list(node.params["devices"]) == [None] else ()
    elif node.name in ("mul", "dot_general"):
        pairs = zip(inputs, inputs[::-1], strict=True)
        kept = [x for x, factor in pairs if not factor.ndim and factor.number() == 1]
        is_plain = all(node.params.get(key) is None for key in ("precision", "out_sharding"))
        kept = kept if is_plain else ()
    else:
        return None
    return next((x for x in kept if x.aval == node.outputs[0].aval), None)


def _put_one_by_one(node: Node, *operands: Array) -> list[Array]:
    return [
        node.bind(x, **{key: own[number : number + 1] for key, own in node.params.items()})[0]
        for number, x in enumerate(operands)
    ]


def _slice_one_by_one(node: Node, x: Array) -> list[Array]:
    ends = itertools.pairwise([0, *itertools.accumulate(map(int, node.params["sizes"]))])
    return [lax.slice_in_dim(x, start, end, 1, node.params["axis"]) for start, end in ends]


def _without_a_transpose(node: Node, inputs: Sequence[Value]) -> Shortcut | None:
    """For an operand that is a stack of transposed matrices, contract their other axis."""
    summed, batch = node.params["dimension_numbers"]
    for side, value in enumerate(inputs):
        source, stack = value.producer, range(value.ndim - 2)
        swapped = *stack, value.ndim - 1, value.ndim - 2
        if not source or source.name != "transpose" or source.params["permutation"] != swapped:
            continue
        if len(summed[side]) == 1 and sorted(batch[side]) == list(stack):
            other = (swapped[summed[side][0]],)
            numbers = ((summed[0], other) if side else (other, summed[1])), batch
            operands = [*inputs[:side], source.inputs[0], *inputs[side + 1 :]]
            return functools.partial(node.bind, dimension_numbers=numbers), operands
    return None


def _one_copy(table: Value, axes: Sequence[int]) -> tuple[Callable[[Array], Array], Value] | None:
    """If `table` repeats along `axes`: a function that gives one copy of it, and its operand."""
    node = table.producer
    if not axes or not node or node.name != "broadcast_in_dim" or not table.size:
        return None
    kept = node.params["broadcast_dimensions"]
    if set(kept) & set(axes) or any(table.aval.sharding.spec):
        return None
    shape = [length for axis, length in enumerate(table.shape) if axis not in axes]
    return lambda x: lax.broadcast_in_dim(x, shape, _renumbered(kept, axes)), node.inputs[0]


def _renumbered(axes: Sequence[int], removed: Sequence[int]) -> tuple[int, ...]:
    """The positions of `axes` once the axes in `removed` are gone."""
    return tuple(axis - sum(other < axis for other in removed) for axis in axes)


def _gather_from_copies(node: Node, table: Value, indices: Value) -> Shortcut | None:
    numbers = node.params["dimension_numbers"]
    axes = numbers.operand_batching_dims
    if not (found := _one_copy(table, axes)):
        return None
    one_table = lax.GatherDimensionNumbers(
        numbers.offset_dims,
        _renumbered(numbers.collapsed_slice_dims, axes),
        _renumbered(numbers.start_index_map, axes),
    )
    sizes = tuple(n for axis, n in enumerate(node.params["slice_sizes"]) if axis not in axes)

    def gather(x: Array, at: Array) -> list[Array]:
        return node.bind(
            found[0](x), at, dimension_numbers=one_table, slice_sizes=sizes, **_NO_PROMISES
        )

    return gather, [found[1], indices]


def _sum_of_tables(node: Node, scatter: Node) -> Shortcut | None:
    (table, indices, updates), numbers = scatter.inputs, scatter.params["dimension_numbers"]
    axes, dtype, result = numbers.operand_batching_dims, table.aval.dtype, node.outputs[0]
    found = _one_copy(table, axes) if set(axes) == set(node.params["axes"]) else None
    # A scatter would add up 16-bit values in 16 bits, and a sum does not. A complex infinity would
    # not survive the product below.
    is_complex = jnp.issubdtype(dtype, jnp.complexfloating)
    if not found or dtype.itemsize < 4 or (is_complex and table.number() != 0):
        return None
    # A scatter adds in sequence, and in float32 it stalls. So very many examples take turns at
    # several tables, along a new first axis.
    can_stall = dtype in (jnp.float32, jnp.complex64)
    count = -(-math.prod(indices.shape[:-1]) // _MOST_TERMS_IN_SEQUENCE) if can_stall else 1
    first = [0] if count > 1 else []

    def renumbered(own: Sequence[int]) -> tuple[int, ...]:
        return *first, *(axis + len(first) for axis in _renumbered(own, axes))

    shared = lax.ScatterDimensionNumbers(
        numbers.update_window_dims,
        renumbered(numbers.inserted_window_dims),
        renumbered(numbers.scatter_dims_to_operand_dims),
    )
    changes = {"dimension_numbers": shared, **_NO_PROMISES}
    if scatter.params.get("out_sharding"):
        spec = jax.P(*[None] * len(first), *result.aval.sharding.spec)
        changes["out_sharding"] = result.aval.sharding.update(spec=spec)

    def add_up(x: Array, at: Array, new: Array) -> list[Array]:
        start = found[0](x) * (table.size // result.size)
        if not first:
            return scatter.bind(start, at, new, **changes)
        at = at if at.dtype.itemsize >= 4 else at.astype(np.int32)
        examples = max(numbers.scatter_indices_batching_dims, key=lambda axis: at.shape[axis])
        turn = lax.broadcasted_iota(at.dtype, (*at.shape[:-1], 1), examples) % count
        at = jnp.concatenate([jnp.zeros_like(at[..., :1]) + turn, at], -1)
        zeros = lax.broadcast(jnp.zeros_like(start), [count])
        return [start + scatter.bind(zeros, at, new, **changes)[0].sum(0)]

    return add_up, [found[1], indices, updates]
