"""Pooling points that need every example at once, such as `all_gather` and `whole_batch`.

The groups' operands are joined in the order of the batch, the first group's equation runs on them,
and each group takes its rows of the results.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from jax import Array
from jax.extend import core

from jaxcau.interpreters.kinds.builder import JointBuilder, UnlikeKindsError, describe_types
from jaxcau.interpreters.kinds.equivalence import meaning_of
from jaxcau.interpreters.kinds.graph import Arrays, Batch, Symbol
from jaxcau.interpreters.kinds.joint_tasks import JointTask, add_to_joint_task
from jaxcau.interpreters.kinds.operations import Operation
from jaxcau.interpreters.kinds.rows import join_rows, take_rows
from jaxcau.jaxprs.mapping import Axis, dims_of, vmap_flat
from jaxcau.jaxprs.shardings import cast_like
from jaxcau.jaxprs.tracing import types_of
from jaxcau.primitives.axes import BATCH
from jaxcau.primitives.operators import BatchFunction, Pooled, merge_batch_axes
from jaxcau.primitives.whole import BatchAxis, batch_axes_of, whole_p


def add(builder: JointBuilder, op: Operation) -> list[Symbol]:
    if op.eqn.primitive is whole_p:
        operator = op.eqn.params["operator"]
        name, mapped = operator.name, operator.mapped_outputs(op.mapped)
    else:
        name, mapped = op.eqn.primitive.name, op.mapped_outputs(on_part=False)
    task = add_to_joint_task(builder, op, name, mapped, (op.owner, len(op.inputs), tuple(mapped)))
    can_flatten = len(builder.batch.groups) > 1 and all(_unwrap(m.op) for m in task.entries)
    run = _run_batch_function if can_flatten else _run_under_vmap
    task.apply = lambda arrays, _: run(task, builder.batch, arrays)
    return task.entries[-1].outputs


def _run_under_vmap(task: JointTask, batch: Batch, arrays: Arrays) -> Arrays:
    ops = [entry.op for entry in task.entries]
    positions = [group.positions for group in batch.groups]
    operands = [
        _join(task, [arrays[value] for value in column], positions)
        if all(value.mapped for value in column)
        else _shared(task, column, arrays)
        for column in zip(*(op.inputs for op in ops), strict=True)
    ]
    dims = dims_of(ops[0].mapped)

    def over_batch(op: Operation, *xs: Array) -> list[Array]:
        function, name = op.on_whole_batch()
        return vmap_flat(function, Axis(name, batch.size), xs, dims)[0]

    _check_alike(task, over_batch, operands)
    results = over_batch(ops[0], *operands)
    return {
        value: take_rows(result, entry.op.group.positions)
        if value.mapped
        else cast_like(result, value.aval)
        for entry in task.entries
        for value, result in zip(entry.outputs, results, strict=True)
    }


def _unwrap(op: Operation) -> tuple[BatchFunction, list[BatchAxis]] | None:
    """The function in a `whole_p` and its batch axes, if it has met no other transformation."""
    operator = op.eqn.params["operator"] if op.eqn.primitive is whole_p else None
    batch_axes = [BatchAxis(Axis(None, op.group.size), op.mapped)]
    while isinstance(operator, Pooled):
        batch_axes.append(operator.batch_axis)
        operator = operator.inner
    if not isinstance(operator, BatchFunction) or any(
        any(operator.copies(batch_axis.mapped)) for batch_axis in batch_axes
    ):
        return None
    return operator, batch_axes


def _run_batch_function(task: JointTask, batch: Batch, arrays: Arrays) -> Arrays:
    """Run a `whole_batch` function on the examples of all the groups.

    Inner batch axes, such as the tokens of a sequence, may have another size in each group. So they
    are flattened: object i has `counts[i]` rows, which begin at `starts[i]`.
    """
    unwrapped: dict[Operation, Any] = {entry.op: _unwrap(entry.op) for entry in task.entries}
    sizes = [
        [batch_axis.axis.size for batch_axis in batch_axes] for _, batch_axes in unwrapped.values()
    ]
    counts = np.zeros(batch.size, int)
    for group, shape in zip(batch.groups, sizes, strict=True):
        counts[group.positions] = math.prod(shape[1:])
    starts = np.cumsum(counts) - counts
    positions = [
        (starts[group.positions, None] + np.arange(math.prod(shape[1:]))).ravel()
        for group, shape in zip(batch.groups, sizes, strict=True)
    ]
    operator, total = unwrapped[task.entries[0].op][0], int(counts.sum())

    def operand(i: int) -> Any:
        if not operator.per_example_in[i]:
            return _shared(task, [op.inputs[i] for op in unwrapped], arrays)
        pieces = [
            merge_batch_axes(arrays[op.inputs[i]], batch_axes, batch_axes_of(i, batch_axes))
            for op, (_, batch_axes) in unwrapped.items()
        ]
        return _join(task, pieces, positions)

    def over_batch(op: Operation, *xs: Array) -> list[Array]:
        function, batch_axes = unwrapped[op]
        avals = op.out_avals
        for batch_axis in batch_axes[1:]:
            pairs = zip(avals, function.mapped_outputs(batch_axis.mapped), strict=True)
            avals = [
                core.mapped_aval(aval.shape[0], 0, aval) if is_mapped else aval
                for aval, is_mapped in pairs
            ]
        params = op.eqn.params | {"operator": function, "out_avals": tuple(avals)}
        # Bound again, so that an outer batch axis can still join.
        bind = functools.partial(whole_p.bind, **params)
        return vmap_flat(bind, Axis(BATCH, total), xs, dims_of(function.per_example_in))[0]

    operands = list(map(operand, range(len(operator.per_example_in))))
    _check_alike(task, over_batch, operands)
    results = over_batch(task.entries[0].op, *operands)
    return {
        value: take_rows(result, rows).reshape(*shape, *result.shape[1:])
        if value.mapped
        else result
        for entry, rows, shape in zip(task.entries, positions, sizes, strict=True)
        for value, result in zip(entry.outputs, results, strict=True)
    }


def _join(task: JointTask, pieces: list[Array], positions: Sequence[np.ndarray | None]) -> Any:
    if len({(piece.shape[1:], piece.dtype) for piece in pieces}) > 1:
        raise UnlikeKindsError(f"{task.name} cannot join {describe_types(pieces)} into one batch")
    return join_rows(pieces, positions)


def _shared(task: JointTask, column: Sequence[Symbol], arrays: Arrays) -> Any:
    if len(set(column)) > 1:
        raise UnlikeKindsError(f"a shared operand of {task.name} is not the same for each")
    return arrays[column[0]]


def _check_alike(
    task: JointTask, over_batch: Callable[..., Any], operands: Sequence[Array]
) -> None:
    """Raise unless all the groups compute the same, since the first one's code runs for all."""

    def meaning(op: Operation) -> Hashable:
        return meaning_of(functools.partial(over_batch, op), types_of(operands))

    ops = {entry.op.eqn.params.get("operator", entry.op): entry.op for entry in task.entries}
    if len(ops) > 1 and len(set(map(meaning, ops.values()))) > 1:
        raise UnlikeKindsError(f"{task.name} computes something else for each")
