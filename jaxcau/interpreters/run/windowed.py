"""Runs the steps of a pass on their windows: see `plan/windows`.

A step with two windows becomes two steps, each with variables of its own. Each operand gets a
variable too, which stands for the rows that this step wants, and is cropped from those at hand.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax import Array

from jaxcau.interpreters.cuts.evaluating import Read, run_steps
from jaxcau.interpreters.cuts.program import Step, Var
from jaxcau.interpreters.plan.windows import Windows, rows_needed, wanted
from jaxcau.interpreters.run.copies import EqualCopies, computed_once
from jaxcau.interpreters.ways.chunks import OWN, Chunk, Cut, Window
from jaxcau.jaxprs.shardings import with_length, zeros_of

Sources = Mapping[tuple[Var, Cut], Mapping[Window, Array]]
"""What a chunk has been given of each array that it does not compute."""


def run_on_windows(
    steps: Sequence[Step],
    windows: Windows,
    chunk: Chunk,
    sources: Sources,
    read_plain: Read,
    arrays: dict[Var, Any],
    equal: EqualCopies,
) -> Read:
    """As `run_steps`. Returns a function that reads the chunk's own rows of a value."""
    copies: dict[Var, dict[Window, Var]] = {}
    crops: dict[Var, Callable[[], Array]] = {}
    reread = _read_on_several_windows(steps, windows)

    def crop(var: Var, cut: Cut, window: Window) -> Array:
        held = sources.get((var, cut)) or {w: arrays[x] for w, x in copies.get(var, {}).items()}
        return _crop(chunk.at(window), var, cut, held)

    def operand(var: Var, cut: Cut | None, window: Window) -> Var:
        if cut is None:
            return var
        if var.cut == cut and list(copies.get(var, ())) == [window]:
            return copies[var][window]
        crops[new := Var(var.value, var.form, cut)] = functools.partial(crop, var, cut, window)
        return new

    def read(var: Var, cut: Cut | None) -> Array:
        return crops[var]() if var in crops else read_plain(var, cut)

    def settled(var: Var, window: Window, x: Array) -> Array:
        if var.cut and (var.has_seam or (var.is_fork and var in reread)):
            return equal.add(var, var.cut, window, x)
        # XLA would fuse it into each shifted read. A stencil's work then grows exponentially.
        return computed_once(x) if var.cut and var in reread else x

    def apply(step: Step, window: Window, chunk: Chunk, *operands: Any) -> Any:
        results = step.apply(chunk if window == OWN else chunk.at(window), *operands)
        if step.folds_into:
            return results
        return [settled(var, window, x) for var, x in zip(step.outputs, results, strict=True)]

    spread = []
    for step in steps:
        for number, window in enumerate(windows.of_step[step]):
            reads = enumerate(zip(step.inputs, step.reads, strict=True))
            inputs = [operand(var, cut, wanted(step, i, window)) for i, (var, cut) in reads]
            outputs = list(map(dataclasses.replace, step.outputs)) if number else step.outputs
            for var, copy in zip(step.outputs, outputs, strict=True):
                copies.setdefault(var, {})[window] = copy
            own = functools.partial(apply, step, window)
            spread.append(dataclasses.replace(step, inputs=inputs, outputs=outputs, apply=own))
    run_steps(spread, chunk, arrays, read)
    return lambda var, cut: read(operand(var, cut, windows.own(cut)), cut)


def _read_on_several_windows(steps: Sequence[Step], windows: Windows) -> set[Var]:
    reads = {
        (var, wanted(step, position, window))
        for step in steps
        for window in windows.of_step[step]
        for position, var in enumerate(step.inputs)
        if step.reads[position]
    }
    return {var for var, count in collections.Counter(var for var, _ in reads).items() if count > 1}


def _crop(chunk: Chunk, var: Var, cut: Cut, held: Mapping[Window, Array]) -> Array:
    """The chunk's window, from the one that has all of its rows that exist."""
    window = chunk.window
    for needed in rows_needed(window, cut):
        own = next(other for other in held if other.covers(needed))
        return held[own] if own == window else chunk.take_from(held[own], cut, own)
    return zeros_of(with_length(var.value.aval, cut.axis, cut.outer * chunk.count(cut)))
