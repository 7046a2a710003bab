"""Reading the rows of a user's array on the host or on disk."""

import dataclasses
import itertools
import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxcau.interpreters.stream.host import host_type, is_key, to_host
from jaxcau.interpreters.ways.chunks import Cut, Rows
from jaxcau.interpreters.ways.way import replaced
from jaxcau.jaxprs.tracing import Aval

_BYTES_IN_ONE_READ = 2**24
# A file that is stored by columns has all its rows in each block. Those cannot all be held.
_MOST_BYTES_IN_A_SLAB = 2**28
_ALIGNMENT = 64


def type_of_source(array: Any, name: str) -> jax.ShapeDtypeStruct:
    """The shape and dtype that JAX would give `array`. `name` is for errors."""
    if isinstance(array, Iterator) or not all(
        hasattr(array, a) for a in ("shape", "dtype", "__getitem__")
    ):
        is_once = isinstance(array, Iterator)
        what = (
            "an iterator, which can be read only once" if is_once else f"a {type(array).__name__}"
        )
        raise TypeError(
            f"streamed needs shape, dtype and slicing of what it cuts, but {name} is {what}. Save "
            "it as an array first (np.lib.format.open_memmap), or give None in in_axes for what "
            "is not cut."
        )
    if hasattr(array, "nnz"):
        raise TypeError(
            f"{name} is a sparse matrix, and streamed needs dense rows. Pass its coordinates and "
            "values as arrays, or wrap it in an object whose slices call toarray()."
        )
    try:
        stored = _stored_dtype(array)
        dtype = jax.typeof(np.empty(0, stored.base.newbyteorder("="))).dtype
    except TypeError as error:
        raise TypeError(
            f"{name} has dtype {array.dtype}, which streamed cannot give to JAX."
        ) from error
    return jax.ShapeDtypeStruct((*map(int, array.shape), *stored.shape), dtype)


def _stored_dtype(array: Any) -> np.dtype:
    """TensorStore has dtypes of its own. In HDF5, a dtype may hold the last axes."""
    return np.dtype(getattr(array.dtype, "numpy_dtype", array.dtype))


@dataclasses.dataclass(frozen=True)
class _Entry:
    array: Any
    index: int
    dtype: np.dtype

    def __getitem__(self, rest: slice | tuple[slice, ...]) -> Any:
        return self.array[self.index, *(rest if isinstance(rest, tuple) else [rest])]


@dataclasses.dataclass(frozen=True)
class Source:
    """Anything with `shape`, `dtype` and slicing."""

    array: Any
    aval: Aval
    """Its type as JAX sees it, which may have a narrower dtype."""
    axis: int
    name: str
    """For errors, such as "args[1]"."""

    @classmethod
    def of(cls, array: Any, aval: Aval, axis: int, name: str) -> "Source":
        if hasattr(array, "translate_to"):  # A view of a TensorStore keeps the indices that it had.
            array = array.translate_to[0]
        return cls(to_host(array) if is_key(aval) else array, host_type(aval), axis, name)

    def at(self, index: int) -> "Source":
        """One entry of its first axis. Nothing is read yet."""
        aval = jax.ShapeDtypeStruct(self.aval.shape[1:], self.aval.dtype)
        entry = _Entry(self.array, index, _stored_dtype(self.array))
        return Source(entry, aval, max(self.axis - 1, 0), f"{self.name}[{index}]")

    def reader(self, cut: Cut, chunk_size: int) -> Callable[[int, int], np.ndarray]:
        """For one pass: a function that gives `count` entries from `first`, or else zeros.

        A file that is stored in blocks is read in *slabs* of whole blocks, each of which is held
        for as long as the chunks need it. So no block is decompressed twice.
        """
        axis, edges = cut.axis, self._edges_of_slabs(cut.axis, chunk_size * cut.inner)
        held: dict[int, np.ndarray] = {}

        def slabs_of(rows: slice) -> range:
            return range(bisect_right(edges, rows.start) - 1, bisect_left(edges, rows.stop))

        def from_slab(number: int, rows: slice) -> np.ndarray:
            first, end = edges[number : number + 2]
            if number not in held:
                held[number] = self._read(axis, slice(first, end))
            return held[number][_index(axis, slice(max(rows.start - first, 0), rows.stop - first))]

        def read(first: int, count: int) -> np.ndarray:
            start, end = max(first, 0), min(first + count, cut.entries)
            if end - start < count:
                shape = replaced(self.aval.shape, axis, cut.outer * count)
                padded = np.zeros(shape, self.aval.dtype)
                if start < end:
                    blocks = Cut(axis, Rows(count), cut.outer)
                    write_rows(padded, blocks, start - first, read(start, end - start))
                return padded
            ranges = _ranges(cut, first, count)
            if edges:
                for number in held.keys() - {n for rows in ranges for n in slabs_of(rows)}:
                    del held[number]
                pieces = [from_slab(number, rows) for rows in ranges for number in slabs_of(rows)]
            else:
                pieces = [self._read(axis, rows) for rows in ranges]
            return pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis)

        return read

    def read_all(self) -> np.ndarray:
        """For an operation that cannot be cut. It is still read a part at a time."""
        if not self.aval.shape:
            return np.asarray(self.array[()], self.aval.dtype)
        whole, length = np.empty(self.aval.shape, self.aval.dtype), self.aval.shape[self.axis]
        step = max(min(_BYTES_IN_ONE_READ * length // max(whole.nbytes, 1), length // 2), 1)
        edges = self._edges_of_slabs(self.axis, step) or [*range(0, length, step), length]
        for rows in itertools.starmap(slice, itertools.pairwise(edges)):
            whole[_index(self.axis, rows)] = self._read(self.axis, rows)
        return whole

    def _edges_of_slabs(self, axis: int, least: int) -> list[int]:
        """Where slabs of `least` rows or more begin and end. Empty if there are no blocks."""
        layout, length = getattr(self.array, "chunk_layout", None), self.aval.shape[axis]
        blocks = layout.read_chunk.shape if layout else getattr(self.array, "chunks", None)
        block = blocks[axis] if isinstance(blocks, tuple) and axis < len(blocks) else None
        if not isinstance(block, int) or not length:
            return []
        row_bytes = math.prod(self.aval.shape) // length * self.aval.dtype.itemsize
        step = min(block, max(_MOST_BYTES_IN_A_SLAB // max(row_bytes, 1), 1))
        step *= -(-least // step)
        origin = (layout and layout.grid_origin and layout.grid_origin[axis]) or 0
        return [0, *range(origin % step or step, length, step), length]

    def _read(self, axis: int, rows: slice) -> np.ndarray:
        where = f"rows {rows.start} to {rows.stop} of {self.name}"
        try:
            piece = self.array[_index(axis, rows)]
            if np.ma.is_masked(piece):
                raise ValueError("Some entries are masked. Fill them, and pass the mask too.")
            # Any other source may fill the same buffer again while this chunk is still in use. And
            # a memory map is read only when it is copied.
            is_settled = type(self.array) is np.ndarray or isinstance(self.array, jax.Array)
            piece = np.asarray(piece) if is_settled else _aligned_copy(np.asarray(piece))
        except Exception as error:
            raise OSError(f"streamed could not read {where}: {error!r}") from error
        shape = replaced(self.aval.shape, axis, rows.stop - rows.start)
        dtype = _stored_dtype(self.array).base
        if piece.shape != shape or not np.can_cast(piece.dtype, dtype):
            raise ValueError(
                f"Reading {where} gave {piece.dtype}{list(piece.shape)}, but its shape and dtype "
                f"promise {dtype}{list(shape)}. Has it changed meanwhile?"
            )
        return piece.astype(self.aval.dtype, copy=False)


def _aligned_copy(x: np.ndarray) -> np.ndarray:
    """On a CPU, JAX uses an aligned array where it lies, and would copy any other once more."""
    buffer = np.empty(x.nbytes + _ALIGNMENT, np.uint8)
    offset = -buffer.ctypes.data % _ALIGNMENT
    copy = buffer[offset : offset + x.nbytes].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


def _index(axis: int, rows: slice) -> slice | tuple[slice, ...]:
    return (*[slice(None)] * axis, rows) if axis else rows


def _ranges(cut: Cut, first: int, count: int) -> list[slice]:
    """Where a chunk lies along its axis. An axis that was merged from (T, N) has it T times."""
    starts = (block * cut.entries + first for block in range(cut.outer))
    return [slice(start, start + count) for start in starts]


def write_rows(whole: np.ndarray, cut: Cut, start: int, piece: np.ndarray) -> None:
    ranges = _ranges(cut, start * cut.inner, piece.shape[cut.axis] // cut.outer)
    for rows, part in zip(ranges, np.split(piece, cut.outer, cut.axis), strict=True):
        whole[_index(cut.axis, rows)] = part
