"""What code does besides computing its outputs: side effects, and collectives over named axes."""

import weakref
from collections.abc import Hashable
from typing import Any

from jax.extend import core

from jaxcau.jaxprs import compat
from jaxcau.jaxprs.tracing import inner_jaxprs

_names_in_jaxpr: weakref.WeakKeyDictionary[Any, frozenset[Hashable]] = weakref.WeakKeyDictionary()


def is_axis_effect(effect: Any) -> bool:
    return type(effect).__name__ == compat.AXIS_EFFECT


def has_side_effects(effects: Any) -> bool:
    """Whether running code with these effects twice could be noticed."""
    return not all(map(is_axis_effect, effects))


def without_debug_effects(effects: Any) -> set[Any]:
    return {effect for effect in effects if compat.DEBUG_EFFECT not in type(effect).__name__}


def axis_names(code: Any) -> frozenset[Hashable]:
    """The axes that a jaxpr, or an equation, has collectives over."""
    if not isinstance(code, core.JaxprEqn):
        if code not in _names_in_jaxpr:
            _names_in_jaxpr[code] = frozenset().union(*map(axis_names, code.eqns))
        return _names_in_jaxpr[code]
    if "axis_name" in code.params and not any(inner_jaxprs(code)):  # Some have no effect.
        names = code.params["axis_name"]
        return frozenset(names if isinstance(names, tuple) else [names])
    axis_effects: list[Any] = list(filter(is_axis_effect, code.effects))
    own = frozenset(effect.name for effect in axis_effects)
    if code.primitive.name == "shard_map":  # It binds the names in its body.
        return own
    return own.union(*map(axis_names, inner_jaxprs(code)))
