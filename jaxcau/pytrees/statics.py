"""Telling data from static values, and comparing static values without keeping them alive."""

import contextlib
import dataclasses
import inspect
import numbers
import pkgutil
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxcau.aliases import Leaf, PyTree

CacheKey: TypeAlias = Any
"""A hashable value. It may hold classes, which mypy does not accept as `Hashable`."""

Reduced: TypeAlias = tuple[Callable[..., object], tuple[object, ...]]
"""What `__reduce__` gives to pickle: a function that rebuilds the object, and its arguments."""


def is_array(value: object) -> bool:
    array_types = jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct, jax.Ref
    return isinstance(value, array_types) and not isinstance(value, str | bytes)


def is_number(value: object) -> bool:
    """Whether `value` is a Python number. A member of an `IntEnum` is not, so it stays static."""
    return type(value) in (bool, int, float, complex)


def is_data(value: object) -> bool:
    """Whether a leaf of a call's arguments or outputs is traced."""
    return is_array(value) or (is_number(value) and not isinstance(value, bool))


def is_key(value: Leaf) -> bool:
    """Whether `value` is a typed random key."""
    return is_array(value) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def static_key(value: PyTree) -> CacheKey:
    """Return a cache key that is equal for static values that a trace cannot tell apart.

    Raises `TypeError` if `value` holds an array or something unhashable. Functions are held weakly,
    so that a cache does not keep the arrays in their closures alive.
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


def spelling(value: object, outer: tuple[int, ...] = ()) -> CacheKey:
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
    parts: Iterable[object]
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

    def __reduce__(self) -> Reduced:
        return pkgutil.resolve_name, (self.name,)


def picklable(static: PyTree) -> PyTree:
    """Return `static` with its functions replaced by objects that are pickled as their names.

    By itself, pickle cannot find a jitted function such as `jax.nn.relu`.
    """

    def by_name(leaf: Leaf) -> Leaf:
        name = getattr(leaf, "__name__", "")
        for module in jax.nn, jax.numpy, jax.lax, inspect.getmodule(leaf):
            if callable(leaf) and module and getattr(module, name, None) is leaf:
                return _PublicName(f"{module.__name__}:{name}")
        return leaf

    has_functions = any(map(callable, jax.tree.leaves(static)))
    return jax.tree.map(by_name, static) if has_functions else static


def check_integer(
    value: object, requirement: str, *, least: int = 1, wrong_type: type[Exception] = TypeError
) -> int:
    """Return `value` as an `int`, or raise an error that begins with `requirement`.

    The error is a `wrong_type` if it is no integer, and a `ValueError` if it is below `least`.
    """
    message = f"{requirement}, but is {value!r}."
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise wrong_type(message)
    if int(value) < least:
        raise ValueError(message)
    return int(value)
