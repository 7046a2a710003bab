"""Recomputes along an unrolled chain, where there is no axis to cut.

Memory peaks where a gradient turns round. The nodes before that are divided into *links*. A link
takes a *state* from those before it, and leaves *residuals* for the nodes after the peak, which
read them from the last link to the first. To serve the links from `s` to `t` in the room `m`, one
can keep the residuals of the first, or go on to some link `k`, keep its state, and come back:

    work(s, t, m) = min(  link s + work(s + 1, t, m - residuals of s),
                          links s to k - 1 + work(k, t, m - state of k) + work(s, k - 1, m)  )

That is Griewank's recurrence for links of unequal size. It gives checkpoints in as many levels as
the room needs. The result is exact whatever the graph: only its memory rests on this picture.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcau.interpreters.graph.costs import work_of
from jaxcau.interpreters.graph.flattening import graph_in_place_of
from jaxcau.interpreters.graph.memory import profile_of
from jaxcau.interpreters.graph.nodes import Graph, Node, Value
from jaxcau.interpreters.loops.copying import Rewritten, Ties, can_repeat
from jaxcau.jaxprs.shardings import spec_of, varying_axes
from jaxcau.jaxprs.tracing import types_of

_MOST_LINKS, _FEWEST_LINKS = 64, 3
# The room is counted in about this many units.
_UNITS = 256


class _Link(NamedTuple):
    nodes: list[Node]
    state: float
    residuals: float
    work: float


class _Step(NamedTuple):
    """Runs the links from `first` up to `end`, or if those are equal, what reads that link."""

    first: int
    end: int


class Chain:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._profile = graph, profile_of(graph)
        self._turn = int(np.argmax(self._profile.alive)) if graph.nodes else 0
        self._tables: dict[float, tuple[np.ndarray, np.ndarray]] = {}
        self._rewritten: dict[tuple[_Step, ...], Rewritten] = {}

    @functools.cached_property
    def floor(self) -> float:
        """The bytes that some single node needs, or infinity if there is no chain to speak of."""
        sizes = {buffer.key: buffer.size for buffer in self._profile.buffers}
        touched = ({*node.inputs, *node.outputs} for node in self._graph.nodes)
        most = max((sum(sizes.get(value, 0) for value in own) for own in touched), default=0)
        return most if len(self._links) >= _FEWEST_LINKS else math.inf

    @functools.cached_property
    def _links(self) -> list[_Link]:
        """They begin where the state is least, and so that each has a share of the residuals."""
        nodes, turn = self._graph.nodes[: self._turn], self._turn
        last_read = {x: number for number, node in enumerate(nodes) for x in node.inputs}
        change, left = np.zeros(turn + 1), np.zeros(turn + 1)
        for number, node in enumerate(nodes):
            for value in (value for value in node.outputs if value in last_read):
                change[[number + 1, last_read[value] + 1]] += value.nbytes, -value.nbytes
        for buffer in self._profile.buffers:
            left[min(buffer.first + 1, turn)] += buffer.size * (buffer.first < turn < buffer.last)
        states, before = np.cumsum(change), np.cumsum(left)
        starts, gap = [0, turn], max(before[-1] / _MOST_LINKS, 1)
        for start in np.argsort(states, kind="stable").tolist():
            place = bisect.bisect(starts, start)
            if place < len(starts) and all(
                abs(before[n] - before[start]) >= gap for n in starts[place - 1 : place + 1]
            ):
                starts.insert(place, start)
        return [
            _Link(
                nodes[a:b],
                states[a],
                before[b] - before[a],
                1 + sum(work_of(node).total for node in nodes[a:b]),
            )
            for a, b in itertools.pairwise(starts)
        ]

    def rewritten(self, room: float, most_added: float) -> Rewritten | None:
        """With the least work for which the states and the residuals take at most `room`.

        None if that adds more work than `most_added`.
        """
        unit = 2.0 ** math.ceil(math.log2(max(room, 1) / _UNITS))
        if unit not in self._tables:
            self._tables[unit] = self._solve(unit)
        units, last = int(room / unit), len(self._links) - 1
        most = most_added + sum(link.work for link in self._links)
        if room < 0 or self._tables[unit][0][0, last, units] > most:
            return None
        steps = tuple(self._steps(unit, 0, last, units))
        if steps not in self._rewritten:
            runs = sum(len(link.nodes) for step in steps for link in self._links[slice(*step)])
            note = f"runs {runs - self._turn} of its {len(self._graph.nodes)} operations again"
            graph = graph_in_place_of(self._graph, functools.partial(self._run, steps))
            self._rewritten[steps] = Rewritten(graph, [note])
        return self._rewritten[steps]

    def _solve(self, unit: float) -> tuple[np.ndarray, np.ndarray]:
        """`work[s, t, m]`, and the `k` that gives it, which is `s` to keep the residuals."""
        links, count = self._links, len(self._links)
        work = np.zeros((count + 1, count, _UNITS + 1))
        choice = np.zeros(work.shape, int)
        done = [0, *itertools.accumulate(link.work for link in links)]

        def beside(size: float, costs: np.ndarray) -> np.ndarray:
            """The `costs` for each room, with `size` bytes of it taken."""
            taken = min(math.ceil(size / unit), len(costs))
            return np.concatenate([np.full(taken, np.inf), costs[: len(costs) - taken]])

        for t in range(count):
            later = np.zeros((count, _UNITS + 1))
            for s in reversed(range(t + 1)):
                keeping = links[s].work + beside(links[s].residuals, work[s + 1, t])
                options = np.vstack([keeping, later[s + 1 : t + 1] - done[s] + work[s, s:t]])
                work[s, t], choice[s, t] = options.min(0), s + options.argmin(0)
                later[s] = done[s] + beside(links[s].state, work[s, t])
        return work, choice

    def _steps(self, unit: float, s: int, t: int, units: int) -> Iterator[_Step]:
        if s > t:
            return
        k = int(self._tables[unit][1][s, t, units])
        if k == s:
            yield _Step(s, s + 1)
            yield from self._steps(
                unit, s + 1, t, units - math.ceil(self._links[s].residuals / unit)
            )
            yield _Step(s, s)
        else:
            yield _Step(s, k)
            yield from self._steps(unit, k, t, units - math.ceil(self._links[k].state / unit))
            yield from self._steps(unit, s, k - 1, units)

    @functools.cached_property
    def _single(self) -> set[Node]:
        """The nodes that run only once. Their outputs are kept."""
        forks = {value for tie in Ties(self._graph).all for value in tie.fork}
        return {node for node in self._graph.nodes[: self._turn] if not can_repeat(node, forks)}

    def _run(self, steps: tuple[_Step, ...], *arguments: Array) -> list[Array]:
        """Each node reads the latest copy of its operands. Copies that none reads are dead code."""
        graph = self._graph
        arrays = dict(zip(graph.inputs, arguments, strict=True))
        link_of = {
            x: n for n, link in enumerate(self._links) for node in link.nodes for x in node.outputs
        }
        first_copies: dict[Value, Array] = {}
        position, awaited, reached, has_turned = self._turn, self._turn, 0, False

        def evaluate(nodes: list[Node], after: list[Value] | None = None) -> None:
            made = dict.fromkeys(value for node in nodes for value in node.outputs)
            read = dict.fromkeys(
                x for node in nodes for x in node.inputs if x in arrays and x not in made
            )
            given = {value: arrays[value] for value in read}
            if after is not None:  # Or XLA would merge the copies, or compute the second too early.
                hidden = [x for x in dict.fromkeys([*read, *after]) if x.nbytes]
                passed = lax.optimization_barrier([arrays[x] for x in hidden])
                given |= zip(hidden, passed, strict=True)
                for value in (
                    x for x in read if x.nbytes and (x.producer or x.nbytes >= self._links[1].state)
                ):
                    given[value] = _not_before(given[value], [given[x] for x in after])
                arrays.update((value, given[value]) for value in after)
            arrays.update(
                zip(made, Graph(list(given), nodes, list(made)).run(*given.values()), strict=True)
            )

        for first, end in steps:
            nodes = [node for link in self._links[first:end] for node in link.nodes]
            if first == end:
                late = itertools.takewhile(
                    functools.partial(self._reads_from, link_of, first), graph.nodes[position:]
                )
                evaluate(nodes := list(late))
                position, has_turned = position + len(nodes), True
            elif first >= reached:
                evaluate(nodes)
                first_copies |= {x: arrays[x] for node in nodes for x in node.outputs}
                reached = end
            else:
                evaluate(
                    [node for node in nodes if node not in self._single],
                    self._latest(awaited, position) if has_turned else None,
                )
                awaited, has_turned = position, False
        return [first_copies.get(x, arrays.get(x, x.constant)) for x in graph.outputs]

    def _reads_from(self, link_of: dict[Value, int], first: int, node: Node) -> bool:
        """Whether the large residuals that `node` reads are all of link `first` or a later one."""
        least = max(link.residuals for link in self._links) / _UNITS
        return all(link_of.get(x, first) >= first for x in node.inputs if x.nbytes > least)

    def _latest(self, since: int, position: int) -> list[Value]:
        """The largest value that is handed on at this `position`, and the results just before it.

        Nothing else waits for a weight's gradient, so XLA would put it off and hold its operands.
        """
        alive = (b for b in self._profile.buffers if self._turn <= b.first < position <= b.last)
        latest = max(alive, key=lambda buffer: (buffer.size, buffer.first), default=None)
        largest = [latest.key] if latest and isinstance(latest.key, Value) else []
        made = {x for node in self._graph.nodes[since:position] for x in node.outputs}
        return largest + [x for x in self._graph.outputs if x in made and x.nbytes]


def _not_before(x: Array, earlier: list[Array]) -> Array:
    """`x`, made to depend on `earlier`. On a CPU, XLA may drop a barrier too early."""
    for other in earlier:
        are_floats = all(jnp.issubdtype(own.dtype, jnp.inexact) for own in (x, other))
        if (
            are_floats
            and jnp.ndim(x)
            and varying_axes(types_of([other])) <= varying_axes(types_of([x]))
        ):
            number = other.sum() if any(spec_of(jax.typeof(other))) else other[(0,) * other.ndim]
            x = jnp.where((number == number) | (number != number), x, 0)
    return x
