"""Builds the program that one chunk runs for the body of a loop or a branch.

Each chunk is to run the whole loop by itself, so no step may wait for the other chunks. Invariant:
every variable is either independent of the batch, or this chunk's rows, or this chunk's part of a
sum. A part is never totalled here, so only linear equations can read it (see `sums`).

If a node cannot keep to this, `NeedsOtherChunksError` tells `control_flow` to try something else.
"""

import dataclasses
import functools

from jax import Array

from jaxcau.interpreters.cuts import sums
from jaxcau.interpreters.cuts.builder import Builder, apply_option, result_vars
from jaxcau.interpreters.cuts.options import demands
from jaxcau.interpreters.cuts.options.choosing import Choices
from jaxcau.interpreters.cuts.options.propagation import Candidates, Option
from jaxcau.interpreters.cuts.program import Form, Program, Step, Var
from jaxcau.interpreters.graph.nodes import Graph, Node, Value
from jaxcau.interpreters.ways.chunks import Chunk, Cut, as_part
from jaxcau.interpreters.ways.way import SUMMED
from jaxcau.jaxprs.lists import select


class NeedsOtherChunksError(Exception):
    """In the body of some control flow, one chunk needs what the others compute.

    Where they are known, `waiting` has the nodes that have to wait, and what each waits for.
    """

    def __init__(self, waiting: dict[Node, list[Value]] | None = None) -> None:
        self.waiting = waiting or {}


def build_body(graph: Graph, candidates: Candidates, chosen: Choices, inputs: list[Var]) -> Program:
    """The program for one chunk, whose `inputs` say in which form each argument arrives."""
    builder = Builder(graph, candidates, inputs)
    taken = demands.options_taken(graph, candidates, chosen, (), (), False, 0, may_pull=False)
    waiting: dict[Node, list[Value]] = {}
    for node in graph.nodes:
        for option in taken[node]:
            num_before = len(builder.steps)
            try:
                _add_node(builder, node, option)
            except NeedsOtherChunksError as error:  # Go on, to find all that waits.
                waiting |= error.waiting
            for step in builder.steps[num_before:]:
                if stored := next(step.stored_inputs(), None):
                    waiting.setdefault(node, [stored.value])
    if waiting:
        raise NeedsOtherChunksError(waiting)
    return builder.finish(candidates)


def _add_node(builder: Builder, node: Node, option: Option | None) -> None:
    is_part = [builder.read(value, None).form is Form.PART for value in node.inputs]
    if node.has_effects:  # Each chunk would repeat them.
        raise _must_wait(node, is_part)
    if option is None:
        _add_uncut(builder, node, is_part)
    else:
        _add_cut(builder, node, option, is_part)


def _add_uncut(builder: Builder, node: Node, is_part: list[bool]) -> None:
    """A node without rows runs as it is, or on the parts of a sum if it is linear in them."""
    linear = sums.linear_operands(node, is_part) if any(is_part) else []
    if linear is None or any(map(builder.candidates.of, [*node.outputs, *node.inner_values()])):
        raise _must_wait(node, is_part)
    if linear:
        inputs = [builder.read(value, None) for value in node.inputs]
        apply = functools.partial(sums.on_parts, node, linear, is_part)
        step = Step(node=node, inputs=inputs, reads=[None] * len(inputs), apply=apply)
        builder.add(step, [Var(value, Form.PART) for value in node.outputs])
    else:
        builder.add_whole(node)


def _add_cut(builder: Builder, node: Node, option: Option, is_part: list[bool]) -> None:
    if nears := option.way.nears:  # A chunk has only its own rows, so it must find these whole.
        reads = [None if near else cut for near, cut in zip(nears, option.operands, strict=True)]
        option = dataclasses.replace(option, operands=reads)
    way, step = option.way, builder.cut_step(node, option)
    # A scatter-add can add straight into a part. It then needs no `finish`.
    is_in_place = way.identity is not None
    reads_a_part = any(is_part[1:] if is_in_place else is_part)
    needs_totals = way.finish is not None and not is_in_place
    gives_rows_or_sums = all(isinstance(x, Cut) or x is SUMMED for x in option.results)
    if way.carry or reads_a_part or needs_totals or not gives_rows_or_sums:
        raise _must_wait(node, is_part)

    def add_into(chunk: Chunk, target: Array, *rest: Array) -> list[Array]:
        part = target if is_part[0] else as_part(target, chunk)
        return apply_option(node, option, chunk, part, *rest)

    builder.add_shared_outputs(node, option)
    if is_in_place:
        step.apply = add_into
        builder.add(step, [Var(node.outputs[0], Form.PART)])
    else:
        builder.add(step, result_vars(node, option))


def _must_wait(node: Node, is_part: list[bool]) -> NeedsOtherChunksError:
    return NeedsOtherChunksError({node: select(node.inputs, is_part) or node.inputs[:1]})
