"""A layer as a short tree of shapes."""

import math
from typing import Any

import jax
import numpy as np

from jaxcau import layout
from jaxcau.fields import Kind
from jaxcau.leaves import Use, uses_of
from jaxcau.statics import is_array

_WIDTH = 88
_MOST_ITEMS = 24


def describe(layer: Any) -> str:
    pairs = zip(jax.tree.leaves(layer), uses_of(layer), strict=True)
    count = sum(math.prod(x.shape) for x, use in pairs if use is Use.TRAINED and is_array(x))
    return f"{_format(layer, '')}  # {count:,} trainable parameter{'s' * (count != 1)}"


def _format(value: Any, indent: str) -> str:
    inner = indent + "  "
    if layout.is_node(value):
        items = [
            f"{field.name}={_prefix(field.kind)}{_format(getattr(value, field.name), inner)}"
            for field in value._layout.fields
        ]
        mode = "[frozen]" if value.is_frozen else "" if value.training else "[eval]"
        return _group(f"{type(value).__name__}{mode}(", items, ")", indent)
    if is_array(value):
        dtype = value.dtype.name if isinstance(value.dtype, np.dtype) else value.dtype
        return f"{dtype}[{','.join(map(str, value.shape))}]"
    if type(value) in (tuple, list):
        left, right = "()" if isinstance(value, tuple) else "[]"
        return _group(left, [_format(item, inner) for item in value], right, indent)
    if isinstance(value, dict):
        items = [f"{key!r}: {_format(item, inner)}" for key, item in value.items()]
        return _group("{", items, "}", indent)
    if callable(value) and hasattr(value, "__name__"):
        return value.__name__
    if any(map(is_array, leaves := jax.tree.leaves(value))):
        return _group(f"{type(value).__name__}(", [_format(x, inner) for x in leaves], ")", indent)
    return repr(value)


def _prefix(kind: Kind) -> str:
    return f"{kind.name.lower()} " if kind in (Kind.STATE, Kind.CARRY) else ""


def _group(left: str, items: list[str], right: str, indent: str) -> str:
    if len(items) > _MOST_ITEMS:
        half = _MOST_ITEMS // 2
        items = [*items[:half], f"... {len(items) - 2 * half} more", *items[-half:]]
    line = left + ", ".join(items) + right
    if "\n" not in line and len(indent) + len(line) <= _WIDTH:
        return line
    return left + "".join(f"\n{indent}  {item}," for item in items) + f"\n{indent}{right}"
