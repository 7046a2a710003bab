"""The operators of `whole_p`: the user's function, and a wrapper for each transformation of it.

    whole_batch(f)                  BatchFunction(f)
    vmap, on a batch axis           Pooled(inner)
    vmap, on an independent axis    Repeated(inner)
    jvp                             PushForward(inner)
    transpose                       PullBack(inner)

When the outermost operator runs, each `Pooled` adds its batch axis (a `BatchAxis`) to the list that
is passed inwards. So `BatchFunction` receives all batch axes, and can merge them into one.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcau.jaxprs.lists import scatter, select, split_at, substitute
from jaxcau.jaxprs.mapping import Size, dims_of
from jaxcau.jaxprs.rewriting import rename_axis, silence
from jaxcau.jaxprs.settings import Settings
from jaxcau.jaxprs.shardings import cast_like, shard_axis
from jaxcau.jaxprs.tracing import FlatFunction, has_custom_derivative, run, trace, types_of
from jaxcau.primitives.axes import INDEPENDENT, Label
from jaxcau.primitives.whole import BatchAxis, Operator, batch_axes_of, broadcast_batch_axes


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class BatchFunction(Operator):
    """`function(size, operands)`, whose per-example operands and outputs have one leading axis.

    A shared operand may yet be mapped on a batch axis, so that each example has a *copy* of it.
    Each example then gets the result of running the whole batch with its copy. That costs one
    evaluation for each example, and defines an example's share of that operand's gradient.
    """

    name: str
    function: Callable[[Size, Sequence[Array]], Sequence[Array]]
    per_example_in: tuple[bool, ...]
    per_example_out: tuple[bool, ...]
    settings: Settings
    """JAX's settings at the call. Under jit the function runs after their `with` blocks end."""
    unbatched: FlatFunction | None = None
    """Used when there is no batch at all, instead of a batch of one."""

    def mapped_outputs(self, mapped: Sequence[bool]) -> list[bool]:
        has_copies = any(self.copies(mapped))
        return [per_example or has_copies for per_example in self.per_example_out]

    def copies(self, mapped: Sequence[bool]) -> list[bool]:
        """Which operands are shared, and yet `mapped`."""
        pairs = zip(mapped, self.per_example_in, strict=True)
        return [is_mapped and not per_example for is_mapped, per_example in pairs]

    def run(self, operands: Sequence[Array], batch_axes: Sequence[BatchAxis]) -> list[Array]:
        with self.settings.restored():
            if not batch_axes and self.unbatched:
                return list(self.unbatched(*operands))
            merged = [
                merge_batch_axes(x, batch_axes, batch_axes_of(i, batch_axes))
                if self.per_example_in[i]
                else x
                for i, x in enumerate(operands)
            ]
            return self._run_copies(merged, batch_axes, 0)

    def _run_copies(
        self, operands: Sequence[Array], batch_axes: Sequence[BatchAxis], depth: int
    ) -> list[Array]:
        """Run the function once for each copy on the batch axes from `batch_axes[depth]` inwards.

        Of the run with copy `i`, only row `i` of each per-example output is kept.
        """
        sizes = tuple(batch_axis.axis.size for batch_axis in batch_axes)
        if depth == len(batch_axes):
            outputs = self.function(math.prod(sizes), operands)
            rows = select(outputs, self.per_example_out)
            split = [shard_axis(y, 0, None).reshape(sizes + y.shape[1:]) for y in rows]
            return substitute(outputs, self.per_example_out, split)
        copies = self.copies(batch_axes[depth].mapped)
        if not any(copies):
            return self._run_copies(operands, batch_axes, depth + 1)

        def with_one_copy(index: Array, *one_copy: Array) -> list[Array]:
            outputs = self._run_copies(one_copy, batch_axes, depth + 1)
            rows = select(outputs, self.per_example_out)
            kept = [lax.dynamic_index_in_dim(y, index, depth, keepdims=False) for y in rows]
            return substitute(outputs, self.per_example_out, kept)

        gathered = [shard_axis(x, 0, None) for x in select(operands, copies)]
        out_axes = [depth if per_example else 0 for per_example in self.per_example_out]
        return jax.vmap(with_one_copy, (0, *dims_of(copies)), out_axes, INDEPENDENT)(
            jnp.arange(sizes[depth]), *substitute(operands, copies, gathered)
        )


def merge_batch_axes(x: Array, batch_axes: Sequence[BatchAxis], has: Sequence[bool]) -> Array:
    """Broadcast `x`, which `has` some of the batch axes, to all, and merge those into one axis."""
    x = jnp.asarray(broadcast_batch_axes(x, batch_axes, has, [True] * len(batch_axes)))
    for position in range(len(batch_axes)):
        # The function may sort or contract the batch, which explicit sharding would refuse.
        x = shard_axis(x, position, None)
    return x.reshape(math.prod(x.shape[: len(batch_axes)]), *x.shape[len(batch_axes) :])


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Pooled(Operator):
    """`inner`, over one more batch axis."""

    name: str
    inner: Operator
    batch_axis: BatchAxis

    def mapped_outputs(self, mapped: Sequence[bool]) -> list[bool]:
        return self.inner.mapped_outputs(mapped)

    def run(self, operands: Sequence[Array], batch_axes: Sequence[BatchAxis]) -> list[Array]:
        return self.inner.run(operands, [*batch_axes, self.batch_axis])


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Repeated(Operator):
    """`inner`, once for each entry of an independent axis.

    The axis has a name only if `inner` has collectives over it.
    """

    name: str
    inner: Operator
    batch_axis: BatchAxis
    mapped_out: tuple[bool, ...]

    def mapped_outputs(self, mapped: Sequence[bool]) -> list[bool]:
        return self.inner.mapped_outputs(mapped)

    def run(self, operands: Sequence[Array], batch_axes: Sequence[BatchAxis]) -> list[Array]:
        def behind(flags: Sequence[bool], outer: Sequence[BatchAxis]) -> list[int | None]:
            """The position of this axis in each flagged value: after the batch axes it has."""
            return [sum(batch_axes_of(i, outer)) if flag else None for i, flag in enumerate(flags)]

        in_axes = behind(self.batch_axis.mapped, batch_axes)
        operands = [
            x if dim is None else shard_axis(x, dim, None)
            for x, dim in zip(operands, in_axes, strict=True)
        ]
        out_axes = behind(self.mapped_out, _output_batch_axes(self.inner, batch_axes))
        name, size = self.batch_axis.axis.name, self.batch_axis.axis.size
        label = Label(INDEPENDENT, name)

        def one_entry(*xs: Array) -> list[Array]:
            if name is None:
                return self.inner.run(xs, batch_axes)
            jaxpr, captured = trace(
                lambda *xs: self.inner.run(xs, batch_axes), types_of(xs), self.name
            )
            return run(rename_axis(jaxpr, name, label, size), *captured, *xs)

        def all_entries() -> list[Array]:
            return jax.vmap(one_entry, in_axes, out_axes, label, size)(*operands)

        # The outer vmap maps nothing. It lets the collectives be traced under their own name.
        return all_entries() if name is None else jax.vmap(all_entries, (), None, name, size)()


def _output_batch_axes(operator: Operator, batch_axes: Sequence[BatchAxis]) -> list[BatchAxis]:
    """The same batch axes, with which outputs are mapped on each instead of which operands."""
    return [
        BatchAxis(batch_axis.axis, tuple(operator.mapped_outputs(batch_axis.mapped)))
        for batch_axis in batch_axes
    ]


def under_derivative(operator: Operator, varied: Sequence[bool]) -> Operator:
    """`operator`, with the value that it has when its `varied` operands are differentiated.

    That value comes from the custom rules in the function, and may differ from the function's own.
    """
    if isinstance(operator, Pooled | Repeated):
        return dataclasses.replace(operator, inner=under_derivative(operator.inner, varied))
    if not isinstance(operator, BatchFunction):
        return operator
    batched, unbatched = operator.function, operator.unbatched
    return dataclasses.replace(
        operator,
        function=lambda size, xs: _value_of_rules(lambda *xs: batched(size, xs), varied, *xs),
        unbatched=unbatched and functools.partial(_value_of_rules, unbatched, varied),
    )


def _value_of_rules(function: FlatFunction, varied: Sequence[bool], *xs: Array) -> list[Array]:
    jaxpr, captured = trace(function, types_of(xs), "whole_batch")

    def of_varied(*varied_xs: Array) -> list[Array]:
        return run(jaxpr, *captured, *substitute(xs, varied, varied_xs))

    if any(map(has_custom_derivative, jaxpr.eqns)):
        # If it has no derivative, either that is never used, or `PushForward` raises.
        with contextlib.suppress(ValueError, NotImplementedError):
            return jax.linearize(of_varied, *select(xs, varied))[0]
    return of_varied(*select(xs, varied))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Derivative(Operator):
    """Takes the operands of `inner`, and then tangents or cotangents."""

    name: str
    inner: Operator
    varied: tuple[bool, ...]
    """The operands of `inner` that have a tangent."""
    observed: tuple[bool, ...]
    """The outputs of `inner` that have one."""

    def _differentiable(
        self,
        primals: Sequence[Array],
        batch_axes: Sequence[BatchAxis],
        inner_batch_axes: Sequence[BatchAxis],
    ) -> tuple[FlatFunction, list[Array]]:
        """`inner` as a function from `varied` to `observed`, and the point to evaluate it at."""
        primals = [
            broadcast_batch_axes(
                x, batch_axes, batch_axes_of(i, batch_axes), batch_axes_of(i, inner_batch_axes)
            )
            for i, x in enumerate(primals)
        ]
        jaxpr, captured = trace(
            lambda *xs: select(self.inner.run(xs, inner_batch_axes), self.observed),
            types_of(primals),
            self.name,
        )
        quiet = silence(jaxpr)  # The primal equation has printed already.

        def function(*varied: Array) -> list[Array]:
            return run(quiet, *captured, *substitute(primals, self.varied, varied))

        return function, select(primals, self.varied)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PushForward(_Derivative):
    """`(primals, tangents) -> output tangents`."""

    def _joined(self, mapped: Sequence[bool]) -> tuple[bool, ...]:
        """For each operand of `inner`, whether its primal or its tangent is mapped."""
        primals, tangents = split_at(mapped, len(self.varied))
        pairs = zip(primals, scatter(self.varied, tangents), strict=True)
        return tuple(bool(primal or tangent) for primal, tangent in pairs)

    def mapped_outputs(self, mapped: Sequence[bool]) -> list[bool]:
        return select(self.inner.mapped_outputs(self._joined(mapped)), self.observed)

    def run(self, operands: Sequence[Array], batch_axes: Sequence[BatchAxis]) -> list[Array]:
        count = len(self.varied)
        joined = [
            BatchAxis(batch_axis.axis, self._joined(batch_axis.mapped)) for batch_axis in batch_axes
        ]
        function, point = self._differentiable(operands[:count], batch_axes, joined)
        tangents = [
            broadcast_batch_axes(
                operands[slot],
                batch_axes,
                batch_axes_of(slot, batch_axes),
                batch_axes_of(i, joined),
            )
            for slot, i in enumerate(select(range(count), self.varied), start=count)
        ]
        return list(jax.jvp(function, point, list(map(cast_like, tangents, types_of(point))))[1])


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PullBack(_Derivative):
    """`(primals, output cotangents) -> cotangents`.

    Every varied operand is broadcast to all batch axes first. So for a shared operand each example
    gets its share of the cotangent, and the shares add up to the whole.
    """

    def mapped_outputs(self, mapped: Sequence[bool]) -> list[bool]:
        return [True] * sum(self.varied)

    def run(self, operands: Sequence[Array], batch_axes: Sequence[BatchAxis]) -> list[Array]:
        count = len(self.varied)
        everywhere = [True] * len(batch_axes)
        copied = [
            BatchAxis(
                batch_axis.axis,
                tuple(substitute(batch_axis.mapped[:count], self.varied, [True] * count)),
            )
            for batch_axis in batch_axes
        ]
        function, point = self._differentiable(operands[:count], batch_axes, copied)
        out_batch_axes = _output_batch_axes(self.inner, copied)
        observed = select(range(len(self.observed)), self.observed)

        def for_every_example(*varied: Array) -> list[Array]:
            return [
                broadcast_batch_axes(y, batch_axes, batch_axes_of(i, out_batch_axes), everywhere)
                for i, y in zip(observed, function(*varied), strict=True)
            ]

        outputs, pull_back = jax.vjp(for_every_example, *point)
        cotangents = [
            broadcast_batch_axes(
                operands[slot], batch_axes, batch_axes_of(slot, batch_axes), everywhere
            )
            for slot in range(count, len(operands))
        ]
        return list(pull_back(list(map(cast_like, cotangents, types_of(outputs)))))
