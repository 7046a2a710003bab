"""Collects the steps of a `Program`. `building` and `bodies` both build on this."""

import collections
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxcau.interpreters.cuts.options.propagation import Candidates, Option
from jaxcau.interpreters.cuts.program import Form, Program, Step, Var, needed_steps
from jaxcau.interpreters.graph.nodes import Graph, Node, Value
from jaxcau.interpreters.ways.chunks import Chunk, Cut, Piece, cut_near
from jaxcau.interpreters.ways.way import Near
from jaxcau.jaxprs.lists import scatter, select


class Builder:
    """The steps so far, and for each value of the graph the variables that hold it."""

    def __init__(self, graph: Graph, candidates: Candidates, inputs: list[Var]) -> None:
        self.graph, self.candidates, self.inputs = graph, candidates, inputs
        self.steps: list[Step] = []
        self.vars: dict[Value, list[Var]] = collections.defaultdict(list)
        for var in inputs:
            self.vars[var.value].append(var)

    def read(self, value: Value, cut: Cut | None) -> Var:
        """The variable that holds `value` along `cut`, or else the first that has all of it."""
        if not self.vars[value]:  # A constant.
            self.vars[value].append(Var(value))
        others = (var for var in self.vars[value] if not (var.cut and var.cut.is_loose))
        return next(itertools.chain((var for var in self.vars[value] if var.cut == cut), others))

    def add(self, step: Step, outputs: list[Var], *, publish: bool = True) -> list[Var]:
        """Appends `step`. With `publish`, later calls of `read` can find its outputs."""
        self.steps.append(step)
        for var in step.produce(outputs):
            if publish:
                self.vars[var.value].append(var)
        return outputs

    def add_whole(self, node: Node) -> None:
        """Appends a step that runs `node` on whole arrays."""
        inputs = [self.read(value, None) for value in node.inputs]
        apply = functools.partial(_bind_whole, node)
        step = Step(node=node, inputs=inputs, reads=[None] * len(inputs), apply=apply)
        self.add(step, list(map(Var, node.outputs)))

    def cut_step(self, node: Node, option: Option) -> Step:
        """A step that runs `node` on one chunk. The caller may adjust it, and then adds it."""
        inputs = list(map(self.read, node.inputs, option.operands))
        pairs = zip(inputs, option.operands, strict=True)
        return Step(
            node=node,
            inputs=inputs,
            reads=[None if cut and cut.is_all and var.cut != cut else cut for var, cut in pairs],
            apply=functools.partial(apply_option, node, option),
            rows=option.cut.rows,
            cut=option.cut,
            nears=option.way.nears,
            runs_once=node.has_effects,
            inner=option.bodies,
        )

    def add_shared_outputs(self, node: Node, option: Option) -> None:
        """Appends a step for the outputs of control flow that do not depend on the rows.

        A loop's counter is one. It can be computed outside the passes, and need not wait for them.
        """
        values = [x for x, cut in zip(node.outputs, option.outputs, strict=True) if cut is None]
        if option.shared and values and not self.vars[values[0]]:
            is_whole = [cut is None for cut in option.operands]
            inputs = [self.read(value, None) for value in select(node.inputs, is_whole)]
            shared = option.shared

            def apply(_: Chunk | None, *operands: Array) -> Sequence[Array]:
                return shared(*scatter(is_whole, operands))

            reads = [None] * len(inputs)
            step = Step(node=node, inputs=inputs, reads=reads, apply=apply, is_helper=True)
            self.add(step, list(map(Var, values)))

    def finish(self, named: Candidates) -> Program:
        """The program, without its dead steps."""
        outputs = [self.read(value, None) for value in self.graph.outputs]
        from_batch = frozenset(filter(named.of, self.vars))
        return Program(self.inputs, needed_steps(self.steps, outputs), outputs, from_batch)


def apply_option(node: Node, option: Option, chunk: Chunk, *operands: Any) -> Any:
    """Calls the way's `apply` for one chunk. With a carry, the first of `operands` is the state."""
    piece = Piece(node, chunk, option.cut)
    with node.eqn.ctx.manager, node.as_source():
        if nears := option.way.nears:
            neighbours = functools.partial(_neighbours, piece)
            operands = tuple(map(neighbours, operands, nears, node.inputs, option.operands))
        return (option.way.apply or Piece.bind)(piece, *operands)


def _neighbours(piece: Piece, x: Array, near: Near | None, value: Value, read: Cut | None) -> Array:
    """The rows that `near` names, from an operand `x` that has either just those or all."""
    if near is None:
        return x
    if read is None or read.is_all:
        chunk, cut = piece.chunk, cut_near(near, value, piece.cut.rows, piece.cut.inner)
        x = chunk.at(chunk.window.for_operand(near, cut)).take_from(jnp.asarray(x), cut)
    return x if near.fill is None else piece.filled(x, near, value.shape[near.axis], near.fill)


def result_vars(node: Node, option: Option) -> list[Var]:
    """A new variable for each result of `option.way.apply`."""
    values = [x for x, cut in zip(node.outputs, option.outputs, strict=True) if cut is not None]
    if option.way.finish:
        # The types of the parts are not known. For the planner's estimates, the output's will do.
        values = [Value(node.outputs[0].aval, node) for _ in option.results]
    return [
        Var(value, Form.ROWS, cut) if isinstance(cut, Cut) else Var(value, Form.PART)
        for value, cut in zip(values, option.results, strict=True)
    ]


def _bind_whole(node: Node, chunk: Chunk | None, *operands: Array) -> list[Array]:
    return chunk.bind(node, *operands) if chunk else node.bind(*operands)
