"""The plan for one cutting of a graph: what it stores, its chunk sizes, and the plans inside it.

This is the inner half of the recursion in `fitting`. It asks a new `Fitter` for each chunk, and for
each body of a loop, that is still too large.
"""

import functools
import math
from collections.abc import Container, Iterator, Sequence

from jaxcau.interpreters.cuts.cutting import Cutting
from jaxcau.interpreters.cuts.program import Step
from jaxcau.interpreters.fit import sizing
from jaxcau.interpreters.fit.context import Level
from jaxcau.interpreters.fit.reports.wording import show_bytes
from jaxcau.interpreters.graph.memory import bytes_of_a_step
from jaxcau.interpreters.graph.nodes import Graph
from jaxcau.interpreters.plan import speed
from jaxcau.interpreters.plan.footprint import Footprint
from jaxcau.interpreters.plan.planner import MOST_WORK, Planner
from jaxcau.interpreters.plan.plans import Plan, Recut, time_of_pass
from jaxcau.interpreters.plan.schedule import PlannedPass
from jaxcau.interpreters.plan.speed import Pace
from jaxcau.interpreters.plan.storage import Storage
from jaxcau.interpreters.run.chunk_work import graph_of_chunk
from jaxcau.interpreters.ways.chunks import Rows

# Cutting a chunk again must be this much faster than thin chunks, since it mostly adds work.
_LEAST_GAIN_OF_A_RECUT = 1.25
# Tiles are tried if overlaps would take this share of the time.
_MOST_OVERLAP = 0.22
# Chunks inside chunks. Checkpoints along the steps of a loop may go deeper. Overlaps multiply
# at each level, so with them there are tiles and no more.
_MOST_DEPTH, _MOST_DEPTH_ALONG_STEPS = 3, 20
# XLA may need this many times what the model gives for a whole body. So one that only just fits is
# cut too, if that adds no work. A failed trial would cost a compilation.
_MOST_ERROR_OF_A_BODY = 3


class CuttingFitter:
    """Finds plans for one cutting. It remembers all that does not depend on the room."""

    def __init__(self, cutting: Cutting, parent: Level) -> None:
        self.cutting, self._parent, self._context = cutting, parent, parent.context
        self.planner = Planner(cutting.program, parent.context.chunking.recompute)
        self._bodies: dict[Graph, Level] = {}
        self._chunks: dict[tuple[PlannedPass, int], Level] = {}

    @functools.cached_property
    def paces(self) -> dict[Rows, Pace]:
        return speed.paces(self.planner.bare, self._context.machine)

    def with_default_bodies(self, footprint: Footprint, but: Container[Step] = ()) -> Plan:
        """The plan without a limit, for a schedule that has been chosen."""
        steps = (step for step in footprint.schedule.whole_steps if step not in but)
        bodies = [body for step in steps for body in step.bodies]
        cut = (body for body in bodies if any(map(self.cutting.leading.of, body.all_values())))
        sizes = {rows: self.paces[rows].best for rows in footprint.schedule.by_rows}
        return Plan(footprint, sizes, {}, {body: self._for_body(body).default() for body in cut})

    def fit(self, room: float, rival: Plan | None) -> Plan | None:
        """The best plan that fits. It may be None if there is no hope of beating the `rival`."""
        if self.planner.bare.floor > room:
            return None
        best = None
        for storage in self._storages(room, rival):
            plan = self._fit_schedule(self.planner.footprint(storage), room)
            if plan and not (self._parent.has_seams and _may_split_a_seam(plan)):
                best = self._parent.judge.better(best, plan)
                if not (plan.recuts or plan.bodies):
                    break
        return best

    def has_wide_steps(self, room: float) -> bool:
        """Whether it goes back and forth along a loop, of which one step is too large."""
        bare = self.planner.bare
        has_loop = any(step.node.bodies for p in bare.schedule.passes for step in p.steps)
        return has_loop and any(
            size and bare.chunk(p).at(1) > room for p, size in bare.states.items()
        )

    def overlaps_much(self, plan: Plan | None, room: float) -> bool:
        """Whether overlaps take much of the time of its `plan`, or may be why there is none."""
        bare = self.planner.bare
        if bare.floor > room or not any(p.overlap_work.total for p in bare.schedule.passes):
            return False
        own = sum(item.work.total for item in plan.schedule.items) if plan else 0
        return not plan or plan.work.total > (1 + _MOST_OVERLAP / 2) * own

    def _storages(self, room: float, rival: Plan | None) -> Iterator[Storage]:
        """The few that are worth trying, with less and less work left to their chunks.

        The first leaves a chunk only its share of the room, which may mean cutting it again. The
        second leaves room for a whole row, and the last stores the least.
        """
        planner, with_luck = self.planner, self._parent.judge.with_luck
        most = math.inf if rival is None else with_luck(rival.work.total)
        seen: list[Storage] = []
        for least_rows in 0, 1:
            best = None
            for storage in planner.by_falling_memory():
                if storage.work > (with_luck(best.work) if best else most):
                    break
                if not self._parent.depth:
                    self._context.say(f"a plan that stores {show_bytes(storage.peak)}")
                is_better = not best or (storage.products, storage.work) < (
                    best.products,
                    best.work,
                )
                if storage.peak > room or not is_better:
                    continue
                if sizing.leaves_room(planner.footprint(storage), self.paces, least_rows, room):
                    best = storage
                    if storage.products <= planner.everything.products:
                        break
            if best and best not in seen:
                seen.append(best)
                yield best
        if not best and storage.peak <= room and storage.work <= most and storage not in seen:
            yield storage

    def _fit_schedule(self, footprint: Footprint, room: float) -> Plan | None:
        """Sizes the chunks of a schedule, and fits what is inside it."""
        if footprint.floor > room:
            return None
        sizes: dict[Rows, int] = {}
        recuts: dict[PlannedPass, Recut] = {}
        for rows, passes in footprint.schedule.by_rows.items():
            if (found := self._fit_passes(footprint, passes, self.paces[rows], room)) is None:
                return None
            sizes[rows], own = found
            recuts |= own
        bodies = self.fit_bodies(footprint, room)
        is_cut = bodies is not None and (sizes or bodies)
        return Plan(footprint, sizes, recuts, bodies or {}) if is_cut else None

    def fit_bodies(
        self, footprint: Footprint, room: float, but: Container[Step] = ()
    ) -> dict[Graph, Plan] | None:
        """A plan for each body of control flow that is too large, if all have one."""
        bodies = {}
        for step in (step for step in footprint.schedule.whole_steps if step not in but):
            for body in step.bodies:
                left = room - footprint.around[step] - bytes_of_a_step(step.node)
                fitter = self._for_body(body)
                if fitter.whole_bytes > left or fitter.has_chunk_size:
                    if not (plan := fitter.fit(left)):
                        return None
                    bodies[body] = plan
                elif _MOST_ERROR_OF_A_BODY * fitter.whole_bytes > left:
                    plan = fitter.fit(left / _MOST_ERROR_OF_A_BODY)
                    bodies |= {body: plan} if plan and fitter.judge.is_good(plan, False) else {}
        return bodies

    def _fit_passes(
        self, footprint: Footprint, passes: Sequence[PlannedPass], pace: Pace, room: float
    ) -> tuple[int, dict[PlannedPass, Recut]] | None:
        """The chunk size for the passes along one axis, and the plans of those to cut again."""
        rows, machine = passes[0].rows, self._context.machine
        plain = sizing.largest_size(footprint, passes, pace, room)

        def time(size: int, recuts: dict[PlannedPass, Recut]) -> float:
            return sum(time_of_pass(p, size, recuts.get(p), machine) for p in passes)

        def overlaps(size: int) -> float:
            return sum(machine.time_of(p.overlap_work) for p in passes) * rows.length / size

        may_tile = not self._parent.depth and self.cutting.stretches == 1
        if plain and may_tile and overlaps(plain) > _MOST_OVERLAP * time(plain, {}):
            # Thin strips are mostly overlap. Wider ones that are cut again make tiles.
            sizes = sizing.sizes_for_tiles(rows, plain, pace)
            tiles = ((size, self._recuts(footprint, passes, size, room)) for size in sizes)
            found = [(plain, {}), *((size, own) for size, own in tiles if own is not None)]
            return min(found, key=lambda pair: time(*pair))
        if plain:
            # More work is worth it only where thin chunks would mostly reread large arrays.
            large = machine._replace(launch=0, near_byte=0, cache_bytes=speed.CPU.cache_bytes)
            reading = sum(speed.overhead(p, large) for p in passes)
            if plain >= pace.sane or reading * rows.length / plain < time(plain, {}) / 2:
                return plain, {}
        has_states = any(footprint.states[pass_] for pass_ in passes)
        most = _MOST_DEPTH_ALONG_STEPS if has_states else 1 if overlaps(1) else _MOST_DEPTH
        is_shallow = self._parent.depth < most
        for size in sizing.sizes_to_cut_again(footprint, passes, pace, room) if is_shallow else ():
            if overlaps(size) > MOST_WORK * sum(machine.time_of(p.work) for p in passes):
                continue
            if (recuts := self._recuts(footprint, passes, size, room)) is not None:
                if not plain or _LEAST_GAIN_OF_A_RECUT * time(size, recuts) < time(plain, {}):
                    return size, recuts
                break
        return (plain, {}) if plain else None

    def _recuts(
        self, footprint: Footprint, passes: Sequence[PlannedPass], size: int, room: float
    ) -> dict[PlannedPass, Recut] | None:
        """A plan for each of `passes` whose chunks of `size` are too large, if all have one."""
        recuts = {}
        for pass_ in sorted(passes, key=lambda p: -footprint.chunk(p).at(size)):
            left = room - footprint.around_chunks(pass_, size)
            if footprint.chunk(pass_).at(size) <= left:
                continue
            if not (recut := self.recut(pass_, size, left)):
                return None
            recuts[pass_] = recut
        return recuts

    def recut(self, pass_: PlannedPass, size: int, room: float) -> Recut | None:
        """The plan for one chunk of a pass, if there is one."""
        border = sizing.border_of_chunk(pass_, size)
        if border >= room or self._context.effort_left < 0:
            return None
        if (pass_, size) not in self._chunks:
            graph = graph_of_chunk(pass_, size)
            self._chunks[pass_, size] = self._parent.for_chunk(graph, bool(pass_.seams))
        fitter = self._chunks[pass_, size]
        if not (plan := fitter.fit(room - border)):
            return None
        return Recut(plan, border, functools.partial(self._replan, room - border, fitter, plan))

    def _replan(self, room: float, usual: Level, plan: Plan, graph: Graph) -> Plan | None:
        fitter = self._parent.for_chunk(graph, usual.has_seams)
        if fitter is usual:
            return plan
        if fitter.whole_bytes <= room:
            return None
        return fitter.search(room) or fitter.search(2 * room)

    def _for_body(self, body: Graph) -> Level:
        if body not in self._bodies:
            seeds = self.cutting.leading.seeds(body.all_values())
            self._bodies[body] = self._parent.for_body(body, seeds)
        return self._bodies[body]


def _may_split_a_seam(plan: Plan) -> bool:
    """Whether a chunk under this plan might hand on one copy of a value, and choose by another."""
    for own in plan.all_plans():
        steps = (step for pass_ in own.schedule.passes for step in pass_.steps)
        settled = [step.node for step in steps if step.node.name == "once"]
        if own.notes or len(set(settled)) < len(settled):
            return True
    return False
