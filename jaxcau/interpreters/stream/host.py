"""Moving arrays off the device, and what passes store there for each other."""

import contextlib
import math
import os
import tempfile
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcau.jaxprs.shardings import as_type
from jaxcau.jaxprs.tracing import Aval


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
