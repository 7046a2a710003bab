"""Running one segment, for all the objects of its kind."""

import functools
from collections.abc import Iterator, Sequence

from jax import Array

from jaxcau.interpreters.kinds.graph import Arrays, Contribution, GroupStep, Symbol
from jaxcau.interpreters.kinds.stages import Segment
from jaxcau.jaxprs.mapping import Axis, dims_of, vmap_flat
from jaxcau.primitives.axes import Label
from jaxcau.primitives.reducing import (
    Axes,
    Parts,
    Reduction,
    reduce_locally,
    reduce_with_derivative,
)
from jaxcau.primitives.reductions import SUM
from jaxcau.rules.batching import align_parts


def reduce_here(reduction: Reduction, parts: Parts, axes: Axes) -> list[Array]:
    """Reduce over `axes` with the reduction's own derivative, and join no further batch axis."""
    if reduction == SUM:
        return reduce_locally(reduction, parts, axes)
    return reduce_with_derivative(reduction, axes, list(parts))


def run_segment(
    segment: Segment, axis: Axis, arrays: Arrays
) -> tuple[Arrays, dict[Contribution, list[Array]]]:
    """Return the arrays that are read after the segment, and its partial result for each pool."""
    read = [value for step in segment.steps for value in step.inputs]
    read += [part for _, contribution in segment.pooled for part in contribution.parts]
    known = {v: (arrays[v], 0 if v.mapped else None) for v in read if v in arrays}
    runs = list(_by_label(segment.steps))
    last_run = {value: i for i, (_, steps) in enumerate(runs) for s in steps for value in s.inputs}
    results = [
        *segment.kept,
        *(part for _, contribution in segment.pooled for part in contribution.parts),
    ]
    last_run |= dict.fromkeys(results, len(runs))
    # Each run is one vmap. It returns only the values that something later reads.
    for i, (label, steps) in enumerate(runs):
        inputs = list(dict.fromkeys(v for step in steps for v in step.inputs if v in known))
        outputs = [v for step in steps for v in step.outputs if last_run.get(v, i) > i]
        function = functools.partial(_run_steps, steps, inputs, outputs)
        operands, dims = [known[v][0] for v in inputs], [known[v][1] for v in inputs]
        ys, mapped = vmap_flat(function, axis.named(label or axis.name), operands, dims)
        known.update(zip(outputs, zip(ys, dims_of(mapped), strict=True), strict=True))

    totals = {}
    for pool, contribution in segment.pooled:
        parts, part_dims = zip(*(known[part] for part in contribution.parts), strict=True)
        axes = (0, *(position + 1 for position in contribution.axes))
        totals[contribution] = reduce_here(
            pool.reduction, align_parts(axis, parts, part_dims), axes
        )
    return {v: axis.to_front(*known[v]) if v.mapped else known[v][0] for v in segment.kept}, totals


def _by_label(steps: Sequence[GroupStep]) -> Iterator[tuple[Label | None, list[GroupStep]]]:
    """The longest runs of steps that can share a vmap."""
    label, run = None, []
    for step in steps:
        if step.label and label and step.label != label:
            yield label, run
            run = []
        label = step.label or label
        run.append(step)
    if run:
        yield label, run


def _run_steps(
    steps: list[GroupStep], inputs: list[Symbol], outputs: list[Symbol], *xs: Array
) -> list[Array]:
    known = dict(zip(inputs, xs, strict=True))
    for step in steps:
        known.update(zip(step.outputs, step.apply(*(known[v] for v in step.inputs)), strict=True))
    return [known[value] for value in outputs]
