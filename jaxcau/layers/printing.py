"""A layer as a short tree of shapes."""

import inspect
import math
import re
from typing import Any

import jax

from jaxcau.aliases import PyTree
from jaxcau.layers import pytree
from jaxcau.layers.fields import FieldKind
from jaxcau.layers.leaf_uses import Use, uses_of
from jaxcau.pytrees.statics import is_array

_WIDTH = 100
_MOST_ITEMS = 24
_SHORT_DTYPES = {"bfloat": "bf", "float": "f", "uint": "u", "int": "i", "complex": "c"}


def describe(layer: pytree.Node) -> str:
    """For example, `Scale(weight=f32[3])  # 3 trainable parameters`."""
    pairs = zip(jax.tree.leaves(layer), uses_of(layer), strict=True)
    count = sum(math.prod(x.shape) for x, use in pairs if use is Use.TRAINED and is_array(x))
    return f"{_format(layer, '', '')}  # {count:,} trainable parameter{'s' * (count != 1)}"


def _format(value: PyTree, indent: str, mode: str) -> str:
    """`mode` is the enclosing layer's. A layer inside shows its mode only if that differs."""
    inner = indent + "  "
    if pytree.is_node(value):
        return _format_layer(value, indent, mode)
    if is_array(value):
        dtype = re.sub("^[a-z]+", lambda m: _SHORT_DTYPES.get(m[0], m[0]), str(value.dtype))
        return f"{dtype}[{','.join(map(str, value.shape))}]"
    if type(value) in (tuple, list):
        left, right = "()" if isinstance(value, tuple) else "[]"
        return _group(left, [_format(item, inner, mode) for item in value], right, indent)
    if isinstance(value, dict):
        items = [f"{key!r}: {_format(item, inner, mode)}" for key, item in value.items()]
        return _group("{", items, "}", indent)
    leaves = jax.tree.leaves(value, is_leaf=pytree.is_node)
    if any(is_array(leaf) or pytree.is_node(leaf) for leaf in leaves):
        items = [_format(leaf, inner, mode) for leaf in leaves]
        return _group(f"{type(value).__name__}(", items, ")", indent)
    return value.__name__ if callable(value) and hasattr(value, "__name__") else repr(value)


def _format_layer(layer: Any, indent: str, outer_mode: str) -> str:
    mode = "[frozen]" if layer.is_frozen else "" if layer.training else "[eval]"
    left = f"{type(layer).__name__}{'' if mode == outer_mode else mode or '[train]'}("
    arguments = inspect.signature(type(layer).__init__).parameters
    items = []
    for field in layer._layout.fields:
        value, argument = getattr(layer, field.name), arguments.get(field.name)
        if argument and argument.kind is argument.VAR_POSITIONAL and type(value) is tuple:
            items += [_format(item, indent + "  ", mode) for item in value]
        elif not _is_unremarkable(value, argument if field.is_constant else None):
            kind = (
                f"{field.kind.name.lower()} "
                if field.kind in (FieldKind.STATE, FieldKind.CARRY)
                else ""
            )
            items.append(f"{field.name}={kind}{_format(value, indent + '  ', mode)}")
    return _group(left, items, ")", indent)


def _is_unremarkable(value: object, argument: inspect.Parameter | None) -> bool:
    """Whether to leave a field out: it is empty, or has the constructor's default value."""
    if argument is not None and argument.default is not argument.empty:
        return type(value) is type(argument.default) and value == argument.default
    return value is None or (isinstance(value, dict) and not value)


def _group(left: str, items: list[str], right: str, indent: str) -> str:
    if len(items) > _MOST_ITEMS:
        half = _MOST_ITEMS // 2
        items = [*items[:half], f"... {len(items) - 2 * half} more", *items[-half:]]
    line = left + ", ".join(items) + right
    if "\n" not in line and len(indent) + len(line) <= _WIDTH:
        return line
    return left + "".join(f"\n{indent}  {item}," for item in items) + f"\n{indent}{right}"
