"""A graph after it is cut: steps that work on one chunk, and steps that work on whole arrays.

A `Program` does not yet say in which pass over the batch a step runs, or what is stored between
passes. That is the planner's job. For `h - h.sum(0)` the steps are:

    part  = reduce_sum(h)     a `Step` on a chunk: from ROWS to a PART
    total = sum of the parts  a `Total`: from a PART to a WHOLE
    y     = sub(h, total)     a `Step` on a chunk: from ROWS and a WHOLE to ROWS
"""

import dataclasses
import enum
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from jax import Array

from jaxcau.interpreters.graph.costs import Work, work_of
from jaxcau.interpreters.graph.nodes import Graph, Node, Value
from jaxcau.interpreters.ways.chunks import Cut, Rows
from jaxcau.interpreters.ways.way import Combined, Near
from jaxcau.jaxprs.control_flow import BODIES


class Form(enum.Enum):
    """How a value exists while the program runs."""

    WHOLE = enum.auto()
    """It is computed once, outside the passes."""
    ROWS = enum.auto()
    """Each chunk computes a slice of it."""
    PART = enum.auto()
    """Each chunk computes a part of a total."""
    NOTE = enum.auto()
    """Each chunk saves a small value for the same chunk of later passes: the state of a carry."""


@dataclasses.dataclass(eq=False, slots=True)
class Var:
    """A value in one form. A value that is wanted along two axes has a variable for each."""

    value: Value
    form: Form = Form.WHOLE
    cut: Cut | None = None
    producer: "Step | None" = None
    is_transient: bool = False
    """It must be computed again wherever it is needed, and never read back. See `protections`."""
    is_fork: bool = False
    """If a chunk computes some of its rows twice, the two copies must be made equal."""
    is_overlapped: bool = False
    """Some reader may need more of it than a chunk's own rows."""
    has_seam: bool = False
    """A chunk takes the rows that it shares from the chunk before. See `seams`."""

    @property
    def local_bytes(self) -> float:
        """On each device, if all of it is held."""
        return self.value.nbytes / (self.cut.rows.shards.count if self.cut else 1)


@dataclasses.dataclass(eq=False, kw_only=True)
class Step:
    """One operation of a program. It runs once for each chunk if it has `rows`, and else once."""

    node: Node
    """The equation that it comes from."""
    inputs: list[Var]
    reads: Sequence[Cut | None]
    """For each input, the cut of which the step takes a chunk. None takes the input as it is."""
    apply: Callable[..., Any]
    """`apply(chunk, *operands)` gives an array for each output. Outside a pass `chunk` is None."""
    outputs: list[Var] = dataclasses.field(default_factory=list)
    rows: Rows | None = None
    """The rows that it goes through. None for a step on whole arrays."""
    cut: Cut | None = None
    """Where those lie in the axis of its way. None if it works on parts alone."""
    nears: Sequence[Near | None] = ()
    """For each input, which rows it needs if those are not its own. It may be empty."""
    runs_once: bool = False
    """A later pass must read its outputs back, and not compute them again."""
    folds_into: "Total | None" = None
    """The total that the step updates itself, as with a carry. It is in `chunk.states`."""
    inner: Sequence["Program"] = ()
    """For control flow that is cut through: what its bodies do to a chunk."""
    is_helper: bool = False
    """It only prepares for, or tidies up after, the step that does the node's work."""

    @functools.cached_property
    def work(self) -> Work:
        """For all its chunks together."""
        return Work() if self.is_helper else work_of(self.node)

    @property
    def bodies(self) -> Sequence[Graph]:
        """For control flow that stays outside the passes: its bodies, which may get plans."""
        is_outside = not (self.rows or self.is_helper) and self.node.name in BODIES
        return self.node.bodies if is_outside else ()

    def produce(self, outputs: list[Var]) -> list[Var]:
        self.outputs = outputs
        for var in outputs:
            var.producer = self
        return outputs

    def local_inputs(self) -> Iterator[Var]:
        """The inputs that can be computed in the same chunk as the step."""
        if self.rows:
            for var, cut in zip(self.inputs, self.reads, strict=True):
                if var.form is not Form.WHOLE and var.cut == cut:
                    yield var

    def stored_inputs(self) -> Iterator[Var]:
        """The inputs that are computed in chunks but read in another way, and so must be stored."""
        for var, cut in zip(self.inputs, self.reads, strict=True):
            if var.form is Form.ROWS and var.cut != cut:
                yield var


@dataclasses.dataclass(eq=False, kw_only=True)
class Total(Step):
    """Combines what the chunks computed. The combined parts are its first operands."""

    terms: list[list[Var]]
    """The parts from each step that contributes. Only a sum has several such steps."""
    combined: Combined | None
    """None for the state of a way with a carry."""
    start: Callable[..., Sequence[Array]] | None = None
    """For a total that a step folds into: its first state, from that step's whole operands."""
    reverse: bool | None = None
    """The order in which the chunks must run, if it matters."""


@dataclasses.dataclass(eq=False)
class Program:
    inputs: list[Var]
    steps: list[Step]
    """Each after those that it depends on."""
    outputs: list[Var]
    from_batch: frozenset[Value] = frozenset()
    """The values that grow with the rows that the user named."""


def dependencies(step: Step) -> list[Var]:
    parts = [var for term in step.terms for var in term] if isinstance(step, Total) else []
    return [*step.inputs, *parts]


def needed_steps(steps: Sequence[Step], outputs: Iterable[Var]) -> list[Step]:
    """Dead-code elimination: the steps that `outputs` and the side effects depend on."""
    needed = set(outputs)
    kept: set[Step | None] = set()
    for step in reversed(steps):
        if step.node.has_effects or not needed.isdisjoint(step.outputs):
            needed.update(dependencies(step))
            kept.update([step, step.folds_into])
    return [step for step in steps if step in kept]
