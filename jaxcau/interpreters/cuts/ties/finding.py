"""Finds the values that must not be computed twice, because something was selected from them.

The derivative of `m = max(v)` looks for `v == m`. If a later pass computes `v` again, XLA may fuse
and round it differently. Then nothing equals `m`, and the gradient vanishes. In the same way
`sqrt(m - v)` could turn into NaN.

A *fork* is a value that is read more than once. A *tie* is a fork, two paths from which meet again,
of which one has passed through a selection. What an equation does to a path is one of three things:

- It *maps* elements one by one, as `2 * v` and a reshape do.
- It *blends* them, as a sum or a product of matrices does. The result has a rounding of its own and
  is no element of `v`, so the path ends.
- It *selects*. That is all the rest: `max`, `v[i]`, `v > 0`, and whatever is not known.

A tie must be protected at any cost, unless it is shown to be *harmless*. It is so if all that
follows the meeting is continuous, up to a sum over the rows or to the normalisation of a softmax.
Of the harmless ones, those that an `exp` *amplifies* are still worth a protection that is free.

This takes one walk forward, through control flow too, with a `_Lineage` for each value.
`protections` decides what to do about each tie.
"""

import collections
import dataclasses
import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp

from jaxcau.interpreters.cuts.options.propagation import Candidates
from jaxcau.interpreters.graph.nodes import Graph, Node, Value
from jaxcau.interpreters.graph.slots import slots_of
from jaxcau.interpreters.ways.way import SUMMED
from jaxcau.jaxprs import compat, traits
from jaxcau.jaxprs.lists import bits_of
from jaxcau.jaxprs.traits import COMPARISONS, names
from jaxcau.primitives.reductions import LOG_SUM_EXP, MOMENTS, SUM

# Each element of the result is one of the operand's, and none is left out.
_ONE_TO_ONE = traits.VIEWS | names("convert_element_type device_put stage transpose")
_CHOICES = names("clamp max min select_n")
_MAPS = _ONE_TO_ONE | (traits.ELEMENTWISE - _CHOICES - COMPARISONS)
_SUMS = names("""conv_general_dilated cumsum dot_general fft psum psum_invariant
    ragged_dot_general reduce_sum reduce_window_sum scaled_dot scatter-add scatter-sub""")
_BLENDS = _SUMS | names("""cholesky cumlogsumexp cumprod eig eigh geqrf householder_product lu qr
    reduce_prod svd triangular_solve tridiagonal_solve""")
_MOVES = traits.REARRANGING - {"transpose"} | names(
    "dynamic_slice dynamic_update_slice gather scatter"
)
_EXTREMES = names("pmax pmin reduce_max reduce_min")
_ORDERINGS = _EXTREMES | names("approx_top_k argmax argmin sort top_k")
_EXACT = _ONE_TO_ONE | _MOVES | _CHOICES | COMPARISONS | _ORDERINGS | names("abs iota neg")
_ARITHMETIC = names("add mul")
_PRODUCTS = names("add_any mul select_n")  # What a gradient is made of.
_CONTINUOUS = _ONE_TO_ONE | _SUMS | _MOVES | _CHOICES | _EXTREMES
_CONTINUOUS |= names("abs add add_any cos erf exp logistic mul neg sin square sub tanh")

Read = tuple[Node, int]
"""A node, and the position of one of its operands."""

Source = tuple[Read | None, Value]
"""A value that another comes from, and the read that takes it, if there is one."""


@dataclasses.dataclass(frozen=True)
class Tie:
    fork: Sequence[Value]
    """One value, or the outputs of one equation that may have selected them from each other."""
    reads: Sequence[Read]
    """The steps of all the paths from the fork to where they meet, at any depth of the graph."""
    values: frozenset[Value]
    """The values on those paths."""
    is_open: bool
    """Whether the paths meet beyond the graph."""
    is_harmless: bool


class _Lineage(NamedTuple):
    """How a value depends on the forks. Each field is a set of them, as the bits of an integer."""

    follows: int = 0
    """Those from which a path reaches it."""
    selected: int = 0
    """Those from which a path with a selection does."""
    ranked: int = 0
    """Those from which a path through an `argmax`, a sort or the like does."""
    exponential: int = 0
    """Those for which it follows the exponential of something selected, as in a softmax."""
    normaliser: int = 0
    """Those for which it is computed from a sum of such exponentials."""
    at_risk: int = 0
    """Not forks but meetings: those whose error can reach it."""
    is_rounded: bool = False
    """Whether computing it again can give other bits."""

    def only(self, forks: int) -> "_Lineage":
        """This lineage, with the paths from all other forks ended."""
        return self._replace(
            follows=self.follows & forks,
            selected=self.selected & forks,
            ranked=self.ranked & forks,
            exponential=self.exponential & forks,
        )

    def after_selection(self, is_so: bool = True) -> "_Lineage":
        return self._replace(selected=self.follows) if is_so else self


def _union(lineages: Iterable[_Lineage]) -> _Lineage:
    columns = zip(_Lineage(), *lineages, strict=True)
    return _Lineage(*(functools.reduce(operator.or_, column) for column in columns))


def find_ties(
    graph: Graph, candidates: Candidates, unseen: Sequence[Value] = (), forks: Sequence[Value] = ()
) -> list[Tie]:
    """The ties of `graph`. The values in `unseen` go on to code that may do anything with them.

    Those in `forks` count as forks even if only one node reads them.
    """
    return list(_Walk(graph, candidates, unseen, forks).ties())


class _Meeting(NamedTuple):
    bit: int
    values: Sequence[Value]


class _Walk:
    def __init__(
        self, graph: Graph, candidates: Candidates, unseen: Sequence[Value], forks: Sequence[Value]
    ) -> None:
        self._candidates = candidates
        self._uses = collections.Counter([*graph.outputs, *unseen, *forks])
        for node in graph.all_nodes():
            self._uses.update([*node.inputs, *(x for body in node.bodies for x in body.outputs)])
        self._lineage: dict[Value, _Lineage] = collections.defaultdict(_Lineage)
        self._linked: dict[Value, list[Source]] = {}
        self._forks_before: dict[Node, int] = {}
        self._in_rows: set[Value] = set()
        """The values in the body of a scan over the rows."""
        self._forks: list[Sequence[Value]] = []
        self._bits: dict[Value | Node, int] = {}
        self._meetings: dict[tuple[int, Node | None], _Meeting] = {}
        """By fork and node. The node is None for a meeting beyond the graph."""
        self._meetings_of: dict[int, int] = collections.defaultdict(int)
        self._harmful = self._amplified = 0

        self._visit_all(graph)
        self._harmful |= self._meet(None, unseen, [self._lineage[x] for x in unseen])
        self._harmful |= _union(self._lineage[x] for x in unseen).at_risk
        # The caller may count on a difference being zero, or a ratio one. A product promises less.
        products = sum(
            m.bit for (_, at), m in self._meetings.items() if at and at.name in _PRODUCTS
        )
        self._harmful |= _union(self._lineage[x] for x in graph.outputs).at_risk & ~products
        # The caller may compare a result with another that was selected from it.
        selected = _union(self._lineage[x] for x in graph.outputs).selected
        for value in graph.outputs:
            if value in self._bits and selected >> self._bits[value] & 1:
                self._harmful |= self._record(self._bits[value], None, graph.outputs)

    # Forward: the lineage of each value

    def _visit_all(self, graph: Graph) -> None:
        for node in graph.nodes:
            if node.bodies:
                self._visit_control_flow(node)
            else:
                self._visit(node)

    def _visit(self, node: Node) -> None:
        operands = [self._operand(node, value) for value in node.inputs]
        new, name = _union(operands), node.name
        if not _is_continuous(node, operands):
            self._harmful |= new.at_risk
        new = new._replace(is_rounded=new.is_rounded or not is_exact(node))
        if _blends(node):
            for value in node.outputs:
                self._set(value, self._blended(node, value, new))
            return

        # The operands of a softmax's last step no longer have to agree.
        is_scaled = name in ("mul", "div")
        is_shifted = name in ("add", "sub")
        done = new.normaliser & (new.exponential * is_scaled | new.follows * is_shifted)
        met = self._meet(node, node.inputs, operands)
        met = self._without(_Lineage(at_risk=met), done).at_risk
        if not _is_continuous(node, operands):
            self._harmful |= met
        new = self._without(new, done)
        new = new._replace(at_risk=(new.at_risk | met) & ~self._harmful)
        if name == "exp":
            new = new._replace(exponential=new.selected)
            self._amplified |= new.at_risk & ~self._without(new, new.selected).at_risk
        if len(node.outputs) > 1 and not is_exact(node):
            new = new._replace(follows=new.follows | self._bit(node, node.outputs))
        new = new.after_selection(name not in _MAPS)
        if name in _ORDERINGS or name == "pool":
            new = new._replace(ranked=new.follows)
        options = self._candidates.options.get(node, ())
        for position, value in enumerate(node.outputs):
            is_sum = any(option.outputs[position] is SUMMED for option in options)
            self._set(value, self._blended(node, value, new) if is_sum else new)

    def _operand(self, node: Node, value: Value) -> _Lineage:
        """To pair each row with every other, as `v[:, None] - v` does, is to select."""
        is_paired = any(self._candidates.pairs_rows(value, result) for result in node.outputs)
        return self._lineage[value].after_selection(is_paired)

    def _blended(self, node: Node, value: Value, lineage: _Lineage) -> _Lineage:
        picked = self._picked_by_a_mask(node)
        at_risk = self._without(lineage, lineage.exponential).at_risk
        return _Lineage(
            follows=picked,
            selected=picked,
            normaliser=lineage.normaliser | lineage.exponential,
            at_risk=at_risk if self._has_rows(value) else 0,
            is_rounded=True,
        )

    def _picked_by_a_mask(self, node: Node) -> int:
        """The forks from which a sum only picks, as `(one_hot(argmax(v)) * v).sum()` does."""
        product = node if node.name == "dot_general" else _viewed(node.inputs[0]).producer
        if not product or product.name not in ("dot_general", "mul", "select_n"):
            return 0
        factors = list(map(_viewed, product.inputs))
        ranked = _union(self._lineage[x] for x in factors if not is_inexact(x)).ranked
        picked = (x for x in factors if x in self._bits and ranked >> self._bits[x] & 1)
        return _union(self._lineage[x] for x in picked if is_inexact(x)).follows

    def _without(self, lineage: _Lineage, forks: int) -> _Lineage:
        """`lineage`, with the paths from `forks` ended and their meetings forgotten."""
        if not forks:
            return lineage
        meetings = sum(self._meetings_of[fork] for fork in bits_of(forks))
        return lineage.only(~forks)._replace(at_risk=lineage.at_risk & ~meetings)

    def _set(self, value: Value, lineage: _Lineage) -> None:
        if not is_inexact(value):
            lineage = lineage._replace(normaliser=0, is_rounded=False)
        if self._uses[value] > 1 and (lineage.follows or self._may_differ(value, lineage)):
            lineage = lineage._replace(follows=lineage.follows | self._bit(value, [value]))
        self._lineage[value] = lineage

    def _may_differ(self, value: Value, lineage: _Lineage) -> bool:
        return lineage.is_rounded and is_inexact(value) and self._has_rows(value)

    def _has_rows(self, value: Value) -> bool:
        return bool(self._candidates.of(value)) or value in self._in_rows

    def _bit(self, key: Value | Node, fork: Sequence[Value]) -> int:
        """Forks are numbered in the order of the program."""
        if key not in self._bits:
            self._bits[key] = len(self._forks)
            self._forks.append(fork)
        return 1 << self._bits[key]

    def _visit_control_flow(self, node: Node) -> None:
        """Visits the bodies again, until the carries bring nothing new.

        A fork in the body is another one at each step, so only those before the loop go round.
        """
        if node not in self._forks_before:
            self._linked |= _sources_in(node)
            if _goes_along_the_rows(node, self._candidates):
                self._in_rows.update(node.inner_values())
                for value in node.bodies[0].inputs:  # A carry brings an earlier row to this one.
                    self._uses[value] += 1
                    self._bit(value, [value])
            self._forks_before[node] = (1 << len(self._forks)) - 1
        last = _overwritten_carries(node) if _goes_along_the_rows(node, self._candidates) else ()

        def arriving(value: Value, kept: int) -> _Lineage:
            lineages = (
                self._lineage[x] if read else self._lineage[x].only(kept).after_selection(x in last)
                for read, x in self._linked[value]
            )
            return _union([self._lineage[value], *lineages])

        inputs = [value for body in node.bodies for value in body.inputs]
        before = None
        while before != (now := [arriving(x, self._forks_before[node]) for x in inputs]):
            for value, lineage in zip(inputs, now, strict=True):
                self._set(value, lineage)
            before = [self._lineage[value] for value in inputs]
            for body in node.bodies:
                self._visit_all(body)
        predicates = {"cond": node.inputs[:1], "while": node.bodies[0].outputs}.get(node.name, [])
        self._harmful |= _union(self._lineage[x] for x in predicates).at_risk
        for value in node.outputs:
            self._set(value, arriving(value, -1))

    # Meetings

    def _meet(self, node: Node | None, values: Sequence[Value], lineages: list[_Lineage]) -> int:
        """Records the ties that meet in `values`, and returns those meetings."""
        met = follows = selected = 0
        for lineage in lineages:
            common = follows & lineage.follows
            follows, selected = follows | lineage.follows, selected | lineage.selected
            while common:
                # Only the latest forks count: from earlier ones there is one path, up to those.
                fork = common.bit_length() - 1
                common &= ~(self._lineage[self._forks[fork][0]].follows | 1 << fork)
                if selected >> fork & 1:
                    met |= self._record(fork, node, values)
        return met

    def _record(self, fork: int, node: Node | None, values: Sequence[Value]) -> int:
        """The bit of a meeting, or zero if no copy of the fork can differ from another."""
        if not any(self._may_differ(x, self._lineage[x]) for x in self._forks[fork]):
            return 0
        new = _Meeting(1 << len(self._meetings), values)
        meeting = self._meetings.setdefault((fork, node), new)
        self._meetings_of[fork] |= meeting.bit
        return meeting.bit

    # Backward: the paths of each tie

    def ties(self) -> Iterator[Tie]:
        """For each fork, the tie of its harmful meetings, and then with the amplified ones."""
        meetings: dict[int, list[tuple[Node | None, _Meeting]]] = collections.defaultdict(list)
        for (fork, node), meeting in self._meetings.items():
            if meeting.bit & (self._harmful | self._amplified):
                meetings[fork].append((node, meeting))
        for fork, own in meetings.items():
            if harmful := [pair for pair in own if pair[1].bit & self._harmful]:
                yield self._tie(fork, harmful, is_harmless=False)
            if len(harmful) < len(own):
                yield self._tie(fork, own, is_harmless=True)

    def _tie(
        self, fork: int, meetings: list[tuple[Node | None, _Meeting]], is_harmless: bool
    ) -> Tie:
        stack: list[Source] = []
        for node, meeting in meetings:
            stack += _operands(node) if node else [(None, x) for x in meeting.values]
        reads: dict[Read, None] = {}
        seen = set(self._forks[fork])
        while stack:
            read, value = stack.pop()
            if self._lineage[value].follows >> fork & 1:
                reads |= {read: None} if read else {}
                if value not in seen:
                    seen.add(value)
                    stack += self._linked.get(value) or _operands(value.producer)
        is_open = any(node is None for node, _ in meetings)
        return Tie(self._forks[fork], list(reads), frozenset(seen), is_open, is_harmless)


def _operands(node: Node | None) -> list[Source]:
    return [((node, i), value) for i, value in enumerate(node.inputs)] if node else []


def _sources_in(node: Node) -> dict[Value, list[Source]]:
    """What each output of control flow, and each input of its bodies, can be."""
    sources = collections.defaultdict(list, enumerate([x] for x in _operands(node)))
    slots = slots_of(node)
    targets = list(zip(node.outputs, slots.outputs, strict=True))
    for body, (in_slots, out_slots) in zip(node.bodies, slots.bodies, strict=True):
        targets += zip(body.inputs, in_slots, strict=True)
        for value, slot in zip(body.outputs, out_slots, strict=True):
            sources[slot].append((None, value))
    return {value: sources[slot] for value, slot in targets}


def _goes_along_the_rows(node: Node, candidates: Candidates) -> bool:
    return node.name == "scan" and any(not o.bodies for o in candidates.options.get(node, ()))


def _overwritten_carries(scan: Node) -> set[Value]:
    """The new carries that do not depend on the old. Each selects the latest row."""
    (body,), (consts, count) = scan.bodies, compat.scan_counts(scan.eqn)
    pairs = zip(body.inputs[consts : consts + count], body.outputs, strict=False)
    return {new for old, new in pairs if new not in body.reached_from([old])}


def _is_continuous(node: Node, operands: Sequence[_Lineage]) -> bool:
    """Whether a small error in the operands that are at risk gives a small one in the result."""
    if node.name == "div":
        return not (operands[1].at_risk or operands[1].selected & operands[0].follows)
    if node.name == "integer_pow":
        return node.params["y"] >= 0
    keeps_floats = all(map(is_inexact, node.outputs))
    return keeps_floats and (node.name in _CONTINUOUS or node.name == "pool")


def _blends(node: Node) -> bool:
    if node.name == "pool":
        return node.params["reduction"] in (SUM, MOMENTS, LOG_SUM_EXP)
    phases = _phases(node, 3) if node.name in _ARITHMETIC else ()
    return node.name in _BLENDS or len(phases) > len({axis for axis, _ in phases})


def _phases(node: Node, depth: int) -> set[tuple[int, int]]:
    """The axis and the start of each strided slice that leads to `node`, element by element.

    `v[::2] + v[1::2]` has two. It is a sum over pairs, as each level of an `associative_scan` is.
    """
    if node.name == "slice":
        starts = enumerate(
            zip(node.params["start_indices"], node.params["strides"] or (), strict=False)
        )
        return {(axis, start % stride) for axis, (start, stride) in starts if stride > 1}
    sources = (x.producer for x in node.inputs if x.producer and depth and node.name in _ARITHMETIC)
    return set[tuple[int, int]]().union(*(_phases(source, depth - 1) for source in sources))


def is_exact(node: Node) -> bool:
    """Whether it gives the same bits however XLA fuses it."""
    if node.name == "convert_element_type":  # XLA may leave out a cast to a narrower float.
        (old,), (new,) = node.inputs, node.outputs
        return not is_inexact(old) or new.nbytes > old.nbytes
    return node.name in _EXACT


def is_one_by_one(node: Node) -> bool:
    """Whether it takes one element of each operand at a time, and so never picks among many."""
    return node.name in _ONE_TO_ONE or node.name in traits.ELEMENTWISE


def _viewed(value: Value) -> Value:
    while value.producer and value.producer.name in _ONE_TO_ONE:
        value = value.producer.inputs[0]
    return value


def is_inexact(value: Value) -> bool:
    return bool(value.nbytes) and jnp.issubdtype(value.aval.dtype, jnp.inexact)
