"""A plan written out in full: what each pass reads, computes and stores.

`storage` decides only which values are kept between passes. From that, `spell_out` finds the steps
of each pass, by going back from its goals until it reaches values that it can read.
"""

import dataclasses
import functools
from collections.abc import Hashable

from jaxcau.interpreters.cuts.program import Program, Step, Var
from jaxcau.interpreters.graph.costs import Work, add_up
from jaxcau.interpreters.plan.condensing import Condensed, buffer_type
from jaxcau.interpreters.plan.stages import Order, Pass
from jaxcau.interpreters.plan.storage import Storage
from jaxcau.interpreters.ways.chunks import Cut, Rows
from jaxcau.jaxprs.lists import bits_of


@dataclasses.dataclass(eq=False, kw_only=True)
class PlannedPass(Pass):
    """A pass, with the steps that it runs on each chunk and the arrays that go in and out."""

    steps: list[Step]
    sliced: list[tuple[Var, Cut]]
    """The whole arrays that it takes a chunk of."""
    shared: list[Var]
    """The whole arrays that it reads as they are."""
    recalled: list[Var]
    """What it reads back, chunk by chunk, from the passes before."""
    stored: list[Var] = dataclasses.field(default_factory=list)
    """What it stores, chunk by chunk, for the passes after."""
    freed: list[Var] = dataclasses.field(default_factory=list)
    """The recalled values that no later pass recalls."""

    @functools.cached_property
    def work(self) -> Work:
        """For all its chunks together."""
        return add_up([step.work for step in self.steps])

    def reused_buffers(self) -> list[tuple[Var, Var]]:
        """`(new, old)` for each stored value that overwrites a freed one, chunk by chunk."""
        free: dict[Hashable, list[Var]] = {}
        for var in self.freed:
            if var.cut:
                free.setdefault(buffer_type(var), []).append(var)
        pairs = []
        for var in self.stored:
            if alike := free.get(buffer_type(var)):
                pairs.append((var, alike.pop()))
        return pairs


@dataclasses.dataclass(eq=False)
class Schedule:
    """The passes of a program, and the steps on whole arrays between them, in running order."""

    program: Program
    items: list[Step | PlannedPass]

    @functools.cached_property
    def passes(self) -> list[PlannedPass]:
        return [item for item in self.items if isinstance(item, PlannedPass)]

    @functools.cached_property
    def whole_steps(self) -> list[Step]:
        return [item for item in self.items if isinstance(item, Step)]

    @functools.cached_property
    def by_rows(self) -> dict[Rows, list[PlannedPass]]:
        """The passes along each axis."""
        passes: dict[Rows, list[PlannedPass]] = {}
        for pass_ in self.passes:
            passes.setdefault(pass_.rows, []).append(pass_)
        return passes


def spell_out(
    program: Program, order: Order, problem: Condensed, storage: Storage
) -> list[Step | PlannedPass]:
    """`order`, with each pass filled in for the values that `storage` keeps.

    A value is stored only if a later pass recalls it. The last pass that produced it stores it, and
    the last that recalls that copy frees it.
    """
    position = {step: number for number, step in enumerate(program.steps)}
    items: list[Step | PlannedPass] = []
    passes: list[PlannedPass] = []
    # The rows that the passes so far have written into whole arrays.
    whole: set[Var] = set()
    # For each value, the last pass so far that could have stored it.
    source: dict[Var, PlannedPass] = {}
    # For each value and the pass that stores it, the last pass so far that recalls it.
    last_recall: dict[tuple[Var, PlannedPass], PlannedPass] = {}

    def vars_of(mask: int) -> list[Var]:
        variables = (problem.vars[bit] for bit in bits_of(mask))
        return [var for var in variables if var is not None]

    for item in order:
        if isinstance(item, Step):
            items.append(item)
            continue
        number = len(passes)
        kept = set(vars_of(storage.kept[number]))
        given = set(vars_of(problem.given[number]))
        new = vars_of(storage.kept[number + 1] & ~storage.kept[number])
        assert all(var.cut and var.cut.rows == item.rows for var in new)
        pass_ = _fill_in(item, new, kept | given, (given - kept) & whole, position)
        for var in pass_.recalled:
            last_recall[var, source[var]] = pass_
        once = [var for step in item.goals if step.runs_once for var in step.outputs]
        source.update(dict.fromkeys([*new, *once], pass_))
        whole.update(item.written)
        items.append(pass_)
        passes.append(pass_)
    for (var, writer), reader in last_recall.items():
        writer.stored.append(var)
        reader.freed.append(var)
    return items


def _fill_in(
    goals: Pass, new: list[Var], available: set[Var], whole: set[Var], position: dict[Step, int]
) -> PlannedPass:
    """Find the steps that a pass must run, and how it reads each value that it does not compute.

    The pass must reach its `goals` and produce the `new` values to keep. It need not compute the
    `available` values, of which those in `whole` exist as whole arrays. `position` is the order of
    the steps in the program.
    """
    steps = {step for step in goals.goals if step.runs_once}
    results = [*goals.written, *(var for _, term in goals.terms for var in term), *new]
    stack = [*results, *(var for step in steps for var in step.local_inputs())]
    while stack:
        var = stack.pop()
        if var not in available and var.producer and var.producer not in steps:
            steps.add(var.producer)
            stack += var.producer.local_inputs()
    ordered = sorted(steps, key=position.__getitem__)

    # These dictionaries are ordered sets.
    sliced: dict[tuple[Var, Cut], None] = {}
    shared: dict[Var, None] = {}
    recalled: dict[Var, None] = {}
    reads = [pair for step in ordered for pair in zip(step.inputs, step.reads, strict=True)]
    for var, cut in [*reads, *((var, var.cut) for var in results)]:
        # A local value is computed in chunks, and is read here in the same chunks.
        is_local = var.producer and var.producer.rows and var.cut == cut
        if is_local and var.producer in steps:
            continue
        if is_local and var not in whole:
            recalled[var] = None
        elif cut:
            sliced[var, cut] = None
        else:
            shared[var] = None
    return PlannedPass(
        **vars(goals),
        steps=ordered,
        sliced=list(sliced),
        shared=list(shared),
        recalled=list(recalled),
    )
