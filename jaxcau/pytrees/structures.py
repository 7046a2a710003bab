"""Cache keys for tree structures. A structure's own `==` is too coarse, and holds its functions."""

import weakref
from collections.abc import Hashable, Iterator

from jaxcau.aliases import PyTreeDef
from jaxcau.pytrees.statics import spelling


class HashedKey:
    """A key that is hashed only once. Its parts hold functions weakly."""

    __slots__ = ("_hash", "_parts")

    def __init__(self, parts: Hashable) -> None:
        self._parts, self._hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HashedKey) and self._parts == other._parts


class KeyedAux:
    """The auxiliary data of a pytree node that holds a precomputed key for `structure_key`."""

    key: HashedKey


def structure_key(structure: PyTreeDef) -> Hashable:
    """Return a cache key for a tree structure, which does not keep its layers' functions alive."""
    data = structure.node_data()
    if data is None:
        return None
    cls, aux = data
    if isinstance(aux, KeyedAux):
        aux = aux.key
    elif aux is not None:
        aux = tuple(aux) if isinstance(aux, list) else aux, spelling(aux)
    return cls, aux, *map(structure_key, structure.children())


def weakly_held(key: Hashable) -> Iterator[object]:
    """The objects that a key made of `structure_key`s and `static_key`s refers to weakly."""
    if isinstance(key, HashedKey):
        yield from weakly_held(key._parts)
    elif isinstance(key, tuple):
        for part in key:
            yield from weakly_held(part)
    elif isinstance(key, weakref.ref) and (value := key()) is not None:
        yield value.__self__ if isinstance(key, weakref.WeakMethod) else value
