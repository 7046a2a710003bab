"""Sorting objects into kinds, and stacking the arrays of each."""

import dataclasses
import functools
from collections.abc import Hashable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxcau.aliases import Leaf, PyTree, PyTreeDef
from jaxcau.interpreters.kinds.rows import join_rows, take_rows
from jaxcau.jaxprs.fingerprint import Identity
from jaxcau.jaxprs.lists import reject, select, substitute
from jaxcau.jaxprs.shardings import weakened
from jaxcau.jaxprs.tracing import is_tracer
from jaxcau.pytrees.statics import Reduced, is_data, is_key, picklable, static_key
from jaxcau.pytrees.structures import structure_key

_LARGEST_STACKED_ON_HOST = 4096


def _is_none(leaf: object) -> bool:
    return leaf is None


@dataclasses.dataclass(frozen=True, eq=False)
class Statics:
    """Which leaves of an object are data, and the values of the others. None counts as a leaf."""

    is_data: tuple[bool, ...]
    values: tuple[object, ...]

    @functools.cached_property
    def _key(self) -> Hashable:
        return self.is_data, tuple(map(_comparable, self.values))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Statics) and self._key == other._key

    def __reduce__(self) -> Reduced:
        return Statics, (self.is_data, picklable(self.values))

    def __deepcopy__(self, memo: dict[int, object]) -> "Statics":
        return self  # A copy of a function would not equal the original.


@dataclasses.dataclass(frozen=True, eq=False)
class Kind:
    """What objects of one kind have in common, apart from the types of their arrays."""

    structure: PyTreeDef
    statics: Statics

    @classmethod
    def of(cls, tree: PyTree, statics: Statics | None = None) -> tuple["Kind", list[Leaf]]:
        """Return the kind of the object `tree`, and its data leaves.

        Pass `statics` for a tree from `build(..., with_statics=False)`, which no longer holds them.
        """
        leaves, structure = jax.tree.flatten(tree, is_leaf=_is_none)
        if statics is None:
            flags = tuple(map(is_data, leaves))
            statics = Statics(flags, tuple(reject(leaves, flags)))
        if len(leaves) != len(statics.is_data):
            raise ValueError(
                f"The objects of this ObjectStack had {len(statics.is_data)} leaves, and now have "
                f"{len(leaves)}. A map over a stack's leaves must give one leaf for each."
            )
        return cls(structure, statics), select(leaves, statics.is_data)

    @functools.cached_property
    def _key(self) -> Hashable:
        # A structure's own hash leaves out its static data, and its == takes 2 for 2.0.
        return structure_key(self.structure), self.statics

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Kind):
            return False
        return self.structure == other.structure and self._key == other._key

    def __hash__(self) -> int:
        try:
            return hash(self._key)
        except TypeError:
            return hash((self.structure, self.statics))

    def build(self, data: Iterable[Leaf], *, with_statics: bool = True) -> PyTree:
        """Build an object from `data`. With `with_statics=False`, its static leaves are None."""
        flags = self.statics.is_data
        leaves = substitute([None] * len(flags), flags, data)
        if with_statics:
            leaves = substitute(leaves, [not flag for flag in flags], self.statics.values)
        return self.structure.unflatten(leaves)


def _comparable(static: object) -> Hashable:
    try:
        return static_key(static)
    except TypeError:
        return Identity(static)


@dataclasses.dataclass(frozen=True)
class Stacked:
    """The objects of one kind. Row `i` of each array in `data` is from object `positions[i]`."""

    kind: Kind
    data: list[Leaf]
    positions: np.ndarray

    @property
    def signature(self) -> Hashable:
        """Equal for objects that can be stacked together."""
        return self.kind, _types(self.data, skip=1)

    def without(self, position: int) -> "Stacked":
        rows = np.flatnonzero(self.positions != position)
        return Stacked(self.kind, [take_rows(x, rows) for x in self.data], self.positions[rows])


def stack_by_kind(objects: Sequence[PyTree]) -> list[Stacked]:
    """The kinds among `objects`, in the order in which they first appear."""
    by_signature: dict[tuple[Kind, Hashable], list[tuple[int, list[Leaf]]]] = {}
    for position, tree in enumerate(objects):
        kind, data = Kind.of(tree)
        by_signature.setdefault((kind, _types(data)), []).append((position, data))
    stacked = []
    for (kind, _), alike in by_signature.items():
        positions, rows = zip(*alike, strict=True)
        stacked.append(
            Stacked(kind, list(map(_stack, zip(*rows, strict=True))), np.array(positions))
        )
    return stacked


def join_equal_kinds(pieces: Sequence[Stacked]) -> list[Stacked]:
    """Merge the pieces of equal kind. Objects of different kinds may give results of one kind."""
    by_signature: dict[Hashable, list[Stacked]] = {}
    for piece in pieces:
        by_signature.setdefault(piece.signature, []).append(piece)
    joined = []
    for alike in by_signature.values():
        positions = [piece.positions for piece in alike]
        columns = zip(*(piece.data for piece in alike), strict=True)
        data = [join_rows(column, positions) for column in columns]
        joined.append(Stacked(alike[0].kind, data, np.sort(np.concatenate(positions))))
    return joined


def _types(data: Sequence[ArrayLike], skip: int = 0) -> Hashable:
    return tuple((aval.shape[skip:], aval.dtype) for aval in map(jax.typeof, data))


def _stack(column: Sequence[ArrayLike]) -> jax.Array:
    aval = jax.typeof(column[0])
    if is_key(column[0]) or aval.size > _LARGEST_STACKED_ON_HOST or any(map(is_tracer, column)):
        return jnp.stack(column)
    # One transfer, where jnp.stack would compile a program with an operand for each object.
    stacked = jnp.asarray(np.array([np.asarray(x, aval.dtype) for x in column]))
    return weakened(stacked) if all(jax.typeof(x).weak_type for x in column) else stacked
