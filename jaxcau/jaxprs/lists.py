"""Selects from flat lists of operands, and puts them together again.

>>> flags = [True, False, True]
>>> select("abc", flags), substitute("abc", flags, "XY"), scatter(flags, "XY")
(['a', 'c'], ['X', 'b', 'Y'], ['X', None, 'Y'])
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

T = TypeVar("T")


def select(items: Iterable[T], flags: Iterable[object]) -> list[T]:
    """The items whose flag is true."""
    return [item for item, flag in zip(items, flags, strict=True) if flag]


def reject(items: Iterable[T], flags: Iterable[object]) -> list[T]:
    """The items whose flag is false."""
    return [item for item, flag in zip(items, flags, strict=True) if not flag]


def substitute(items: Iterable[Any], flags: Iterable[object], new: Iterable[Any]) -> list[Any]:
    """`items`, with the flagged ones replaced in order by `new`."""
    replacements = iter(new)
    return [next(replacements) if flag else item for item, flag in zip(items, flags, strict=True)]


def scatter(flags: Sequence[object], new: Iterable[Any]) -> list[Any]:
    """`new` at the flagged places and None at the others."""
    return substitute([None] * len(flags), flags, new)


def split_at(items: Sequence[T], *lengths: int) -> list[list[T]]:
    """Consecutive pieces of the given lengths, and then the rest."""
    pieces, start = [], 0
    for length in lengths:
        pieces.append(list(items[start : start + length]))
        start += length
    return [*pieces, list(items[start:])]


def bits_of(mask: int) -> Iterator[int]:
    """The members of a set that is kept as the bits of an integer, the largest first."""
    while mask:
        bit = mask.bit_length() - 1
        yield bit
        mask ^= 1 << bit


class Remembered(Generic[T]):
    """The items of an iterator, which is advanced only as far as any reader has come."""

    def __init__(self, items: Iterator[T]) -> None:
        self._unread, self._read = items, list[T]()

    def __iter__(self) -> Iterator[T]:
        for number in itertools.count():
            if number == len(self._read):
                self._read += itertools.islice(self._unread, 1)
            if number == len(self._read):
                return
            yield self._read[number]
