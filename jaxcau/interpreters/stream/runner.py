"""Calling the compiled passes, a chunk at a time."""

import contextlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxcau.interpreters.cuts.program import Total, Var
from jaxcau.interpreters.run.progress import RowsBar
from jaxcau.interpreters.stream.compiling import CompiledPass, CompiledSteps, StreamPlan
from jaxcau.interpreters.stream.host import (
    FileStore,
    MemoryStore,
    from_host,
    host_type,
    is_key,
)
from jaxcau.interpreters.stream.sources import Source, write_rows
from jaxcau.interpreters.ways.chunks import Cut


def run_stream(
    plan: StreamPlan,
    arguments: Sequence[Any],
    spill_to: str | os.PathLike[str] | None,
    progress: bool,
) -> list[Any]:
    """`arguments` has a `Source` for each that is cut."""
    with contextlib.ExitStack() as cleanup:
        run = _Run(plan, arguments, spill_to, cleanup)
        # The reader stops before any store is closed.
        with ThreadPoolExecutor(1, "jaxcau-reader") as reader:
            return run.all_passes(reader, progress)


class _Run:
    def __init__(
        self,
        plan: StreamPlan,
        arguments: Sequence[Any],
        spill_to: str | os.PathLike[str] | None,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._plan, self._spill_to, self._cleanup = plan, spill_to, cleanup
        inputs = dict(zip(plan.schedule.program.inputs, arguments, strict=True))
        self._on_host = {var: x for var, x in inputs.items() if isinstance(x, Source)}
        self._on_device = {var: x for var, x in inputs.items() if var not in self._on_host}
        self._stores: dict[Var, MemoryStore | FileStore] = {}
        self._totals: dict[Total, Sequence[jax.Array]] = {}

    def all_passes(self, reader: ThreadPoolExecutor, progress: bool) -> list[Any]:
        program, passes = self._plan.schedule.program, self._plan.schedule.passes
        work = [1 + sum(step.work.total for step in p.steps) for p in passes]
        bar = RowsBar(work, [p.rows.length for p in passes]) if progress else None
        last_use = {var: item for item in self._plan.compiled for var in item.whole}
        last_use |= dict.fromkeys(program.outputs)  # type: ignore[arg-type]
        for item in self._plan.compiled:
            whole = list(map(self._whole, item.whole))
            if isinstance(item, CompiledSteps):
                results = item.run(whole, [self._totals.pop(total) for total in item.totals])
                self._on_device.update(zip(item.outputs, results, strict=True))
            else:
                self._one_pass(
                    item, whole, reader, bar.for_pass(passes.index(item.planned)) if bar else None
                )
            for var in item.whole:
                if last_use[var] is item:
                    self._on_device.pop(var, None)
        outputs, seen = [], set()
        for x in map(self._result, program.outputs):  # A NumPy array can be changed in place.
            outputs.append(x.copy() if id(x) in seen and isinstance(x, np.ndarray) else x)
            seen.add(id(x))
        return outputs

    def _whole(self, var: Var) -> Any:
        if var not in self._on_device:
            source = self._on_host.get(var)
            x = var.value.constant if source is None else source.read_all()
            self._on_device[var] = x if source is None else from_host(x, var.value.aval)
        return self._on_device[var]

    def _result(self, var: Var) -> Any:
        if is_key(var.value.aval):
            return self._whole(var)
        if source := self._on_host.get(var):
            return source.array if var.producer else source.read_all()
        has_rows = var.value in self._plan.schedule.program.from_batch
        return np.array(self._whole(var)) if has_rows else self._whole(var)

    def _one_pass(
        self,
        compiled: CompiledPass,
        whole: list[Any],
        reader: ThreadPoolExecutor,
        report: Callable[[int], None] | None,
    ) -> None:
        """While chunk i runs, chunk i + 1 is read and the outputs of chunk i - 1 are written."""
        planned = compiled.planned
        whole = jax.device_put(whole)  # Once, and not for each chunk.
        chunks = [
            (start, min(compiled.size, planned.rows.length - start))
            for start in range(0, planned.rows.length, compiled.size)
        ]
        chunks = chunks[::-1] if planned.reverse else chunks
        types = [host_type(var.value.aval) for var in planned.written]
        written = [np.empty(aval.shape, aval.dtype) for aval in types]
        stores = [self._new_store() for _ in planned.stored]

        readers = [self._on_host[var].reader(cut, compiled.size) for var, cut in compiled.from_host]

        def read(start: int, size: int) -> tuple[list[np.ndarray], list[list[np.ndarray]]]:
            pieces = [read_rows(start, size) for read_rows in readers]
            return pieces, [self._stores[var].get(start) for var in planned.recalled]

        def write(
            start: int,
            size: int,
            pieces: list[jax.Array],
            stored: list[list[jax.Array]],
            done: jax.Array,
        ) -> None:
            done.block_until_ready()  # Or Python would run ahead, and fill the device with chunks.
            for var, array, piece in zip(planned.written, written, pieces, strict=True):
                write_rows(array, var.cut or Cut(0, planned.rows), start, np.asarray(piece))
            for store, arrays in zip(stores, stored, strict=True):
                store.put(start, size, arrays)
            if report:
                report(size)

        state = compiled.begin(whole, compiled.earlier_totals(self._totals))
        upcoming, running = reader.submit(read, *chunks[0]), None
        for number, (start, size) in enumerate(chunks, 1):
            inputs = upcoming.result()
            if number < len(chunks):
                upcoming = reader.submit(read, *chunks[number])
            state, pieces, stored, done = compiled.advance(size, state, whole, *inputs)
            if running:
                write(*running)
            running = start, size, pieces, stored, done
        if running:
            write(*running)

        self._totals |= compiled.end(state)
        for var in planned.freed:
            self._stores.pop(var).close()
        self._stores.update(zip(planned.stored, stores, strict=True))
        for var, array, aval in zip(planned.written, written, types, strict=True):
            self._on_host[var] = Source(
                array, aval, var.cut.axis if var.cut else 0, "a stored value"
            )

    def _new_store(self) -> MemoryStore | FileStore:
        store = MemoryStore() if self._spill_to is None else FileStore(self._spill_to)
        self._cleanup.callback(store.close)
        return store
