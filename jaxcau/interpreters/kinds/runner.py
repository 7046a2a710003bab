"""Running a program: each segment under a vmap, and the tasks between them once."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jaxcau.interpreters.kinds.graph import (
    Arrays,
    Contribution,
    GroupStep,
    JointProgram,
    Pool,
    Whole,
)
from jaxcau.interpreters.kinds.segments import reduce_here, run_segment
from jaxcau.interpreters.kinds.stages import Segment, schedule
from jaxcau.jaxprs.mapping import Axis, vmap_flat
from jaxcau.primitives.axes import Label
from jaxcau.primitives.pool import pool


def run_program(program: JointProgram, inputs: Arrays) -> Arrays:
    """The arrays of the program's outputs, from those of its inputs."""
    arrays = dict(inputs)
    partials: dict[Contribution, list[Array]] = {}
    label = Label(None, program.batch.axis_name, program.batch.size)
    for item in schedule(program):
        if isinstance(item, Segment):
            kept, pooled = run_segment(item, Axis(label, item.group.size), arrays)
            arrays |= kept
            partials |= pooled
        elif isinstance(item, Whole):
            arrays |= item.apply({value: arrays[value] for value in item.inputs}, run_program)
        elif isinstance(item, Pool):
            arrays.update(zip(item.outputs, _finish_pool(item, partials, arrays), strict=True))
        elif isinstance(item, GroupStep):
            results = _run_once(item, program, [arrays[value] for value in item.inputs])
            arrays.update(zip(item.outputs, results, strict=True))
    return {value: arrays[value] for value in program.outputs}


def _run_once(step: GroupStep, program: JointProgram, operands: list[Array]) -> Sequence[Array]:
    if step.label is None:
        return step.apply(*operands)
    # Nothing is mapped, but a derivative rule that pools must still meet the axis, and raise.
    axis = Axis(step.label, program.batch.size)
    return vmap_flat(step.apply, axis, operands, [None] * len(operands))[0]


def _finish_pool(
    task: Pool, partials: dict[Contribution, list[Array]], arrays: Arrays
) -> list[Array]:
    """Combine the groups' partial results into the total over the whole batch."""

    def partial(contribution: Contribution) -> list[Array]:
        if contribution in partials:
            return partials.pop(contribution)
        # No segment ran for a sum of shared values: n equal terms add up to n times one.
        return [
            jnp.multiply(arrays[part], jnp.asarray(contribution.group.size).astype(part.aval.dtype))
            for part in contribution.parts
        ]

    by_group = list(map(partial, task.contributions))
    axes = (0,) if len(by_group) > 1 else ()
    parts = list(map(jnp.stack, zip(*by_group, strict=True))) if axes else by_group[0]
    if task.spans is None:
        return reduce_here(task.reduction, parts, axes)
    # The totals pass through the primitive again, so that an outer batch axis can still join.
    return pool(task.reduction, parts, axes, task.spans)
