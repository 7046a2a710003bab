"""The temporary bytes of a schedule, by the model in `graph/memory`.

Seen from outside, a pass is one operation: it reads whole arrays and stored rows, and makes others.
While it runs it needs

    bytes = the buffers around it + what any chunk needs + chunk size * bytes per row

and the states that a carry has left for each chunk. A plan needs as much as its largest operation.
"""

import collections
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxcau.interpreters.cuts.program import Form, Program, Step, Total, Var
from jaxcau.interpreters.graph.memory import Activity, Buffer, Profile, bytes_inside
from jaxcau.interpreters.plan.schedule import PlannedPass, Schedule
from jaxcau.interpreters.plan.windows import rows_in
from jaxcau.interpreters.ways.chunks import OWN, Cut
from jaxcau.jaxprs import compat, traits

Item = Step | PlannedPass


class StoredRows(NamedTuple):
    """Stands for the buffer in which passes store the chunks of `var`."""

    var: Var


class ChunkBytes(NamedTuple):
    """The most bytes that a pass holds at once for one chunk."""

    fixed: float
    """Whatever its size: the largest part of a total, a loop along the rows, and the overlaps."""
    per_row: float

    def at(self, size: float) -> float:
        return self.fixed + size * self.per_row


class Footprint:
    """The bytes of a schedule on one device."""

    def __init__(self, schedule: Schedule, counts: Callable[[Hashable], bool] = bool) -> None:
        """`counts` says which buffers to count, by their keys. By default it is all."""
        self.schedule = schedule
        self._chunks: dict[PlannedPass, ChunkBytes] = {}
        self.states: dict[PlannedPass, float] = {}
        """During each pass, the bytes that carries have left for each of its chunks."""
        operations = [
            own._replace(outputs={key: size * counts(key) for key, size in own.outputs.items()})
            for own in self._operations()
        ]
        self._profile = Profile(operations, set(schedule.program.outputs))
        self.around: dict[Item, float] = dict(zip(schedule.items, self._profile.alive, strict=True))
        """The bytes that are alive while each item runs, less what it needs inside."""

    @functools.cached_property
    def floor(self) -> float:
        """The least that it needs, however far its passes and its loops are cut."""
        steps = (item for item in self.around if isinstance(item, Step) and not item.bodies)
        whole = (self.around[step] + bytes_in_step(step) for step in steps)
        return max([self._packed_rows, *self.around.values(), *whole])

    @property
    def _packed_rows(self) -> float:
        """Passes leave XLA no freedom in the order, so where it will put their arrays is known."""
        items = self.schedule.items
        return self._profile.packed(lambda buffer: isinstance(items[buffer.first], PlannedPass))

    def chunk(self, pass_: PlannedPass) -> ChunkBytes:
        """It is slow to find, and one pass is often enough to rule a schedule out."""
        if pass_ not in self._chunks:
            self._chunks[pass_] = chunk_bytes(pass_)
        return self._chunks[pass_]

    def around_chunks(self, pass_: PlannedPass, size: int) -> float:
        """The bytes around a pass, with the states that carries leave for its chunks of `size`."""
        return self.around[pass_] + self.states[pass_] * pass_.rows.num_chunks(size)

    def alive_during(self, item: Item) -> list[Buffer]:
        """The largest first. A key is a `Var`, a `StoredRows` one, or a `Total`."""
        number = self.schedule.items.index(item)
        alive = (b for b in self._profile.buffers if b.first <= number <= b.last)
        return sorted(alive, key=lambda buffer: -buffer.size)

    def _operations(self) -> Iterator[Activity]:
        results = set(self.schedule.program.outputs)
        started: set[Total] = set()
        stacks: dict[Hashable, Hashable] = {}
        notes: collections.Counter[Hashable] = collections.Counter()
        for item in self.schedule.items:
            if isinstance(item, Total):  # Its outputs take the place of what was added up.
                yield Activity(None, item.inputs, {}, continues=dict.fromkeys(item.outputs, item))
                continue
            if isinstance(item, Step):
                yield Activity(item.node, item.inputs, {x: x.local_bytes for x in item.outputs})
                continue
            reads: list[Hashable] = [*_really_shared(item), *(var for var, _ in item.sliced)]
            reads += [stacks[var] for var in (*item.recalled, *reads) if var in stacks]
            stacks |= {var: StoredRows(var) for var in item.kept_whole}
            made: dict[Hashable, float] = {
                stacks[var] if var in item.kept_whole else var: var.local_bytes
                for var in item.written
            }
            for total, _ in item.terms:
                if total not in started:
                    made[total] = sum(x.value.nbytes for x in total.outputs if x not in results)
                    started.add(total)
                reads.append(total)
            taken_over = {new: stacks[old] for new, old in item.reused_buffers() if old in stacks}
            for var in item.stored:
                if not var.cut:
                    notes[item.rows] += var.value.nbytes
                elif var in taken_over:
                    stacks[var] = taken_over[var]
                else:
                    stacks[var] = StoredRows(var)
                    made[stacks[var]] = var.local_bytes
            self.states[item] = notes[item.rows]
            notes[item.rows] -= sum(var.value.nbytes for var in item.freed if not var.cut)
            yield Activity(None, reads, made)


def _really_shared(pass_: PlannedPass) -> list[Var]:
    """A scan that goes on from a stored state names its first carries, but does not read them."""
    reads = collections.Counter(var for step in pass_.steps for var in step.inputs)
    for step in pass_.steps:
        if step.node.name == "scan" and step.inputs and step.inputs[0].form is Form.NOTE:
            constants, carries = compat.scan_counts(step.node.eqn)
            reads.subtract(step.inputs[1 + constants :][:carries])
    return [var for var in pass_.shared if reads.get(var, 1)]


def bytes_in_step(step: Step) -> float:
    """What a step on whole arrays needs inside."""
    return 0 if step.is_helper else bytes_inside(step.node)


def chunk_bytes(pass_: PlannedPass) -> ChunkBytes:
    parts = (var for _, term in pass_.terms for var in term)
    # A step that folds into its total updates it directly, and makes no separate part.
    separate = (var for var in parts if not (var.producer and var.producer.folds_into))
    largest_part = max((var.value.nbytes for var in separate), default=0)
    loops = (step for step in pass_.steps if step.node.bodies and not step.inner)
    fixed = largest_part + max(map(bytes_in_step, loops), default=0)
    fixed += _bytes_prepared(pass_)
    per_row = _bytes_in_pass(pass_, 0)
    if not pass_.is_plain:
        longer = (step.cut.extra / step.cut.inner for step in pass_.goals if step.cut)
        fixed += _bytes_in_pass(pass_, 1) + per_row * max([pass_.least_last - 1, 0, *longer])
    return ChunkBytes(fixed + bytes_of_seams(pass_), per_row)


def _bytes_prepared(pass_: PlannedPass) -> float:
    """Each lives from its first reader to its last, unless it is only a view of its source."""
    spans: dict[Var, list[int]] = collections.defaultdict(list)
    for number, step in enumerate(pass_.steps if pass_.prepared else ()):
        for var in filter(pass_.prepared.get, step.inputs):
            spans[var].append(number)
    copies = [x for x in spans if any(s.node.name not in traits.VIEWS for s in pass_.prepared[x])]
    starts = (spans[var][0] for var in copies)
    return max(
        (
            sum(x.value.nbytes for x in copies if spans[x][0] <= now <= spans[x][-1])
            for now in starts
        ),
        default=0,
    )


def bytes_of_seams(pass_: PlannedPass) -> float:
    """Those that come into a chunk, and those that leave it."""
    return 2 * sum(var.value.nbytes * rows_in([own], cut)[1] for var, cut, own in pass_.seams)


def share_read(pass_: PlannedPass, var: Var, cut: Cut) -> tuple[float, float]:
    """How much of an array a chunk reads: for each of its rows, and whatever its size."""
    return rows_in([OWN] if pass_.is_plain else pass_.windows.of_source(var, cut), cut)


def _bytes_in_pass(pass_: PlannedPass, which: int) -> float:
    """For each row of a chunk if `which` is 0, and for its overlaps if it is 1."""
    sliced = {
        var: var.value.nbytes * share_read(pass_, var, cut)[which] for var, cut in pass_.sliced
    }
    arguments = sum(size for var, size in sliced.items() if var.form is Form.WHOLE)
    first: dict[Hashable, float] = {x: size for x, size in sliced.items() if x.form is Form.ROWS}
    first |= {x: x.value.nbytes * rows_in([OWN], x.cut)[which] for x in pass_.recalled if x.cut}
    last = [*pass_.written, *pass_.stored]
    return arguments + _peak(pass_.steps, first, last, lambda step: pass_.share_of(step)[which])


def _peak(
    steps: Sequence[Step],
    first: Mapping[Hashable, float],
    last: Iterable[Var],
    share_of: Callable[[Step], float],
) -> float:
    """The most bytes alive at once, if each of `steps` makes this share of its rows.

    `first` is alive at the start, and `last` is what they are run for. All else that no step reads,
    such as what a scan stacks for a later pass, is dead code.
    """
    used = {*last, *(var for step in steps for var in step.inputs)}

    def sizes(variables: Iterable[Var], share: float) -> dict[Hashable, float]:
        return {x: x.value.nbytes * share if x.cut and x in used else 0 for x in variables}

    def operation(step: Step) -> Activity:
        share, node = share_of(step), step.node
        if step.rows and not step.is_helper and (not node.bodies or node.name == "chunked"):
            inside = [bytes_inside(node) * share]
        else:
            inside = [_peak_of_body(body, share) for body in step.inner]
        # XLA does not fuse through the masks and the shifts that neighbouring rows need.
        fusible = None if step.nears else node
        return Activity(fusible, step.inputs, sizes(step.outputs, share), max(inside, default=0))

    return Profile([Activity(None, (), first), *map(operation, steps)]).peak


def _peak_of_body(body: Program, share: float) -> float:
    used = {*body.outputs, *(var for step in body.steps for var in step.inputs)}
    first: dict[Hashable, float] = {
        x: x.value.nbytes * share for x in body.inputs if x.cut and x in used
    }
    return _peak(body.steps, first, body.outputs, lambda _: share)
