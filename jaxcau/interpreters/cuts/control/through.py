"""Cuts `scan`, `while_loop`, `cond`, and a chunked call inside another.

The question is whether the loop over the chunks can go around the control flow. There are four
outcomes, from best to worst:

1. *Through.* Inside the body, no chunk needs another, as in an RNN. Each chunk runs the whole loop
   by itself, and a sum that is only added up or stacked stays a part until the pass ends. The node
   gets an option, like any other.
2. *Split.* A scan or cond does more with its totals, but no row needs the result. That work moves
   to a second one, and chunks go through the first: see `fission`.
3. *Unrolled.* The body needs the whole batch, as with a BatchNorm in it, and the scan is short. It
   is inlined, and its steps are planned with all the rest.
4. *Outside.* The loop works on whole arrays, and its body gets a plan of its own.

An inner chunked call that needs the whole batch is opened too, and each pass makes it again around
its share of the steps.

A scan over the rows themselves is an ordinary way with a carry: see `ways/families/sequences`.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any

from jax import Array

from jaxcau.interpreters.cuts.control import fission
from jaxcau.interpreters.cuts.control.bodies import NeedsOtherChunksError, build_body
from jaxcau.interpreters.cuts.evaluating import run_on_chunk
from jaxcau.interpreters.cuts.options.choosing import Choices, choose
from jaxcau.interpreters.cuts.options.propagation import (
    Candidates,
    Option,
    Propagation,
    named_seeds,
    takes_any_rows,
)
from jaxcau.interpreters.cuts.program import Form, Program, Var
from jaxcau.interpreters.graph.flattening import Rewrites, inline
from jaxcau.interpreters.graph.nodes import Graph, Node, Opened, Value
from jaxcau.interpreters.graph.slots import PREDICATE, links_of, slots_of
from jaxcau.interpreters.ways.chunks import Chunk, Cut, Piece, Rows, as_part
from jaxcau.interpreters.ways.way import SUMMED, Combined, Way
from jaxcau.jaxprs import compat
from jaxcau.jaxprs.control_flow import with_other_bodies
from jaxcau.jaxprs.lists import scatter, select
from jaxcau.jaxprs.shardings import vary, varying_axes
from jaxcau.jaxprs.tracing import FlatFunction, trace, types_of
from jaxcau.primitives.chunked import chunked_p
from jaxcau.primitives.shards import Shards

Layout = Cut | Combined | None
"""How a chunk holds a value: as rows, as a part of a sum, or whole."""


# If each step of a scan waits for a total from the step before, unrolling gives a loop to compile
# for each. Otherwise the steps share their passes, and unrolling only adds equations.
_MOST_DEPENDENT_STEPS = 16
_MOST_INDEPENDENT_STEPS = 128
_MOST_EQUATIONS_UNROLLED = 100_000


def find_options(
    graph: Graph, candidates: Candidates, is_worth_it: Callable[[Node], bool] | None = None
) -> dict[Node, FlatFunction | Graph | None]:
    """Adds to `candidates` the options that cut through control flow, innermost first.

    Returns the nodes that have none, and should be rewritten first. `is_worth_it` can leave out
    some nodes of `graph` itself.
    """
    rewrites: dict[Node, FlatFunction | Graph | None] = {}
    for node in filter(is_worth_it, candidates.control_flow.get(graph, ())):
        inside = collections.ChainMap(*(find_options(body, candidates) for body in node.bodies))
        options, failures = [], []
        for fixed in _alternatives(node, candidates):
            try:
                options.append(_CutThrough(node, candidates, fixed).option())
            except NeedsOtherChunksError as error:
                failures.append(error)
        if node not in candidates.options:  # Otherwise it is a scan along the rows.
            rewrites |= inside if options or inside else _rewrite(node, failures[0], candidates)
        if options:
            candidates.options.setdefault(node, []).extend(options)
    return rewrites


def _alternatives(node: Node, candidates: Candidates) -> Iterator[dict[Value, Cut]]:
    """The ways to try: each fixes the cut of one value at the border of the bodies.

    That value is the largest operand or output that has several cuts. Mostly there is none, and the
    only alternative fixes nothing.
    """
    links = [(a, b, extra) for a, b, extra in links_of(node) if len(candidates.of(a)) > 1]
    if not links:
        yield {}
        return
    largest = max((a for a, _, _ in links), key=lambda value: value.size)
    for cut in candidates.of(largest):
        yield {b: cut._replace(axis=cut.axis - extra) for a, b, extra in links if a is largest}


def _rewrite(node: Node, failure: NeedsOtherChunksError, candidates: Candidates) -> Rewrites:
    """What to do with control flow that no chunk can run by itself. Nothing leaves it outside."""
    if node.name == chunked_p.name:
        return {node: _opened(node)}
    if node.name == "compute_on":
        return {}
    split = fission.find(node, failure.waiting, candidates)
    if node.name != "scan":
        return {node: split} if split else {}
    (body,), length = node.bodies, node.params["length"]
    most = (
        _MOST_DEPENDENT_STEPS
        if _waits_for_previous_step(node, failure)
        else _MOST_INDEPENDENT_STEPS
    )
    is_short = 0 < length <= most and length * len(body.nodes) <= _MOST_EQUATIONS_UNROLLED
    # The gradient of a product of totals needs them in a second pass, in which an unrolled scan can
    # read back what the first has stored.
    joins_totals = any(len(awaited) > 1 for awaited in failure.waiting.values())
    if split and not (is_short and joins_totals):
        return {node: split}
    return {node: None} if is_short else {}


def _opened(call: Node) -> Graph:
    """The body of an inner chunked call, whose nodes remember it: see `evaluating`."""
    body, params = inline(call.bodies[0], {}, {}), call.params
    seeds = named_seeds(body, params["in_axes"], params["out_axes"], params["chunking"])
    own = Propagation(body).follow(seeds)

    def axis_of(value: Value) -> int | None:
        return next((cut.axis for cut in own.of(value) if cut.outer == cut.inner == 1), None)

    for node in body.nodes:
        axes = list(map(axis_of, node.inputs)), list(map(axis_of, node.outputs))
        node.opened = node.opened or Opened(call, *axes)
    return body


def _waits_for_previous_step(scan: Node, failure: NeedsOtherChunksError) -> bool:
    """Whether what the first node waits for depends, through the carry, on that node."""
    (body,), (consts, count) = scan.bodies, compat.scan_counts(scan.eqn)
    previous = dict(zip(body.inputs[consts : consts + count], body.outputs, strict=False))
    seen: set[Value] = set()
    reader, awaited = next(iter(failure.waiting.items()), (None, []))
    stack: list[Value | None] = [*awaited[:1]]
    while stack:
        if (value := stack.pop()) and value not in seen:
            seen.add(value)
            stack += value.producer.inputs if value.producer else [previous.get(value)]
    return not reader or not seen.isdisjoint(reader.outputs)


def _layout_of(var: Var) -> Layout:
    return SUMMED if var.form is Form.PART else var.cut


def _var(value: Value, layout: Layout) -> Var:
    if isinstance(layout, Cut):
        return Var(value, Form.ROWS, layout)
    return Var(value, Form.PART if layout else Form.WHOLE)


def _join(a: Layout, b: Layout) -> Layout:
    """The layout that can hold both. A whole value can become rows or a part, but no other can."""
    if a and b and a != b:
        raise NeedsOtherChunksError
    return a or b


class _CutThrough:
    """Finds a `Layout` for each value that enters or leaves the bodies of a node, and its option.

    The values of one slot (see `graph/slots`) must have the same layout. The layouts are a
    least fixed point, found as `vmap` finds the batched carries of a scan. All slots start whole,
    and each round builds the bodies under the present layouts and then updates them:

        layout[slot] = join(layout[slot], the layout of each output of a body in that slot)
        layout[slot] = cut, if it is still whole and all steps read it along that one cut

    A slot changes at most once, from whole to rows or to a part, so this ends. If a slot would need
    two layouts, or a body needs other chunks, it raises `NeedsOtherChunksError`.
    """

    def __init__(self, node: Node, candidates: Candidates, fixed: dict[Value, Cut]) -> None:
        self.node, self._candidates = node, candidates
        self._chosen: list[Choices] = [choose(body, candidates, fixed) for body in node.bodies]
        self._slots = slots_of(node)
        self.layouts: dict[int, Layout] = {}
        while True:
            before = dict(self.layouts)
            self.programs = list(map(self._build, range(len(node.bodies))))
            self._update_layouts()
            if self.layouts == before:
                break

    def _build(self, number: int) -> Program:
        body, slots = self.node.bodies[number], self._slots.bodies[number].inputs
        inputs = list(map(_var, body.inputs, map(self.layouts.get, slots)))
        return build_body(body, self._candidates, self._chosen[number], inputs)

    def _update_layouts(self) -> None:
        reads: dict[int, set[Cut | None]] = {}
        for program, (in_slots, out_slots) in zip(self.programs, self._slots.bodies, strict=True):
            slot_of = dict(zip(program.inputs, in_slots, strict=True))
            for step in program.steps:
                for var, cut in zip(step.inputs, step.reads, strict=True):
                    if var in slot_of:
                        reads.setdefault(slot_of[var], set()).add(cut)
            for var, slot in zip(program.outputs, out_slots, strict=True):
                self.layouts[slot] = _join(self.layouts.get(slot), _layout_of(var))
                if var in slot_of and len(cuts := self._candidates.of(var.value)) == 1:
                    reads.setdefault(slot_of[var], set()).update(cuts)
        for slot, cuts_read in reads.items():
            if len(cuts_read) == 1 and not self.layouts.get(slot):
                (self.layouts[slot],) = cuts_read
        # If each row has its own predicate, then every carry depends on the row.
        if self.node.name == "while" and (test := self.layouts.get(PREDICATE)):
            if not isinstance(test, Cut):
                raise NeedsOtherChunksError
            for slot in self._slots.outputs:
                self.layouts[slot] = _join(self.layouts.get(slot), test)

    def _outer_layout(self, slot: int) -> Layout:
        """The layout as seen from outside, where what a scan stacks has one more leading axis."""
        layout = self.layouts.get(slot)
        if isinstance(layout, Cut) and slot in self._slots.stacked:
            return layout._replace(axis=layout.axis + 1)
        return layout

    def option(self) -> Option:
        node = self.node
        operands = [self._outer_layout(slot) for slot in range(len(node.inputs))]
        outputs = list(map(self._outer_layout, self._slots.outputs))
        all_rows = {step.rows for program in self.programs for step in program.steps if step.rows}
        all_rows |= {cut.rows for cut in self.layouts.values() if isinstance(cut, Cut)}
        if len(all_rows) != 1 or not any(outputs):
            raise NeedsOtherChunksError
        if node.name == "while" and node.bodies[0].outputs[0].ndim and not self.layouts[PREDICATE]:
            raise NeedsOtherChunksError
        reads = [cut if isinstance(cut, Cut) else None for cut in operands]
        results = list(filter(None, outputs))
        # The option has the cuts, so of the way only `apply` is read.
        way, cut = Way((), (), self._on_chunk), self._common_cut(all_rows.pop())
        return Option(way, cut, reads, results, outputs, 0, self.programs, self._shared_outputs)

    def _common_cut(self, rows: Rows) -> Cut:
        """The finest division of the rows that every step inside can take."""
        steps = [step for program in self.programs for step in program.steps]
        cuts = [cut for cut in self.layouts.values() if isinstance(cut, Cut)]
        cuts += (step.cut for step in steps if step.cut)
        inner = math.gcd(*(cut.inner for cut in cuts))
        extras = {Fraction(cut.extra * inner, cut.inner) for cut in cuts}
        # What goes by neighbouring rows needs its pieces to start on multiples of its stride.
        if any(near.stride.denominator > 1 for step in steps for near in step.nears if near):
            raise NeedsOtherChunksError
        if len(extras) > 1 or (extra := extras.pop()).denominator > 1:
            raise NeedsOtherChunksError
        if extra and rows.shards.names and not takes_any_rows(self.node):
            raise NeedsOtherChunksError
        return Cut(-1, rows, 1, inner, int(extra))

    def _on_chunk(self, piece: Piece, *operands: Array) -> list[Array]:
        """Runs the control flow for one chunk. Returns the outputs that are rows or parts."""
        chunk, node = piece.chunk, self.node

        def run(number: int, arguments: Sequence[Any]) -> list[Any]:
            program = self.programs[number]
            results = run_on_chunk(program, chunk, arguments, program.outputs)
            layouts = map(self.layouts.get, self._slots.bodies[number].outputs)
            return list(map(functools.partial(_conform, chunk), results, program.outputs, layouts))

        starts = [
            as_part(x, chunk) if self.layouts.get(slot) is SUMMED else x
            for slot, x in enumerate(operands)
        ]
        wanted = [self.layouts.get(slot) for slot in self._slots.outputs]
        if node.name == chunked_p.name:
            return _bind_chunked(
                node,
                lambda *xs: select(run(0, xs), wanted),
                starts,
                wanted,
                bool(chunk.shards.names),
            )
        return select(with_other_bodies(node.eqn, run, starts), wanted)

    def _shared_outputs(self, *operands: Array | None) -> list[Array]:
        """Runs the control flow for its whole outputs alone. The cut operands are None."""

        def run(number: int, arguments: Sequence[Any]) -> list[Any]:
            program = self.programs[number]
            is_whole = [not self.layouts.get(slot) for slot in self._slots.bodies[number].outputs]
            results = run_on_chunk(program, None, arguments, select(program.outputs, is_whole))
            return scatter(is_whole, results)

        starts = [None if self.layouts.get(slot) else x for slot, x in enumerate(operands)]
        is_whole = [not self.layouts.get(slot) for slot in self._slots.outputs]
        return select(with_other_bodies(self.node.eqn, run, starts), is_whole)


def _conform(chunk: Chunk, x: Array, var: Var, layout: Layout) -> Array:
    """Converts an output of a body to the layout of its slot, and to that slot's varying axes."""
    if var.form is Form.WHOLE and layout:
        x = chunk.take(x, layout) if isinstance(layout, Cut) else as_part(x, chunk)
    return vary(x, varying_axes([var.value.aval])) if var.value.nbytes else x


def _bind_chunked(
    node: Node,
    function: FlatFunction,
    operands: Sequence[Array],
    wanted: Sequence[Layout],
    is_on_one_device: bool,
) -> list[Array]:
    """An inner chunked call goes on cutting, along its own axis, within the outer one's chunk."""
    body, captured = trace(function, types_of(operands), "chunked")
    chunking = node.params["chunking"]
    if is_on_one_device:
        chunking = dataclasses.replace(chunking, shards=Shards())
    out_axes = tuple(select(node.params["out_axes"], wanted))
    return node.bind(*captured, *operands, call_jaxpr=body, out_axes=out_axes, chunking=chunking)
