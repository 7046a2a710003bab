"""Gives the same bits to all the copies of a row, which XLA may have rounded apart.

The first copy counts. Others may be in a second window of the same chunk, or in the next chunk:
see `cuts/ties/seams`. What one chunk hands to the next is a flat list, with two arrays for each of
`PlannedPass.seams`: the rows, and for each of them whether it has been computed.
"""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcau.interpreters.cuts.program import Var
from jaxcau.interpreters.plan.schedule import PlannedPass
from jaxcau.interpreters.ways.chunks import Chunk, Cut, Window, along_axis
from jaxcau.jaxprs.shardings import with_length, zeros_of
from jaxcau.primitives.once import once_p


class _Copy(NamedTuple):
    window: Window
    rows: Array
    is_known: Array | None = None
    """None if all are."""


def computed_once(x: Array) -> Array:
    is_float = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize > 1
    return once_p.bind(x) if is_float else lax.optimization_barrier(x)


def first_seams(pass_: PlannedPass) -> list[Array]:
    """What the first chunk is handed."""
    arrays: list[Array] = []
    for var, cut, window in pass_.seams:
        count = Chunk(0, 0, window=window).count(cut)
        rows = zeros_of(with_length(var.value.aval, cut.axis, cut.outer * count))
        arrays += rows, jnp.zeros(count, bool)
    return arrays


class EqualCopies:
    """The copies that one chunk has seen so far."""

    def __init__(self, pass_: PlannedPass, chunk: Chunk, handed: Sequence[Array]) -> None:
        self._pass, self._chunk, self._handed = pass_, chunk, handed
        self._copies: dict[Var, list[_Copy]] = collections.defaultdict(list)
        for (var, _, window), *arrays in zip(pass_.seams, handed[::2], handed[1::2], strict=True):
            self._copies[var].append(_Copy(self._end(window, bool(pass_.reverse)), *arrays))

    def add(self, var: Var, cut: Cut, window: Window, x: Array) -> Array:
        """`x`, with the rows of the earlier copies in place of its own."""
        for copy in self._copies[var]:
            x, _ = self._overlaid(cut, window, x, copy)
        self._copies[var].append(_Copy(window, computed_once(x)))
        return self._copies[var][-1].rows

    def for_the_next(self) -> list[Array]:
        arrays: list[Array] = []
        for (var, cut, window), rows in zip(self._pass.seams, self._handed[::2], strict=True):
            end, rows = self._end(window, not self._pass.reverse), jnp.zeros_like(rows)
            is_known = jnp.zeros(self._chunk.at(end).count(cut), bool)
            for copy in (copy for copy in self._copies[var] if copy.is_known is None):
                if copy.window.sign == window.sign:
                    rows, is_shared = self._overlaid(cut, end, rows, copy)
                    is_known |= is_shared
            arrays += rows, is_known
        return arrays

    def _end(self, window: Window, is_upper: bool) -> Window:
        """The part of `window` that the chunk above this one has too, or the one below."""
        size = self._chunk.size * window.sign
        if is_upper:
            return window._replace(low=window.low + size)
        return window._replace(high=window.high - size)

    def _overlaid(self, cut: Cut, window: Window, x: Array, copy: _Copy) -> tuple[Array, Any]:
        """`x` with the rows that `copy` has too, and which those are."""
        here, there = self._chunk.at(window), self._chunk.at(copy.window)
        is_static = window.sign == copy.window.sign
        if is_static:
            offsets: Any = int((window.low - copy.window.low) * cut.inner)
            offsets += np.arange(here.count(cut))
        else:
            offsets = here.first(cut) - there.first(cut) + jnp.arange(here.count(cut))
        is_shared = (offsets >= 0) & (offsets < there.count(cut))
        if is_static and not is_shared.any():
            return x, is_shared
        if copy.is_known is not None:
            is_shared = (
                here.take_from(copy.is_known, cut._replace(axis=0, outer=1), copy.window)
                & is_shared
            )
        mask = along_axis(jnp.tile(is_shared, cut.outer), cut.axis, x)
        return jnp.where(mask, here.take_from(copy.rows, cut, copy.window), x), is_shared
