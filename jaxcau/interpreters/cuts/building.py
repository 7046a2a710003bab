"""Builds the `Program` of a whole function, from its graph and the options of its nodes.

A node without an option becomes one step on whole arrays. A node with one becomes a step on chunks,
followed by a `Total` for each result of which the chunks give parts.

The `Total` of a sum is put off until something reads it. Until then the sum is *open*, and adding
it to another open sum just merges their terms. Invariant: after a node is visited, each of its
needed outputs has a variable, or is an open sum that `read` will close.
"""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcau.interpreters.cuts import sums
from jaxcau.interpreters.cuts.builder import Builder, apply_option, result_vars
from jaxcau.interpreters.cuts.options import demands, overlaps
from jaxcau.interpreters.cuts.options.choosing import Choices
from jaxcau.interpreters.cuts.options.propagation import Candidates, Option
from jaxcau.interpreters.cuts.program import Form, Program, Step, Total, Var
from jaxcau.interpreters.cuts.ties import extremes
from jaxcau.interpreters.cuts.ties.finding import find_ties
from jaxcau.interpreters.cuts.ties.protections import Protections
from jaxcau.interpreters.cuts.ties.seams import find_seams
from jaxcau.interpreters.graph.nodes import Graph, Node, Value
from jaxcau.interpreters.ways.chunks import Chunk, Cut
from jaxcau.interpreters.ways.way import SUMMED, Combined
from jaxcau.jaxprs.lists import scatter, select, split_at
from jaxcau.jaxprs.shardings import vary, varying_axes
from jaxcau.primitives.once import once_p
from jaxcau.primitives.reductions import accumulator_dtype


def build_program(
    graph: Graph,
    candidates: Candidates,
    chosen: Choices,
    named: Candidates,
    is_on_device: bool = True,
    small: float = 0,
    stretches: int = 1,
) -> Program:
    """Builds the steps for `graph`. Of its `candidates`, the user has `named` some.

    `is_on_device` is false if the arguments stay on the host. A value of at most `small` bytes is
    held whole rather than computed along two axes. For `stretches`, see `overlaps`.
    """
    batch = [x for x in graph.inputs if named.of(x) or (candidates.of(x) and x.nbytes > small)]
    ties = find_ties(graph, candidates) if chosen else []
    light = demands.starting_from_whole(graph, chosen, set(batch))
    # A value that is computed only once has one cut, which may change how others are read.
    exact: set[Value] = set()
    while True:
        taken = demands.options_taken(graph, candidates, chosen, exact, light, is_on_device, small)
        taken, overlapped = overlaps.with_reads_apart(graph, taken, exact, stretches)
        protections = Protections(graph, ties, taken, overlapped)
        seams = find_seams(graph, taken, overlapped, protections.forks)
        if protections.exact | seams.stored <= exact:
            break
        exact |= protections.exact | seams.stored
    protections.exact, protections.with_seams = exact, seams.joined

    # An extreme must be known before the first node for which it is restored.
    early: dict[Node, list[Node]] = collections.defaultdict(list)
    for (node, _), needed in protections.restored.items():
        for extreme in needed:
            early[node] += filter(None, [extreme.inputs[0].producer, extreme])
    builder = _ProgramBuilder(graph, candidates, protections)
    for node in dict.fromkeys(own for last in graph.nodes for own in (*early[last], last)):
        if builder.reuses_total(node) or builder.joins_sum(node):
            continue
        for option in taken[node]:
            if option:
                builder.add_cut(node, option)
            else:
                builder.add_whole(node)
    return builder.finish(named)


class _ProgramBuilder(Builder):
    def __init__(self, graph: Graph, candidates: Candidates, protections: Protections) -> None:
        super().__init__(graph, candidates, list(map(Var, graph.inputs)))
        self._open_sums: dict[Value, tuple[Node, list[Var]]] = {}
        """Sums that nothing has read yet, with their terms. More terms may still join them."""
        self._totals: set[Value] = set()
        self._first_copy = graph.first_copies()
        self._uses = collections.Counter(x for node in graph.nodes for x in node.inputs)
        self._uses.update(graph.outputs)
        self._uses.update(first for copy, first in self._first_copy.items() if copy is not first)

        self._protections = protections
        self._locations: dict[Node, list[Var]] = {
            node: [] for needed in protections.restored.values() for node in needed
        }
        """For each max or min that will be restored, the totals that locate it."""

    def read(self, value: Value, cut: Cut | None) -> Var:
        if value in self._open_sums:
            node, terms = self._open_sums.pop(value)
            self._add_total(node, [[term] for term in terms], SUMMED, [value])
        return super().read(value, cut)

    def _add_total(
        self, node: Node, terms: list[list[Var]], combined: Combined | None, values: list[Value]
    ) -> Total:
        """Appends the step that combines `terms` over the chunks, to give the whole `values`."""
        total = Total(
            node=node,
            inputs=[],
            reads=[],
            apply=lambda _, *totals: totals[: len(values)],
            terms=terms,
            combined=combined,
            is_helper=True,
        )
        self.add(total, list(map(Var, values)))
        self._totals.update(values)
        return total

    def reuses_total(self, node: Node) -> bool:
        """If `node` repeats an earlier total, takes its outputs from that one and returns True.

        A batch statistic that `jax.checkpoint` computes again then needs no second pass.
        """
        firsts = [self._first_copy[value] for value in node.outputs]
        is_known = all(first in self._totals or first in self._open_sums for first in firsts)
        if not firsts or not is_known or not self._protections.transient.isdisjoint(node.outputs):
            return False
        for value, first in zip(node.outputs, firsts, strict=True):
            self.vars[value].append(self.read(first, None))
        return True

    def joins_sum(self, node: Node) -> bool:
        """If `node` only adds or rearranges open sums, keeps its result open and returns True.

        The gradient of a weight that is used twice then has one accumulator, not two.
        """
        if node.name not in ("add", "add_any", "transpose", "reshape", "convert_element_type"):
            return False
        (result,) = node.outputs
        dtype = result.aval.dtype
        is_linear = sums.linear_operands(node, [True] * len(node.inputs))
        if not (is_linear and jnp.issubdtype(dtype, jnp.inexact)) or not all(
            x in self._open_sums
            and self._uses[x] == 1
            and x.size == result.size
            and accumulator_dtype(x.aval.dtype) == accumulator_dtype(dtype)
            for x in node.inputs
        ):
            return False
        terms = [term for x in node.inputs for term in self._open_sums.pop(x)[1]]
        if node.name in ("transpose", "reshape"):
            terms = [self._rearrange(node, term) for term in terms]
        self._open_sums[result] = node, terms
        return True

    def _rearrange(self, node: Node, term: Var) -> Var:
        """Appends a step that applies a transpose or reshape to one term of an open sum."""
        apply = functools.partial(sums.on_parts, node, [True], [True])
        rows = term.producer.rows if term.producer else None
        step = Step(node=node, inputs=[term], reads=[None], apply=apply, rows=rows)
        return self.add(step, [Var(node.outputs[0], Form.PART)], publish=False)[0]

    def add_cut(self, node: Node, option: Option) -> None:
        """Appends the step that runs `node` on a chunk, and those for its totals and its ties."""
        step, results = self.cut_step(node, option), result_vars(node, option)
        for position in range(len(node.inputs)):
            for extreme in self._protections.restored.get((node, position), ()):
                step.inputs[position] = self._restore_extreme(extreme, step.inputs[position])
        self.add_shared_outputs(node, option)
        is_exact = any(var.value in self._protections.exact for var in results)
        step.runs_once |= is_exact
        if option.way.carry:
            self._add_with_carry(step, option, results)
        else:
            step.apply = functools.partial(_pinned, step.apply, self._protections, results)
            self.add(step, results, publish=False)
            self._add_totals(step, option)
        for var in results:
            if var.form is Form.ROWS:
                self.vars[var.value].append(var)
                var.is_transient = var.value in self._protections.transient and not is_exact
                var.is_transient |= option.cut.is_loose  # No chunks add up to all of it.
                var.is_fork = var.value in self._protections.forks
                var.is_overlapped = (var.value, var.cut) in self._protections.overlapped
                var.has_seam = var.value in self._protections.with_seams
        if node in self._locations and results[0].form is Form.PART:
            self._add_location(step)

    def _add_totals(self, step: Step, option: Option) -> None:
        """Opens a sum, or appends a `Total`, for the results of `step` that are parts."""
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
                total.apply = functools.partial(_finish, node, way.finish, is_whole)
            if way.identity is not None:
                # The running total takes the place of the first operand.
                step.inputs, step.reads = step.inputs[1:], step.reads[1:]
                step.folds_into = total
                step.apply = functools.partial(_in_place, node, option, total)
                total.start = functools.partial(_filled, node.outputs[0], way.identity)

    def _add_with_carry(self, sweep: Step, option: Option, rows: list[Var]) -> None:
        """Appends the steps for a way with a carry, whose sliced results are `rows`.

        The *sweep* hands the state from chunk to chunk, and runs only once. A later pass that needs
        its rows can read them back. Or, if the states are smaller, the state at the start of each
        chunk is stored, and a *replay* computes the rows again from that.
        """
        node, carry, apply = sweep.node, option.way.carry, sweep.apply
        assert carry is not None
        finals = node.outputs[: len(node.outputs) - len(rows)]
        # The type of the state is not known. The planner needs only a guess at its size.
        state = (
            _as_large_as(finals)
            if finals
            else Value(_one_row(node.outputs[0], option.results[0]), node)
        )
        # Under a memory limit the chunk size is not known yet, so guess one.
        length = option.cut.rows.length
        num_chunks = length / (option.cut.rows.chunk_size or math.isqrt(length))
        is_smaller = num_chunks * state.nbytes < sum(var.value.nbytes for var in rows)
        replays = is_smaller and self._protections.exact.isdisjoint(node.outputs)

        def run_sweep(chunk: Chunk, *operands: Array) -> list[Any]:
            before = chunk.states[total]
            chunk.states[total], chunk.swept[sweep] = apply(chunk, before, *operands)
            return [chunk.states[total], *([list(before)] if replays else chunk.swept[sweep])]

        def run_replay(chunk: Chunk, state: Sequence[Array], *operands: Array) -> Sequence[Array]:
            return chunk.swept[sweep] if sweep in chunk.swept else apply(chunk, state, *operands)[1]

        last, note = Var(state, Form.PART), Var(state, Form.NOTE)
        self.add(sweep, [last, note] if replays else [last, *rows], publish=False)
        total = self._add_total(node, [[last]], None, finals)
        total.start, total.reverse = carry.start, carry.reverse
        sweep.apply, sweep.folds_into, sweep.runs_once = run_sweep, total, True
        if replays:
            inputs, reads = [note, *sweep.inputs], [None, *sweep.reads]
            replay = Step(
                node=node,
                inputs=inputs,
                reads=reads,
                apply=run_replay,
                rows=sweep.rows,
                cut=sweep.cut,
            )
            self.add(replay, rows, publish=False)

    def _add_location(self, extreme: Step) -> None:
        """Appends the steps that record which chunks attain the max or min `extreme`."""
        node, best = extreme.node, extreme.outputs[0]
        step = Step(
            node=node,
            inputs=[best],
            reads=[None],
            apply=functools.partial(extremes.locate_extreme, node),
            rows=extreme.rows,
            is_helper=True,
        )
        positions = best.value.aval.update(dtype=jnp.result_type(int), weak_type=False)
        values = [Value(aval, node) for aval in (best.value.aval, *[positions] * 3)]
        parts = self.add(step, [Var(value, Form.PART) for value in values], publish=False)
        total = self._add_total(node, [parts], extremes.LOCATIONS, values)
        self._locations[node] = total.outputs

    def _restore_extreme(self, extreme: Node, compared: Var) -> Var:
        """A copy of `compared` that equals `extreme` exactly where it first did."""
        assert compared.cut
        is_direct = extreme.inputs[0] is compared.value
        restore = extremes.restore_extreme if is_direct else extremes.restore_magnitude
        step = Step(
            node=extreme,
            inputs=[compared, *self._locations[extreme]],
            reads=[compared.cut, None, None, None, None],
            apply=functools.partial(restore, extreme),
            rows=compared.cut.rows,
            cut=compared.cut,
        )
        restored = Var(compared.value, Form.ROWS, compared.cut, is_transient=True)
        return self.add(step, [restored], publish=False)[0]


def _pinned(
    apply: Callable[..., Any], protections: Protections, results: list[Var], *arguments: Any
) -> list[Array]:
    """The results of `apply`, with no freedom left to XLA in those that ties depend on."""
    arrays = list(apply(*arguments))
    for number, var in enumerate(results):
        x, is_shielded = arrays[number], var.value in protections.shielded
        is_rounded = is_shielded or var.value in protections.rounded
        if is_rounded and var.cut and jnp.issubdtype(x.dtype, jnp.floating):
            if x.dtype == jnp.bfloat16:  # XLA keeps every rounding to float16.
                x = lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, jnp.finfo(x.dtype).nmant)
            arrays[number] = once_p.bind(x) if is_shielded else x
    return arrays


def _finish(
    node: Node,
    finish: Callable[..., Sequence[Array]],
    is_whole: list[bool],
    _: None,
    *arrays: Array,
) -> Sequence[Array]:
    totals, operands = split_at(arrays, len(arrays) - sum(is_whole))
    with node.eqn.ctx.manager:
        return finish(totals, *scatter(is_whole, operands))


def _in_place(
    node: Node, option: Option, total: Total, chunk: Chunk, *operands: Array
) -> list[Array]:
    chunk.states[total] = new = apply_option(node, option, chunk, *chunk.states[total], *operands)
    return new


def _filled(like: Value, number: ArrayLike, *_: Array | None) -> list[Array]:
    first = jnp.full(like.shape, number, accumulator_dtype(like.aval.dtype))
    return [vary(first, varying_axes([like.aval]))]


def _as_large_as(values: Sequence[Value]) -> Value:
    largest = max(values, key=lambda value: value.nbytes)
    size = sum(value.nbytes for value in values)
    return (
        largest if largest.nbytes >= 0.9 * size else Value(jax.core.ShapedArray((size,), jnp.uint8))
    )


def _one_row(value: Value, cut: Cut | Combined) -> jax.core.ShapedArray:
    assert isinstance(cut, Cut)
    return jax.core.ShapedArray(cut._replace(inner=1).shape_of(value.shape, 1), value.aval.dtype)
