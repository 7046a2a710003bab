"""Follows an axis through a graph, and finds the options that it gives to each equation.

The result is the least fixed point of these rules, starting from the cuts of a few *seeds*:

1. If a value has a cut, and an equation that produces or reads it has a way along that axis, then
   the equation has that way as an option.
2. If an equation has an option, then its operands and outputs have the cuts that the option needs.
3. A value that enters or leaves control flow has the same cuts inside as outside.
4. If an equation reads rows that the user named and has no way along them, as a sort has not, its
   outputs get cuts that are guessed from their shapes. With a `chunk_size` alone, nothing else
   would cut what follows.

It is computed with a worklist of `(value, cut)`. Invariant: all that the rules derive from the
pairs recorded so far is recorded too, or is in the worklist. Cuts are only ever added, and a shape
admits finitely many, so the worklist runs out.

A cut that is *loose*, as that of one third of the rows, is not followed: see `overlaps`.

Most values end with one cut. `a @ b.T` has two, and `choosing` picks between them. Every option is
a valid way to compute its equation, so a missed cut or a bad guess costs only memory or time.
"""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxcau.interpreters.cuts.program import Program
from jaxcau.interpreters.graph.nodes import Graph, Node, Value
from jaxcau.interpreters.graph.slots import links_of
from jaxcau.interpreters.ways.chunks import Cut, Rows, are_few, cut_near
from jaxcau.interpreters.ways.families import ways_of
from jaxcau.interpreters.ways.way import Along, Combined, Entry, Near, Way, other_axes
from jaxcau.jaxprs import traits
from jaxcau.primitives.chunked import Chunking, RowAxes
from jaxcau.primitives.reducing import Reduction
from jaxcau.primitives.shards import Shards

# An axis that an equation shrinks by more than this is no longer taken for the batch.
_MOST_SHRINKING = 16
_MAY_NOT_END = traits.KERNELS | {"while", "chunked", "random_gamma", "random_poisson"}


@dataclasses.dataclass(frozen=True, eq=False)
class Option:
    """A way of one equation, lined up with the rows: each axis that it names has become a `Cut`."""

    way: Way
    cut: Cut
    """Where the rows lie in the way's axis."""
    operands: Sequence[Cut | None]
    results: Sequence[Cut | Combined]
    """For each result of `way.apply`."""
    outputs: Sequence[Cut | Combined | None]
    """For each output of the equation. None for one that `way.apply` does not return, such as a
    result of `way.finish` or a final state."""
    rank: int = 0
    """The way's place in its rule's list."""
    bodies: Sequence[Program] = ()
    """For control flow that is cut through: what each body does to one chunk."""
    shared: Callable[..., Sequence[Array]] | None = None
    """For such control flow: computes the outputs that do not depend on the rows. It gets None in
    place of the operands that are cut."""


def apply_way(node: Node, way: Way, rows: Rows, outer: int, inner: int, rank: int = 0) -> Option:
    """The option in which the axis of `way` has `outer` blocks of about `rows * inner` entries."""
    outer, inner = int(outer), int(inner)
    extra = int(length_of(node, way)) // outer - rows.length * inner

    def place(entry: Entry, value: Value | None = None) -> Any:
        if isinstance(entry, Reduction):
            return Combined.by(entry)
        if entry is None or isinstance(entry, Combined):
            return entry
        if isinstance(entry, Near) and value:
            cut = cut_near(entry, value, rows, inner)
            is_short = cut.is_loose and are_few(cut.entries, rows.length * cut.inner)
            return Cut.all_in(rows) if is_short else cut
        along = _along(entry)
        return Cut(along.axis, rows, along.outer * outer, inner * along.inner, extra * along.inner)

    results = list(map(place, way.results))
    outputs = [None] * len(node.outputs) if way.finish else _for_outputs(node, results)
    axis = results[0].axis if results and isinstance(results[0], Cut) else -1
    cut = Cut(axis, rows, outer, inner, extra)
    return Option(way, cut, list(map(place, way.operands, node.inputs)), results, outputs, rank)


def length_of(node: Node, way: Way) -> int:
    """That of the way's own axis."""
    entries = [*way.operands, *([] if way.finish else _for_outputs(node, way.results))]
    for entry, value in zip(entries, [*node.inputs, *node.outputs], strict=False):
        if not (entry is None or isinstance(entry, Near | Combined | Reduction)):
            along = _along(entry)
            return value.shape[along.axis] // max(along.outer * along.inner, 1)
    return 0


def _blocks_for(way: Way, entry: Entry, cut: Cut) -> tuple[int, int] | None:
    """The `outer` and `inner` of the way's axis if the array that `entry` describes has `cut`."""
    if entry is None or isinstance(entry, Combined | Reduction):
        return None
    if way.needs_plain_rows and cut.extra:
        return None
    if isinstance(entry, Near):
        along, stride = Along(entry.axis, 1, abs(entry.stride.numerator)), entry.stride
    else:
        along, stride = _along(entry), 1
    if cut.is_all or along.axis != cut.axis or cut.outer % along.outer or cut.inner % along.inner:
        return None
    return cut.outer // along.outer, cut.inner // along.inner * stride.denominator


def _option_for(
    node: Node, way: Way, rank: int, rows: Rows, outer: int, inner: int
) -> Option | None:
    """As `apply_way`, but None if the way or an array does not allow it."""
    if any(outer > 1 or inner % near.stride.denominator for near in filter(None, way.nears)):
        return None
    # A carry needs contiguous pieces that run in order, but devices run theirs side by side.
    is_on_mesh = bool(rows.shards.names)
    if (way.carry and outer > 1) or (is_on_mesh and (way.carry or way.needs_one_device)):
        return None
    option = apply_way(node, way, rows, outer, inner, rank)
    if way.needs_plain_rows and not (rows.is_named and (outer, inner) == (1, 1)):
        return None
    can_hold = all(_can_hold(*pair) for pair in _all_cuts(node, option))
    return option if can_hold and option.cut.entries > 0 else None


def option_giving(node: Node, position: int, cut: Cut) -> Option | None:
    """An option, loose or not, under which the output at `position` has `cut`."""
    for rank, way in enumerate(ways_of(node)):
        entry = None if way.finish else _for_outputs(node, way.results)[position]
        blocks = _blocks_for(way, entry, cut)
        option = blocks and _option_for(node, way, rank, cut.rows, *blocks)
        # A slice can be cut as blocks of one row each, but a chunk would then need all the blocks.
        if option and not any(
            own and own.is_loose and own.outer > cut.outer for own in option.operands
        ):
            return option
    return None


def _all_cuts(node: Node, option: Option) -> list[tuple[Value, Cut]]:
    slots = zip([*node.inputs, *node.outputs], [*option.operands, *option.outputs], strict=True)
    return [(value, cut) for value, cut in slots if isinstance(cut, Cut)]


def cuts_under(node: Node, option: Option) -> list[tuple[Value, Cut]]:
    """The operands and outputs that `option` divides among the chunks."""
    return [pair for pair in _all_cuts(node, option) if not (pair[1].extra and pair[1].is_loose)]


def _for_outputs(node: Node, results: Sequence[Any]) -> list[Any]:
    """Aligns `results` with the outputs, of which the leading ones may be the final state."""
    return [None] * (len(node.outputs) - len(results)) + list(results)


def _along(entry: Any) -> Along:
    return Along(*map(int, entry)) if isinstance(entry, Along) else Along(int(entry))


def takes_any_rows(node: Node) -> bool:
    """Whether it can be given rows twice, or rows of arbitrary numbers, with no harm."""
    inner = (own for body in node.bodies for own in body.all_nodes())
    return not any(
        own.may_differ or own.sample or own.opened or own.name in _MAY_NOT_END
        for own in (node, *inner)
    )


class Seeds(NamedTuple):
    """Where the propagation starts."""

    cuts: Sequence[tuple[Value, Cut]] = ()
    named: Sequence[Rows] = ()
    """The rows that the user named. Only these are followed by guesses."""

    def moved(self, values: Mapping[Value, Value]) -> "Seeds":
        """The same in a rewritten graph, which has these `values` in place of the old ones."""
        return self._replace(cuts=[(values[x], cut) for x, cut in self.cuts if x in values])


def named_seeds(graph: Graph, in_axes: RowAxes, out_axes: RowAxes, chunking: Chunking) -> Seeds:
    """The rows of the inputs, and of the leading outputs. Those of one length are one axis."""
    pairs = [*zip(graph.inputs, in_axes, strict=True), *zip(graph.outputs, out_axes, strict=False)]
    places = [(value, axis) for value, axis in pairs if axis is not None]
    named: dict[int, Rows] = {}
    for length in filter(None, [chunking.rows, *(value.shape[axis] for value, axis in places)]):
        shards = Shards() if length % chunking.shards.count else chunking.shards
        named.setdefault(length, Rows(length, chunking.chunk_size, shards, is_named=True))
    cuts = [(x, Cut(axis, named[x.shape[axis]])) for x, axis in places if x.shape[axis]]
    return Seeds(cuts, list(named.values()))


@dataclasses.dataclass(eq=False)
class Candidates:
    """The cuts of each value, and the options of each node, at every depth of a graph."""

    cuts: dict[Value, list[Cut]] = dataclasses.field(default_factory=dict)
    options: dict[Node, list[Option]] = dataclasses.field(default_factory=dict)
    control_flow: dict[Graph, dict[Node, None]] = dataclasses.field(default_factory=dict)
    """For the graph and each body in it: the nodes with bodies that have a cut around or inside."""
    named: dict[int, Rows] = dataclasses.field(default_factory=dict)
    """By their length: the rows that the user named, and those that were guessed from them."""

    def of(self, value: Value) -> Sequence[Cut]:
        """The cuts of `value`. There are none if the rows do not reach it."""
        return self.cuts.get(value, ())

    def has_rows(self, node: Node) -> bool:
        """Whether any value around or inside `node` has a cut."""
        return any(map(self.of, [*node.inputs, *node.outputs, *node.inner_values()]))

    def pairs_rows(self, operand: Value, result: Value) -> bool:
        """Whether `result` has the rows of `operand` along more axes, as in `v[:, None] - v`."""
        if len(self.of(result)) < 2:
            return False
        before, after = (
            collections.Counter(cut.rows.origin or cut.rows for cut in self.of(value))
            for value in (operand, result)
        )
        return any(count < after[rows] for rows, count in before.items())

    def seeds(self, values: Iterable[Value]) -> Seeds:
        """Seeds that give these `values` their cuts again."""
        cuts = [(value, cut) for value in values for cut in self.of(value)]
        return Seeds(cuts, list(self.named.values()))

    @classmethod
    def merged(cls, several: Iterable["Candidates"]) -> "Candidates":
        """The cuts and options along all of several axes."""
        merged = cls()
        for own in several:
            for value, cuts in own.cuts.items():
                merged.cuts.setdefault(value, []).extend(cuts)
            for node, options in own.options.items():
                merged.options.setdefault(node, []).extend(options)
        return merged


class Propagation:
    """A graph, indexed so that following one axis takes time only for the values that have it."""

    def __init__(self, graph: Graph) -> None:
        self._ways: dict[Node, list[Way]] = {}
        self._matches: dict[Hashable, Option | None] = {}
        self._readers: dict[Value, list[tuple[Node, int]]] = collections.defaultdict(list)
        self._links: dict[Value, list[tuple[Value, int]]] = collections.defaultdict(list)
        self._control_flow_at: dict[Value, list[tuple[Graph, Node]]] = collections.defaultdict(list)
        self._noise: list[Value] = []
        self._has_effects = any(node.may_differ for node in graph.all_nodes())
        self._index(graph)

    def _index(self, graph: Graph) -> None:
        for node in graph.nodes:
            for position, value in enumerate(node.inputs):
                self._readers[value].append((node, position))
            for a, b, extra in links_of(node):
                self._links[a].append((b, -extra))
                self._links[b].append((a, extra))
            if node.name in ("random_bits", "random_split", "iota"):
                self._noise.append(node.outputs[0])
            for value in (*node.inputs, *node.outputs, *node.inner_values()) if node.bodies else ():
                self._control_flow_at[value].append((graph, node))
            for body in node.bodies:
                self._index(body)

    def follow(self, seeds: Seeds) -> Candidates:
        self._matches.clear()
        found = Candidates(named={rows.length: rows for rows in seeds.named})
        for value, cut in seeds.cuts:
            self._spread(found, value, cut)
        # The noise that feeds a GAN's generator is as large as the batch, but no cut reaches it. If
        # the new cut runs into a value that is already cut, the equal length was a coincidence.
        for rows in (rows for rows in seeds.named if rows.is_named):
            for value in self._noise:
                blocks = rows.together.count
                if blocks * rows.length in value.shape and value not in found.cuts:
                    cut = Cut(value.shape.index(blocks * rows.length), rows, blocks)
                    self._spread(found, value, cut, only_if_disjoint=True)
        return found

    def _spread(
        self, found: Candidates, first: Value, cut: Cut, only_if_disjoint: bool = False
    ) -> None:
        """Gives `first` this cut, runs the worklist until it is empty, and adds all to `found`.

        With `only_if_disjoint`, nothing is recorded if it reaches a value that had a cut before.
        """
        cuts: dict[Value, list[Cut]] = collections.defaultdict(list)
        options: dict[Node, dict[tuple[int, Cut], Option]] = collections.defaultdict(dict)
        queue = collections.deque([(first, cut)])
        while queue:
            value, cut = queue.popleft()
            if only_if_disjoint and value in found.cuts:
                return
            if cut in cuts.get(value, ()) or cut in found.of(value):
                continue
            if not _can_hold(value, cut) or cut.is_loose:
                continue
            cuts[value].append(cut)
            queue += [(b, cut._replace(axis=cut.axis + shift)) for b, shift in self._links[value]]
            for node, option in self._options_at(value, cut, queue, found.named):
                if (option.rank, option.cut) not in options[node]:
                    options[node][option.rank, option.cut] = option
                    queue += cuts_under(node, option)
        for value, new_cuts in cuts.items():
            found.cuts.setdefault(value, []).extend(new_cuts)
            for graph, node in self._control_flow_at.get(value, ()):
                found.control_flow.setdefault(graph, {})[node] = None
        for node, new in options.items():
            new |= {(old.rank, old.cut): old for old in found.options.get(node, ())}
            found.options[node] = sorted(new.values(), key=lambda option: option.rank)

    def _options_at(
        self,
        value: Value,
        cut: Cut,
        queue: collections.deque[tuple[Value, Cut]],
        named: dict[int, Rows],
    ) -> Iterator[tuple[Node, Option]]:
        """Yields the options of rule 1, and adds the guesses of rule 4 to `queue`."""
        if node := value.producer:
            position = node.outputs.index(value)
            for rank, way in enumerate(self._ways_of(node)):
                entry = None if way.finish else _for_outputs(node, way.results)[position]
                if option := self._match(node, way, rank, entry, cut):
                    yield node, option
        for node, position in self._readers[value]:
            ways = list(enumerate(self._ways_of(node)))
            found = [
                self._match(node, way, rank, way.operands[position], cut) for rank, way in ways
            ]
            yield from ((node, option) for option in found if option)
            if named and not any(found) and not node.bodies:
                queue += self._guess_cuts(node, position, cut, named)

    def _ways_of(self, node: Node) -> list[Way]:
        if node not in self._ways:
            self._ways[node] = list(ways_of(node))
        return self._ways[node]

    def _match(self, node: Node, way: Way, rank: int, entry: Entry, cut: Cut) -> Option | None:
        if not (blocks := _blocks_for(way, entry, cut)):
            return None
        # Each operand and result of a node leads to the same option, and a scan has hundreds.
        if (key := (node, rank, cut.rows, blocks)) not in self._matches:
            self._matches[key] = self._if_usable(
                node, _option_for(node, way, rank, cut.rows, *blocks)
            )
        return self._matches[key]

    def _if_usable(self, node: Node, option: Option | None) -> Option | None:
        if option and option.way.nears and _is_too_coarse(option):
            return None
        if not (option and option.cut.extra):
            return option
        # On a mesh, the last chunk of such an axis runs twice, once with rows that do not exist.
        is_unsafe = option.cut.rows.shards.names and (self._has_effects or not takes_any_rows(node))
        return None if option.cut.is_loose or is_unsafe else option

    def _guess_cuts(
        self, node: Node, position: int, cut: Cut, named: dict[int, Rows]
    ) -> list[tuple[Value, Cut]]:
        """Guesses at where the batch goes through an equation that cannot be cut along it."""
        operand = node.inputs[position]
        length = operand.shape[cut.axis]

        def regrouped(value: Value, along: Along) -> tuple[Value, Cut]:
            entries = value.shape[along.axis] // along.outer
            count = entries // along.inner
            rows = named.setdefault(count, cut.rows.regrouped(count))
            return value, Cut(along.axis, rows, along.outer, along.inner, entries % along.inner)

        # `x.reshape(-1, 4, D)` cannot be cut between any two rows, but it can between groups of 4.
        # That is worth it if there are at least sqrt(rows) groups.
        entries = [way.operands[position] for way in self._ways_of(node)]
        factors = [
            Along(e.axis, 1, e.stride.numerator) if isinstance(e, Near) else _along(e)
            for e in entries
            if e is not None and not (isinstance(e, Near) and e.stride.numerator < 2)
        ]
        factors = [along for along in factors if along.axis == cut.axis]
        best = min(factors, key=lambda along: along.outer * along.inner, default=None)
        if (
            best
            and (cut.rows.origin or cut.rows).length
            <= (length // (best.outer * best.inner)) ** 2
            < length**2
        ):
            return [regrouped(operand, best)]
        if any(isinstance(e, Near) and e.axis == cut.axis and e.stride > 1 for e in entries):
            return []  # Strides have left few enough rows to hold.

        # Otherwise, look in each output for an axis of the same length, or else a similar axis.
        guesses = []
        for value in node.outputs:
            axes = [axis for axis, size in enumerate(value.shape) if size == length]
            if node.name == "gather":
                axes = other_axes(value.ndim, node.params["dimension_numbers"].offset_dims)
                axes.sort(key=lambda axis: -value.shape[axis])
            elif value.ndim == operand.ndim and (position == 0 or node.name == "concatenate"):
                axes = [cut.axis] if cut.axis in axes or not axes else axes
            if axes and value.shape[axes[0]] == length:
                guesses.append((value, cut._replace(axis=axes[0])))
            elif axes and value.shape[axes[0]] * _MOST_SHRINKING >= length:
                guesses.append(regrouped(value, Along(axes[0])))
        return guesses


def _is_too_coarse(option: Option) -> bool:
    """Whether a stride makes each row more entries of an operand than there are rows."""
    most = max(option.cut.rows.length, option.cut.inner)
    pairs = zip(option.way.nears, option.operands, strict=True)
    return any(near and cut and cut.inner > most for near, cut in pairs)


def _can_hold(value: Value, cut: Cut) -> bool:
    """Whether `value` is an ordinary array, with an axis that fits `cut`."""
    aval = value.aval
    if not isinstance(aval, jax.core.ShapedArray) or aval.dtype == jax.dtypes.float0:
        return False
    if not 0 <= cut.axis < value.ndim:
        return False
    return cut.rows.length > 1 and (cut.is_all or value.shape[cut.axis] == cut.outer * cut.entries)
