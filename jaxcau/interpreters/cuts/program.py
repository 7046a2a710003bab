"""A graph after it is cut: steps that work on one chunk, and steps that work on whole arrays.

A `Program` does not yet say in which pass over the batch a step runs, or what is stored between
passes. That is the planner's job. For `h - h.sum(0)` the steps are:

    part  = reduce_sum(h)     a `Step` on a chunk: from ROWS to a PART
    total = sum of the parts  a `Total`: from a PART to a WHOLE
    y     = sub(h, total)     a `Step` on a chunk: from ROWS and a WHOLE to ROWS
"""

import dataclasses
import enum
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxcau.interpreters.cuts.chunks import Chunk, Cut
from jaxcau.interpreters.cuts.graph import Node, Value
from jaxcau.interpreters.cuts.ways import Combined
from jaxcau.primitives.reductions import accumulator_dtype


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


@dataclasses.dataclass(eq=False, kw_only=True)
class Step:
    """One operation of a program. It runs once for each chunk if it has `rows`, and else once."""

    node: Node
    """The equation that it comes from."""
    inputs: list[Var]
    reads: Sequence[Cut | None]
    """For each input, the cut of which the step takes a chunk. None takes the input as it is."""
    apply: Callable[..., Any]
    """`apply(chunk, *operands)`. Outside a pass, `chunk` is None."""
    outputs: list[Var] = dataclasses.field(default_factory=list)
    rows: int | None = None
    """How many rows it goes through. None for a step on whole arrays."""
    runs_once: bool = False
    """A later pass must read its outputs back, and not compute them again."""
    folds_into: "Total | None" = None
    """The total that the step updates itself, as with a carry. It is then called as
    `apply(chunk, state, *operands)`, and returns `(new_state, results)`."""
    programs: Sequence["Program"] = ()
    """For control flow that stays outside the passes: its bodies, each with passes of its own.
    `apply` then gets, in place of `chunk`, a function `(program, arguments)` that runs one."""
    inner: Sequence["Program"] = ()
    """For control flow that is cut through: what its bodies do to a chunk."""
    is_helper: bool = False
    """It only prepares for, or tidies up after, the step that does the node's work."""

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
    """Combines what the chunks computed. `apply(totals, *operands)` then gives its outputs."""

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
    """The values that grow with the batch."""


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


def as_part(x: Array, chunk: Chunk) -> Array:
    """This chunk's part of a sum whose total is `x`: all of it for the first chunk, else zero."""
    x = jnp.asarray(x)
    return jnp.where(chunk.start == 0, x, jnp.zeros_like(x)).astype(accumulator_dtype(x.dtype))


def run_steps(
    steps: Sequence[Step],
    chunk: Chunk | None,
    arrays: dict[Var, Any],
    read: Callable[[Var, Cut | None], Array],
    states: dict[Total, Sequence[Array]],
) -> None:
    """Evaluates `steps`, and adds their outputs to `arrays`.

    `read(var, cut)` gives an operand. `states` holds the state of each total that a step folds
    into, and is updated too.
    """
    for position, step in enumerate(steps):
        if step.node.barrier is not None and not step.is_helper:
            # The first step of a barrier runs all of its steps, as one equation.
            if step.outputs[0] not in arrays:
                group = list(_same_barrier(steps, position))
                operands = [read(other.inputs[0], other.reads[0]) for other in group]
                passed = lax.optimization_barrier(operands)
                arrays.update(zip((other.outputs[0] for other in group), passed, strict=True))
            continue
        operands = list(map(read, step.inputs, step.reads))
        if total := step.folds_into:
            states[total], results = step.apply(chunk, states[total], *operands)
            outputs = [var for var in step.outputs if var.form is not Form.PART]
        else:
            results, outputs = step.apply(chunk, *operands), step.outputs
        arrays.update(zip(outputs, results, strict=True))


def _same_barrier(steps: Sequence[Step], first: int) -> Iterator[Step]:
    for position in range(first, len(steps)):
        step = steps[position]
        if step.node.barrier is not steps[first].node.barrier or step.is_helper:
            return
        yield step


def run_on_chunk(
    program: Program, chunk: Chunk | None, arguments: Sequence[Any], outputs: Sequence[Var]
) -> list[Array]:
    """Evaluates some `outputs` of a program that needs no other chunk, as `bodies` builds."""
    arrays = dict(zip(program.inputs, arguments, strict=True))

    def read(var: Var, cut: Cut | None) -> Array:
        x = arrays.get(var, var.value.constant)
        return chunk.take(x, cut) if chunk and cut and var.form is Form.WHOLE else x

    run_steps(needed_steps(program.steps, outputs), chunk, arrays, read, {})
    return [read(var, None) for var in outputs]
