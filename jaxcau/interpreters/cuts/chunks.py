"""Where the rows lie in an array, and which of them a chunk holds."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcau.interpreters.cuts.graph import Node
from jaxcau.jaxprs.shardings import explicit_sharding, shard_axis, spec_of, without_mesh_axes
from jaxcau.primitives.shards import Shards

# Their vmap hides the axis of the devices from XLA, which would then gather every chunk.
_MIXED_BY_VMAP = "conv_general_dilated", "ragged_dot_general", "top_k", "approx_top_k", "fft"


def largest_position() -> int:
    return int(jnp.iinfo(jnp.result_type(int)).max)


def take(x: Array, positions: Array, axis: int) -> Array:
    """`jnp.take`, with `positions` clipped, that also works under an Explicit mesh."""
    x = shard_axis(x, axis, None)
    at = x.at[(slice(None),) * axis + (jnp.clip(positions, 0, x.shape[axis] - 1),)]
    return at.get(
        mode="promise_in_bounds", wrap_negative_indices=False, out_sharding=explicit_sharding(x)
    )


class Cut(NamedTuple):
    """An axis of length `outer * rows * inner`, seen as three axes, of which the middle one is cut.

    A batch of shape (N, T, D) is cut by `Cut(0, N)`. Reshaped to (N * T, D) it is cut by
    `Cut(0, N, inner=T)`, and if it was time-major by `Cut(0, N, outer=T)`.
    """

    axis: int
    rows: int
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
        """`x` with an axis for the rows alone."""
        if self.outer == self.inner == 1:
            return x
        rows = x.shape[self.axis] // (self.outer * self.inner)
        sizes = *[self.outer] * (self.outer > 1), rows, *[self.inner] * (self.inner > 1)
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

    start: Any
    size: int
    shards: Shards = dataclasses.field(default_factory=Shards)
    """How the rows are spread. A chunk lies on one device, under a vmap over the devices."""
    swept: dict[Any, Any] = dataclasses.field(default_factory=dict, compare=False)
    """The rows that each step with a carry has computed for this chunk, in this pass."""

    def take(self, x: Array, cut: Cut) -> Array:
        """This chunk of the whole array `x`."""
        if self.shards.names:  # Each device has its own start, and vmap cannot type such a slice.
            return cut.merge(take(cut.split(x), self.start + jnp.arange(self.size), cut.row_axis))
        rows = lax.dynamic_slice_in_dim(
            cut.split(x), self.start, self.size, cut.row_axis, allow_negative_indices=False
        )
        return cut.merge(rows)

    def bind(self, node: Node, *operands: Any, axis: int | None = None, **changes: Any) -> Any:
        """`node.bind`, without the sharding that the whole result has along its cut `axis`."""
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
        return node.bind(*operands, **changes)


@dataclasses.dataclass(frozen=True)
class Piece:
    """What one chunk holds of the axis along which an equation is cut. A `Way` gets one.

    It is contiguous, unless the rows are not outermost in that axis.
    """

    node: Node
    chunk: Chunk
    cut: Cut
    """Where the rows lie in that axis. Its own `axis` is that of the first result."""

    @property
    def size(self) -> int:
        return self.cut.outer * self.chunk.size * self.cut.inner

    @property
    def start(self) -> Any:
        """Its first position in the whole axis."""
        return self.chunk.start * self.cut.inner

    @functools.cached_property
    def positions(self) -> Array:
        """The position of each of its entries in the whole axis."""
        _, rows, outer, inner = self.cut
        if outer * rows * inner > largest_position():
            raise ValueError(
                f"{self.node.name} at {self.node.user_line()} needs positions along an axis of "
                f"{outer * rows * inner:,} entries, which int32 cannot hold. Enable jax_enable_x64."
            )
        within = self.start + jnp.arange(self.chunk.size * inner)
        return (
            within if outer == 1 else (jnp.arange(outer)[:, None] * rows * inner + within).ravel()
        )

    def locate(self, positions: Array) -> tuple[Array, Array]:
        """For `positions` in the whole axis: those in the piece, and whether they fall in it."""
        _, rows, outer, inner = self.cut
        block, within = jnp.divmod(positions, rows * inner) if outer > 1 else (0, positions)
        offset, length = within - self.start, self.chunk.size * inner
        is_inside = (offset >= 0) & (offset < length) & (block >= 0) & (block < outer)
        return block * length + offset, is_inside

    def bind(self, *operands: Any, **changes: Any) -> list[Array]:
        """Apply the equation's primitive to `operands`, with `changes` to its parameters."""
        axis = self.cut.axis if self.cut.axis >= 0 else None
        return self.chunk.bind(self.node, *operands, axis=axis, **changes)
