"""Telling data from static values, and comparing static values without keeping them alive."""

import contextlib
import dataclasses
import inspect
import pkgutil
import weakref
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np


def is_array(value: Any) -> bool:
    array_types = jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct, jax.Ref
    return isinstance(value, array_types) and not isinstance(value, str | bytes)


def is_number(value: Any) -> bool:
    """A Python number. Members of an `IntEnum` are names, and stay static."""
    return type(value) in (bool, int, float, complex)


def is_data(value: Any) -> bool:
    """Whether a leaf of a call's arguments or outputs is traced."""
    return is_array(value) or (is_number(value) and not isinstance(value, bool))


def is_key(value: Any) -> bool:
    """Whether `value` is a typed random key."""
    return is_array(value) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def static_key(value: Any) -> Any:
    """Equal for values that a trace cannot tell apart. Raises `TypeError` if there is none.

    Functions are held weakly, so that a cache does not keep the arrays in their closures.
    """
    leaves, structure = jax.tree.flatten(value)
    if len(leaves) != 1 or leaves[0] is not value:
        return structure, spelling(structure), tuple(map(static_key, leaves))
    if is_array(value) and not isinstance(value, np.generic):
        raise TypeError("an array cannot be static")
    hash(value)
    with contextlib.suppress(TypeError):  # Not everything has weak references.
        if inspect.ismethod(value):
            return weakref.WeakMethod(value)
        if callable(value) and type(value).__hash__ is object.__hash__:
            return weakref.ref(value)
    return type(value), value, spelling(value)


def spelling(value: Any, outer: tuple[int, ...] = ()) -> Any:
    """Return a key that tells apart numbers that `==` confuses: 1, 1.0 and True, or 0.0 and -0.0.

    It looks into containers, dataclasses and tree structures, and is None if it finds no number.
    `outer` identifies the objects that `value` is in, since a dataclass may refer back to one.
    """
    if value is None or isinstance(value, (str, type)) or id(value) in outer:
        return None
    if isinstance(value, (float, complex, np.inexact)):
        return type(value), repr(value)
    if isinstance(value, (int, np.integer, np.bool_)):
        return type(value)
    outer = (*outer, id(value))
    parts: Any
    if isinstance(value, (tuple, list)):
        parts = value
    elif isinstance(value, jax.tree_util.PyTreeDef):
        parts = value.node_data(), *value.children()
    elif isinstance(value, Mapping | set | frozenset):
        items = value.items() if isinstance(value, Mapping) else ((key, None) for key in value)
        found = ((item[0], spelling(item, outer)) for item in items)
        return frozenset(pair for pair in found if pair[1]) or None
    elif dataclasses.is_dataclass(value) and type(value).__eq__ is not object.__eq__:
        parts = [getattr(value, f.name, None) for f in dataclasses.fields(value) if f.compare]
    else:
        return None
    spelled = tuple([None if type(part) is str else spelling(part, outer) for part in parts])
    return spelled if any(spelled) else None


@dataclasses.dataclass(frozen=True)
class _PublicName:
    name: str

    def __reduce__(self) -> Any:
        return pkgutil.resolve_name, (self.name,)


def picklable(static: Any) -> Any:
    """`static` for pickle, which cannot find jitted functions such as `jax.nn.relu` by itself."""

    def by_name(leaf: Any) -> Any:
        name = getattr(leaf, "__name__", "")
        for module in jax.nn, jax.numpy, jax.lax, inspect.getmodule(leaf):
            if callable(leaf) and module and getattr(module, name, None) is leaf:
                return _PublicName(f"{module.__name__}:{name}")
        return leaf

    has_functions = any(map(callable, jax.tree.leaves(static)))
    return jax.tree.map(by_name, static) if has_functions else static
