"""A plan written out in full: what each pass reads, computes and stores.

`storage` decides only which values are kept between passes. From that, `spell_out` finds the steps
of each pass, by going back from its goals until it reaches values that it can read.
"""

import dataclasses
import functools
from collections.abc import Hashable

from jaxcau.interpreters.cuts.program import Form, Program, Step, Var
from jaxcau.interpreters.graph.costs import Work, add_up
from jaxcau.interpreters.plan.condensing import Condensed, buffer_type
from jaxcau.interpreters.plan.preparing import find_prepared, sources_of
from jaxcau.interpreters.plan.stages import Order, Pass
from jaxcau.interpreters.plan.storage import Storage
from jaxcau.interpreters.plan.windows import Windows, rows_in
from jaxcau.interpreters.ways.chunks import Cut, Rows, Window
from jaxcau.jaxprs.lists import bits_of


@dataclasses.dataclass(eq=False, kw_only=True)
class PlannedPass(Pass):
    """A pass, with the steps that it runs on each chunk and the arrays that go in and out."""

    steps: list[Step]
    sliced: list[tuple[Var, Cut]]
    """The whole arrays that it takes a chunk of."""
    shared: list[Var]
    """The whole arrays that it reads as they are."""
    prepared: dict[Var, list[Step]]
    """The whole arrays that each chunk makes from those: see `preparing`."""
    recalled: list[Var]
    """What it reads back, chunk by chunk, from the passes before."""
    stored: list[Var] = dataclasses.field(default_factory=list)
    """What it stores, chunk by chunk, for the passes after."""
    freed: list[Var] = dataclasses.field(default_factory=list)
    """The recalled values that no later pass recalls."""
    kept_whole: list[Var] = dataclasses.field(default_factory=list)
    """Of what it writes, that which is only stored: for a later pass that divides it otherwise."""
    least_last: int = 0
    """The rows that its last chunk must have, if some array ends elsewhere than the rows do."""

    @functools.cached_property
    def is_plain(self) -> bool:
        """Whether every step runs on just the chunk's own rows."""
        return not (self.least_last or any(step.nears for step in self.steps))

    @functools.cached_property
    def windows(self) -> Windows:
        return self._windows(is_last=False)

    @functools.cached_property
    def last_windows(self) -> Windows:
        return self._windows(is_last=True) if self.least_last else self.windows

    def _windows(self, is_last: bool) -> Windows:
        results = [*self.written, *self.stored, *(var for _, term in self.terms for var in term)]
        goals = (step for step in self.goals if step.runs_once)
        return Windows(self.steps, goals, results, is_last)

    @functools.cached_property
    def seams(self) -> list[tuple[Var, Cut, Window]]:
        """The windows of which each chunk hands the shared rows to the next."""
        steps = () if self.is_plain else self.steps
        return [
            (var, var.cut, window)
            for step in steps
            for var in step.outputs
            if var.has_seam and var.cut
            for window in self.windows.of_step[step]
            if window.width
        ]

    def share_of(self, step: Step) -> tuple[float, float]:
        """How much of a step a chunk does: for each of its rows, and whatever its size."""
        if self.is_plain or not step.cut:
            return 1 / self.rows.length, 0
        return rows_in(self.windows.of_step[step], step.cut)

    @functools.cached_property
    def work(self) -> Work:
        """For all its chunks together, without their overlaps."""
        if self.is_plain:
            return add_up([step.work for step in self.steps])
        return add_up([add_up([s.work], self.share_of(s)[0]) for s in self.steps], self.rows.length)

    @functools.cached_property
    def overlap_work(self) -> Work:
        """What each chunk does besides."""
        steps = () if self.is_plain else self.steps
        return add_up([add_up([step.work], self.share_of(step)[1]) for step in steps])

    def division(self, size: int) -> tuple[int, int, int]:
        """On each device: the size and the number of the full chunks, and the rows left over."""
        rows = self.rows.local_length
        size = min(size, rows - self.least_last)
        count = (rows - self.least_last) // size
        return size, count, rows - count * size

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
    # For each value and the pass that stores it, the passes that recall it.
    recalls: dict[tuple[Var, PlannedPass], list[PlannedPass]] = {}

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
            recalls.setdefault((var, source[var]), []).append(pass_)
        once = [var for step in item.goals if step.runs_once for var in step.outputs]
        source.update(dict.fromkeys([*new, *once], pass_))
        whole.update(item.written)
        items.append(pass_)
        passes.append(pass_)
    _hand_over(passes, recalls)
    return _without_unread(items, program)


def _without_unread(items: list[Step | PlannedPass], program: Program) -> list[Step | PlannedPass]:
    """Drops the whole steps that are now run only inside passes."""
    passes = (item for item in items if isinstance(item, PlannedPass))
    moved = {step for pass_ in passes for steps in pass_.prepared.values() for step in steps}
    read, kept = set(program.outputs), list[Step | PlannedPass]()
    for item in reversed(items) if moved else ():
        if isinstance(item, PlannedPass):
            read.update(item.shared, (var for var, _ in item.sliced))
        elif item in moved and read.isdisjoint(item.outputs):
            continue
        else:
            read.update(item.inputs)
        kept.append(item)
    return kept[::-1] or items


def _hand_over(
    passes: list[PlannedPass], recalls: dict[tuple[Var, PlannedPass], list[PlannedPass]]
) -> None:
    """Stores each value chunk by chunk, or else whole, if it is read back in other pieces."""

    def keep_whole(var: Var, writer: PlannedPass) -> None:
        if var not in writer.written:
            writer.written = [*writer.written, var]
            writer.kept_whole.append(var)
        for reader in recalls.pop((var, writer)):
            assert var.cut
            reader.recalled.remove(var)
            reader.sliced.append((var, var.cut))

    for var, writer in [key for key in recalls if _is_uneven(key[0])]:
        keep_whole(var, writer)
    for pass_ in passes:
        cuts = [
            *(step.cut for step in pass_.steps if _is_goal(step)),
            *(v.cut for v in pass_.written),
        ]
        least = (max(-((cut.extra - 1) // cut.inner), 1) for cut in cuts if cut and cut.extra)
        pass_.least_last = max(least, default=0)
    # The states of a carry belong to their chunks, so all that have any must divide the rows alike.
    with_states = [p for (var, w), own in recalls.items() if not var.cut for p in (w, *own)]
    for pass_ in with_states:
        pass_.least_last = max(p.least_last for p in with_states if p.rows is pass_.rows)
    for (var, writer), readers in list(recalls.items()):
        if any(reader.least_last != writer.least_last for reader in readers):
            keep_whole(var, writer)
        else:
            writer.stored.append(var)
            readers[-1].freed.append(var)


def _is_uneven(var: Var) -> bool:
    return var.is_overlapped or bool(var.cut and var.cut.extra)


def _is_goal(step: Step) -> bool:
    return step.runs_once or any(var.form is Form.PART for var in step.outputs)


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
    prepared = find_prepared(ordered, shared)
    sources = (
        x for var in shared for x in (sources_of(prepared[var]) if var in prepared else [var])
    )
    return PlannedPass(
        **vars(goals),
        steps=ordered,
        sliced=list(sliced),
        shared=list(dict.fromkeys(sources)),
        prepared=prepared,
        recalled=list(recalled),
    )
