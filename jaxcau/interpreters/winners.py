"""Remembering which chunk holds a maximum or a minimum.

The derivative of a loop computes each chunk again, and XLA may round differently the second time.
The winning chunk would then not equal the total, and the gradient would vanish. So the loop also
keeps the position of the winner.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxcau.interpreters.loop import Loop, Result, bind_loop
from jaxcau.jaxprs.shardings import broadcast_together
from jaxcau.primitives.reductions import Axes, Extreme, Parts, Reduction, share_of


@dataclasses.dataclass(frozen=True)
class WithWinner(Reduction):
    """Parts: `(value, ties, position)`, for a chunk. The position is that of its first row."""

    extreme: Extreme

    def reduce(self, parts: Parts, axes: Axes) -> Parts:
        value, _, position = parts
        best, ties = self.extreme.reduce(parts[:2], axes)
        winners = jnp.where(value == best, position, np.iinfo(np.int32).max)
        return best, ties, jnp.min(winners, axes, keepdims=True)

    def tangent_terms(self, totals: Parts, parts: Parts, tangents: Parts) -> Parts:
        (best, all_ties, winner), (value, ties, position) = totals, parts
        if tangents[0] is None:
            return None, None, None
        own_ties = jnp.where((value == best) | (position == winner), ties, 0)
        return share_of(tangents[0], own_ties, all_ties), None, None


def bind_with_winners(
    function: Callable[..., Any], operands: Sequence[Any], loop: Loop
) -> list[Any]:
    """`bind_loop`, which also tracks the winner of each maximum and minimum."""
    results = tuple(
        Result(WithWinner(own.reduction), 3) if isinstance(own.reduction, Extreme) else own
        for own in loop.results
    )
    if results == loop.results:
        return bind_loop(function, operands, loop)

    def with_position(size: int, positions: Any, *chunk: Any) -> list[Any]:
        outputs: list[Any] = []
        for result, parts in loop.by_result(function(size, *chunk)):
            outputs += parts
            if isinstance(result.reduction, Extreme):
                first = positions[0].reshape((1,) * parts[0].ndim)
                outputs.append(broadcast_together([first, *parts])[0])
        return outputs

    positions = jnp.arange(loop.chunking.size, dtype=np.int32)
    extended = dataclasses.replace(loop, has_rows=(True, *loop.has_rows), results=results)
    totals = extended.by_result(bind_loop(with_position, [positions, *operands], extended))
    pairs = zip(loop.results, totals, strict=True)
    return [part for result, (_, parts) in pairs for part in parts[: result.num_parts]]
