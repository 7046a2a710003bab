"""Accumulating the parts of a total, one chunk after another.

A long float32 sum stalls: adding 1 to 2²⁴ changes nothing. So the parts are added in groups of
about √n chunks, and the groups are added in turn. The error then grows as √n, and not as n.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jaxcau.interpreters.run.devices import on_each_device
from jaxcau.interpreters.ways.way import SUMMED, Combined
from jaxcau.jaxprs.shardings import cast_like, stacked, zeros_of
from jaxcau.jaxprs.tracing import Aval, types_of
from jaxcau.primitives.shards import Shards

Parts = Sequence[Array]

# Groups need a second accumulator. For a large total that is worth it only after many chunks.
_LARGE = 1 << 14
_MOST_UNGROUPED_IF_SMALL = 8
_MOST_UNGROUPED_IF_LARGE = 4096


def merge(combined: Combined, shards: Shards, old: Parts, new: Parts) -> list[Array]:
    """Combine two partial results of a total into one. On a mesh each device does so by itself."""
    if combined is SUMMED:
        return [old[0] + new[0]]

    def on_device(*xs: Array) -> Parts:
        pairs = zip(xs[: len(old)], xs[len(old) :], strict=True)
        return combined.reduce([stacked(pair) for pair in pairs])

    merged = on_each_device(on_device, shards, [*old, *new], [0] * 2 * len(old))
    return list(map(cast_like, merged, types_of(old)))


@dataclasses.dataclass(frozen=True)
class Accumulator:
    """Combines the parts of one total in a loop.

    Without groups, its state is `[total]`, which covers all the chunks so far. With groups it is
    `[total, group]`: `total` covers the finished groups, and `group` the chunks of the latest one.
    The last chunk finishes its group, so in both cases the result is `state[0]`.
    """

    combined: Combined
    shards: Shards
    num_chunks: int
    starts_empty: bool
    """Whether the first state is only zeros. Those are neutral for a sum, but not for a maximum, so
    the first part then replaces them."""

    def first_state(self, avals: Sequence[Aval], so_far: Parts | None) -> list[Parts]:
        """The state before the loop, for parts of these types. `so_far` is what came before it."""
        zeros = [zeros_of(aval.update(weak_type=False)) for aval in avals]
        is_large = sum(aval.size for aval in avals) > _LARGE * self.shards.count
        most_ungrouped = _MOST_UNGROUPED_IF_LARGE if is_large else _MOST_UNGROUPED_IF_SMALL
        can_drift = self.combined.can_drift and any(
            jnp.issubdtype(aval.dtype, jnp.inexact) for aval in avals
        )
        has_groups = can_drift and self.num_chunks > most_ungrouped
        total = zeros if so_far is None else list(map(cast_like, so_far, avals))
        return [total, zeros] if has_groups else [total]

    def add(self, state: list[Parts], parts: Parts, count: int | Array) -> list[Parts]:
        """Take in one more chunk, after `count` others."""
        is_never_empty = self.combined is SUMMED or not self.starts_empty
        if len(state) == 1:
            return [self._merge(state[0], parts, is_never_empty or count > 0)]
        old_total, old_group = state
        group_size = math.isqrt(self.num_chunks)
        group = self._merge(old_group, parts, count % group_size > 0)
        total = self._merge(old_total, group, is_never_empty or count >= group_size)
        ends_group = (count % group_size == group_size - 1) | (count == self.num_chunks - 1)
        return [_where(ends_group, total, old_total), group]

    def _merge(self, old: Parts, new: Parts, has_old: bool | Array) -> Parts:
        """`old` combined with `new`, or just `new` unless `has_old`."""
        merged = merge(self.combined, self.shards, old, new)
        return merged if has_old is True else _where(has_old, merged, new)


def _where(flag: bool | Array, first: Parts, second: Parts) -> Parts:
    return [jnp.where(flag, a, b) for a, b in zip(first, second, strict=True)]
