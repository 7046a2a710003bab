"""From a graph and the options of its nodes to a `Program`."""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcau.interpreters.cuts import demands, sums, ties
from jaxcau.interpreters.cuts.choosing import Choices
from jaxcau.interpreters.cuts.chunks import Chunk, Cut, Piece
from jaxcau.interpreters.cuts.graph import Graph, Node, Value
from jaxcau.interpreters.cuts.program import Form, Program, Step, Total, Var, as_part, needed_steps
from jaxcau.interpreters.cuts.propagation import Candidates, Option
from jaxcau.interpreters.cuts.ways import SUMMED, Combined
from jaxcau.jaxprs.lists import scatter, select
from jaxcau.jaxprs.shardings import vary, varying_axes
from jaxcau.primitives.reductions import accumulator_dtype


class ChunksMeetError(Exception):
    """In the body of some control flow, one chunk needs what the others compute."""

    def __init__(self, reader: Node | None = None, awaited: Value | None = None) -> None:
        self.reader, self.awaited = reader, awaited


def apply_option(node: Node, option: Option, chunk: Chunk, *operands: Any) -> Any:
    piece = Piece(node, chunk, option.cut)
    return (option.way.apply or Piece.bind)(piece, *operands)


def _bind_whole(node: Node, chunk: Chunk | None, *operands: Array) -> list[Array]:
    return chunk.bind(node, *operands) if chunk else node.bind(*operands)


class _Builder:
    """What a whole program and a body that is cut through have in common."""

    def __init__(self, graph: Graph, candidates: Candidates, inputs: list[Var]) -> None:
        self.graph, self.candidates, self.inputs = graph, candidates, inputs
        self.steps: list[Step] = []
        self.vars: dict[Value, list[Var]] = collections.defaultdict(list)
        for var in inputs:
            self.vars[var.value].append(var)

    def read(self, value: Value, cut: Cut | None) -> Var:
        """The variable that holds `value` along `cut`, or else its first."""
        if not self.vars[value]:  # A constant.
            self.vars[value].append(Var(value))
        return next((var for var in self.vars[value] if var.cut == cut), self.vars[value][0])

    def add(self, step: Step, outputs: list[Var], *, publish: bool = True) -> list[Var]:
        self.steps.append(step)
        for var in step.produce(outputs):
            if publish:
                self.vars[var.value].append(var)
        return outputs

    def add_whole(self, node: Node) -> None:
        inputs = [self.read(value, None) for value in node.inputs]
        apply = functools.partial(_bind_whole, node)
        step = Step(node=node, inputs=inputs, reads=[None] * len(inputs), apply=apply)
        self.add(step, list(map(Var, node.outputs)))

    def cut_step(self, node: Node, option: Option) -> Step:
        return Step(
            node=node,
            inputs=list(map(self.read, node.inputs, option.operands)),
            reads=option.operands,
            apply=functools.partial(apply_option, node, option),
            rows=option.cut.rows,
            runs_once=node.has_effects,
            inner=option.bodies,
        )

    def add_shared_outputs(self, node: Node, option: Option) -> None:
        """What control flow computes from its whole operands alone need not wait for a pass."""
        values = [x for x, cut in zip(node.outputs, option.outputs, strict=True) if cut is None]
        if option.shared and values and not self.vars[values[0]]:
            is_whole = [cut is None for cut in option.operands]
            inputs = [self.read(value, None) for value in select(node.inputs, is_whole)]
            shared = option.shared

            def apply(_: Any, *operands: Array) -> Sequence[Array]:
                return shared(*scatter(is_whole, operands))

            reads = [None] * len(inputs)
            step = Step(node=node, inputs=inputs, reads=reads, apply=apply, is_helper=True)
            self.add(step, list(map(Var, values)))

    def finish(self) -> Program:
        outputs = [self.read(value, None) for value in self.graph.outputs]
        from_batch = frozenset(filter(self.candidates.of, self.vars))
        return Program(self.inputs, needed_steps(self.steps, outputs), outputs, from_batch)


def _results_of(node: Node, option: Option) -> list[Var]:
    """A variable for each result of `option.way.apply`."""
    values = [x for x, cut in zip(node.outputs, option.outputs, strict=True) if cut is not None]
    if (
        option.way.finish
    ):  # The parts' types are not known. The planner takes them for the result's.
        values = [Value(node.outputs[0].aval, node) for _ in option.results]
    return [
        Var(value, Form.ROWS, cut) if isinstance(cut, Cut) else Var(value, Form.PART)
        for value, cut in zip(values, option.results, strict=True)
    ]


# A body that is cut through


def build_body(graph: Graph, candidates: Candidates, chosen: Choices, inputs: list[Var]) -> Program:
    """The program for one chunk. Its sums stay parts. Raises if it needs other chunks."""
    builder = _Builder(graph, candidates, inputs)
    runs = demands.decide_runs(graph, candidates, chosen, (), (), is_on_device=False)
    for node in graph.nodes:
        for option in runs[node]:
            first = len(builder.steps)
            _add_to_body(builder, node, option)
            for var in (var for step in builder.steps[first:] for var in step.stored_inputs()):
                raise ChunksMeetError(node, var.value)
    return builder.finish()


def _add_to_body(builder: _Builder, node: Node, option: Option | None) -> None:
    inputs = [builder.read(value, None) for value in node.inputs]
    is_part = [var.form is Form.PART for var in inputs]
    meeting = ChunksMeetError(node, next(iter(select(node.inputs, is_part) + node.inputs), None))
    if node.has_effects:
        raise meeting
    if option is None:
        linear = sums.linear_operands(node, is_part) if any(is_part) else []
        inner = (value for body in node.bodies for own in body.all_nodes() for value in own.outputs)
        if linear is None or any(map(builder.candidates.of, [*node.outputs, *inner])):
            raise meeting
        if not linear:
            return builder.add_whole(node)
        apply = functools.partial(sums.on_parts, node, linear, is_part)
        step = Step(node=node, inputs=inputs, reads=[None] * len(inputs), apply=apply)
        builder.add(step, [Var(value, Form.PART) for value in node.outputs])
        return None

    way, step = option.way, builder.cut_step(node, option)
    is_in_place = way.identity is not None
    only_sums = all(isinstance(own, Cut) or own is SUMMED for own in option.results)
    if way.carry or not only_sums or any(is_part[is_in_place:]) or bool(way.finish) > is_in_place:
        raise meeting
    builder.add_shared_outputs(node, option)
    if is_in_place:  # The first operand joins the sum.

        def add_into(chunk: Chunk, first: Array, *rest: Array) -> Any:
            total = first if is_part[0] else as_part(first, chunk)
            return apply_option(node, option, chunk, total, *rest)

        step.apply = add_into
    builder.add(
        step, [Var(node.outputs[0], Form.PART)] if is_in_place else _results_of(node, option)
    )
    return None


# A whole program


def build_program(
    graph: Graph,
    candidates: Candidates,
    chosen: Choices,
    outside: Callable[[Node], tuple[Callable[..., Any], list[Program]] | None],
    batch: Sequence[Value],
    is_on_device: bool,
    chunk_size: int = 1,
) -> Program:
    """`outside(node)` gives the `apply` and `programs` of control flow with its own passes."""
    builder = _ProgramBuilder(graph, candidates, chosen, chunk_size)
    light = demands.starting_from_whole(graph, chosen, set(batch))
    runs = demands.decide_runs(graph, candidates, chosen, builder.cures.exact, light, is_on_device)
    for node in graph.nodes:
        if builder.reuses_total(node) or builder.joins_sum(node):
            continue
        for option in runs[node]:
            if option:
                builder.add_cut(node, option)
                continue
            builder.add_whole(node)
            if own := outside(node):
                builder.steps[-1].apply, builder.steps[-1].programs = own
    return builder.finish()


class _ProgramBuilder(_Builder):
    def __init__(
        self, graph: Graph, candidates: Candidates, chosen: Choices, chunk_size: int
    ) -> None:
        super().__init__(graph, candidates, list(map(Var, graph.inputs)))
        self._chunk_size = chunk_size
        self._open_sums: dict[Value, tuple[Node, list[Var]]] = {}
        """Sums that nothing has read yet, with their terms. More terms may still join them."""
        self._totals: set[Value] = set()
        self._first = graph.first_copies()
        self._uses = collections.Counter(x for node in graph.nodes for x in node.inputs)
        self._uses.update(graph.outputs)
        self._uses.update(first for copy, first in self._first.items() if copy is not first)

        self.cures = ties.Cures(graph, chosen)
        self._winners: dict[Node, list[Var]] = {node: [] for node in self.cures.snapped.values()}

    def read(self, value: Value, cut: Cut | None) -> Var:
        if value in self._open_sums:
            node, terms = self._open_sums.pop(value)
            self._add_total(node, [[term] for term in terms], SUMMED, [value])
        return super().read(value, cut)

    def _add_total(
        self, node: Node, terms: list[list[Var]], combined: Combined | None, values: list[Value]
    ) -> Total:
        total = Total(
            node=node,
            inputs=[],
            reads=[],
            apply=lambda totals: totals[: len(values)],
            terms=terms,
            combined=combined,
            is_helper=True,
        )
        self.add(total, list(map(Var, values)))
        self._totals.update(values)
        return total

    def reuses_total(self, node: Node) -> bool:
        """A checkpoint's second copy of a batch statistic needs no pass of its own."""
        firsts = [self._first[value] for value in node.outputs]
        is_known = all(first in self._totals or first in self._open_sums for first in firsts)
        if not firsts or not is_known or node in self.cures.transient:
            return False
        for value, first in zip(node.outputs, firsts, strict=True):
            self.vars[value].append(self.read(first, None))
        return True

    def joins_sum(self, node: Node) -> bool:
        """A weight that is used twice gets one accumulator, in the shape of its gradient."""
        if node.name not in ("add", "add_any", "transpose", "reshape", "convert_element_type"):
            return False
        (result,) = node.outputs
        dtype = result.aval.dtype
        if not jnp.issubdtype(dtype, jnp.inexact) or not all(
            x in self._open_sums
            and self._uses[x] == 1
            and x.size == result.size
            and accumulator_dtype(x.aval.dtype) == accumulator_dtype(dtype)
            for x in node.inputs
        ):
            return False
        terms = [term for x in node.inputs for term in self._open_sums.pop(x)[1]]
        for i, term in enumerate(terms if node.name in ("transpose", "reshape") else ()):
            apply = functools.partial(sums.on_parts, node, [True], [True])
            rows = term.producer.rows if term.producer else None
            step = Step(node=node, inputs=[term], reads=[None], apply=apply, rows=rows)
            (terms[i],) = self.add(step, [Var(result, Form.PART)], publish=False)
        self._open_sums[result] = node, terms
        return True

    def add_cut(self, node: Node, option: Option) -> None:
        step, results = self.cut_step(node, option), _results_of(node, option)
        for position in range(len(node.inputs)):
            if extreme := self.cures.snapped.get((node, position)):
                step.inputs[position] = self._snap(extreme, step.inputs[position])
        self.add_shared_outputs(node, option)
        if option.way.carry:
            self._add_with_carry(step, option, results)
        else:
            self.add(step, results, publish=False)
            self._add_totals(step, option)
        for var in results:
            if var.form is Form.ROWS:
                self.vars[var.value].append(var)
                var.is_transient = (
                    node in self.cures.transient and var.value not in self.cures.exact
                )
                step.runs_once |= var.value in self.cures.exact
        if node in self._winners and results[0].form is Form.PART:
            self._add_winners(step)

    def _add_totals(self, step: Step, option: Option) -> None:
        node, way = step.node, option.way
        groups: dict[Combined, list[Var]] = collections.defaultdict(list)
        for var, combined in zip(step.outputs, option.results, strict=True):
            if combined is SUMMED and not way.finish:
                self._open_sums[var.value] = node, [var]
            elif isinstance(combined, Combined):
                groups[combined].append(var)
        for combined, parts in groups.items():
            values = node.outputs if way.finish else [var.value for var in parts]
            total = self._add_total(node, [parts], combined, values)
            if way.finish:
                is_whole = [cut is None for cut in option.operands]
                total.inputs = select(step.inputs, is_whole)
                total.reads = [None] * len(total.inputs)
                total.apply = functools.partial(_finish, way.finish, is_whole)
            if way.identity is not None:
                step.inputs, step.reads = step.inputs[1:], step.reads[1:]
                step.folds_into, step.apply = total, functools.partial(_in_place, node, option)
                total.start = functools.partial(_filled, node.outputs[0], way.identity)

    def _add_with_carry(self, sweep: Step, option: Option, rows: list[Var]) -> None:
        """The sweep hands the state from chunk to chunk. If a later pass needs its rows, either
        those are stored, or each chunk's state is, and a replay computes the rows from that."""
        node, carry, apply = sweep.node, option.way.carry, sweep.apply
        assert carry is not None
        finals = node.outputs[: len(node.outputs) - len(rows)]
        state = max(finals, key=lambda value: value.nbytes, default=None)
        state = state or Value(_one_row(node.outputs[0], option.results[0]), node)
        count = option.cut.rows / math.ceil(
            self._chunk_size * self.candidates.scales.get(option.cut.rows, 1)
        )
        replays = count * state.nbytes < sum(var.value.nbytes for var in rows)

        def run_sweep(chunk: Chunk, state: Sequence[Array], *operands: Array) -> Any:
            new, chunk.swept[sweep] = apply(chunk, state, *operands)
            return new, [list(state)] if replays else chunk.swept[sweep]

        def run_replay(chunk: Chunk, state: Sequence[Array], *operands: Array) -> Any:
            return chunk.swept[sweep] if sweep in chunk.swept else apply(chunk, state, *operands)[1]

        last, note = Var(state, Form.PART), Var(state, Form.NOTE)
        self.add(sweep, [last, note] if replays else [last, *rows], publish=False)
        total = self._add_total(node, [[last]], None, finals)
        total.start, total.reverse = carry.start, carry.reverse
        sweep.apply, sweep.folds_into, sweep.runs_once = run_sweep, total, True
        if replays:
            inputs, reads = [note, *sweep.inputs], [None, *sweep.reads]
            replay = Step(node=node, inputs=inputs, reads=reads, apply=run_replay, rows=sweep.rows)
            self.add(replay, rows, publish=False)

    def _add_winners(self, extreme: Step) -> None:
        node, best = extreme.node, extreme.outputs[0]
        step = Step(
            node=node,
            inputs=[best],
            reads=[None],
            apply=functools.partial(ties.winners_in, node),
            rows=extreme.rows,
            is_helper=True,
        )
        positions = best.value.aval.update(dtype=jnp.result_type(int), weak_type=False)
        values = [Value(aval, node) for aval in (best.value.aval, *[positions] * 3)]
        parts = self.add(step, [Var(value, Form.PART) for value in values], publish=False)
        total = self._add_total(node, [parts], ties.WINNERS, values)
        self._winners[node] = [*extreme.inputs[:1], *total.outputs]

    def _snap(self, extreme: Node, compared: Var) -> Var:
        inputs = self._winners[extreme]
        if inputs[:1] != [compared] or not compared.cut:
            return compared  # It is a whole array, which is computed only once.
        step = Step(
            node=extreme,
            inputs=inputs,
            reads=[compared.cut, None, None, None, None],
            apply=functools.partial(ties.snap, extreme),
            rows=compared.cut.rows,
        )
        snapped = Var(compared.value, Form.ROWS, compared.cut, is_transient=True)
        return self.add(step, [snapped], publish=False)[0]


def _finish(finish: Any, is_whole: list[bool], totals: Sequence[Array], *operands: Array) -> Any:
    return finish(totals, *scatter(is_whole, operands))


def _in_place(node: Node, option: Option, chunk: Chunk, state: Any, *operands: Array) -> Any:
    return apply_option(node, option, chunk, *state, *operands), []


def _filled(like: Value, number: Any, *_: Any) -> list[Array]:
    first = jnp.full(like.shape, number, accumulator_dtype(like.aval.dtype))
    return [vary(first, varying_axes([like.aval]))]


def _one_row(value: Value, cut: Any) -> Any:
    return jax.core.ShapedArray(cut._replace(inner=1).shape_of(value.shape, 1), value.aval.dtype)
