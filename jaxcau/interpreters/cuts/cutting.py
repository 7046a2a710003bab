"""The entry point: the ways in which a whole graph can be cut.

A `Cutting` has an option for each node that runs in chunks. It is made in two rounds. A *leading*
axis, if there is one, is taken wherever it reaches. Then each large value that is still whole gets
a region along whichever of its axes suits it. Without a memory limit there is only the first round,
along the axes that the user named.
"""

import dataclasses
import functools
from collections.abc import Hashable, Iterator

from jaxcau.interpreters.cuts.axes import Axes
from jaxcau.interpreters.cuts.building import build_program
from jaxcau.interpreters.cuts.options.choosing import Choices, choose, choose_more
from jaxcau.interpreters.cuts.options.propagation import Candidates, Seeds
from jaxcau.interpreters.cuts.options.spreading import Spread
from jaxcau.interpreters.cuts.program import Program
from jaxcau.interpreters.graph.flattening import inline
from jaxcau.interpreters.graph.nodes import Graph, Node, Value
from jaxcau.interpreters.ways.chunks import Cut, Rows

# An axis is tried as the leading one if it is among the few that cut the most.
_MOST_LEADING_AXES = 3
_LEAST_SHARE_OF_A_LEADING_AXIS = 0.4
# Two or three gain little: a gradient computes its forward part again, with overlaps of its own.
_STRETCHES = 16, 8


@dataclasses.dataclass(eq=False)
class Cutting:
    axes: Axes
    leading: Candidates
    candidates: Candidates
    """Those of all the axes that it takes."""
    chosen: Choices
    small: float
    """The bytes up to which a value may be held whole."""
    is_on_device: bool
    stretches: int = 1
    """Into how many parts its depth is divided, to keep overlaps narrow. See `overlaps`."""

    @functools.cached_property
    def program(self) -> Program:
        graph, named = self.axes.graph, self.leading
        return build_program(
            graph,
            self.candidates,
            self.chosen,
            named,
            self.is_on_device,
            self.small,
            self.stretches,
        )

    @functools.cached_property
    def stretched(self) -> list["Cutting"]:
        """The same in many stretches, and in fewer."""
        return [dataclasses.replace(self, stretches=count) for count in _STRETCHES]

    @functools.cached_property
    def _in_need(self) -> list[Node]:
        nodes = self.axes.in_need(self.small)
        return [node for node in self.axes.graph.nodes if node in nodes]

    @functools.cached_property
    def largest_held(self) -> int:
        """The bytes of the largest temporary value that is plainly not cut. It is quick to find."""
        results, sizes = set(self.axes.graph.outputs), [0]
        for node in self._in_need:
            cuts = self.chosen[node].outputs if node in self.chosen else [None] * len(node.outputs)
            pairs = zip(node.outputs, cuts, strict=True)
            sizes += (x.nbytes for x, cut in pairs if not (isinstance(cut, Cut) or x in results))
        return max(sizes)

    @functools.cached_property
    def outline(self) -> Hashable:
        """Equal for two cuttings of one level that cut its large values alike."""
        options = (self.chosen.get(node) for node in self._in_need)
        return self.axes, self.small, tuple(o and (o.rank, o.cut) for o in options)


class Cutter:
    """Makes the cuttings of one graph, and remembers them."""

    def __init__(
        self,
        graph: Graph,
        seeds: Seeds,
        spread: Spread | None = None,
        *,
        is_on_device: bool = True,
        may_rewrite: bool = True,
    ) -> None:
        """`seeds` give the axis to try first.

        `is_on_device` is false if the arguments stay on the host. `may_rewrite` allows control flow
        to be split or unrolled, and inner chunked calls to be opened.
        """
        self.axes = Axes(graph, seeds, spread or Spread())
        self._is_on_device, self._may_rewrite = is_on_device, may_rewrite
        self._rewritten: dict[tuple[Candidates, bool], tuple[Axes, Candidates]] = {}
        self._made: dict[tuple[Candidates | None, float | None, bool, bool], Cutting] = {}
        self._by_choices: dict[Hashable, Cutting] = {}

    @property
    def is_bound(self) -> bool:
        """Whether the first axis must lead: the user gave its chunk size, or it is on a mesh."""
        cuts = (cut for cuts in self.axes.first.cuts.values() for cut in cuts)
        return any(cut.rows.chunk_size or cut.rows.shards.names or cut.is_by_device for cut in cuts)

    def devices_of_the_weights(self) -> int:
        """How many share the weights, and so most of what the model of memory counts whole."""
        axes = self.axes
        if not axes.spread.of_weights(axes.graph, Candidates()):
            return 1
        leading = axes.first if axes.first.cuts else next(iter(axes.above(0)), Candidates())
        is_apart = any(rows.shards.names for rows in _rows_of(leading))
        counts = (own.count for own in axes.spread.of_weights(axes.graph, leading))
        return 1 if is_apart else max(counts, default=1)

    def along_first(self, small: float | None = None, unrolls: bool = True) -> Cutting:
        """Along the first axis. With `small`, other axes cut what is larger and still whole."""
        return self.along(self.axes.first, small, unrolls)

    def uncut(self) -> Cutting:
        """Nothing is cut, though the bodies of control flow still may be."""
        return self.along(None, None)

    def alternatives(self, small: float, most_unrolled: float) -> Iterator[Cutting]:
        """Cuttings that leave no value of more than `small` bytes whole, if they can help it.

        Scans are unrolled in some, if none has more than `most_unrolled` steps.
        """

        def led_by(found: Candidates) -> Iterator[Cutting]:
            yield self.along(found, small)
            if 0 < self.unrolled_steps(found) <= most_unrolled:
                yield self.along(found, small, unrolls=True)

        if self.axes.first.cuts:
            yield from led_by(self.axes.first)
            if self.is_bound:
                return
        leading = self.leading_axes(small)
        yield from (cutting for found in leading[:1] for cutting in led_by(found))
        yield self.along(None, small)
        if any(node.bodies for node in self.axes.in_need(small)):
            yield self.uncut()
            yield self.along(None, small, keeps_loops=True)
        yield from (cutting for found in leading[1:] for cutting in led_by(found))

    def unrolled_steps(self, found: Candidates) -> int:
        """The length of the longest scan that is in the way of an axis and could be unrolled."""
        axes, leading = self._cleared_for(found, unrolls=False)
        scans = (node for node, new in axes.rewrites[leading].items() if new is None)
        return max((node.params["length"] for node in scans), default=0)

    def leading_axes(self, small: float) -> list[Candidates]:
        best = self.axes.above(small)[:_MOST_LEADING_AXES]
        sizes = [self.axes.bytes_cut(found, small) for found in best]
        pairs = zip(best, sizes, strict=True)
        return [found for found, size in pairs if size >= _LEAST_SHARE_OF_A_LEADING_AXIS * sizes[0]]

    def along(
        self,
        found: Candidates | None,
        small: float | None,
        unrolls: bool = False,
        keeps_loops: bool = False,
    ) -> Cutting:
        """With the leading axis `found`, and unless `small` is None, with others after it.

        If it `keeps_loops`, those others leave control flow whole, for its bodies to get plans.
        """
        unrolls = unrolls and found is not None and self.unrolled_steps(found) > 0
        if (found, small, unrolls, keeps_loops) not in self._made:
            axes, leading = (
                self._cleared_for(found, unrolls) if found else (self.axes, Candidates())
            )
            chosen, used = choose(axes.graph, leading, {}, small or 0), [leading]
            if small is not None and (wanted := axes.in_need(small) - chosen.keys()):
                others = [other for other in axes.above(small) if other is not leading]
                merged = Candidates.merged(others)
                if keeps_loops:
                    merged.options = {n: own for n, own in merged.options.items() if not n.bodies}
                chosen = choose_more(axes.graph, merged, chosen, wanted, small)
                taken = {option.cut.rows for option in chosen.values()}
                used += (own for own in others if not taken.isdisjoint(_rows_of(own)))
            candidates = Candidates.merged(used) if len(used) > 1 else leading
            cutting = Cutting(axes, leading, candidates, chosen, small or 0, self._is_on_device)
            # `small` matters only for a value that could be computed along two axes.
            repeatable = (x for x, cuts in candidates.cuts.items() if len(cuts) > 1)
            count = sum(x.nbytes > cutting.small for x in repeatable)
            key = axes, count, frozenset(chosen.values())
            self._made[found, small, unrolls, keeps_loops] = self._by_choices.setdefault(
                key, cutting
            )
        return self._made[found, small, unrolls, keeps_loops]

    def _cleared_for(self, found: Candidates, unrolls: bool) -> tuple[Axes, Candidates]:
        """The graph with no control flow in the way of an axis, and that axis in it."""
        if (found, unrolls) not in self._rewritten:
            axes, leading = self.axes, found
            seeds = axes.seeds if found is axes.first else found.seeds(found.cuts)
            while self._may_rewrite:
                rewrites = {n: new for n, new in axes.rewrites[leading].items() if new or unrolls}
                if not rewrites:
                    break
                moved: dict[Value, Value] = {}
                graph = inline(axes.graph, rewrites, moved)
                seeds = seeds.moved(moved)
                axes = Axes(graph, seeds, axes.spread)
                leading = axes.first
            self._rewritten[found, unrolls] = axes, leading
        return self._rewritten[found, unrolls]


def _rows_of(found: Candidates) -> set[Rows]:
    return {cut.rows for cuts in found.cuts.values() for cut in cuts}
