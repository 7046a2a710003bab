"""The operators of `whole_p`: the user's function, and its images under each transformation."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxcau.jaxprs.lists import scatter, select, split_at, substitute
from jaxcau.jaxprs.mapping import dims_of
from jaxcau.jaxprs.rewriting import rename_axis, silence
from jaxcau.jaxprs.settings import Settings
from jaxcau.jaxprs.shardings import cast_like, shard_axis
from jaxcau.jaxprs.tracing import FlatFunction, run, trace, types_of
from jaxcau.primitives.axes import INDEPENDENT, Label
from jaxcau.primitives.whole import Level, Operator, broadcast_levels, levels_of


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class BatchFunction(Operator):
    """`function(size, operands)`, whose per-example operands and outputs have one leading axis.

    If a shared operand is mapped, each example gets the result for its own copy of it. That costs
    one evaluation for each example, and defines an example's share of that operand's gradient.
    """

    name: str
    function: Callable[[Any, Sequence[Any]], Sequence[Any]]
    per_example_in: tuple[bool, ...]
    per_example_out: tuple[bool, ...]
    settings: Settings
    """Those of the call. Under jit it runs later, when their `with` blocks have ended."""
    unbatched: FlatFunction | None = None
    """Used when there is no batch at all, instead of a batch of one."""

    def mapped_outputs(self, mapped: Sequence[bool]) -> list[bool]:
        has_copies = any(self.copies(mapped))
        return [per_example or has_copies for per_example in self.per_example_out]

    def copies(self, mapped: Sequence[bool]) -> list[bool]:
        return [m and not own for m, own in zip(mapped, self.per_example_in, strict=True)]

    def run(self, operands: Sequence[Any], levels: Sequence[Level]) -> list[Any]:
        with self.settings.restored():
            if not levels and self.unbatched:
                return list(self.unbatched(*operands))
            merged = [
                merge_levels(x, levels, levels_of(i, levels)) if self.per_example_in[i] else x
                for i, x in enumerate(operands)
            ]
            return self._run_copies(merged, levels, 0)

    def _run_copies(self, operands: Sequence[Any], levels: Sequence[Level], depth: int) -> Any:
        sizes = tuple(level.axis.size for level in levels)
        if depth == len(levels):
            outputs = self.function(math.prod(sizes), operands)
            rows = select(outputs, self.per_example_out)
            split = [shard_axis(y, 0, None).reshape(sizes + y.shape[1:]) for y in rows]
            return substitute(outputs, self.per_example_out, split)
        copies = self.copies(levels[depth].mapped)
        if not any(copies):
            return self._run_copies(operands, levels, depth + 1)

        def with_own_copy(index: jax.Array, *own: Any) -> list[Any]:
            outputs = self._run_copies(own, levels, depth + 1)
            rows = select(outputs, self.per_example_out)
            own_rows = [lax.dynamic_index_in_dim(y, index, depth, keepdims=False) for y in rows]
            return substitute(outputs, self.per_example_out, own_rows)

        gathered = [shard_axis(x, 0, None) for x in select(operands, copies)]
        out_axes = [depth if per_example else 0 for per_example in self.per_example_out]
        return jax.vmap(with_own_copy, (0, *dims_of(copies)), out_axes, INDEPENDENT)(
            jnp.arange(sizes[depth]), *substitute(operands, copies, gathered)
        )


def merge_levels(x: Any, levels: Sequence[Level], has: Sequence[bool]) -> Any:
    x = jnp.asarray(broadcast_levels(x, levels, has, [True] * len(levels)))
    for position in range(len(levels)):
        # The function may sort or contract the batch, which explicit sharding would refuse.
        x = shard_axis(x, position, None)
    return x.reshape(math.prod(x.shape[: len(levels)]), *x.shape[len(levels) :])


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Pooled(Operator):
    """`inner`, over one more batch axis."""

    name: str
    inner: Operator
    level: Level

    def mapped_outputs(self, mapped: Sequence[bool]) -> list[bool]:
        return self.inner.mapped_outputs(mapped)

    def run(self, operands: Sequence[Any], levels: Sequence[Level]) -> list[Any]:
        return self.inner.run(operands, [*levels, self.level])


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Repeated(Operator):
    """`inner`, once for each entry of an independent axis.

    The axis has a name only if `inner` has collectives over it.
    """

    name: str
    inner: Operator
    level: Level
    mapped_out: tuple[bool, ...]

    def mapped_outputs(self, mapped: Sequence[bool]) -> list[bool]:
        return self.inner.mapped_outputs(mapped)

    def run(self, operands: Sequence[Any], levels: Sequence[Level]) -> list[Any]:
        def behind(flags: Sequence[bool], outer: Sequence[Level]) -> list[int | None]:
            return [sum(levels_of(i, outer)) if flag else None for i, flag in enumerate(flags)]

        in_axes = behind(self.level.mapped, levels)
        operands = [
            x if dim is None else shard_axis(x, dim, None)
            for x, dim in zip(operands, in_axes, strict=True)
        ]
        out_axes = behind(self.mapped_out, _output_levels(self.inner, levels))
        name, size = self.level.axis.name, self.level.axis.size
        label = Label(INDEPENDENT, name)

        def one_entry(*xs: Any) -> list[Any]:
            if name is None:
                return self.inner.run(xs, levels)
            jaxpr, captured = trace(lambda *xs: self.inner.run(xs, levels), types_of(xs), self.name)
            return run(rename_axis(jaxpr, name, label, size), *captured, *xs)

        def all_entries() -> list[Any]:
            return jax.vmap(one_entry, in_axes, out_axes, label, size)(*operands)

        # The outer vmap maps nothing. It lets the collectives be traced under their own name.
        return all_entries() if name is None else jax.vmap(all_entries, (), None, name, size)()


def _output_levels(operator: Operator, levels: Sequence[Level]) -> list[Level]:
    return [Level(level.axis, tuple(operator.mapped_outputs(level.mapped))) for level in levels]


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
        self, primals: Sequence[Any], levels: Sequence[Level], inner_levels: Sequence[Level]
    ) -> tuple[FlatFunction, list[Any]]:
        """`inner` as a function from `varied` to `observed`, and the point to evaluate it at."""
        primals = [
            broadcast_levels(x, levels, levels_of(i, levels), levels_of(i, inner_levels))
            for i, x in enumerate(primals)
        ]
        jaxpr, captured = trace(
            lambda *xs: select(self.inner.run(xs, inner_levels), self.observed),
            types_of(primals),
            self.name,
        )
        quiet = silence(jaxpr)  # The primal equation has printed already.

        def function(*varied: Any) -> list[Any]:
            return run(quiet, *captured, *substitute(primals, self.varied, varied))

        return function, select(primals, self.varied)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PushForward(_Derivative):
    """`(primals, tangents) -> output tangents`."""

    def _joined(self, mapped: Sequence[bool]) -> tuple[bool, ...]:
        primals, tangents = split_at(mapped, len(self.varied))
        pairs = zip(primals, scatter(self.varied, tangents), strict=True)
        return tuple(bool(primal or tangent) for primal, tangent in pairs)

    def mapped_outputs(self, mapped: Sequence[bool]) -> list[bool]:
        return select(self.inner.mapped_outputs(self._joined(mapped)), self.observed)

    def run(self, operands: Sequence[Any], levels: Sequence[Level]) -> list[Any]:
        count = len(self.varied)
        joined = [Level(level.axis, self._joined(level.mapped)) for level in levels]
        function, point = self._differentiable(operands[:count], levels, joined)
        tangents = [
            broadcast_levels(operands[slot], levels, levels_of(slot, levels), levels_of(i, joined))
            for slot, i in enumerate(select(range(count), self.varied), start=count)
        ]
        return list(jax.jvp(function, point, list(map(cast_like, tangents, types_of(point))))[1])


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PullBack(_Derivative):
    """`(primals, output cotangents) -> cotangents`. Every example gets its own share."""

    def mapped_outputs(self, mapped: Sequence[bool]) -> list[bool]:
        return [True] * sum(self.varied)

    def run(self, operands: Sequence[Any], levels: Sequence[Level]) -> list[Any]:
        count = len(self.varied)
        everywhere = [True] * len(levels)
        copied = [
            Level(level.axis, tuple(substitute(level.mapped[:count], self.varied, [True] * count)))
            for level in levels
        ]
        function, point = self._differentiable(operands[:count], levels, copied)
        out_levels = _output_levels(self.inner, copied)
        observed = select(range(len(self.observed)), self.observed)

        def for_every_example(*varied: Any) -> list[Any]:
            return [
                broadcast_levels(y, levels, levels_of(i, out_levels), everywhere)
                for i, y in zip(observed, function(*varied), strict=True)
            ]

        outputs, pull_back = jax.vjp(for_every_example, *point)
        cotangents = [
            broadcast_levels(operands[slot], levels, levels_of(slot, levels), everywhere)
            for slot in range(count, len(operands))
        ]
        return list(pull_back(list(map(cast_like, cotangents, types_of(outputs)))))
