"""Where the rows lie in an array, and which of them a chunk holds.

`Rows` is an axis of the program, which runs through many arrays. A `Cut` says where it lies in one
of them. A `Chunk` is a range of the rows, whose start is traced in a loop. A `Piece` joins those
two for one equation, and is all that the author of a `Way` sees of them. Where rows need their
neighbours, a chunk computes a value on a `Window` around its own rows.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcau.interpreters.graph.nodes import Node, Value
from jaxcau.interpreters.ways.device_vmap import bind_on_device, is_hard_to_map
from jaxcau.interpreters.ways.way import Near, other_axes, replaced
from jaxcau.jaxprs import compat
from jaxcau.jaxprs.shardings import (
    explicit_sharding,
    shard_axis,
    spec_of,
    without_mesh_axes,
)
from jaxcau.primitives.reductions import accumulator_dtype
from jaxcau.primitives.shards import Shards


def largest_position() -> int:
    """The largest value of JAX's default integer type."""
    return int(jnp.iinfo(jnp.result_type(int)).max)


def take(x: Array, positions: Array, axis: int) -> Array:
    """`jnp.take`, with `positions` clipped, that also works under an Explicit mesh."""
    x = shard_axis(x, axis, None)
    at = x.at[(slice(None),) * axis + (jnp.clip(positions, 0, x.shape[axis] - 1),)]
    return at.get(
        mode="promise_in_bounds", wrap_negative_indices=False, out_sharding=explicit_sharding(x)
    )


def padded_slice(x: Array, first: int, count: int, axis: int) -> Array:
    """`count` entries from `first`, with zeros where `x` has none."""
    start, end = (min(max(n, 0), x.shape[axis]) for n in (first, first + count))
    if end - start < x.shape[axis]:
        x = lax.slice_in_dim(shard_axis(x, axis, None), start, end, 1, axis)
    if end - start == count:
        return x
    before = min(max(start - first, 0), count)
    widths = replaced([(0, 0, 0)] * x.ndim, axis, (before, count - before - (end - start), 0))
    return lax.pad(shard_axis(x, axis, None), lax.full_like(x, 0, shape=()), widths)


def are_few(rows: float, among: int) -> bool:
    """Whether every chunk of an axis can afford to go through so many rows."""
    return rows <= max(32, math.isqrt(among))


def along_axis(vector: Array, axis: int, like: Array) -> Array:
    """Reshapes a vector so that it broadcasts along `axis` of `like`."""
    return jnp.expand_dims(vector, other_axes(like.ndim, [axis]))


_serials = itertools.count()


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """An axis along which a program is cut. Two that are equally long are still two axes."""

    length: int
    chunk_size: int | None = None
    """On each device, if the user has given it. Otherwise the plan chooses."""
    shards: Shards = dataclasses.field(default_factory=Shards)
    is_named: bool = False
    """Whether it is exactly an axis that `in_axes` names."""
    origin: "Rows | None" = None
    """The rows that these were guessed from, as those of `x[1:]` are from those of `x`."""
    together: Shards = dataclasses.field(default_factory=Shards)
    """In place of `shards`: devices that each have a block of `length` rows. See `spreading`."""
    serial: int = dataclasses.field(default_factory=lambda: next(_serials))

    def __lt__(self, other: "Rows") -> bool:
        return self.serial < other.serial

    @property
    def local_length(self) -> int:
        """How many rows each device has."""
        return self.length // self.shards.count

    def num_chunks(self, size: int) -> int:
        """The number of chunks of `size` on each device, counting a short last one."""
        return -(-self.local_length // size)

    def regrouped(self, length: int) -> "Rows":
        """These rows, after an operation has made `length` of them. The chunks stay as many."""
        size = self.chunk_size and math.ceil(self.chunk_size * length / self.length)
        shards = Shards() if length % self.shards.count else self.shards
        return Rows(length, size, shards, origin=self.origin or self)


class Cut(NamedTuple):
    """An axis of length `outer * rows * inner`, seen as three axes, of which the middle one is cut.

    A batch of shape (N, T, D) is cut by `Cut(0, rows)`. Reshaped to (N * T, D) it is cut by
    `Cut(0, rows, inner=T)`, and if it was time-major by `Cut(0, rows, outer=T)`. Without its
    last row it is cut by `Cut(0, rows, extra=-1)`, and its last chunk is shorter.
    """

    axis: int
    rows: Rows
    outer: int = 1
    inner: int = 1
    extra: int = 0
    """The entries that each of the `outer` blocks has beyond `rows * inner`."""
    is_apart: bool = False
    """For an operand: it is read back after an earlier pass, and not computed in the same chunk."""

    @classmethod
    def all_in(cls, rows: Rows) -> "Cut":
        """For a small value, of which each chunk along `rows` has all. See `cuts/options/edges`."""
        return cls(0, rows, extra=-rows.length)

    @property
    def is_all(self) -> bool:
        return not self.entries

    @property
    def entries(self) -> int:
        """The length of each of the `outer` blocks."""
        return self.rows.length * self.inner + self.extra

    @property
    def is_loose(self) -> bool:
        """Whether the length is so far from that of the rows that the chunks cannot divide it.

        A value can still be computed along such a cut, for a reader that needs some of its rows.
        """
        length, shards = self.rows.local_length, self.rows.shards
        most = 0 if length < 4 or shards.are_explicit else min(length / 4, 3 * math.sqrt(length))
        return abs(self.extra) > most * self.inner

    @property
    def unit(self) -> int:
        """How many entries each row has along `row_axis`."""
        return self.inner if self.extra else 1

    @property
    def in_entries(self) -> "Cut":
        """For `split` and `merge` of a window, which need not hold whole rows."""
        return self._replace(inner=1)

    def shape_of(self, shape: tuple[int, ...], rows: int) -> tuple[int, ...]:
        """`shape`, with another number of rows."""
        return *shape[: self.axis], self.outer * rows * self.inner, *shape[self.axis + 1 :]

    @property
    def row_axis(self) -> int:
        """Where the rows are after `split`."""
        return self.axis + (self.outer > 1)

    def split(self, x: Array) -> Array:
        """Reshapes the cut axis of `x` to `(outer, rows, inner)`, omitting an outer or inner 1.

        With `extra` entries, the rows and the inner factor stay one axis.
        """
        if self.extra and self.inner > 1:
            return self.in_entries.split(x)
        if self.outer == self.inner == 1:
            return x
        rows = x.shape[self.axis] // (self.outer * self.inner)
        before = [self.outer] if self.outer > 1 else []
        after = [self.inner] if self.inner > 1 else []
        sizes = *before, rows, *after
        return self._reshaped(x, self.axis + 1, sizes)

    def merge(self, x: Array) -> Array:
        """The inverse of `split`."""
        if self.extra and self.inner > 1:
            return self.in_entries.merge(x)
        if self.outer == self.inner == 1:
            return x
        end = self.row_axis + 1 + (self.inner > 1)
        length = self.outer * x.shape[self.row_axis] * self.inner
        return self._reshaped(x, end, [length])

    @property
    def is_by_device(self) -> bool:
        """Whether the `outer` blocks are those of devices that work together."""
        return self.outer == self.rows.together.count > 1

    def _reshaped(self, x: Array, end: int, sizes: Sequence[int]) -> Array:
        """`x` with `sizes` in place of its axes from the cut one up to `end`."""
        shape = *x.shape[: self.axis], *sizes, *x.shape[end:]
        spec = spec_of(jax.typeof(x))
        if self.is_by_device and spec[self.axis]:
            spec[self.axis + 1 : end] = [None] * (len(sizes) - 1)
            return lax.reshape(x, shape, out_sharding=explicit_sharding(x, spec))
        for axis in range(self.axis, end) if self.outer > 1 else ():
            x = shard_axis(x, axis, None)
        return x.reshape(shape)


def cut_near(near: Near, operand: Value, rows: Rows, inner: int) -> Cut:
    """The cut of an operand, for a way whose axis has `inner` entries in each row."""
    own = inner * abs(near.stride.numerator) // near.stride.denominator
    axis = int(near.axis)  # A parameter may be a NumPy integer, which vmap does not take.
    return Cut(axis, rows, 1, own, operand.shape[axis] - rows.length * own)


class Window(NamedTuple):
    """Some rows, told by where they lie from a chunk that goes from `start` to `end`.

    Its ends are fractions of a row, since one row may be several entries of an array.

        sign  1:  from start + low  to  end + high      moves with the chunk
        sign -1:  from low - end    to  high - start    its mirror image
        sign  0:  from low          to  high            the same for every chunk
    """

    low: Fraction | int = 0
    high: Fraction | int = 0
    sign: int = 1

    @property
    def width(self) -> Fraction | int:
        """The rows that it has whatever the chunk's size."""
        return self.high - self.low

    def covers(self, other: "Window") -> bool:
        return self.sign == other.sign and self.low <= other.low and other.high <= self.high

    def for_operand(self, near: Near, cut: Cut) -> "Window":
        """What these rows of a way's axis need of an operand with this `cut`."""
        low, high = Fraction(near.low, cut.inner), Fraction(near.high, cut.inner)
        if near.stride == 0:
            return Window(low, high, 0)
        if near.stride < 0:
            return Window(low - self.high, high - self.low, -self.sign)
        end = Fraction(math.ceil(self.high * cut.inner), cut.inner)
        return Window(self.low + low, end + high, self.sign)


OWN = Window()


@dataclasses.dataclass(frozen=True)
class Chunk:
    """The rows from `start` to `start + size`, or a `window` that is told from those."""

    start: Array | int
    size: int
    shards: Shards = dataclasses.field(default_factory=Shards)
    """How the rows are spread. A chunk lies on one device, under a vmap over the devices."""
    swept: dict[Hashable, Sequence[Array]] = dataclasses.field(default_factory=dict, compare=False)
    """The results of each step with a carry that has run on this chunk, so that a replay of the
    step in the same pass need not compute them again."""
    states: dict[Hashable, Sequence[Array]] = dataclasses.field(default_factory=dict, compare=False)
    """Of each total that a step updates itself: as the chunk before left it, and then this one."""
    window: Window = OWN

    def at(self, window: Window) -> "Chunk":
        return dataclasses.replace(self, window=window)

    def first(self, cut: Cut) -> Array | int:
        """Its first entry in each block of `cut`. In a window it may lie beyond the ends."""
        low, sign = int(self.window.low * cut.inner), self.window.sign
        if sign < 0:
            return low - (self.start + self.size) * cut.inner
        return low if not sign else self.start * cut.inner + low if low else self.start * cut.inner

    def count(self, cut: Cut) -> int:
        """How many entries it has in each block of `cut`."""
        return int((self.size * abs(self.window.sign) + self.window.width) * cut.inner)

    def take_from(self, x: Array, cut: Cut, held: Window | None = None) -> Array:
        """Its entries of `x`, which is whole or has the window `held`. Any others are arbitrary."""
        form, count = cut.in_entries, self.count(cut)
        if held and held.sign == self.window.sign:
            first: Array | int = int((self.window.low - held.low) * cut.inner)
        else:
            first = self.first(cut) - self.at(held).first(cut) if held else self.first(cut)
        if isinstance(first, int):
            return form.merge(padded_slice(form.split(x), first, count, form.row_axis))
        return form.merge(take(form.split(x), first + jnp.arange(count), form.row_axis))

    def take(self, x: Array, cut: Cut) -> Array:
        """This chunk of the whole array `x`."""
        if self.window != OWN or cut.extra:
            return self.take_from(x, cut)
        if self.shards.names:  # Each device has its own start, and vmap cannot type such a slice.
            return cut.merge(take(cut.split(x), self.start + jnp.arange(self.size), cut.row_axis))
        rows = lax.dynamic_slice_in_dim(
            cut.split(x), self.start, self.size, cut.row_axis, allow_negative_indices=False
        )
        return cut.merge(rows)

    def bind(
        self, node: Node, *operands: Array, axis: int | None = None, **changes: Any
    ) -> list[Array]:
        """Applies the primitive of `node` to operands of this chunk.

        A sharding among its parameters describes the whole result. A chunk lies on one device, so
        the mesh axes that spread the rows, and any along the cut `axis`, are removed from it.
        """
        for key in node.params.keys() & {"sharding", "out_sharding", "dst_sharding"}:
            if key not in changes and isinstance(node.params[key], jax.NamedSharding):
                changes[key] = without_mesh_axes(node.params[key], self.shards.names, axis)
        if self.shards.names and is_hard_to_map(node.eqn):
            eqn = node.eqn.replace(params=node.params | changes)
            return bind_on_device(self.shards, eqn, operands, axis)
        bind = functools.partial(node.bind, **changes)
        if compat.CPU_LACKS_MIXED_PRODUCTS and _is_mixed_product(node, changes):
            # Products of bfloat16 values are exact in float32, so this gives the same.
            def widened(*xs: Array) -> list[Array]:
                return bind(*(x.astype(jnp.float32) for x in xs))

            return lax.platform_dependent(*operands, cpu=widened, default=bind)
        return bind(*operands)


def as_part(x: Array, chunk: Chunk) -> Array:
    """This chunk's part of a sum whose total is `x`: all of it for the first chunk, else zero."""
    x = jnp.asarray(x)
    return jnp.where(chunk.start == 0, x, jnp.zeros_like(x)).astype(accumulator_dtype(x.dtype))


def _is_mixed_product(node: Node, changes: dict[str, Any]) -> bool:
    if node.name != "dot_general" or any(x.aval.dtype != jnp.bfloat16 for x in node.inputs):
        return False
    return (node.params | changes)["preferred_element_type"] == jnp.float32


@dataclasses.dataclass(frozen=True)
class Piece:
    """The part of a `Way`'s axis that one chunk holds. It is the first argument of `Way.apply`.

    Its `size` is a Python integer, so it can go into shapes. Its `start` and `positions` may be
    traced. For a primitive that adds to each entry of a vector its position:

        Way([0], [0], lambda piece, x: [x + piece.positions])

    For one with a parameter that holds the length of the axis:

        Way([0], [0], lambda piece, x: piece.bind(x, length=piece.size))

    A piece need not be contiguous. If a time-major batch (T, N) was reshaped to (T * N,), it is T
    separate runs of that axis. `positions` and `locate` allow for this, so prefer them to `start`.

    If a later equation needs neighbouring rows, pieces overlap, and may reach beyond the axis's
    ends. The operands hold arbitrary numbers there, and the results for those rows are not used.
    """

    node: Node
    chunk: Chunk
    cut: Cut
    """Where the rows lie in that axis. `cut.axis` is the axis of the first result, or -1 if that
    result is combined and not sliced."""

    @property
    def size(self) -> int:
        """The number of entries that it has along the axis."""
        return self.cut.outer * self.chunk.count(self.cut)

    @property
    def spans_devices(self) -> bool:
        """Whether it has rows of several devices. XLA drops NaNs from a maximum over those."""
        return bool(self.cut.rows.together.names)

    @property
    def start(self) -> Array | int:
        """Its first position in the whole axis."""
        if (length := self.cut.outer * self.cut.entries) > largest_position():
            raise ValueError(
                f"{self.node.title} at {self.node.user_line()} needs positions along an axis of "
                f"{length:,} entries, which int32 cannot hold. Enable jax_enable_x64."
            )
        return self.chunk.first(self.cut)

    @functools.cached_property
    def positions(self) -> Array:
        """The position of each of its entries in the whole axis, or that of the nearest end."""
        cut = self.cut
        within = self.start + jnp.arange(self.chunk.count(cut))
        if self.chunk.window != OWN or cut.extra:
            within = jnp.clip(within, 0, cut.entries - 1)
        if cut.outer == 1:
            return within
        return (jnp.arange(cut.outer)[:, None] * cut.entries + within[None]).ravel()

    def locate(self, positions: Array) -> tuple[Array, Array]:
        """Translates `positions` in the whole axis to `(positions in the piece, is_inside)`.

        Where `is_inside` is false, the first has no meaning.
        """
        outer, length = self.cut.outer, self.chunk.count(self.cut)
        block, within = jnp.divmod(positions, self.cut.entries) if outer > 1 else (0, positions)
        offset = within - self.start
        is_inside = (offset >= 0) & (offset < length) & (block >= 0) & (block < outer)
        return block * length + offset, is_inside

    def first_of(self, near: Near) -> Array | int:
        """Where the rows that it gets of a `Near` operand begin."""
        if near.stride < 0:
            return near.low - self.start - self.size
        return self.start // near.stride.denominator * near.stride.numerator + near.low

    def filled(self, x: Array, near: Near, length: int, fill: ArrayLike) -> Array:
        """`x`, the rows of a `Near` operand of this `length`, with `fill` beyond its ends."""
        positions = self.first_of(near) + jnp.arange(x.shape[near.axis])
        is_inside = along_axis((positions >= 0) & (positions < length), near.axis, x)
        return jnp.where(is_inside, x, fill if isinstance(fill, Array) else np.array(fill, x.dtype))

    def bind(self, *operands: Any, **changes: Any) -> list[Array]:
        """Apply the equation's primitive to `operands`, with `changes` to its parameters."""
        axis = None if self.cut.axis < 0 or self.cut.is_by_device else self.cut.axis
        return self.chunk.bind(self.node, *operands, axis=axis, **changes)
