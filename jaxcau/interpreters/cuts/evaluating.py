"""Evaluates the steps of a `Program`, on one chunk or on whole arrays."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax import Array, lax

from jaxcau.interpreters.cuts.program import Form, Program, Step, Var, needed_steps
from jaxcau.interpreters.graph.nodes import Node, Value
from jaxcau.interpreters.ways.chunks import Chunk, Cut
from jaxcau.jaxprs.tracing import trace, types_of
from jaxcau.primitives.chunked import chunked_p
from jaxcau.primitives.shards import Shards

Read = Callable[[Var, Cut | None], Array]


def run_steps(
    steps: Sequence[Step],
    chunk: Chunk | None,
    arrays: dict[Var, Any],
    read: Read,
) -> None:
    """Evaluates `steps`, and adds their outputs to `arrays`. `read(var, cut)` gives an operand."""
    for call, group in itertools.groupby(steps, _inner_call):
        own = list(group)
        if not (call and _run_in_inner_call(call, own, chunk, arrays, read)):
            _run_each(own, chunk, arrays, read)


def _inner_call(step: Step) -> Node | None:
    """The opened call that a step came from. A carry, or code without a rule, stays out of it."""
    has_state = step.folds_into or any(var.form is Form.NOTE for var in step.inputs)
    opened = None if has_state or step.node.sample or step.node.has_effects else step.node.opened
    return opened.call if opened else None


def _run_in_inner_call(
    call: Node, steps: list[Step], chunk: Chunk | None, arrays: dict[Var, Any], read: Read
) -> bool:
    """Runs `steps` as one call with the options of `call`. False if they have none of its rows."""
    axes: dict[Value, int | None] = {}
    for node in (step.node for step in steps):
        assert node.opened
        axes |= dict(
            zip(
                [*node.inputs, *node.outputs],
                [*node.opened.in_axes, *node.opened.out_axes],
                strict=True,
            )
        )
    chunking = call.params["chunking"]
    if chunking.rows and all(axis is None for axis in axes.values()):
        return False
    made = dict.fromkeys(var for step in steps for var in step.outputs)
    pairs = (pair for step in steps for pair in zip(step.inputs, step.reads, strict=True))
    reads = [(var, cut) for var, cut in dict.fromkeys(pairs) if var not in made and var.value.ndim]
    operands = list(itertools.starmap(read, reads))

    def function(*xs: Array) -> list[Array]:
        given, new = dict(zip(reads, xs, strict=True)), dict[Var, Any]()

        def read_inside(var: Var, cut: Cut | None) -> Array:
            if (var, cut) in given:
                return given[var, cut]
            if var not in made:
                return read(var, cut)
            return (
                chunk.take(new[var], cut) if chunk and cut and var.form is Form.WHOLE else new[var]
            )

        _run_each(steps, chunk, new, read_inside)
        return [new[var] for var in made]

    body, captured = trace(function, types_of(operands), chunking.name)
    in_axes = [axes.get(var.value) for var, _ in reads]
    out_axes = [None if var.form is Form.PART else axes.get(var.value) for var in made]
    places = zip([*types_of(operands), *body.out_avals], [*in_axes, *out_axes], strict=True)
    rows = max((aval.shape[axis] for aval, axis in places if axis is not None), default=0)
    is_spread = rows == chunking.rows and not (chunk and chunk.shards.names)
    shards = chunking.shards if is_spread else Shards()
    chunking = dataclasses.replace(
        chunking, rows=rows, shards=shards, progress=False, derivative=None
    )
    params = {"call_jaxpr": body, "in_axes": in_axes, "out_axes": out_axes, "chunking": chunking}
    arrays.update(zip(made, chunked_p.bind(*captured, *operands, **params), strict=True))
    return True


def _run_each(
    steps: Sequence[Step],
    chunk: Chunk | None,
    arrays: dict[Var, Any],
    read: Read,
) -> None:
    for position, step in enumerate(steps):
        if step.node.barrier is not None and not step.is_helper:
            # The first step of a barrier runs all of its steps, as one equation.
            if step.outputs[0] not in arrays:
                group = list(_same_barrier(steps, position))
                operands = [read(other.inputs[0], other.reads[0]) for other in group]
                passed = lax.optimization_barrier(operands)
                arrays.update(zip((other.outputs[0] for other in group), passed, strict=True))
            continue
        results = step.apply(chunk, *map(read, step.inputs, step.reads))
        arrays.update(zip(step.outputs, results, strict=True))


def _same_barrier(steps: Sequence[Step], first: int) -> Iterator[Step]:
    for position in range(first, len(steps)):
        step = steps[position]
        if step.node.barrier is not steps[first].node.barrier or step.is_helper:
            return
        yield step


def run_on_chunk(
    program: Program, chunk: Chunk | None, arguments: Sequence[Any], outputs: Sequence[Var]
) -> list[Array]:
    """Evaluates some `outputs` of a program that needs no other chunk, as `bodies` builds."""
    arrays = dict(zip(program.inputs, arguments, strict=True))

    def read(var: Var, cut: Cut | None) -> Array:
        x = arrays.get(var, var.value.constant)
        return chunk.take(x, cut) if chunk and cut and var.form is Form.WHOLE else x

    run_steps(needed_steps(program.steps, outputs), chunk, arrays, read)
    return [read(var, None) for var in outputs]
