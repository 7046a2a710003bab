"""The recursion: a plan for a graph, in a given room, by the model of memory.

    fit(graph, room):
        for each cutting of the graph, along one axis or several:
            store as much between its passes as the room allows
            make the chunks as large as the rest of it allows
            fit(each chunk that is still too large, the room around it)
            fit(each body of a loop that is still too large, the room around it)
        do the same for each rewrite of its loops, and try recomputing along it as a chain
        take the plan with the least work

It recurses on one chunk of one pass, and never on the whole function. A chunk waits for no other,
but a total crosses both levels, and each of the outer passes would be repeated for the inner ones.

Invariant: the answer depends on the graph and the room alone, and not on what was asked before.
"""

import dataclasses
import functools
import math
import sys
from collections.abc import Container, Hashable, Iterator, Sequence

from jaxcau.interpreters.cuts.cutting import Cutter, Cutting
from jaxcau.interpreters.cuts.program import Step
from jaxcau.interpreters.cuts.propagation import Seeds
from jaxcau.interpreters.fit import sizing
from jaxcau.interpreters.fit.variants import seeds_in, with_loops_rewritten
from jaxcau.interpreters.fit.whole_arrays import SMALL, holds_something_wide
from jaxcau.interpreters.fit.wording import show_bytes
from jaxcau.interpreters.graph.costs import Work, work_of_graph
from jaxcau.interpreters.graph.memory import bytes_of_a_step, profile_of
from jaxcau.interpreters.graph.nodes import Graph
from jaxcau.interpreters.loops.chains import Chain
from jaxcau.interpreters.loops.copying import Rewritten
from jaxcau.interpreters.plan import speed
from jaxcau.interpreters.plan.footprint import Footprint
from jaxcau.interpreters.plan.planner import MOST_WORK, Planner
from jaxcau.interpreters.plan.plans import Plan, Recut
from jaxcau.interpreters.plan.schedule import PlannedPass
from jaxcau.interpreters.plan.speed import Machine, Pace
from jaxcau.interpreters.plan.storage import Storage
from jaxcau.interpreters.run.chunk_work import graph_of_chunk
from jaxcau.interpreters.ways.chunks import Rows
from jaxcau.primitives.chunked import Chunking

# A storage with less memory can have less work by luck, but not once the work has grown this much.
_LUCK = 1.25
# A plan with the products of the whole function ends the search, if it is at most this much slower.
_SLOWDOWN_OF_A_GOOD_PLAN = 1.5
# Less work wins, unless it takes this many times as long. Inside a chunk it wins less often, or
# the chunk would only be cut into the thin ones that it was to replace.
_MOST_SLOWDOWN_FOR_LESS_WORK, _MOST_SLOWDOWN_IN_A_CHUNK = 3, 1.25
# Cutting a chunk again must be this much faster than thin chunks, since it mostly adds work.
_LEAST_GAIN_OF_A_RECUT = 1.25
# Values of less than this share of the room are not worth cutting.
_NEGLIGIBLE = 1 / 256
_NEGLIGIBLE_IN_A_LOOP = 1 / 8
# A plan with this much of the least work leaves nothing to gain by recomputing along a chain.
_NEAR = 1.1
_MOST_PEAKS = 4
# Unrolling multiplies the time to compile. Beyond a few steps it is the last resort under a limit,
# and without one it must leave no more than this share of the memory.
_FEW_UNROLLED_STEPS, _GAIN_FROM_UNROLLING = 4, 0.8
# Chunks inside chunks. Checkpoints along the steps of a loop may go deeper.
_MOST_DEPTH, _MOST_DEPTH_ALONG_STEPS = 3, 20
# One search may go through this many nodes for each that the graph has, and some more.
_EFFORT_PER_NODE, _EFFORT_FOR_ANY_GRAPH = 150, 30_000


@dataclasses.dataclass
class Context:
    """What all the levels of the recursion share."""

    chunking: Chunking
    machine: Machine
    effort_left: float = math.inf
    """It is counted in nodes, and not in seconds, so that every host finds the same plan."""
    chunks: dict[Hashable, "Fitter"] = dataclasses.field(default_factory=dict)
    """By what a chunk computes. The layers of a network are then planned once."""

    def say(self, text: str) -> None:
        if self.chunking.progress:
            print(f"{self.chunking.name}, planning: {text}", file=sys.stderr, flush=True)

    def fitter_for(self, graph: Graph, depth: int) -> "Fitter":
        key = graph.fingerprint(), depth
        if key not in self.chunks:
            self.chunks[key] = Fitter(Cutter(graph, Seeds()), self, depth)
        return self.chunks[key]


class Fitter:
    """Finds plans for one graph. It remembers all that does not depend on the room."""

    def __init__(
        self, cutter: Cutter, context: Context, depth: int = 0, notes: Sequence[str] = ()
    ) -> None:
        """`depth` counts the chunks that the graph is inside of. A rewritten one has `notes`."""
        self.cutter, self.graph, self.context, self._depth = (
            cutter,
            cutter.axes.graph,
            context,
            depth,
        )
        self._notes = notes
        self._by_level: dict[float, list[Fitter]] = {}
        self._rewritten: dict[Hashable, Fitter] = {}
        self._planners: dict[Cutting, Planner] = {}
        self._paces: dict[Cutting, dict[Rows, Pace]] = {}
        self._bodies: dict[tuple[Cutting, Graph], Fitter] = {}
        self._chunks: dict[tuple[PlannedPass, int], Fitter] = {}

    @functools.cached_property
    def whole_bytes(self) -> float:
        return profile_of(self.graph).peak

    @functools.cached_property
    def whole_work(self) -> Work:
        return work_of_graph(self.graph)

    @functools.cached_property
    def has_chunk_size(self) -> bool:
        """Whether the user gave a chunk size for some of it. It is then cut even if it fits."""
        return any(c.rows.chunk_size for cuts in self.cutter.axes.first.cuts.values() for c in cuts)

    def planner(self, cutting: Cutting) -> Planner:
        if cutting not in self._planners:
            self._planners[cutting] = Planner(cutting.program, self.context.chunking.recompute)
        return self._planners[cutting]

    def paces(self, cutting: Cutting) -> dict[Rows, Pace]:
        if cutting not in self._paces:
            self._paces[cutting] = speed.paces(self.planner(cutting).bare, self.context.machine)
        return self._paces[cutting]

    # Without a limit

    def default(self) -> Plan:
        """The plan along the named axes alone, in chunks of the size that the user gave.

        Its loops are rewritten if they would hold something wide whole, and that helps.
        """
        plan = self._default_as_it_is()
        for _, small in (
            () if self._notes or not holds_something_wide(plan) else self.cutter.axes.levels()
        ):
            for variant in self._variants_at(small):
                if not holds_something_wide(plan):
                    break
                other = variant.with_notes(variant.default())
                if (2 if holds_something_wide(other) else 1) * other.nbytes <= plan.nbytes:
                    plan = other
            if small < SMALL or not holds_something_wide(plan):
                break
        return plan

    def _default_as_it_is(self) -> Plan:
        plans = []
        for cutting in dict.fromkeys(self.cutter.along_first(None, flag) for flag in (False, True)):
            planner = self.planner(cutting)
            plans.append(self.with_default_bodies(cutting, planner.footprint(planner.default())))
        rolled, unrolled = plans[0], plans[-1]
        return unrolled if unrolled.nbytes < _GAIN_FROM_UNROLLING * rolled.nbytes else rolled

    def with_default_bodies(
        self, cutting: Cutting, footprint: Footprint, but: Container[Step] = ()
    ) -> Plan:
        steps = (step for step in footprint.schedule.whole_steps if step not in but)
        bodies = [body for step in steps for body in step.bodies]
        cut = (body for body in bodies if any(map(cutting.leading.of, body.all_values())))
        sizes = {rows: self.paces(cutting)[rows].best for rows in footprint.schedule.by_rows}
        return Plan(footprint, sizes, {}, {b: self._for_body(cutting, b).default() for b in cut})

    # Under a limit

    def search(self, room: float) -> Plan | None:
        """`fit`, with a bound on its effort."""
        self.renew_effort()
        return self.fit(room)

    def renew_effort(self) -> None:
        count = sum(1 for _ in self.graph.all_nodes())
        self.context.effort_left = _EFFORT_FOR_ANY_GRAPH + _EFFORT_PER_NODE * count

    def fit(self, room: float) -> Plan | None:
        """The plan with the least work that fits, or None. The graph as it is does not count."""
        best = None
        for most_unrolled in _FEW_UNROLLED_STEPS, math.inf:
            best = self._fit_cuttings(room, most_unrolled, None)
            for variant in self._variants(room):
                if not (
                    best and (self._is_good(best) or self._is_beyond(best, variant.whole_work))
                ):
                    plan = variant.whole(room) or variant._fit_cuttings(room, most_unrolled, best)
                    best = self._better(best, variant.with_notes(plan)) if plan else best
            if best or not any(node.bodies for node in self.graph.nodes):
                break
        if best is None or not self._is_near_the_least(best):
            plan = self._fit_chain(room, best)
            best = self._better(best, plan) if plan else best
        return best

    def _fit_cuttings(self, room: float, most_unrolled: float, rival: Plan | None) -> Plan | None:
        best: Plan | None = None
        outlines: set[Hashable] = set()
        for small in self.levels(room, _NEGLIGIBLE * room):
            for cutting in self.cutter.alternatives(small, most_unrolled):
                if cutting.largest_held > room or cutting.outline in outlines:
                    continue
                if plan := self._fit_cutting(cutting, room, best or rival):
                    outlines.add(cutting.outline)
                    best = self._better(best, plan)
                    if self._is_good(best):
                        return best
            # To cut smaller values helps only if they take the room of something stored.
            if best and self._planner_of(best).bare.floor < room / 4:
                break
        return best

    def levels(self, room: float, negligible: float) -> Iterator[float]:
        """What counts as small, for each of `Axes.levels` that could fit and is not negligible."""
        for number, (largest, small) in enumerate(self.cutter.axes.levels()):
            if number and largest < negligible:
                return
            if small <= room:
                yield small

    # Rewrites

    def _variants(self, room: float) -> Iterator["Fitter"]:
        seen = set()
        for small in self.levels(room, _NEGLIGIBLE_IN_A_LOOP * room):
            for variant in self._variants_at(small):
                if variant not in seen:
                    seen.add(variant)
                    yield variant

    def _variants_at(self, small: float) -> list["Fitter"]:
        if small not in self._by_level:
            found = with_loops_rewritten(self.graph, small)
            self._by_level[small] = list(map(self._for_rewritten, found))
        return self._by_level[small]

    def _for_rewritten(self, new: Rewritten) -> "Fitter":
        if (key := new.graph.fingerprint()) not in self._rewritten:
            axes = self.cutter.axes
            cutter = Cutter(new.graph, seeds_in(new.graph, self.graph, axes.seeds), axes.spread)
            self._rewritten[key] = Fitter(cutter, self.context, self._depth, new.notes)
        return self._rewritten[key]

    def with_notes(self, plan: Plan) -> Plan:
        return dataclasses.replace(plan, notes=self._notes)

    def whole(self, room: float) -> Plan | None:
        """The plan that cuts nothing, if that fits and the user has not asked for chunks."""
        is_enough = self.whole_bytes <= room and not self.has_chunk_size
        return Plan(self.planner(self.cutter.uncut()).bare, {}) if is_enough else None

    def _fit_chain(self, room: float, rival: Plan | None) -> Plan | None:
        if (
            self.has_chunk_size
            or self.context.chunking.recompute is False
            or self._chain.floor > room
        ):
            return None
        most = _LUCK * rival.work.total if rival else MOST_WORK * self.whole_work.total
        left = room - self._chain.floor
        while self.context.effort_left >= 0 and (new := self._chain.rewritten(left)):
            self.context.effort_left -= len(new.graph.nodes)
            variant = self._for_rewritten(new._replace(notes=[*self._notes, *new.notes]))
            if variant.whole_work.total > most:
                break
            # A second gradient in the same function has a peak of its own.
            is_elsewhere = (
                variant.whole_bytes > 0.9 * self.whole_bytes and left < self.whole_bytes / 2
            )
            if is_elsewhere:
                return variant._fit_chain(room, rival) if len(self._notes) < _MOST_PEAKS else None
            if plan := variant.whole(room):
                return variant.with_notes(plan)
            left -= max(min(variant.whole_bytes - room, left / 4), left / 32)
        return None

    @functools.cached_property
    def _chain(self) -> Chain:
        return Chain(self.graph)

    # Comparing plans

    def _is_near_the_least(self, plan: Plan) -> bool:
        least = self.whole_work
        if least.products:
            return plan.work.products <= _NEAR * least.products
        return plan.work.total <= _NEAR * least.total

    def _is_beyond(self, plan: Plan, work: Work) -> bool:
        """Whether no plan with at least this `work` could be better."""
        is_slower = work.total > plan.time(self.context.machine)
        return is_slower and not has_more_products(plan.work, work)

    def _planner_of(self, plan: Plan) -> Planner:
        return next(p for p in self._planners.values() if p.program is plan.schedule.program)

    def _is_good(self, plan: Plan) -> bool:
        is_fast = (
            plan.time(self.context.machine) <= _SLOWDOWN_OF_A_GOOD_PLAN * self.whole_work.total
        )
        is_named = bool(self.cutter.axes.first.cuts)
        return not has_more_products(plan.work, self.whole_work) and (is_fast or is_named)

    def _better(self, old: Plan | None, new: Plan) -> Plan:
        if old is None:
            return new
        slowdown = new.time(self.context.machine) / max(old.time(self.context.machine), 1)
        most = _MOST_SLOWDOWN_IN_A_CHUNK if self._depth else _MOST_SLOWDOWN_FOR_LESS_WORK
        if has_more_products(old.work, new.work):
            return new if slowdown <= most else old
        if has_more_products(new.work, old.work):
            return new if slowdown * most < 1 else old
        return new if slowdown < 0.9 else old

    def _fit_cutting(self, cutting: Cutting, room: float, rival: Plan | None) -> Plan | None:
        self.context.effort_left -= len(cutting.axes.graph.nodes)
        if self.context.effort_left < 0 or self.planner(cutting).bare.floor > room:
            return None
        best = None
        for storage in self._storages(cutting, room, rival):
            footprint = self.planner(cutting).footprint(storage)
            if plan := self._fit_schedule(cutting, footprint, room):
                best = self._better(best, plan)
                if not (plan.recuts or plan.bodies):
                    break
        return best

    def _storages(self, cutting: Cutting, room: float, rival: Plan | None) -> Iterator[Storage]:
        """The few that are worth trying, with less and less work left to their chunks.

        The first leaves a chunk only its share of the room, which may mean cutting it again. The
        second leaves room for a whole row, and the last stores the least.
        """
        planner, paces = self.planner(cutting), self.paces(cutting)
        most = math.inf if rival is None else _LUCK * rival.work.total
        seen: list[Storage] = []
        for least_rows in 0, 1:
            fitting: list[Storage] = []
            for storage in planner.by_falling_memory():
                if storage.work > (_LUCK * fitting[0].work if fitting else most):
                    break
                if not self._depth:
                    self.context.say(f"a plan that stores {show_bytes(storage.peak)}")
                if storage.peak > room:
                    continue
                if sizing.least_room(planner.footprint(storage), paces, least_rows) <= room:
                    fitting.append(storage)
                    if storage.products <= planner.everything.products:
                        break
            if fitting and (least := min(fitting, key=lambda s: (s.products, s.work))) not in seen:
                seen.append(least)
                yield least
        if not fitting and storage.peak <= room and storage.work <= most and storage not in seen:
            yield storage

    def _fit_schedule(self, cutting: Cutting, footprint: Footprint, room: float) -> Plan | None:
        """Sizes the chunks of a schedule, and fits what is inside it."""
        if footprint.floor > room:
            return None
        sizes: dict[Rows, int] = {}
        recuts: dict[PlannedPass, Recut] = {}
        for rows, passes in footprint.schedule.by_rows.items():
            found = self._fit_passes(footprint, passes, self.paces(cutting)[rows], room)
            if found is None:
                return None
            sizes[rows], own = found
            recuts |= own
        bodies = self.fit_bodies(cutting, footprint, room)
        is_cut = bodies is not None and (sizes or bodies)
        return Plan(footprint, sizes, recuts, bodies or {}) if is_cut else None

    def fit_bodies(
        self, cutting: Cutting, footprint: Footprint, room: float, but: Container[Step] = ()
    ) -> dict[Graph, Plan] | None:
        """A plan for each body of control flow that is too large, if all have one."""
        bodies = {}
        for step in (step for step in footprint.schedule.whole_steps if step not in but):
            for body in step.bodies:
                left = room - footprint.around[step] - bytes_of_a_step(step.node)
                fitter = self._for_body(cutting, body)
                if fitter.whole_bytes > left or fitter.has_chunk_size:
                    if not (plan := fitter.fit(left)):
                        return None
                    bodies[body] = plan
        return bodies

    def _fit_passes(
        self, footprint: Footprint, passes: Sequence[PlannedPass], pace: Pace, room: float
    ) -> tuple[int, dict[PlannedPass, Recut]] | None:
        """The chunk size for the passes along one axis, and the plans of those to cut again."""
        rows, machine = passes[0].rows, self.context.machine
        plain = sizing.largest_size(footprint, passes, pace, room)

        def time(size: int, recuts: dict[PlannedPass, Recut]) -> float:
            count = rows.length / size
            inside = (
                count * recuts[p].plan.time(machine) if p in recuts else p.work.total
                for p in passes
            )
            return sum(inside) + count * sum(speed.overhead(p, machine) for p in passes)

        if plain:
            # More work is worth it only where thin chunks would mostly reread large arrays.
            large = machine._replace(launch=0, near_byte=0, cache_bytes=speed.CPU.cache_bytes)
            reading = sum(speed.overhead(p, large) for p in passes)
            if plain >= pace.sane or reading * rows.length / plain < time(plain, {}) / 2:
                return plain, {}
        has_states = any(footprint.states[pass_] for pass_ in passes)
        is_shallow = self._depth < (_MOST_DEPTH_ALONG_STEPS if has_states else _MOST_DEPTH)
        for size in sizing.sizes_to_cut_again(footprint, passes, pace, room) if is_shallow else ():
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
        for pass_ in sorted(passes, key=lambda p: -footprint.chunks[p].at(size)):
            left = room - footprint.around_chunks(pass_, size)
            if footprint.chunks[pass_].at(size) <= left:
                continue
            if not (recut := self.recut(pass_, size, left)):
                return None
            recuts[pass_] = recut
        return recuts

    def recut(self, pass_: PlannedPass, size: int, room: float) -> Recut | None:
        """The plan for one chunk of a pass, if there is one."""
        border = sizing.border_of_chunk(pass_, size)
        if border >= room or self.context.effort_left < 0:
            return None
        if (pass_, size) not in self._chunks:
            graph = graph_of_chunk(pass_, size)
            self._chunks[pass_, size] = self.context.fitter_for(graph, self._depth + 1)
        fitter = self._chunks[pass_, size]
        if not (plan := fitter.fit(room - border)):
            return None
        return Recut(plan, border, functools.partial(self._replan, room - border, fitter, plan))

    def _replan(self, room: float, usual: "Fitter", plan: Plan, graph: Graph) -> Plan | None:
        fitter = self.context.fitter_for(graph, self._depth + 1)
        if fitter is usual:
            return plan
        return (
            None if fitter.whole_bytes <= room else fitter.search(room) or fitter.search(2 * room)
        )

    def _for_body(self, cutting: Cutting, body: Graph) -> "Fitter":
        if (cutting, body) not in self._bodies:
            seeds = cutting.leading.seeds(body.all_values())
            self._bodies[cutting, body] = Fitter(Cutter(body, seeds), self.context, self._depth)
        return self._bodies[cutting, body]


def has_more_products(first: Work, second: Work) -> bool:
    """By more than the rounding of their sums."""
    return first.products > (1 + 1e-6) * second.products
