"""How an axis is cut: first among the devices, then into chunks on each."""

import dataclasses

from jax.extend import core

from jaxcau.jaxprs.mapping import Axis
from jaxcau.jaxprs.tracing import Aval
from jaxcau.primitives.shards import Shards, find_shards, shards_in_types

__all__ = ["Shards", "find_shards", "shards_in_types"]


@dataclasses.dataclass(frozen=True)
class Chunking:
    size: int
    chunk_size: int
    """On each device."""
    shards: Shards = Shards()

    @property
    def local_size(self) -> int:
        return self.size // self.shards.count

    @property
    def sizes(self) -> tuple[int, ...]:
        """The sizes that a chunk can have: full, and then the remainder."""
        full, remainder = divmod(self.local_size, self.chunk_size)
        return (self.chunk_size,) * bool(full) + (remainder,) * bool(remainder)

    @property
    def num_chunks(self) -> int:
        return -(-self.local_size // self.chunk_size)

    def whole_type(self, chunk: Aval) -> Aval:
        return self.shards.axis(None, self.size).add_to(row_type(chunk))


def row_type(aval: Aval) -> Aval:
    return core.mapped_aval(aval.shape[0], 0, aval)


def chunk_type(whole: Aval, size: int) -> Aval:
    return Axis(None, size).add_to(row_type(whole))
