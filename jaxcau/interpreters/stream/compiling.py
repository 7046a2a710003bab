"""The compiled functions of a streamed plan: one for each pass, and one between two passes."""

import dataclasses
import itertools
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcau.interpreters.cuts.program import Step, Total, Var
from jaxcau.interpreters.plan.plans import Plan
from jaxcau.interpreters.plan.schedule import PlannedPass, Schedule
from jaxcau.interpreters.run.chunk_work import ChunkInputs, ChunkOutputs, ChunkWork, Slice
from jaxcau.interpreters.run.copies import first_seams
from jaxcau.interpreters.run.runner import planned_bodies, work_of_pass
from jaxcau.interpreters.run.totals import Accumulator, Parts
from jaxcau.interpreters.run.whole_steps import Arrays, first_state, run_whole_steps
from jaxcau.interpreters.stream.host import from_host, host_type, to_host
from jaxcau.interpreters.ways.chunks import Chunk
from jaxcau.interpreters.ways.way import SUMMED
from jaxcau.jaxprs.shardings import as_type
from jaxcau.primitives.chunked import RowAxes
from jaxcau.primitives.shards import Shards


class _PassState(NamedTuple):
    """What stays on the device from chunk to chunk."""

    totals: list[list[Parts]]
    """The state of each `Accumulator`."""
    carries: list[Parts]
    done: Array
    """The number of chunks so far."""


class Shape(NamedTuple):
    """A function is compiled for the full chunks, and another for the last one."""

    size: int
    work: ChunkWork


class CompiledPass:
    """`begin` gives the state of the totals, `advance` takes in one chunk, and `end` gives them."""

    def __init__(
        self, planned: PlannedPass, plan: Plan, on_host: Container[Var], types: dict[Var, Any]
    ) -> None:
        """`types` has the types of each stored value's chunks, by size. This adds to it."""
        self.planned, work = planned, work_of_pass(plan, planned)
        self.size, count, remainder = planned.division(plan.sizes[planned.rows])
        full = Shape(self.size, work)
        last = Shape(remainder, dataclasses.replace(work, is_last=bool(planned.least_last)))
        self.chunks = [(number * self.size, full) for number in range(count)]
        self.chunks += [(count * self.size, last)] if remainder else []
        """The start and the shape of each chunk."""
        self._work, self._on_host = work, on_host
        self.whole = list(
            dict.fromkeys([*planned.shared, *(v for v, _ in planned.sliced if v not in on_host)])
        )
        self._types, self._count = types, len(self.chunks)
        self._on_chunk = jax.jit(self._one_chunk, static_argnums=0)
        self.advance = jax.jit(self._advance, static_argnums=0, donate_argnums=1)
        self.begin = jax.jit(self._begin)

        whole = [var.value.aval for var in self.whole]
        states = jax.eval_shape(self._first_states, whole)
        for shape in [full, last] if remainder else [full]:
            outputs = self._on_chunk.eval_shape(shape, 0, whole, *self._host_types(shape), states)
            self._part_types = jax.tree.map(jax.typeof, outputs.parts)
            for var, stored in zip(planned.stored, outputs.stored, strict=True):
                types.setdefault(var, {})[shape.size] = jax.tree.map(jax.typeof, stored)

    def from_host(self, shape: Shape) -> list[Slice]:
        return [own for own in shape.work.slices if own.var in self._on_host]

    def _host_types(self, shape: Shape) -> tuple[list[Any], list[Any]]:
        pieces = [host_type(own.type_for(shape.size)) for own in self.from_host(shape)]
        recalled = [
            list(map(host_type, jax.tree.leaves(self._types[var][shape.size])))
            for var in self.planned.recalled
        ]
        return pieces, recalled

    def _first_states(self, whole: Sequence[Array]) -> list[Parts]:
        arrays = Arrays(dict(zip(self.whole, whole, strict=True)))
        folding = {step.folds_into: step for step in self.planned.steps}
        states = [first_state(total, folding[total], arrays) for total in self._work.folded]
        return [*states, first_seams(self.planned)]

    def _one_chunk(
        self,
        shape: Shape,
        start: Array,
        whole: Sequence[Array],
        pieces: Sequence[Array],
        recalled: Sequence[Parts],
        states: list[Parts],
    ) -> ChunkOutputs:
        arrays, size = dict(zip(self.whole, whole, strict=True)), shape.size
        given = dict(zip(self.from_host(shape), pieces, strict=True))
        sliced = [
            own.form.split(
                from_host(given[own], own.var.value.aval)
                if own in given
                else Chunk(start, size, window=own.window).take(arrays[own.var], own.cut)
            )
            for own in shape.work.slices
        ]
        restored = []
        for var, leaves in zip(self.planned.recalled, recalled, strict=True):
            avals, structure = jax.tree.flatten(self._types[var][size])
            restored.append(structure.unflatten(map(from_host, leaves, avals)))
        shared = [arrays[var] for var in self.planned.shared]
        return shape.work(size, start, ChunkInputs(shared, sliced, restored, states))

    def _accumulators(self) -> list[Accumulator]:
        return [
            Accumulator(t.combined or SUMMED, Shards(), self._count, True)
            for t in self._work.combined
        ]

    def _begin(self, whole: Sequence[Array], so_far: Sequence[Parts | None]) -> _PassState:
        triples = zip(self._accumulators(), self._part_types, so_far, strict=True)
        totals = [accumulator.first_state(avals, old) for accumulator, avals, old in triples]
        states = jax.tree.map(
            lambda x: as_type(x, jax.typeof(x).update(weak_type=False)), self._first_states(whole)
        )
        # The state is donated, so each of its arrays needs a buffer of its own.
        return jax.tree.map(jnp.copy, _PassState(totals, states, jnp.zeros((), int)))

    def _advance(
        self,
        shape: Shape,
        state: _PassState,
        whole: Sequence[Array],
        pieces: Sequence[Array],
        recalled: Sequence[Parts],
    ) -> tuple[_PassState, list[Array], list[list[Array]], Array]:
        """The new state, the rows to write, the values to store, and an array to wait for."""
        totals, states, done = state
        start = (self._count - 1 - done if self.planned.reverse else done) * self.size
        outputs = self._on_chunk(shape, start, whole, pieces, recalled, states)
        triples = zip(self._accumulators(), totals, outputs.parts, strict=True)
        totals = [accumulator.add(old, parts, done) for accumulator, old, parts in triples]
        new = _PassState(totals, outputs.states, done + 1)
        pairs = zip(self.planned.written, outputs.written, strict=True)
        written = [to_host(var.cut.merge(x)) for var, x in pairs if var.cut]
        stored = [list(map(to_host, jax.tree.leaves(x))) for x in outputs.stored]
        return (
            jax.tree.map(lambda x, y: as_type(x, jax.typeof(y)), new, state),
            written,
            stored,
            done + 0,
        )

    def earlier_totals(self, totals: dict[Total, Parts]) -> list[Parts | None]:
        """Takes out of `totals` what earlier passes have added to those of this one."""
        return [totals.pop(total, None) for total in self._work.combined]

    def end(self, state: _PassState) -> dict[Total, Sequence[Array]]:
        parts = [*(levels[0] for levels in state.totals), *state.carries[:-1]]
        return dict(zip([*self._work.combined, *self._work.folded], parts, strict=True))

    def lowered(self) -> tuple[jax.stages.Lowered, int]:
        """The function of one chunk, and the bytes of the state and of two chunks in flight."""
        shape = max((own for _, own in (self.chunks[0], self.chunks[-1])), key=lambda own: own.size)
        whole, inputs = [var.value.aval for var in self.whole], self._host_types(shape)
        state = self.begin.eval_shape(whole, [None] * len(self._part_types))
        lowered = self.advance.lower(shape, state, whole, *inputs)
        moved = jax.tree.leaves((inputs, lowered.out_info[1:]))
        kept = [*moved, *moved, *jax.tree.leaves(state)]
        return lowered, sum(x.size * x.dtype.itemsize for x in kept)


def _is_local_ref(var: Var) -> bool:
    """Whether the function makes this Ref itself. It cannot leave a jit, so its contents do."""
    return var.producer is not None and isinstance(var.value.aval, jax.ref.AbstractRef)


class CompiledSteps:
    """The steps on whole arrays between two passes."""

    def __init__(self, steps: list[Step], read_later: Container[Var], plan: Plan) -> None:
        in_group = set(steps)
        made = [var for step in steps for var in step.outputs]
        read = dict.fromkeys(var for step in steps for var in step.inputs)
        self.whole = [v for v in read if v.producer not in in_group and v.value.constant is None]
        self.totals = [step for step in steps if isinstance(step, Total)]
        changed = filter(_is_local_ref, self.whole)
        self.outputs = [var for var in (*made, *changed) if var in read_later]

        def run(whole: Sequence[Array], parts: Sequence[Parts]) -> list[Array]:
            arrays = Arrays({})
            for var, x in zip(self.whole, whole, strict=True):
                is_ref = _is_local_ref(var)
                arrays.whole[var] = jax.new_ref(x) if is_ref else as_type(x, var.value.aval)
            arrays.totals = dict(zip(self.totals, parts, strict=True))
            run_whole_steps(steps, arrays, planned_bodies(plan))
            results = ((var, arrays.whole[var]) for var in self.outputs)
            return [x[...] if _is_local_ref(var) else x for var, x in results]

        self.run = jax.jit(run)


class StreamPlan(NamedTuple):
    schedule: Schedule
    in_axes: RowAxes
    """For each input that stays on the host, the axis of its rows."""
    compiled: list["CompiledPass | CompiledSteps | PythonLoop"]


@dataclasses.dataclass(frozen=True, eq=False)
class PythonLoop:
    """Control flow that runs from Python, because its bodies make passes over data on the host."""

    step: Step
    bodies: Sequence[StreamPlan]
    on_host: Container[Var]
    """Those of its outputs that stay there."""

    @property
    def whole(self) -> list[Var]:
        return self.step.inputs


def compile_plan(plan: Plan, in_axes: RowAxes, loops: Mapping[Step, PythonLoop]) -> StreamPlan:
    """Steps between passes return only what something later reads."""
    schedule = plan.schedule
    groups: list[Any] = []
    for is_alone, items in itertools.groupby(
        schedule.items, lambda x: isinstance(x, PlannedPass) or x in loops
    ):
        group = list(items)
        groups += group if is_alone else [group]
    read_later, later = set(schedule.program.outputs), []
    for group in reversed(groups):
        later.append(frozenset(read_later))
        if isinstance(group, PlannedPass):
            read_later.update(group.shared, (var for var, _ in group.sliced))
        else:
            steps = [group] if isinstance(group, Step) else group
            read_later.update(var for step in steps for var in step.inputs)
    on_host = {
        *(
            var
            for var, axis in zip(schedule.program.inputs, in_axes, strict=True)
            if axis is not None
        ),
        *(var for planned in schedule.passes for var in planned.written),
        *(var for step, loop in loops.items() for var in step.outputs if var in loop.on_host),
    }
    types: dict[Var, Any] = {}

    def compiled(group: Any, needed: Container[Var]) -> CompiledPass | CompiledSteps | PythonLoop:
        if isinstance(group, PlannedPass):
            return CompiledPass(group, plan, on_host, types)
        return loops[group] if isinstance(group, Step) else CompiledSteps(group, needed, plan)

    return StreamPlan(schedule, in_axes, list(map(compiled, groups, reversed(later))))
