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

The lines for one cutting are in `one_cutting`, and `comparing` says which plan is better.

Invariant: the answer depends on the graph and the room alone, and not on what was asked before.
"""

import dataclasses
import functools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxcau.interpreters.cuts.cutting import Cutter, Cutting
from jaxcau.interpreters.cuts.options.propagation import Seeds
from jaxcau.interpreters.fit.comparing import Judge
from jaxcau.interpreters.fit.context import Context, Level
from jaxcau.interpreters.fit.one_cutting import CuttingFitter
from jaxcau.interpreters.fit.reports.whole_arrays import SMALL, holds_something_wide
from jaxcau.interpreters.fit.variants import seeds_in, with_loops_rewritten
from jaxcau.interpreters.graph.costs import Work, work_of_graph
from jaxcau.interpreters.graph.memory import profile_of
from jaxcau.interpreters.graph.nodes import Graph, Value
from jaxcau.interpreters.loops.chains import Chain
from jaxcau.interpreters.loops.copying import Rewritten
from jaxcau.interpreters.plan.planner import MOST_WORK
from jaxcau.interpreters.plan.plans import Plan
from jaxcau.interpreters.ways.chunks import Cut, Rows

# Values of less than this share of the room are not worth cutting.
_NEGLIGIBLE = 1 / 256
_NEGLIGIBLE_IN_A_LOOP = 1 / 8
_MOST_PEAKS = 4
# Unrolling multiplies the time to compile. Beyond a few steps it is the last resort under a limit,
# and without one it must leave no more than this share of the memory.
_FEW_UNROLLED_STEPS, _GAIN_FROM_UNROLLING = 4, 0.8
# One search may go through this many nodes for each that the graph has, and some more.
_EFFORT_PER_NODE, _EFFORT_FOR_ANY_GRAPH = 150, 30_000
# To run a gradient's forward part again takes at most this much.
_WORK_OF_A_CHECKPOINT = 1.5


class _Allowed(NamedTuple):
    """What is slow to plan or to compile is tried only when the rest has failed."""

    unrolled_steps: float
    wide_steps: bool
    """Checkpoints along a loop of which one step does not fit. Each chunk needs a search."""


_AT_FIRST, _AT_LAST = _Allowed(_FEW_UNROLLED_STEPS, False), _Allowed(math.inf, True)


class Fitter:
    """Finds plans for one graph. It remembers all that does not depend on the room."""

    def __init__(
        self,
        cutter: Cutter,
        context: Context,
        depth: int = 0,
        notes: Sequence[str] = (),
        has_seams: bool = False,
    ) -> None:
        """`depth` counts the chunks that the graph is inside of. A rewritten one has `notes`.

        If it is a chunk that `has_seams`, what it hands on must be computed only once.
        """
        self.has_seams = has_seams
        self.cutter, self.graph = cutter, cutter.axes.graph
        self.context, self.depth, self._notes = context, depth, notes
        self._by_level: dict[float, list[Fitter]] = {}
        self._rewritten: dict[Hashable, Fitter] = {}
        self._cuttings: dict[Cutting, CuttingFitter] = {}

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

    @functools.cached_property
    def judge(self) -> Judge:
        return Judge(self.whole_work, self.context.machine, self.depth > 0)

    def for_cutting(self, cutting: Cutting) -> CuttingFitter:
        if cutting not in self._cuttings:
            self._cuttings[cutting] = CuttingFitter(cutting, self)
        return self._cuttings[cutting]

    def for_chunk(self, graph: Graph, has_seams: bool) -> Level:
        chunks, key = self.context.chunks, (graph.fingerprint(), self.depth, has_seams)
        if key not in chunks:
            chunks[key] = Fitter(
                Cutter(graph, Seeds()), self.context, self.depth + 1, (), has_seams
            )
        return chunks[key]

    def for_body(self, body: Graph, seeds: Seeds) -> "Fitter":
        return Fitter(Cutter(body, seeds), self.context, self.depth)

    def uncut(self) -> Plan:
        return Plan(self.for_cutting(self.cutter.uncut()).planner.bare, {})

    # Without a limit

    def default(self) -> Plan:
        """The plan along the named axes alone, in chunks of the size that the user gave.

        Its loops are rewritten if they would hold something wide whole, and that helps.
        """
        plan = self._default_as_it_is()
        if self._notes or not holds_something_wide(plan):
            return plan
        for _, small in self.cutter.axes.levels():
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
            own = self.for_cutting(cutting)
            plans.append(own.with_default_bodies(own.planner.footprint(own.planner.default())))
        rolled, unrolled = plans[0], plans[-1]
        return unrolled if unrolled.nbytes < _GAIN_FROM_UNROLLING * rolled.nbytes else rolled

    def as_if_named(self, rows: Rows, places: Mapping[Value, int]) -> "Fitter":
        """The one for a call in which `in_axes` names these axes of the arguments."""
        seeds = Seeds([(x, Cut(axis, rows)) for x, axis in places.items()], [rows])
        return Fitter(Cutter(self.graph, seeds, self.cutter.axes.spread), self.context)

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
        judge = self.judge
        best = self._fit_with_rewrites(room, _AT_FIRST, None)
        if any(node.bodies for node in self.graph.nodes):
            if best is None or best.work.total > _WORK_OF_A_CHECKPOINT * self.whole_work.total:
                best = self._fit_with_rewrites(room, _AT_FIRST._replace(wide_steps=True), best)
            best = best or self._fit_with_rewrites(room, _AT_LAST, None)
        if best is None or not judge.is_near_the_least(best):
            plan = self._fit_chain(room, best)
            best = judge.better(best, plan) if plan else best
        return best

    def _fit_with_rewrites(self, room: float, allowed: _Allowed, best: Plan | None) -> Plan | None:
        judge = self.judge
        if plan := self._fit_cuttings(room, allowed, best):
            best = judge.better(best, plan)
        for variant in () if self.has_seams else self._variants(room):
            if best and (self._is_good(best) or judge.is_beyond(best, variant.whole_work)):
                continue
            if plan := variant.whole(room) or variant._fit_cuttings(room, allowed, best):
                best = judge.better(best, variant.with_notes(plan))
        return best

    def _fit_cuttings(self, room: float, allowed: _Allowed, rival: Plan | None) -> Plan | None:
        best, floor, passes = None, math.inf, 0
        outlines: set[Hashable] = set()
        for small in self.levels(room, _NEGLIGIBLE * room):
            for cutting in self.cutter.alternatives(small, allowed.unrolled_steps):
                if cutting.largest_held > room or cutting.outline in outlines:
                    continue
                self.context.effort_left -= len(cutting.axes.graph.nodes)
                if self.context.effort_left < 0:
                    return best
                bare = self.for_cutting(cutting).planner.bare
                # With no fewer passes, and less room to store for them, it will not save work.
                if bare.floor > 2 * floor + room / 16 and len(bare.schedule.passes) >= passes > 1:
                    continue
                if not allowed.wide_steps and self.for_cutting(cutting).has_wide_steps(room):
                    continue
                if plan := self._fit_stretches(cutting, room, best or rival):
                    outlines.add(cutting.outline)
                    best = self.judge.better(best, plan)
                    if best is plan:
                        floor, passes = bare.floor, 0 if plan.recuts else len(bare.schedule.passes)
                    if self._is_good(best):
                        return best
            # To cut smaller values helps only if they take the room of something stored.
            if floor < room / 4:
                break
        return best

    def _fit_stretches(self, cutting: Cutting, room: float, rival: Plan | None) -> Plan | None:
        """Where overlaps grow wide, whole values may be stored to end their growth."""
        best = self.for_cutting(cutting).fit(room, rival)
        is_beaten = rival and not best
        if self.depth or is_beaten or not self.for_cutting(cutting).overlaps_much(best, room):
            return best
        for other in cutting.stretched:
            if plan := self.for_cutting(other).fit(room, best or rival):
                best = self.judge.better(best, plan)
        return best

    def _is_good(self, plan: Plan) -> bool:
        return self.judge.is_good(plan, is_named=bool(self.cutter.axes.first.cuts))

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
            self._rewritten[key] = Fitter(cutter, self.context, self.depth, new.notes)
        return self._rewritten[key]

    def with_notes(self, plan: Plan) -> Plan:
        return dataclasses.replace(plan, notes=self._notes)

    def whole(self, room: float) -> Plan | None:
        """The plan that cuts nothing, if that fits and the user has not asked for chunks."""
        is_enough = self.whole_bytes <= room and not self.has_chunk_size
        return self.uncut() if is_enough else None

    def _fit_chain(self, room: float, rival: Plan | None) -> Plan | None:
        if (
            self.has_chunk_size
            or self.has_seams
            or self.context.chunking.recompute is False
            or self._chain.floor > room
        ):
            return None
        most = (
            self.judge.with_luck(rival.work.total) if rival else MOST_WORK * self.whole_work.total
        )
        left, added = room - self._chain.floor, most - self.whole_work.total
        while self.context.effort_left >= 0 and (new := self._chain.rewritten(left, added)):
            self.context.effort_left -= len(new.graph.nodes)
            variant = self._for_rewritten(new._replace(notes=[*self._notes, *new.notes]))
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
