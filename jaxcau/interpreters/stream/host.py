"""The arrays that stay off the device: the user's sources, and what passes store for each other."""

import contextlib
import dataclasses
import math
import os
import tempfile
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcau.interpreters.cuts.chunks import Cut
from jaxcau.jaxprs.shardings import as_type
from jaxcau.jaxprs.tracing import Aval

_BYTES_IN_ONE_READ = 2**24
_ALIGNMENT = 64


def is_key(aval: Aval) -> bool:
    return jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key)


def to_host(x: Array) -> Array:
    """NumPy cannot hold a key, so it gets the key's data."""
    return jax.random.key_data(x) if is_key(x) else x


def from_host(x: np.ndarray | Array, aval: Aval) -> Array:
    """The inverse of `to_host`."""
    return (
        jax.random.wrap_key_data(jnp.asarray(x), dtype=aval.dtype)
        if is_key(aval)
        else as_type(x, aval)
    )


def host_type(aval: Aval) -> jax.ShapeDtypeStruct:
    return jax.eval_shape(to_host, aval)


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
        return cls(to_host(array) if is_key(aval) else array, host_type(aval), axis, name)

    def read(self, cut: Cut, start: int, size: int) -> np.ndarray:
        """The chunk of `size` rows from `start`."""
        pieces = [self._read_range(cut.axis, rows) for rows in _ranges(cut, start, size)]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces, cut.axis)

    def read_all(self) -> np.ndarray:
        """For an operation that cannot be cut. It is still read a part at a time."""
        whole, length = np.empty(self.aval.shape, self.aval.dtype), self.aval.shape[self.axis]
        step = max(min(_BYTES_IN_ONE_READ * length // max(whole.nbytes, 1), length // 2), 1)
        for start in range(0, length, step):
            rows = slice(start, min(start + step, length))
            whole[_index(self.axis, rows)] = self._read_range(self.axis, rows)
        return whole

    def _read_range(self, axis: int, rows: slice) -> np.ndarray:
        where = f"rows {rows.start} to {rows.stop} of {self.name}"
        try:
            piece = self.array[_index(axis, rows)]
            if np.ma.is_masked(piece):
                raise ValueError("Some entries are masked. Fill them, and pass the mask too.")
            # A memory map is read only when it is copied.
            piece = _aligned_copy(piece) if isinstance(piece, np.memmap) else np.asarray(piece)
        except Exception as error:
            raise OSError(f"streamed could not read {where}: {error!r}") from error
        shape = Cut(axis, 1).shape_of(self.aval.shape, rows.stop - rows.start)
        if piece.shape != shape or not np.can_cast(piece.dtype, self.array.dtype):
            raise ValueError(
                f"Reading {where} gave {piece.dtype}{list(piece.shape)}, but its shape and dtype "
                f"promise {np.dtype(self.array.dtype)}{list(shape)}. Has it changed meanwhile?"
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


def _ranges(cut: Cut, start: int, size: int) -> list[slice]:
    """Where a chunk lies along its axis. An axis that was merged from (T, N) has it T times."""
    firsts = (block * cut.rows + start for block in range(cut.outer))
    return [slice(first * cut.inner, (first + size) * cut.inner) for first in firsts]


def write_rows(whole: np.ndarray, cut: Cut, start: int, piece: np.ndarray) -> None:
    ranges = _ranges(cut, start, piece.shape[cut.axis] // (cut.outer * cut.inner))
    for rows, part in zip(ranges, np.split(piece, cut.outer, cut.axis), strict=True):
        whole[_index(cut.axis, rows)] = part


class MemoryStore:
    """The arrays of one stored value, for each chunk."""

    def __init__(self) -> None:
        self._chunks: dict[int, list[np.ndarray]] = {}

    def put(self, start: int, size: int, arrays: Sequence[Array]) -> None:
        # A view would keep the device's buffer alive.
        self._chunks[start] = [np.array(x) for x in arrays]

    def get(self, start: int) -> list[np.ndarray]:
        return self._chunks[start]

    def close(self) -> None:
        self._chunks.clear()


class FileStore:
    """The same in a file. It has no name, so it goes when it is closed or the process ends."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = folder
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._chunks: dict[int, tuple[int, list[tuple[tuple[int, ...], np.dtype]]]] = {}

    def put(self, start: int, size: int, arrays: Sequence[Array]) -> None:
        self._chunks[start] = self._file.tell(), [(x.shape, x.dtype) for x in arrays]
        try:
            for x in arrays:
                self._file.write(np.ascontiguousarray(x).reshape(-1).view(np.uint8).data)
            self._file.flush()
        except OSError as error:
            raise OSError(
                error.errno,
                f"streamed could not store rows {start} to {start + size} under "
                f"spill_to={os.fspath(self._folder)!r}: {error.strerror}. Free some space there, "
                "name another folder, or pass recompute=True.",
            ) from error

    def get(self, start: int) -> list[np.ndarray]:
        offset, types = self._chunks[start]
        self._file.seek(offset)
        return [
            np.frombuffer(self._file.read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)
            for shape, dtype in types
        ]

    def close(self) -> None:
        # Closing flushes, which after a full disk fails again. The file is gone all the same.
        with contextlib.suppress(OSError):
            self._file.close()
