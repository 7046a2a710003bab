"""Choosing what a streamed function stores, and the size of its chunks.

Stored values are off the device, so the two choices are apart: the room on the host, and the time
to move a value there, decide what is stored, and the memory limit decides only how it is cut. The
named rows always lead. Other axes, and plans inside a chunk or a loop, come from `fitting`.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator, Sequence

import jax

from jaxcau.interpreters.cuts.axes import Axes
from jaxcau.interpreters.cuts.cutting import Cutter, Cutting
from jaxcau.interpreters.cuts.options.propagation import Seeds, named_seeds
from jaxcau.interpreters.cuts.options.spreading import Spread
from jaxcau.interpreters.cuts.program import Form, Step, Var
from jaxcau.interpreters.fit.context import Context
from jaxcau.interpreters.fit.fitting import Fitter
from jaxcau.interpreters.fit.reports.refusing import NoPlanFitsError
from jaxcau.interpreters.fit.reports.whole_arrays import (
    WholeArray,
    in_plan,
    on_the_device,
    warn_of_unknown_parameters,
    warn_of_whole_arrays,
)
from jaxcau.interpreters.fit.reports.wording import show_sizes
from jaxcau.interpreters.fit.trials import Count, count_bytes
from jaxcau.interpreters.graph.costs import Work
from jaxcau.interpreters.graph.nodes import Graph, Value
from jaxcau.interpreters.loops.sinking import compute_inside
from jaxcau.interpreters.plan import speed
from jaxcau.interpreters.plan.footprint import Footprint
from jaxcau.interpreters.plan.planner import Planner
from jaxcau.interpreters.plan.plans import Plan
from jaxcau.interpreters.plan.schedule import PlannedPass, Schedule
from jaxcau.interpreters.stream.compiling import CompiledPass, PythonLoop, StreamPlan, compile_plan
from jaxcau.interpreters.ways.chunks import Rows
from jaxcau.primitives.chunked import Chunking, RowAxes

# What Python and a transfer take for each chunk.
_SECONDS_PER_CALL = 1e-4
_BYTES_WITHOUT_A_LIMIT = 2**28
# To write a byte to a disk and read it back. Small files never reach the disk.
_SECONDS_ON_DISK = 2e-9
_BYTES_IN_THE_PAGE_CACHE = 2**29
# With "auto", an argument of less than this share of the limit goes to the device whole.
_SHARE_THAT_STAYS_WHOLE = 1 / 16


def find_stream_axes(graph: Graph, on_host: Sequence[Value], chunking: Chunking) -> RowAxes:
    """For each input, the axis to read it along: for the large ones, that which cuts the most."""
    found = Axes(graph, Seeds(), Spread()).above(0)
    axes: dict[Value, int] = {}
    least = _SHARE_THAT_STAYS_WHOLE * (chunking.memory_limit or 0)
    for value in sorted(on_host, key=lambda value: -value.nbytes):
        if value not in axes and (not axes or value.nbytes > least):
            best = next((own for own in found if own.of(value)), None)
            cuts = {x: best.of(x)[0].axis for x in on_host if best.of(x)} if best else {value: 0}
            axes = cuts | axes
    return tuple(map(axes.get, graph.inputs))


def plan_stream(
    graph: Graph, in_axes: RowAxes, chunking: Chunking, room: float, spills: bool
) -> StreamPlan:
    """`room` is the bytes that may be stored, in files if it `spills` and otherwise in memory."""
    warn_of_unknown_parameters(chunking.name, graph)
    # What a loop reads is held in the host's memory, unless it is too large for that.
    if inside := compute_inside(graph, room):
        graph = inside.graph
    machine = speed.machine()
    cutter = Cutter(graph, named_seeds(graph, in_axes, (), chunking), is_on_device=False)
    fitter = Fitter(cutter, Context(chunking, machine))

    def plan_body(body: Graph, axes: RowAxes, reserved: int) -> StreamPlan:
        return plan_stream(
            body, axes, dataclasses.replace(chunking, reserved=reserved), room, spills
        )

    errors = []
    for cutting in _cuttings(cutter):
        schedule = _fastest_schedule(fitter.for_cutting(cutting).planner, machine, room, spills)
        try:
            return _Sizing(fitter, cutting, schedule, in_axes, plan_body).run()
        except NoPlanFitsError as error:
            errors.append(error)
    least = min(errors, key=lambda error: error.needed or math.inf)
    # If none names a limit, the last has the least left that cannot be cut.
    raise least if least.needed else errors[-1]


def _cuttings(cutter: Cutter) -> Iterator[Cutting]:
    """Along the named rows alone, and then with other axes for smaller and smaller values."""
    seen = set()
    for small in None, *(small for _, small in cutter.axes.levels()):
        if (cutting := cutter.along_first(small)) not in seen:
            seen.add(cutting)
            yield cutting


class _Sizing:
    """Shrinks the chunks of a schedule until the compiler's count fits, or cuts them again."""

    def __init__(
        self,
        fitter: Fitter,
        cutting: Cutting,
        schedule: Schedule,
        in_axes: RowAxes,
        plan_body: Callable[[Graph, RowAxes, int], StreamPlan],
    ) -> None:
        self._fitter, self._cutting, self._chunking = fitter, cutting, fitter.context.chunking
        self._inner, self._in_axes = fitter.for_cutting(cutting), in_axes
        inputs = zip(schedule.program.inputs, in_axes, strict=True)
        sources = {var for var, axis in inputs if axis is not None}
        loops = [step for step in schedule.whole_steps if self._runs_from_python(step, sources)]
        on_host = {var for step in loops for var in step.outputs if cutting.leading.of(var.value)}
        self._held = on_the_device(schedule, sources | on_host, loops)
        listed = on_host.union(array.var for array in self._held)

        def is_on_the_device(buffer: Hashable) -> bool:
            return isinstance(buffer, Var) and buffer.form is Form.WHOLE and buffer not in listed

        self._footprint = Footprint(schedule, is_on_the_device)
        self._held_bytes = _most_at_once(schedule, self._held, loops) + self._chunking.reserved
        self._left = (self._chunking.memory_limit or math.inf) - self._held_bytes
        self._loops = {}
        for step in loops if self._footprint.floor <= self._left else ():
            around = math.ceil(self._held_bytes + self._footprint.around[step])
            plans = [plan_body(body, self._axes_of(body), around) for body in step.bodies]
            self._loops[step] = PythonLoop(step, plans, on_host)

    def _runs_from_python(self, step: Step, sources: set[Var]) -> bool:
        """Whether it is control flow that reads rows, of which Python can follow the course."""
        node, leading = step.node, self._cutting.leading
        has_rows = any(var in sources or leading.of(var.value) for var in step.inputs)
        are_arrays = all(isinstance(x.aval, jax.core.ShapedArray) for x in node.inputs)
        has_many_tests = node.name == "while" and node.bodies[0].outputs[0].ndim > 0
        is_cut = any(leading.of(x) for body in step.bodies for x in body.inputs)
        return has_rows and is_cut and are_arrays and not has_many_tests

    def _axes_of(self, body: Graph) -> RowAxes:
        cuts = map(self._cutting.leading.of, body.inputs)
        return tuple(own[0].axis if own else None for own in cuts)

    def run(self) -> StreamPlan:
        return self._under_a_limit() if self._chunking.memory_limit else self._without_a_limit()

    def _without_a_limit(self) -> StreamPlan:
        bodies = self._inner.with_default_bodies(self._footprint, self._loops).bodies
        plan = Plan(self._footprint, self._first_sizes(), {}, bodies)
        inner = [array for body in bodies.values() for array in in_plan(body)]
        warn_of_whole_arrays(self._chunking.name, plan, [*self._held, *inner])
        return compile_plan(plan, self._in_axes, self._loops)

    def _under_a_limit(self) -> StreamPlan:
        fitter, footprint = self._fitter, self._footprint
        fitter.renew_effort()
        fits = footprint.floor <= self._left
        fitted = self._inner.fit_bodies(footprint, self._left, self._loops) if fits else None
        if fitted is None:
            raise self._refusal_of_whole_arrays()
        plan: Plan | None = Plan(footprint, self._first_sizes(), {}, fitted)
        refusal = None
        while plan:
            compiled = compile_plan(plan, self._in_axes, self._loops)
            passes = (item for item in compiled.compiled if isinstance(item, CompiledPass))
            needed = {item.planned: self._bytes_of(item) for item in passes}
            if max(needed.values(), default=0) <= self._left:
                return compiled
            if not plan.recuts:
                refusal = self._refusal_of_chunks(plan, max(needed.values()))
            plan = self._smaller(plan, needed)
        assert refusal
        raise refusal

    def _first_sizes(self) -> dict[Rows, int]:
        """The fastest chunk sizes of which two should fit. XLA's count may then lower them."""
        footprint, sizes = self._footprint, {}
        machine = self._fitter.context.machine
        machine = machine._replace(per_chunk=_SECONDS_PER_CALL * machine.per_second)
        for rows, pace in speed.paces(footprint, machine).items():
            width = max(footprint.chunk(p).per_row for p in footprint.schedule.by_rows[rows])
            most = min(self._left - footprint.floor, _BYTES_WITHOUT_A_LIMIT) / (2 * width + 1)
            size = max(min(pace.best, int(most)), 1)
            sizes[rows] = (
                pace.best if rows.chunk_size else size - size % speed.unit_for(size, pace.multiple)
            )
        return sizes

    def _bytes_of(self, compiled: CompiledPass) -> float:
        lowered, in_flight = compiled.lowered()
        inside = (count_bytes(lowered) or Count(0)).binding
        return self._footprint.around[compiled.planned] + in_flight + inside

    def _smaller(self, plan: Plan, needed: dict[PlannedPass, float]) -> Plan | None:
        """`plan`, with less in each pass that has `needed` too much. None if that cannot be had."""
        sizes, recuts = dict(plan.sizes), dict(plan.recuts)
        for pass_ in (pass_ for pass_, size in needed.items() if size > self._left):
            rows, around, size = pass_.rows, self._footprint.around[pass_], plan.sizes[pass_.rows]
            share = 0.9 * (self._left - around) / (needed[pass_] - around)
            if size > 1 and not rows.chunk_size:
                sizes[rows] = min(sizes[rows], max(int(share * size), 1))
                continue
            old = recuts.get(pass_)
            room = share * (old.border + old.plan.nbytes) if old else 0.9 * (self._left - around)
            if not (recut := self._inner.recut(pass_, size, room)):
                return None
            recuts[pass_] = recut
        return Plan(plan.footprint, sizes, recuts, plan.bodies)

    def _refusal_of_whole_arrays(self) -> NoPlanFitsError:
        footprint = self._footprint
        plan = Plan(footprint, dict.fromkeys(footprint.schedule.by_rows, 1))
        item = max(footprint.schedule.items, key=plan.bytes_during)
        made = [b.key for b in footprint.alive_during(item) if isinstance(b.key, Var)]
        arrays = [
            *self._held,
            *(WholeArray(var, var.producer.node) for var in made if var.producer),
        ]
        largest = max(arrays, key=lambda array: array.var.value.nbytes, default="a loop's arrays")
        return NoPlanFitsError(
            f"No plan fits memory_limit={self._chunking.memory_limit}: streamed must hold whole on "
            f"the device {largest}, which cannot be cut. Raise the limit, or apply that operation "
            "to something narrower."
        )

    def _refusal_of_chunks(self, plan: Plan, needed: float) -> NoPlanFitsError:
        total = math.ceil(needed + self._held_bytes)
        return NoPlanFitsError(
            f"No plan fits memory_limit={self._chunking.memory_limit}. With "
            f"chunk_size={show_sizes(plan)}, streamed needs {total} bytes on the device, for two "
            "chunks in flight and the totals. Raise the limit.",
            total,
        )


def _fastest_schedule(
    planner: Planner, machine: speed.Machine, room: float, spills: bool
) -> Schedule:
    """Of the plans that fit, the one with the least `work + price × bytes stored`.

    If none fits, it is the one that stores the least.
    """
    best, least_cost = None, math.inf
    for storage in planner.by_falling_memory():  # From the least work and the most memory.
        time = machine.time_of(Work(storage.work, storage.products))
        if time >= least_cost:
            break
        if storage.peak <= room:
            schedule = planner.footprint(storage).schedule
            kept = (var for p in schedule.passes for var in (*p.stored, *p.kept_whole))
            stored = sum(var.value.nbytes for var in kept if var.cut)
            reaches_disk = spills and stored > _BYTES_IN_THE_PAGE_CACHE
            on_disk = _SECONDS_ON_DISK * machine.per_second * reaches_disk
            cost = time + stored * max(machine.host_byte, on_disk)
            if cost < least_cost:
                best, least_cost = schedule, cost
    return best or planner.footprint(storage).schedule


def _most_at_once(schedule: Schedule, held: list[WholeArray], loops: list[Step]) -> int:
    """Taken to be the operands and results of the one operation that has the most."""
    sizes = {array.var: array.var.value.nbytes for array in held}
    touched = (
        {*step.inputs, *step.outputs} for step in schedule.program.steps if step not in loops
    )
    return max((sum(sizes.get(var, 0) for var in group) for group in touched), default=0)
