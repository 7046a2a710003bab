"""Which values a chunked function hands on to its derivative, when that is a separate call.

The derivative could compute everything again from the arguments, but each batch statistic would
cost it a pass. So it gets the totals, and the rows that the function's plan stores in any case.
For `h - h.mean(0)`, the mean is handed on, and a wide `h` is computed again.
"""

import itertools
import math
from collections.abc import Container, Sequence
from typing import NamedTuple

from jax.extend import core

from jaxcau.interpreters.cuts.cutting import Cutter, Cutting
from jaxcau.interpreters.cuts.options.propagation import named_seeds
from jaxcau.interpreters.cuts.program import Form, Program, Var, dependencies
from jaxcau.interpreters.cuts.ties.finding import find_ties
from jaxcau.interpreters.fit.reports.whole_arrays import SMALL, widest_value
from jaxcau.interpreters.graph.costs import NARROW
from jaxcau.interpreters.graph.flattening import flatten
from jaxcau.interpreters.graph.nodes import Graph, Value
from jaxcau.interpreters.plan.planner import Planner
from jaxcau.jaxprs.compat import Jaxpr
from jaxcau.primitives.chunked import Chunking, RowAxes

# What is handed on is held throughout both calls, so it may take only this much of their limit.
_SHARE_OF_THE_LIMIT = 0.5


class Handover(NamedTuple):
    """What the forward call of a JVP should offer to the linear call."""

    worth_it: dict[core.Var, int | None]
    """The variables to hand on, each with the axis of its rows if it is known to have one."""
    out_axes: RowAxes
    """The function's `out_axes`, with those filled in that cutting it has found."""
    affordable: float
    """The bytes up to which any other variable may be handed on, if there is a reason."""
    tied: Container[core.Var] = ()
    """The variables that the derivative must select from its own copy of a value."""


def find_handover(
    forward: Jaxpr, in_axes: RowAxes, out_axes: RowAxes, chunking: Chunking, unseen: Sequence[int]
) -> Handover:
    """Plan the function by itself, and see which of its values that plan keeps.

    `forward` returns the function's results, which `out_axes` describes, and then the residuals.
    `unseen` numbers those of its results that go to a custom rule, which is not traced yet.
    """
    values: dict[core.Var, Value] = {}
    graph = flatten(forward, values)
    # The derivative must find a maximum in its own copy of the values that it compares it with.
    results = Graph(graph.inputs, graph.nodes, graph.outputs[: len(out_axes)])
    candidates = _likely_cutting(graph, in_axes, out_axes, chunking).candidates
    ties = find_ties(results, candidates, [graph.outputs[number] for number in unseen])
    tied = {value for tie in ties for value in tie.values if [value] != tie.fork}
    program = _likely_cutting(results.needed(), in_axes, out_axes, chunking).program

    planner = Planner(program, chunking.recompute)
    saves_memory = chunking.memory_limit is not None and chunking.recompute is None
    schedule = planner.footprint(
        planner.only_narrow() if saves_memory else planner.default()
    ).schedule
    stored = [var for pass_ in schedule.passes for var in pass_.stored if var.cut]
    narrow = widest_value(program) // NARROW
    whole = [*(var for pass_ in schedule.passes for var in pass_.written), *_after_passes(program)]
    kept = [
        var for var in whole if var.value not in program.from_batch or var.value.nbytes <= narrow
    ]

    def axis_of(var: Var) -> int | None:
        """The axis of `var` that is exactly the rows of the batch, if there is one."""
        is_plain = var.cut and var.cut.rows.is_named and var.cut.outer == var.cut.inner == 1
        return var.cut.axis if var.cut and is_plain else None

    handed = sorted(dict.fromkeys([*stored, *kept]), key=lambda var: var.local_bytes)
    room = _SHARE_OF_THE_LIMIT * (chunking.memory_limit or math.inf)
    totals = itertools.accumulate(var.local_bytes for var in handed)
    axes = {
        var.value: axis_of(var) for var, size in zip(handed, totals, strict=True) if size <= room
    }
    worth_it = {
        var: axes[value] for var, value in values.items() if value in axes and value not in tied
    }
    found_axes = tuple(
        axis_of(var) if given is None else given
        for var, given in zip(program.outputs, out_axes, strict=True)
    )
    weights = [value.nbytes for value in graph.inputs if value not in program.from_batch]
    affordable = (
        math.inf
        if chunking.recompute is False
        else min(max(narrow, SMALL, *weights), max(room, SMALL))
    )
    return Handover(worth_it, found_axes, affordable, {v for v, x in values.items() if x in tied})


def _likely_cutting(
    graph: Graph, in_axes: RowAxes, out_axes: RowAxes, chunking: Chunking
) -> Cutting:
    """Along the named axes, or if there are none, along the one that cuts the most."""
    cutter = Cutter(graph, named_seeds(graph, in_axes, out_axes, chunking), may_rewrite=False)
    found = [] if cutter.axes.seeds.named else cutter.leading_axes(0)
    return cutter.along(found[0], None) if found else cutter.along_first()


def _after_passes(program: Program) -> list[Var]:
    """The whole values that depend on some pass."""
    late: dict[Var, None] = {}
    for step in program.steps:
        if (
            step.rows
            or any(x.value in program.from_batch for x in step.inputs if step.bodies)
            or any(var in late for var in dependencies(step))
        ):
            late.update(dict.fromkeys(step.outputs))
    return [var for var in late if var.form is Form.WHOLE]
