"""What code does besides computing its outputs: side effects, and collectives over named axes."""

import weakref
from collections.abc import Hashable

from jax.extend import core

from jaxcau.jaxprs import compat, known
from jaxcau.jaxprs.compat import AnyJaxpr, Effect, Effects, is_axis_effect
from jaxcau.jaxprs.tracing import inner_jaxprs

_names_in_jaxpr: weakref.WeakKeyDictionary[AnyJaxpr, frozenset[Hashable]] = (
    weakref.WeakKeyDictionary()
)


def has_side_effects(effects: Effects) -> bool:
    """Whether running code with these effects twice could be noticed."""
    return not all(map(is_axis_effect, effects))


def without_debug_effects(effects: Effects) -> set[Effect]:
    return {effect for effect in effects if not compat.is_debug_effect(effect)}


def axis_names(code: AnyJaxpr | core.JaxprEqn) -> frozenset[Hashable]:
    """The names of the axes that a jaxpr, or an equation, has collectives over, at any depth."""
    if isinstance(code, core.JaxprEqn):
        return _names_in_equation(code)
    if code not in _names_in_jaxpr:
        _names_in_jaxpr[code] = frozenset().union(*map(_names_in_equation, code.eqns))
    return _names_in_jaxpr[code]


def _names_in_equation(eqn: core.JaxprEqn) -> frozenset[Hashable]:
    # Some collectives declare no effect, so their parameter is the only sign of the axis.
    if "axis_name" in eqn.params and not any(inner_jaxprs(eqn)):
        names = eqn.params["axis_name"]
        return frozenset(names if isinstance(names, tuple) else [names])
    axis_effects: list[Effect] = list(filter(is_axis_effect, eqn.effects))
    declared = frozenset(effect.name for effect in axis_effects)
    if known.name_of(eqn) == compat.SHARD_MAP:  # It binds the other names in its body itself.
        return declared
    return declared.union(*map(axis_names, inner_jaxprs(eqn)))
