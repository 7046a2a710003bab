"""Checking the options that all the chunked transformations share."""

import numbers
import re
import reprlib
from fractions import Fraction
from typing import Any, TypeAlias

from jaxcau.primitives.chunked import Chunking
from jaxcau.transforms.arguments import check_sharded_flag, check_size

ShardedFlag: TypeAlias = bool | str | tuple[str, ...] | None
"""A value of `axis_0_is_sharded`, which `chunked` describes."""

_PREFIXES = "KMGT"


def check_options(
    name: str,
    chunk_size: object,
    memory_limit: object = None,
    recompute: object = None,
    axis_0_is_sharded: object = None,
    progress: object = False,
) -> Chunking:
    """Check the options and return them as a `Chunking`, whose rows `for_rows` fills in later."""
    size, limit = check_size("chunk_size", chunk_size), check_limit("memory_limit", memory_limit)
    check_sharded_flag(axis_0_is_sharded)
    if not (recompute is None or isinstance(recompute, bool)):
        raise TypeError(f"recompute must be True, False or None, but is {recompute!r}.")
    if not isinstance(progress, bool):
        raise TypeError(f"progress must be True or False, but is {progress!r}.")
    return Chunking(name, 0, size, limit, recompute, progress=progress)


def check_argnums(argnums: object) -> None:
    if not (
        argnums is None or (isinstance(argnums, tuple | list) and {*map(type, argnums)} <= {int})
    ):
        raise TypeError(f"pvary_argnums must be None or a tuple of positions, but is {argnums!r}.")


def check_limit(name: str, limit: Any) -> int | None:
    count: Any = _bytes_in(limit) if isinstance(limit, str) else limit
    is_real = isinstance(count, numbers.Real) and not isinstance(count, bool)
    if limit is not None and not (is_real and 1 <= count < 2**63):
        raise ValueError(
            f"{name} must be None, a positive number of bytes below 2**63, or a string with a "
            f'unit, such as "80GB" or "8GiB", but is {reprlib.repr(limit)}.'
        )
    return None if limit is None else int(count)


def _bytes_in(text: str) -> Fraction | None:
    """Parse a size. "1GB" is 10⁹ bytes, and "1GiB" is 2³⁰."""
    match = re.fullmatch(rf"\s*(\d+\.?\d*|\.\d+)\s*(?:([{_PREFIXES}])(I)?)?B\s*", text.upper())
    if match is None:
        return None
    power = _PREFIXES.index(match[2]) + 1 if match[2] else 0
    return Fraction(match[1]) * (1024 if match[3] else 1000) ** power
