"""Runs a pass as one compiled loop over the full chunks.

With 250 rows in chunks of 100, the loop has two iterations, and the *remainder* of 50 rows runs
outside it as a short chunk. Padding it to full size would repeat effects, and could produce NaN.
The remainder runs first if the order is free, so that its parts are the accumulators' first values.
If an array such as `x[1:]` ends elsewhere than the rows do, there is always a remainder, and it
takes each array up to its own end.

Invariant: after each chunk, the `_Carry` holds the written rows and stored values of all the chunks
that have run, and their parts have been added to the totals.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from jaxcau.interpreters.cuts.program import Total
from jaxcau.interpreters.run.chunk_work import ChunkInputs, ChunkOutputs, ChunkWork, Slice, Stored
from jaxcau.interpreters.run.copies import first_seams
from jaxcau.interpreters.run.devices import by_device, from_devices, window_reader
from jaxcau.interpreters.run.progress import Bar
from jaxcau.interpreters.run.totals import Accumulator, Parts, merge
from jaxcau.interpreters.run.whole_steps import Arrays, first_state
from jaxcau.interpreters.ways.chunks import Chunk, Cut, along_axis
from jaxcau.interpreters.ways.way import SUMMED, replaced
from jaxcau.jaxprs.shardings import as_type, cast_like, with_a_mesh, zeros_of
from jaxcau.jaxprs.tracing import Aval
from jaxcau.primitives.shards import Shards

Index = int | Array

Fetched = dict[int, Stored]
"""Chunks that were read ahead of time, by their position in `PlannedPass.recalled`."""


class Stack(NamedTuple):
    """A value that one pass stores, chunk by chunk, for a later one."""

    full: Stored
    """Its full chunks, along a new leading axis."""
    remainder: Stored
    """Its short last chunk, or None if there is none."""


class _Carry(NamedTuple):
    """The state of the loop."""

    written: list[Array]
    """A buffer with room for all the rows, for each of `PlannedPass.written`."""
    stored: list[Stored]
    """A stack with room for all the full chunks, for each of `PlannedPass.stored`."""
    totals: list[Any]
    """For each of `ChunkWork.combined`: its `Parts` so far, or None before the first. Inside the
    loop it is the state of its `Accumulator`."""
    states: list[Parts]
    """The state of each of `ChunkWork.folded`, and then the seams."""
    fetched: Fetched
    """The next chunk of each recalled value whose buffer is being overwritten."""


def run_pass(work: ChunkWork, size: int, arrays: Arrays, title: str | None) -> None:
    """Run one pass, and put its results into `arrays`. With a `title` it shows a progress bar."""
    _Loop(work, size, arrays, title).run()


class _Loop:
    """One pass, with its inputs laid out for slicing. `run` is the place to start."""

    def __init__(self, work: ChunkWork, size: int, arrays: Arrays, title: str | None) -> None:
        pass_ = work.pass_
        self.work, self.pass_, self.shards, self.arrays = work, pass_, work.shards, arrays
        self.size, self.count, self.remainder = pass_.division(size)
        self.bar = title and Bar(title, self.count + bool(self.remainder))
        # Its result types are needed before the loop is traced. As a jit, it is still traced once.
        self.on_chunk = jax.jit(self.work.__call__, static_argnums=0)
        self.shared = [self.shards.replicate(arrays.whole_of(var)) for var in pass_.shared]
        self.sources = [self._reader(own) for own in work.slices]
        self.last: ChunkOutputs | None = None
        self.recalled: list[Stack] = [arrays.stored[var] for var in pass_.recalled]
        # From the position of a recalled value to that of the stored value that overwrites it.
        self.reused = {
            pass_.recalled.index(old): pass_.stored.index(new)
            for new, old in pass_.reused_buffers()
        }

    def run(self) -> None:
        """Make the first carry, run all the chunks, and put the results into `arrays`."""
        pass_, arrays, work = self.pass_, self.arrays, self.work
        folding = {step.folds_into: step for step in pass_.steps}
        states: list[Parts] = [
            list(map(self._for_each_device, first_state(total, folding[total], arrays)))
            for total in work.folded
        ]
        states.append(first_seams(pass_))
        types = self.on_chunk.eval_shape(self.size, self._start(0), self._inputs(0, states, {}))
        types = jax.tree.map(jax.typeof, types)
        states = jax.tree.map(as_type, states, types.states)
        written = [
            self._new_buffer(aval.update(shape=self._with_all_rows(aval.shape, cut)))
            for aval, cut in zip(types.written, self._written_cuts, strict=True)
        ]
        # A sum may have terms from earlier passes. On one device the loop goes on from them, and
        # on a mesh `_finish` adds them.
        totals = [None if self.shards.names else arrays.totals.pop(x, None) for x in work.combined]
        carry = _Carry(written=written, stored=[], totals=totals, states=states, fetched={})

        is_ordered = pass_.reverse is False or any(step.node.has_effects for step in pass_.steps)
        is_ordered |= bool(pass_.seams) and not pass_.reverse
        remainders: list[Stored] = [None] * len(pass_.stored)
        if not self.remainder:
            carry = self._run_full_chunks(carry, types, done=0)
        elif is_ordered:
            carry = self._run_full_chunks(carry, types, done=0)
            carry, remainders = self._run_remainder(carry, done=self.count + 1)
        else:
            carry, remainders = self._run_remainder(carry, done=1)
            carry = self._run_full_chunks(carry, types, done=1)
        self._finish(carry, remainders)

    # Reading and writing one chunk

    def _start(self, index: Index) -> Array:
        """The first row of chunk number `index`, counted on its device."""
        return jnp.asarray(index, int) * self.size

    def _axis(self, cut: Cut) -> int:
        """Where the rows are after `by_device`, which on a mesh puts the devices before them."""
        return cut.row_axis + bool(self.shards.names)

    def _with_all_rows(self, shape: tuple[int, ...], cut: Cut) -> tuple[int, ...]:
        """The `shape` of a chunk, with all the rows of a device in place of the chunk's."""
        length = cut.rows.local_length * cut.unit + (0 if self.shards.names else cut.extra)
        return replaced(shape, self._axis(cut), length)

    def _reader(self, own: Slice) -> Callable[[Index, int], Array]:
        """A function from the start and the size of a chunk to its slice."""
        x, axis = self.arrays.whole_of(own.var), self._axis(own.cut)
        if not own.is_plain:
            return window_reader(x, own.cut, own.window, self.shards)
        rows = by_device(x, own.cut, self.shards)
        return functools.partial(
            lax.dynamic_slice_in_dim, rows, axis=axis, allow_negative_indices=False
        )

    @property
    def _written_cuts(self) -> list[Cut]:
        return [var.cut for var in self.pass_.written if var.cut]

    def _inputs(self, index: Index, states: list[Parts], fetched: Fetched | None) -> ChunkInputs:
        """The inputs of chunk number `index`. `fetched` is None if that chunk is the remainder."""
        size = self.remainder if fetched is None else self.size
        sliced = [read(self._start(index), size) for read in self.sources]
        if fetched is None:
            return ChunkInputs(self.shared, sliced, [x.remainder for x in self.recalled], states)
        recalled = [
            fetched[i] if i in fetched else _chunk_of(stack.full, index)
            for i, stack in enumerate(self.recalled)
        ]
        return ChunkInputs(self.shared, sliced, recalled, states)

    def _write(self, buffers: list[Array], outputs: ChunkOutputs, index: Index) -> list[Array]:
        """`buffers`, with the rows of chunk number `index` written into them."""
        return [
            lax.dynamic_update_slice_in_dim(
                buffer,
                with_a_mesh(piece, jax.typeof(buffer).sharding.mesh),
                self._start(index) * cut.unit if cut.extra else self._start(index),
                self._axis(cut),
                allow_negative_indices=False,
            )
            for buffer, piece, cut in zip(buffers, outputs.written, self._written_cuts, strict=True)
        ]

    # The chunks

    def _run_remainder(self, carry: _Carry, done: int) -> tuple[_Carry, list[Stored]]:
        """Run the short chunk. Returns the new carry, and the values that this chunk stores.

        `done` is the number of chunks that the progress bar shows afterwards.
        """
        if self.pass_.least_last and not self.shards.names:
            outputs = self._last_chunk([stack.remainder for stack in self.recalled], carry.states)
        else:
            inputs = self._inputs(self.count, carry.states, None)
            outputs = self.on_chunk(self.remainder, self._start(self.count), inputs)
            if self.pass_.least_last:
                outputs = self._with_last_device(outputs, inputs)
        totals = [
            merge(total.combined or SUMMED, self.shards, old, new) if old else new
            for total, old, new in zip(self.work.combined, carry.totals, outputs.parts, strict=True)
        ]
        self._report(done)
        written = self._write(carry.written, outputs, self.count)
        return carry._replace(written=written, totals=totals, states=outputs.states), outputs.stored

    def _last_chunk(self, recalled: list[Stored], states: list[Parts]) -> ChunkOutputs:
        """Run the last of all the rows by themselves, with each array up to its end."""
        work = dataclasses.replace(self.work, shards=Shards(), is_last=True)
        start = jnp.asarray(self.pass_.rows.length - self.remainder, int)
        sliced = [
            own.form.split(Chunk(start, self.remainder, window=own.window).take_from(x, own.cut))
            for own in work.slices
            for x in [jnp.asarray(self.arrays.whole_of(own.var))]
        ]
        inputs = ChunkInputs(self.shared, sliced, recalled, states)
        return work(self.remainder, start, inputs)

    def _with_last_device(self, outputs: ChunkOutputs, inputs: ChunkInputs) -> ChunkOutputs:
        """All devices run the same shapes, so the last one's parts come from a second run."""
        recalled, states = jax.tree.map(lambda x: x[-1], (inputs.recalled, inputs.states))
        self.last = self._last_chunk(recalled, states)
        is_last = jnp.arange(self.shards.count) == self.shards.count - 1
        parts, states = jax.tree.map(
            lambda x, last: jnp.where(along_axis(is_last, 0, x), last[None], x),
            (outputs.parts, outputs.states),
            (self.last.parts, self.last.states),
        )
        return outputs._replace(parts=parts, states=states)

    def _run_full_chunks(self, carry: _Carry, types: ChunkOutputs, done: int) -> _Carry:
        """Run the loop. `types` are those of a full chunk's outputs, and `done` chunks have run."""
        accumulators = [
            Accumulator(total.combined or SUMMED, self.shards, self.count, starts_empty=not old)
            for total, old in zip(self.work.combined, carry.totals, strict=True)
        ]
        totals = [
            accumulator.first_state(avals, old)
            for accumulator, avals, old in zip(accumulators, types.parts, carry.totals, strict=True)
        ]
        old_buffers = {new: self.recalled[old].full for old, new in self.reused.items()}
        stored = [
            old_buffers[i] if i in old_buffers else jax.tree.map(self._new_stack, avals)
            for i, avals in enumerate(types.stored)
        ]

        def index_of(step: Index) -> Index:
            return self.count - 1 - step if self.pass_.reverse else step

        def fetch(stored: list[Stored], step: Index) -> Fetched:
            # If an iteration read a buffer and then overwrote it, XLA would copy all of it. So each
            # iteration writes first, and then reads the chunk that the next one needs.
            return {old: _chunk_of(stored[new], index_of(step)) for old, new in self.reused.items()}

        def iterate(step: Array, old: _Carry) -> _Carry:
            index = index_of(step)
            inputs = self._inputs(index, old.states, old.fetched)
            outputs = self.on_chunk(self.size, self._start(index), inputs)
            stored = jax.tree.map(functools.partial(_put_chunk, index), old.stored, outputs.stored)
            triples = zip(accumulators, old.totals, outputs.parts, strict=True)
            totals = [accumulator.add(state, parts, step) for accumulator, state, parts in triples]
            self._report(done + step + 1)
            written = self._write(old.written, outputs, index)
            new = _Carry(written, stored, totals, outputs.states, fetch(stored, step + 1))
            return jax.tree.map(lambda x, y: cast_like(x, jax.typeof(y)), new, old)

        first = carry._replace(stored=stored, totals=totals, fetched=fetch(stored, 0))
        last = lax.fori_loop(0, self.count, iterate, first)
        return last._replace(totals=[state[0] for state in last.totals])

    def _report(self, done: Index) -> None:
        if self.bar:
            jax.debug.callback(self.bar, done)

    # Before and after

    def _for_each_device(self, x: Array) -> Array:
        """On a mesh, a copy of `x` for each device, along a new leading axis."""
        if not self.shards.names:
            return x
        return self.shards.place(self.shards.device_axis().broadcast(self.shards.replicate(x)))

    def _new_stack(self, aval: Aval) -> Array:
        """A buffer for one value of this type from each full chunk."""
        return self._new_buffer(core.unmapped_aval(self.count, 0, aval))

    def _new_buffer(self, aval: Aval) -> Array:
        """An array that will be overwritten, so that its contents do not matter.

        They are made to depend on a result of the pass before. Otherwise XLA would allocate every
        such buffer at the start of the program.
        """
        zeros, latest = zeros_of(aval.update(weak_type=False)), self.arrays.latest
        if latest is None or jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended):
            return zeros
        if not jax.typeof(latest).manual_axis_type.varying <= aval.manual_axis_type.varying:
            return zeros
        return zeros + (latest != 0).astype(aval.dtype)

    def _finish(self, carry: _Carry, remainders: list[Stored]) -> None:
        """Put the written rows, the stored values and the totals into `arrays`."""
        pass_, arrays, shards = self.pass_, self.arrays, self.shards
        for number, (var, cut) in enumerate(zip(pass_.written, self._written_cuts, strict=True)):
            x = from_devices(carry.written[number], cut, shards)
            if cut.extra and self.last:
                x = _with_its_end(x, cut, self.last.written[number])
            arrays.whole[var] = as_type(x, var.value.aval)
        for var in pass_.freed:
            del arrays.stored[var]
        arrays.stored.update(zip(pass_.stored, map(Stack, carry.stored, remainders), strict=True))
        totals = [*carry.totals, *carry.states[:-1]]
        for total, parts in zip([*self.work.combined, *self.work.folded], totals, strict=True):
            arrays.totals[total] = _across_devices(total, parts, shards, arrays.totals.get(total))

        # Leave a cheap scalar of this pass, for the buffers of the next one to depend on.
        results = [x for total, _ in pass_.terms for x in arrays.totals[total]]
        if not shards.names:
            results += carry.written
        if numbers := [x for x in results if x.size and jnp.issubdtype(x.dtype, jnp.number)]:
            smallest = min(numbers, key=jnp.size)
            is_sharded = any(jax.typeof(smallest).sharding.spec)
            arrays.latest = smallest.sum() if is_sharded else smallest[(0,) * smallest.ndim]


def _with_its_end(x: Array, cut: Cut, last: Array) -> Array:
    """`x`, which has as many entries as the rows, cut short or completed from the `last` chunk."""
    x, axis = cut.split(x), cut.row_axis
    if cut.extra < 0:
        return cut.merge(lax.slice_in_dim(x, 0, cut.entries, 1, axis))
    return cut.merge(lax.concatenate([x, lax.slice_in_dim(last, -cut.extra, None, 1, axis)], axis))


def _across_devices(total: Total, parts: Parts, shards: Shards, earlier: Parts | None) -> Parts:
    """Combine the devices' `parts` of a total, and add what `earlier` passes gave."""
    if shards.names and total.combined:
        parts = total.combined.reduce(parts)
    return parts if earlier is None else merge(SUMMED, Shards(), earlier, parts)


def _chunk_of(stack: Stored, index: Index) -> Stored:
    return jax.tree.map(
        lambda x: lax.dynamic_index_in_dim(x, index, 0, False, allow_negative_indices=False), stack
    )


def _put_chunk(index: Index, stack: Array, x: Array) -> Array:
    x = with_a_mesh(x, jax.typeof(stack).sharding.mesh)
    return lax.dynamic_update_index_in_dim(stack, x, index, 0, allow_negative_indices=False)
