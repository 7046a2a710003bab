"""Calling the compiled passes, a chunk at a time."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcau.interpreters.cuts.program import Total, Var
from jaxcau.interpreters.run.progress import RowsBar
from jaxcau.interpreters.stream.compiling import (
    CompiledPass,
    CompiledSteps,
    PythonLoop,
    Shape,
    StreamPlan,
)
from jaxcau.interpreters.stream.control_flow import on_device, run_from_python
from jaxcau.interpreters.stream.host import (
    FileStore,
    MemoryStore,
    from_host,
    host_type,
    is_key,
    to_host,
)
from jaxcau.interpreters.stream.sources import Source, write_rows
from jaxcau.interpreters.ways.chunks import Chunk, Cut


def run_stream(
    plan: StreamPlan,
    arguments: Sequence[Any],
    spill_to: str | os.PathLike[str] | None,
    progress: bool,
) -> list[Any]:
    """`arguments` has a `Source` for each that is cut."""
    # The reader stops before any store is closed.
    with contextlib.ExitStack() as cleanup, ThreadPoolExecutor(1, "jaxcau-reader") as reader:
        return _Run(plan, arguments, _Shared(spill_to, cleanup, reader, progress)).results()


class _Shared(NamedTuple):
    """What a run shares with those of the bodies of its loops."""

    spill_to: str | os.PathLike[str] | None
    cleanup: contextlib.ExitStack
    reader: ThreadPoolExecutor
    progress: bool


class _Run:
    def __init__(self, plan: StreamPlan, arguments: Sequence[Any], shared: _Shared) -> None:
        self._plan, self._shared = plan, shared
        self._on_host: dict[Var, Source] = {}
        self._on_device: dict[Var, Any] = {}
        self._stores: dict[Var, MemoryStore | FileStore] = {}
        self._totals: dict[Total, Sequence[jax.Array]] = {}
        for var, x, axis in zip(plan.schedule.program.inputs, arguments, plan.in_axes, strict=True):
            self._put(var, x, axis is not None)

    def results(self) -> list[Any]:
        self._run_all()
        outputs, seen = [], set()
        for x in map(self._result, self._plan.schedule.program.outputs):
            is_shared = id(x) in seen and isinstance(x, np.ndarray)  # It can be changed in place.
            outputs.append(x.copy() if is_shared else x)
            seen.add(id(x))
        return outputs

    def _run_all(self) -> None:
        program, passes = self._plan.schedule.program, self._plan.schedule.passes
        work = [1 + p.work.total for p in passes]
        bar = RowsBar(work, [p.rows.length for p in passes]) if self._shared.progress else None
        last_use = {var: item for item in self._plan.compiled for var in item.whole}
        last_use |= dict.fromkeys(program.outputs)  # type: ignore[arg-type]
        for item in self._plan.compiled:
            if isinstance(item, PythonLoop):
                self._run_loop(item)
            elif isinstance(item, CompiledSteps):
                totals = [self._totals.pop(total) for total in item.totals]
                results = item.run(list(map(self._whole, item.whole)), totals)
                self._on_device.update(zip(item.outputs, results, strict=True))
            else:
                report = bar.for_pass(passes.index(item.planned)) if bar else None
                self._one_pass(item, list(map(self._whole, item.whole)), report)
            for var in item.whole:
                if last_use[var] is item:
                    self._on_device.pop(var, None)

    def _run_loop(self, loop: PythonLoop) -> None:
        def run_body(number: int, arguments: Sequence[Any]) -> list[Any]:
            run = _Run(loop.bodies[number], arguments, self._shared)
            run._run_all()
            return list(map(run._where_it_lies, loop.bodies[number].schedule.program.outputs))

        for var in loop.step.inputs:  # Rows leave the device while the loop runs.
            if var.value in self._plan.schedule.program.from_batch and var not in self._on_host:
                self._put(var, self._whole(var), True)
                del self._on_device[var]
        operands = list(map(self._where_it_lies, loop.step.inputs))
        results = run_from_python(loop.step.node, run_body, operands)
        for var, x in zip(loop.step.outputs, results, strict=True):
            self._put(var, x, var in loop.on_host)

    def _put(self, var: Var, x: Any, is_for_the_host: bool) -> None:
        """`x` is an array or a `Source`."""
        if not is_for_the_host:
            self._on_device[var] = on_device(x, var.value)
        elif isinstance(x, Source):
            self._on_host[var] = x
        else:
            array = np.asarray(to_host(jnp.asarray(x)))
            self._on_host[var] = Source(array, host_type(var.value.aval), 0, "a loop's value")

    def _where_it_lies(self, var: Var) -> Any:
        return self._on_host.get(var) or self._whole(var)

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
            is_own = var.producer and var.producer.rows
            return source.array if is_own else source.read_all()
        has_rows = var.value in self._plan.schedule.program.from_batch
        return np.array(self._whole(var)) if has_rows else self._whole(var)

    def _one_pass(
        self,
        compiled: CompiledPass,
        whole: list[Any],
        report: Callable[[int], None] | None,
    ) -> None:
        """While chunk i runs, chunk i + 1 is read and the outputs of chunk i - 1 are written."""
        planned, reader = compiled.planned, self._shared.reader
        whole = jax.device_put(whole)  # Once, and not for each chunk.
        chunks = compiled.chunks[::-1] if planned.reverse else compiled.chunks
        types = [host_type(var.value.aval) for var in planned.written]
        written = [np.empty(aval.shape, aval.dtype) for aval in types]
        stores = [self._new_store() for _ in planned.stored]

        @functools.cache
        def reader_of(var: Var, cut: Cut, number: int) -> Callable[[int, int], np.ndarray]:
            """Each window of an array has one, which holds the blocks around it."""
            return self._on_host[var].reader(cut, compiled.size)

        def read(start: int, shape: Shape) -> tuple[list[np.ndarray], list[list[np.ndarray]]]:
            pieces = []
            for (var, cut), own in itertools.groupby(compiled.from_host(shape), lambda x: x[:2]):
                for number, (*_, window) in enumerate(own):
                    chunk = Chunk(start, shape.size, window=window)
                    pieces += [reader_of(var, cut, number)(int(chunk.first(cut)), chunk.count(cut))]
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
        for number, (start, shape) in enumerate(chunks, 1):
            inputs = upcoming.result()
            if number < len(chunks):
                upcoming = reader.submit(read, *chunks[number])
            state, pieces, stored, done = compiled.advance(shape, state, whole, *inputs)
            if running:
                write(*running)
            running = start, shape.size, pieces, stored, done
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
        folder = self._shared.spill_to
        store = MemoryStore() if folder is None else FileStore(folder)
        self._shared.cleanup.callback(store.close)
        return store
