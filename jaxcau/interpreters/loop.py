"""`chunk_loop_p`: one pass over the chunks of a batch.

    outputs = chunk_loop_p.bind(*operands, bodies=, loop=)

A body takes a chunk of each operand that has rows, and the others whole. Each of its outputs is
either rows, which are joined, or a part of a reduction, which is accumulated. There is one body
for each size of chunk. A remainder runs as a short chunk, since padding would repeat side effects
and mislead custom gradients.

A `scan` would do the same, but its derivative saves something for every chunk, and needs the input
copied to drop the remainder. The derivative of this loop is another such loop (see `loop_rules`).
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxcau.interpreters.chunking import Chunking, chunk_type
from jaxcau.interpreters.progress import Bar
from jaxcau.jaxprs.compat import Jaxpr
from jaxcau.jaxprs.lists import select, split_at, substitute
from jaxcau.jaxprs.mapping import dims_of, vmap_flat
from jaxcau.jaxprs.shardings import cast_like, weakened, zeros_of
from jaxcau.jaxprs.tracing import Aval, run, trace, types_of
from jaxcau.primitives.pool import reduce_locally
from jaxcau.primitives.probe import debug_effects
from jaxcau.primitives.reductions import SUM, Parts, Reduction, accumulator_dtype

chunk_loop_p = core.Primitive("chunk_loop")
chunk_loop_p.multiple_results = True


class Result(NamedTuple):
    """Consecutive outputs of a loop: the parts of one reduction, or one array of rows."""

    reduction: Reduction | None
    num_parts: int = 1


ROWS = Result(None)


@dataclasses.dataclass(frozen=True)
class Loop:
    chunking: Chunking
    has_rows: tuple[bool, ...]
    """For each operand."""
    results: tuple[Result, ...]
    progress: str | None = None
    """The title of the progress bar, if there is one."""

    @property
    def out_has_rows(self) -> list[bool]:
        return [result == ROWS for result in self.results for _ in range(result.num_parts)]

    def by_result(self, outputs: Sequence[Any]) -> list[tuple[Result, list[Any]]]:
        pieces = split_at(outputs, *(result.num_parts for result in self.results))
        return list(zip(self.results, pieces[:-1], strict=True))


@chunk_loop_p.def_effectful_abstract_eval
def _loop_type(*_: Aval, bodies: tuple[Jaxpr, ...], loop: Loop) -> tuple[list[Aval], set[Any]]:
    pairs = zip(bodies[0].out_avals, loop.out_has_rows, strict=True)
    avals = [loop.chunking.whole_type(aval) if rows else aval for aval, rows in pairs]
    return avals, effects_of_loop(bodies, loop)


def effects_of_loop(bodies: Sequence[Jaxpr], loop: Loop) -> set[Any]:
    return set(bodies[0].effects) | (set(debug_effects()) if loop.progress else set())


def trace_bodies(
    function: Callable[..., Sequence[Any]],
    operands: Sequence[Any],
    has_rows: Sequence[bool],
    chunking: Chunking,
) -> tuple[tuple[Jaxpr, ...], list[Any], tuple[bool, ...]]:
    """Trace `function(size, *chunk)` for each size: `(bodies, operands, has_rows)` to bind with.

    What the function closes over is added in front of the operands.
    """
    pairs = list(zip(types_of(operands), has_rows, strict=True))
    traces = [
        trace(
            lambda *chunk, size=size: function(size, *chunk),
            [chunk_type(aval, size) if rows else aval for aval, rows in pairs],
            "chunk",
        )
        for size in chunking.sizes
    ]
    captured = list({id(x): x for _, own in traces for x in own}.values())
    places = {id(x): place for place, x in enumerate(captured)}

    def taking_all(body: Jaxpr, own: list[Any]) -> Jaxpr:
        if [places[id(x)] for x in own] == list(range(len(captured))):
            return body

        def call(*args: Any) -> list[Any]:
            return run(body, *(args[places[id(x)]] for x in own), *args[len(captured) :])

        return trace(call, [*types_of(captured), *body.in_avals[len(own) :]], "chunk")[0]

    bodies = tuple(itertools.starmap(taking_all, traces))
    return bodies, [*captured, *operands], (False,) * len(captured) + tuple(has_rows)


def run_loop(*operands: Any, bodies: tuple[Jaxpr, ...], loop: Loop) -> list[Any]:
    """The loop in plain JAX. Each device accumulates by itself, and they combine at the end."""
    chunking, shards = loop.chunking, loop.chunking.shards
    if not shards.names:
        outputs = _run_on_one_device(operands, bodies, loop)
    else:
        by_device = (shards.count, chunking.local_size)
        rows = [shards.regroup(x, 1, by_device) for x in select(operands, loop.has_rows)]
        axis = shards.device_axis()
        per_device, mapped = vmap_flat(
            lambda *local: _run_on_one_device(local, bodies, loop),
            axis,
            substitute(operands, loop.has_rows, rows),
            dims_of(loop.has_rows),
        )
        outputs = []
        for result, parts in loop.by_result(list(map(axis.to_front, per_device, dims_of(mapped)))):
            if result.reduction is None:
                outputs.append(shards.regroup(parts[0], 2, (chunking.size,)))
            else:
                outputs += reduce_locally(result.reduction, list(map(shards.place, parts)), (0,))
    avals, _ = _loop_type(bodies=bodies, loop=loop)
    return list(map(_as_type, outputs, avals))


def _as_type(x: Any, aval: Aval) -> Any:
    x = cast_like(_as_dtype(x, aval.dtype), aval)
    return weakened(x) if aval.weak_type else x


def _as_dtype(x: Any, dtype: Any) -> Any:
    return x if x.dtype == dtype else x.astype(dtype)


def _run_on_one_device(operands: Sequence[Any], bodies: Sequence[Jaxpr], loop: Loop) -> list[Any]:
    chunking = loop.chunking
    num_full, remainder = divmod(chunking.local_size, chunking.chunk_size)

    def add_chunk(body: Jaxpr, size: int, index: Any, so_far: list[Any]) -> list[Any]:
        start = index * chunking.chunk_size
        rows = [
            lax.dynamic_slice_in_dim(x, start, size, allow_negative_indices=False)
            for x in select(operands, loop.has_rows)
        ]
        outputs = run(body, *substitute(operands, loop.has_rows, rows))
        updated: list[Any] = []
        for (result, old), (_, new) in zip(*map(loop.by_result, (so_far, outputs)), strict=True):
            if result.reduction is None:
                updated.append(
                    lax.dynamic_update_slice_in_dim(
                        *old, *new, start, 0, allow_negative_indices=False
                    )
                )
            else:
                updated += _accumulate(result.reduction, old, new, index == 0)
        if loop.progress:
            jax.debug.callback(Bar(loop.progress, chunking.num_chunks), index + 1)
        return list(map(cast_like, updated, types_of(so_far)))

    outputs = [
        zeros_of(
            chunk_type(aval, chunking.local_size)
            if rows
            else aval.update(dtype=_accumulator_dtype(aval.dtype), weak_type=False)
        )
        for aval, rows in zip(bodies[0].out_avals, loop.out_has_rows, strict=True)
    ]
    if num_full:
        outputs = lax.fori_loop(
            0, num_full, lambda i, xs: add_chunk(bodies[0], chunking.chunk_size, i, xs), outputs
        )
    if remainder:
        outputs = add_chunk(bodies[-1], remainder, num_full, outputs)
    return outputs


def _accumulator_dtype(dtype: Any) -> Any:
    return dtype if jax.dtypes.issubdtype(dtype, jax.dtypes.extended) else accumulator_dtype(dtype)


def _accumulate(reduction: Reduction, old: Parts, new: Parts, is_first: Any) -> list[Any]:
    new = [_as_dtype(part, total.dtype) for part, total in zip(new, old, strict=True)]
    pairs = list(zip(old, new, strict=True))
    if reduction == SUM:
        return [total + part for total, part in pairs]
    merged = reduce_locally(reduction, list(map(jnp.stack, pairs)), (0,))
    return [jnp.where(is_first, part, total) for part, total in zip(new, merged, strict=True)]
