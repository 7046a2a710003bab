"""Sorting objects into kinds, and stacking the arrays of each."""

import dataclasses
import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcau.interpreters.rows import join_rows
from jaxcau.jaxprs.fingerprint import Identity
from jaxcau.jaxprs.lists import reject, select, substitute
from jaxcau.jaxprs.shardings import weakened
from jaxcau.jaxprs.tracing import is_tracer
from jaxcau.layout import structure_key
from jaxcau.statics import is_data, is_key, picklable, static_key

_LARGEST_STACKED_ON_HOST = 4096


@dataclasses.dataclass(frozen=True, eq=False)
class Kind:
    """What objects of one kind have in common, apart from the types of their arrays."""

    structure: Any
    is_data: tuple[bool, ...]
    statics: tuple[Any, ...]

    @classmethod
    def of(cls, tree: Any) -> tuple["Kind", list[Any]]:
        leaves, structure = jax.tree.flatten(tree)
        flags = tuple(map(is_data, leaves))
        return cls(structure, flags, tuple(reject(leaves, flags))), select(leaves, flags)

    @functools.cached_property
    def _key(self) -> tuple[Hashable, int]:
        statics = tuple(map(_comparable, self.statics))
        try:
            # A structure's own hash leaves out its static data, so many kinds would collide.
            spread = hash(structure_key(self.structure))
        except TypeError:
            spread = hash(self.structure)
        return (self.structure, self.is_data, statics), hash((spread, statics))

    def __hash__(self) -> int:
        return self._key[1]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Kind) and self._key[0] == other._key[0]

    def __reduce__(self) -> Any:
        return Kind, (self.structure, self.is_data, picklable(self.statics))

    def __deepcopy__(self, memo: Any) -> "Kind":
        return self  # A copy of a function would not equal the original.

    def build(self, data: Iterable[Any], *, with_statics: bool = True) -> Any:
        """An object with this data. Without its static leaves, it has None in their place."""
        leaves = substitute([None] * len(self.is_data), self.is_data, data)
        if with_statics:
            leaves = substitute(leaves, [not flag for flag in self.is_data], self.statics)
        return self.structure.unflatten(leaves)

    def data_of(self, tree: Any) -> list[Any]:
        return select(self.structure.flatten_up_to(tree), self.is_data)


def _comparable(static: Any) -> Hashable:
    try:
        return static_key(static)
    except TypeError:
        return Identity(static)


@dataclasses.dataclass(frozen=True)
class Stacked:
    """The objects of one kind."""

    kind: Kind
    data: list[Any]
    positions: np.ndarray


def stack_by_kind(objects: Sequence[Any]) -> list[Stacked]:
    """The kinds among `objects`, in the order in which they first appear."""
    members: dict[tuple[Kind, Hashable], list[tuple[int, list[Any]]]] = {}
    for position, tree in enumerate(objects):
        kind, data = Kind.of(tree)
        members.setdefault((kind, _types(data)), []).append((position, data))
    stacked = []
    for (kind, _), own in members.items():
        positions, data = zip(*own, strict=True)
        stacked.append(
            Stacked(kind, list(map(_stack, zip(*data, strict=True))), np.array(positions))
        )
    return stacked


def join_equal_kinds(pieces: Sequence[Stacked]) -> list[Stacked]:
    """Objects of different kinds may give results of one kind."""
    members: dict[tuple[Kind, Hashable], list[Stacked]] = {}
    for piece in pieces:
        members.setdefault((piece.kind, _types(piece.data, skip=1)), []).append(piece)
    joined = []
    for (kind, _), own in members.items():
        positions = [piece.positions for piece in own]
        columns = zip(*(piece.data for piece in own), strict=True)
        data = [join_rows(column, positions) for column in columns]
        joined.append(Stacked(kind, data, np.sort(np.concatenate(positions))))
    return joined


def _types(data: Sequence[Any], skip: int = 0) -> Hashable:
    return tuple((aval.shape[skip:], aval.dtype) for aval in map(jax.typeof, data))


def _stack(column: Sequence[Any]) -> jax.Array:
    aval = jax.typeof(column[0])
    if is_key(column[0]) or aval.size > _LARGEST_STACKED_ON_HOST or any(map(is_tracer, column)):
        return jnp.stack(column)
    # One transfer, where jnp.stack would compile a program with an operand for each object.
    stacked = jnp.asarray(np.array([np.asarray(x, aval.dtype) for x in column]))
    return weakened(stacked) if all(jax.typeof(x).weak_type for x in column) else stacked
