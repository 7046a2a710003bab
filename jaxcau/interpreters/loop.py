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

from jax.extend import core

from jaxcau.interpreters.chunking import Chunking, chunk_type
from jaxcau.jaxprs.compat import Jaxpr
from jaxcau.jaxprs.lists import select, split_at, substitute
from jaxcau.jaxprs.tracing import Aval, run, trace, types_of
from jaxcau.primitives.probe import debug_effects
from jaxcau.primitives.reductions import Reduction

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
    return output_types(bodies, loop), effects_of_loop(bodies, loop)


def output_types(bodies: Sequence[Jaxpr], loop: Loop) -> list[Aval]:
    pairs = zip(bodies[0].out_avals, loop.out_has_rows, strict=True)
    return [loop.chunking.whole_type(aval) if rows else aval for aval, rows in pairs]


def effects_of_loop(bodies: Sequence[Jaxpr], loop: Loop) -> set[Any]:
    return set(bodies[0].effects) | (set(debug_effects()) if loop.progress else set())


def bind_loop(function: Callable[..., Any], operands: Sequence[Any], loop: Loop) -> list[Any]:
    """The outputs of the loop whose bodies are `function(size, *chunk)`."""
    bodies, operands, has_rows = trace_bodies(function, operands, loop.has_rows, loop.chunking)
    loop = dataclasses.replace(loop, has_rows=has_rows)
    return chunk_loop_p.bind(*operands, bodies=bodies, loop=loop)


def trace_bodies(
    function: Callable[..., Sequence[Any]],
    operands: Sequence[Any],
    has_rows: Sequence[bool],
    chunking: Chunking,
) -> tuple[tuple[Jaxpr, ...], list[Any], tuple[bool, ...]]:
    """Trace `function(size, *chunk)` for each size: `(bodies, operands, has_rows)` to bind with.

    What the function closes over is added in front of the operands.
    """
    if chunking.shards.are_explicit:  # The types of the rows must be those of their cotangents.
        operands = substitute(
            operands, has_rows, map(chunking.shards.place, select(operands, has_rows))
        )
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
