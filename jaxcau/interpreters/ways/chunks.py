"""Where the rows lie in an array, and which of them a chunk holds.

`Rows` is an axis of the program, which runs through many arrays. A `Cut` says where it lies in one
of them. A `Chunk` is a range of the rows, whose start is traced in a loop. A `Piece` joins those
two for one equation, and is all that the author of a `Way` sees of them.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcau.interpreters.graph.nodes import Node
from jaxcau.jaxprs import compat
from jaxcau.jaxprs.shardings import explicit_sharding, shard_axis, spec_of, without_mesh_axes
from jaxcau.primitives.reductions import accumulator_dtype
from jaxcau.primitives.shards import Shards

# The batching rules of these primitives hide the axis of the devices from XLA's partitioner, which
# would then gather every chunk onto every device.
_MIXED_BY_VMAP = "conv_general_dilated", "ragged_dot_general", "top_k", "approx_top_k", "fft"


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
    `Cut(0, rows, inner=T)`, and if it was time-major by `Cut(0, rows, outer=T)`.
    """

    axis: int
    rows: Rows
    outer: int = 1
    inner: int = 1

    def shape_of(self, shape: tuple[int, ...], rows: int) -> tuple[int, ...]:
        """`shape`, with another number of rows."""
        return *shape[: self.axis], self.outer * rows * self.inner, *shape[self.axis + 1 :]

    @property
    def row_axis(self) -> int:
        """Where the rows are after `split`."""
        return self.axis + (self.outer > 1)

    def split(self, x: Array) -> Array:
        """Reshapes the cut axis of `x` to `(outer, rows, inner)`, omitting an outer or inner 1."""
        if self.outer == self.inner == 1:
            return x
        rows = x.shape[self.axis] // (self.outer * self.inner)
        before = [self.outer] if self.outer > 1 else []
        after = [self.inner] if self.inner > 1 else []
        sizes = *before, rows, *after
        x = shard_axis(x, self.axis, None) if self.outer > 1 else x
        return x.reshape(*x.shape[: self.axis], *sizes, *x.shape[self.axis + 1 :])

    def merge(self, x: Array) -> Array:
        """The inverse of `split`."""
        if self.outer == self.inner == 1:
            return x
        end = self.row_axis + 1 + (self.inner > 1)
        length = self.outer * x.shape[self.row_axis] * self.inner
        x = shard_axis(x, self.row_axis, None) if self.outer > 1 else x
        return x.reshape(*x.shape[: self.axis], length, *x.shape[end:])


@dataclasses.dataclass(frozen=True)
class Chunk:
    """The rows from `start` to `start + size`."""

    start: Array | int
    size: int
    shards: Shards = dataclasses.field(default_factory=Shards)
    """How the rows are spread. A chunk lies on one device, under a vmap over the devices."""
    swept: dict[Hashable, Sequence[Array]] = dataclasses.field(default_factory=dict, compare=False)
    """The results of each step with a carry that has run on this chunk, so that a replay of the
    step in the same pass need not compute them again."""

    def take(self, x: Array, cut: Cut) -> Array:
        """This chunk of the whole array `x`."""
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
        if self.shards.names and node.name in _MIXED_BY_VMAP:
            return self.shards.on_own_device(node.eqn.primitive, operands, node.params | changes)
        if self.shards.names and node.name.startswith(("gather", "scatter")):
            # With indices that differ between devices, JAX cannot infer an Explicit sharding.
            with node.eqn.ctx.manager:
                sharding = explicit_sharding(operands[0], spec_of(node.outputs[0].aval))
            if sharding and not node.params.get("out_sharding"):
                bind = functools.partial(node.eqn.primitive.bind, **node.params | changes)
                sharding = without_mesh_axes(sharding, self.shards.names, axis)
                return [jax.sharding.auto_axes(bind, out_sharding=sharding)(*operands)]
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
    """

    node: Node
    chunk: Chunk
    cut: Cut
    """Where the rows lie in that axis. `cut.axis` is the axis of the first result, or -1 if that
    result is combined and not sliced."""

    @property
    def size(self) -> int:
        """The number of entries that it has along the axis."""
        return self.cut.outer * self.chunk.size * self.cut.inner

    @property
    def start(self) -> Array | int:
        """Its first position in the whole axis."""
        rows, outer, inner = self.cut.rows.length, self.cut.outer, self.cut.inner
        if outer * rows * inner > largest_position():
            raise ValueError(
                f"{self.node.title} at {self.node.user_line()} needs positions along an axis of "
                f"{outer * rows * inner:,} entries, which int32 cannot hold. Enable jax_enable_x64."
            )
        return self.chunk.start * inner

    @functools.cached_property
    def positions(self) -> Array:
        """The position of each of its entries in the whole axis."""
        rows, outer, inner = self.cut.rows.length, self.cut.outer, self.cut.inner
        within = self.start + jnp.arange(self.chunk.size * inner)
        if outer == 1:
            return within
        return (jnp.arange(outer)[:, None] * rows * inner + within[None]).ravel()

    def locate(self, positions: Array) -> tuple[Array, Array]:
        """Translates `positions` in the whole axis to `(positions in the piece, is_inside)`.

        Where `is_inside` is false, the first has no meaning.
        """
        rows, outer, inner = self.cut.rows.length, self.cut.outer, self.cut.inner
        start = self.start
        block, within = jnp.divmod(positions, rows * inner) if outer > 1 else (0, positions)
        offset, length = within - start, self.chunk.size * inner
        is_inside = (offset >= 0) & (offset < length) & (block >= 0) & (block < outer)
        return block * length + offset, is_inside

    def bind(self, *operands: Any, **changes: Any) -> list[Array]:
        """Apply the equation's primitive to `operands`, with `changes` to its parameters."""
        axis = self.cut.axis if self.cut.axis >= 0 else None
        return self.chunk.bind(self.node, *operands, axis=axis, **changes)
