"""Running a program: its passes in order, and between them what runs once."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

import jaxcau.interpreters.loop_rules  # noqa: F401  (registers them)
from jaxcau.interpreters.chunking import Chunking
from jaxcau.interpreters.graph import Arrays, Contribution, Pool, Program, Step, Whole
from jaxcau.interpreters.loop import Loop
from jaxcau.interpreters.passes import operands_of, reduce_here, results_of, run_pass
from jaxcau.interpreters.planner import Plan, Planner
from jaxcau.interpreters.stages import Pass, passes_of
from jaxcau.interpreters.winners import bind_with_winners
from jaxcau.jaxprs.lists import split_at
from jaxcau.jaxprs.mapping import Axis, vmap_flat
from jaxcau.primitives.axes import Label
from jaxcau.primitives.pool import pool


def run_program(plan: Plan, program: Program, inputs: Arrays) -> Arrays:
    """The arrays of the program's outputs, from those of its inputs."""
    arrays = dict(inputs)
    partials: dict[Contribution, list[Any]] = {}
    items = Planner(program).schedule(plan)
    passes = passes_of(items)
    for item in items:
        if isinstance(item, Pass):
            title = f"pass {passes.index(item) + 1} of {len(passes)}" if plan.progress else None
            outputs = _run_pass(item, program, plan, arrays, title)
            pieces = split_at(outputs, *(result.num_parts for result in results_of(item)))
            written, pooled = split_at(pieces[:-1], len(item.written))
            arrays.update(zip(item.written, (parts[0] for parts in written), strict=True))
            partials.update(zip((own for _, own in item.pooled), pooled, strict=True))
        elif isinstance(item, Whole):
            operands = {value: arrays[value] for value in item.inputs}
            arrays |= item.apply(operands, functools.partial(run_program, plan))
        elif isinstance(item, Pool):
            arrays.update(zip(item.outputs, _finish_pool(item, partials, arrays), strict=True))
        elif isinstance(item, Step):
            results = _run_once(item, program, [arrays[value] for value in item.inputs])
            arrays.update(zip(item.outputs, results, strict=True))
    return {value: arrays[value] for value in program.outputs}


def _run_once(step: Step, program: Program, operands: list[Any]) -> Sequence[Any]:
    if step.label is None:
        return step.apply(*operands)
    # Nothing is mapped, but a derivative rule that pools must still meet the axis, and raise.
    axis = Axis(step.label, program.batch.size)
    return vmap_flat(step.apply, axis, operands, [None] * len(operands))[0]


def _run_pass(
    own: Pass, program: Program, plan: Plan, arrays: Arrays, title: str | None
) -> list[Any]:
    batch, values = program.batch, operands_of(own)
    label = Label(None, batch.axis_name, batch.size)

    def on_chunk(size: int, *xs: Any) -> list[Any]:
        return run_pass(own, Axis(label, size), dict(zip(values, xs, strict=True)))

    if plan.chunk_size is None:
        axis = batch.shards.axis(label, own.group.size)
        return run_pass(own, axis, {value: arrays[value] for value in values})
    chunking = Chunking(own.group.size, plan.chunk_size, batch.shards)
    loop = Loop(chunking, tuple(value.mapped for value in values), results_of(own), title)
    return bind_with_winners(on_chunk, [arrays[value] for value in values], loop)


def _finish_pool(node: Pool, partials: dict[Contribution, list[Any]], arrays: Arrays) -> list[Any]:
    def partial(own: Contribution) -> list[Any]:
        if own in partials:
            return partials.pop(own)
        return [
            jnp.multiply(arrays[part], jnp.asarray(own.group.size).astype(part.aval.dtype))
            for part in own.parts
        ]

    by_group = list(map(partial, node.contributions))
    axes = (0,) if len(by_group) > 1 else ()
    parts = list(map(jnp.stack, zip(*by_group, strict=True))) if axes else by_group[0]
    if node.spans is None:
        return reduce_here(node.reduction, parts, axes)
    # The totals pass through the primitive again, so that an outer batch axis can still join.
    return pool(node.reduction, parts, axes, node.spans)
