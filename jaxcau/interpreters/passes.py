"""Running one pass, on one chunk or on a whole group."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxcau.interpreters.graph import Step, Value
from jaxcau.interpreters.loop import ROWS, Result
from jaxcau.interpreters.stages import Pass
from jaxcau.jaxprs.mapping import Axis, dims_of, vmap_flat
from jaxcau.jaxprs.shardings import cast_like, shard_axis
from jaxcau.primitives.axes import Label
from jaxcau.primitives.pool import reduce_locally, tangent_sums
from jaxcau.primitives.reductions import SUM, Axes, Parts, Reduction, share_of
from jaxcau.rules.batching import align_parts
from jaxcau.rules.zeros import has_tangent


@dataclasses.dataclass(frozen=True)
class AnyChunk(Reduction):
    """Parts: `(value, count)`, for a value that every chunk computes alike."""

    @staticmethod
    def parts_of(value: Any) -> Parts:
        return [value, cast_like(jnp.ones(jnp.shape(value), jnp.float32), jax.typeof(value))]

    def reduce(self, parts: Parts, axes: Axes) -> Parts:
        value, count = parts
        sizes = [1 if axis in axes else size for axis, size in enumerate(value.shape)]
        for axis in axes:  # A sharded axis cannot be sliced.
            value = shard_axis(value, axis, None)
        return lax.slice(value, [0] * value.ndim, sizes), jnp.sum(count, axes, keepdims=True)

    def tangent_terms(self, totals: Parts, parts: Parts, tangents: Parts) -> Parts:
        return None if tangents[0] is None else share_of(tangents[0], parts[1], totals[1]), None


def reduce_here(reduction: Reduction, parts: Parts, axes: Axes) -> list[Any]:
    """Reduce over `axes` with the reduction's own derivative, and join no further batch axis."""
    if reduction == SUM:
        return reduce_locally(reduction, parts, axes)
    return _reduce_with_derivative(reduction, axes, list(parts))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _reduce_with_derivative(reduction: Reduction, axes: Axes, parts: Parts) -> list[Any]:
    return reduce_locally(reduction, parts, axes)


@functools.partial(_reduce_with_derivative.defjvp, symbolic_zeros=True)
def _reduce_jvp(reduction: Reduction, axes: Axes, primals: Any, tangents: Any) -> Any:
    zero = jax.custom_derivatives.SymbolicZero
    totals = _reduce_with_derivative(reduction, axes, *primals)
    present = [None if isinstance(tangent, zero) else tangent for tangent in tangents[0]]
    sums = tangent_sums(reduction, totals, primals[0], present, axes)
    return totals, [
        zero(jax.typeof(total).to_tangent_aval())
        if term is None or not has_tangent(jax.typeof(total))
        else term
        for total, term in zip(totals, sums, strict=True)
    ]


def operands_of(own: Pass) -> list[Value]:
    """What the pass reads and does not compute."""
    computed = {value for step in own.steps for value in step.outputs}
    read = [*(value for step in own.steps for value in step.inputs), *own.results]
    return list(dict.fromkeys(value for value in read if value not in computed))


def results_of(own: Pass) -> tuple[Result, ...]:
    """How the outputs of `run_pass` combine across chunks."""
    written = [ROWS if value.mapped else Result(AnyChunk(), 2) for value in own.written]
    return *written, *(Result(pool.reduction, len(pool.outputs)) for pool, _ in own.pooled)


def run_pass(own: Pass, axis: Axis, operands: dict[Value, Any]) -> list[Any]:
    """For `axis.size` examples: the rows that the pass writes, and their part of each pool."""
    known = {value: (x, 0 if value.mapped else None) for value, x in operands.items()}
    runs = list(_by_label(own.steps))
    last_run = {value: i for i, (_, steps) in enumerate(runs) for s in steps for value in s.inputs}
    last_run |= dict.fromkeys(own.results, len(runs))
    for i, (label, steps) in enumerate(runs):
        inputs = list(dict.fromkeys(v for step in steps for v in step.inputs if v in known))
        outputs = [v for step in steps for v in step.outputs if last_run.get(v, i) > i]
        function = functools.partial(_run_steps, steps, own.repeated, inputs, outputs)
        arrays, dims = [known[v][0] for v in inputs], [known[v][1] for v in inputs]
        results, mapped = vmap_flat(function, axis.named(label or axis.name), arrays, dims)
        known.update(zip(outputs, zip(results, dims_of(mapped), strict=True), strict=True))

    flat: list[Any] = []
    for value in own.written:
        x, dim = known[value]
        flat += [axis.to_front(x, dim)] if value.mapped else AnyChunk.parts_of(x)
    for pool, contribution in own.pooled:
        parts, part_dims = zip(*(known[part] for part in contribution.parts), strict=True)
        axes = (0, *(position + 1 for position in contribution.axes))
        flat += reduce_here(pool.reduction, align_parts(axis, parts, part_dims), axes)
    return flat


def _by_label(steps: Sequence[Step]) -> Iterator[tuple[Label | None, list[Step]]]:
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
    steps: list[Step], repeated: set[Step], inputs: list[Value], outputs: list[Value], *xs: Any
) -> list[Any]:
    known = dict(zip(inputs, xs, strict=True))
    for step in steps:
        apply = step.repeat if step in repeated and step.repeat else step.apply
        known.update(zip(step.outputs, apply(*(known[v] for v in step.inputs)), strict=True))
    return [known[value] for value in outputs]
