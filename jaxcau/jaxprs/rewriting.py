"""Editing the equations of a jaxpr at every depth."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

from jax.extend import core

from jaxcau.jaxprs import compat, known
from jaxcau.jaxprs.compat import Effects
from jaxcau.jaxprs.effects import (
    axis_names,
    has_side_effects,
    is_axis_effect,
    without_debug_effects,
)
from jaxcau.jaxprs.mapping import Size
from jaxcau.jaxprs.sealed import edit_sealed, is_sealed

Edit = Callable[[core.JaxprEqn], list[core.JaxprEqn]]
"""Gives the equations that replace one equation."""

Code: TypeAlias = Any
"""A jaxpr or one equation. Editing a jaxpr gives a jaxpr, and an equation a list of equations."""


def rewrite(
    code: Code,
    edit: Edit,
    *,
    concerns: Callable[[core.JaxprEqn], bool],
    edit_effects: Callable[[Effects], Effects] = lambda effects: effects,
) -> Code:
    """Replace each equation for which `concerns(eqn)` holds by `edit(eqn)`, innermost first.

    `concerns` must also hold for the equations around one that is to be edited, since no others are
    entered. `edit_effects` updates the effects of all that is entered. To reach into hijax
    operations and custom derivative rules as well, `edit` must call `edit_sealed`.
    """

    def in_param(param: Any) -> Any:
        if type(param) is tuple:
            return tuple(map(in_param, param))
        if isinstance(param, tuple) and compat.holds_jaxprs(param):  # A named tuple of jaxprs.
            return type(param)(*map(in_param, param))
        if not (compat.is_jaxpr(param) and any(map(concerns, param.eqns))):
            return param
        eqns = [new for eqn in param.eqns for new in in_equation(eqn)]
        return compat.with_equations(param, eqns, edit_effects(param.effects))

    def in_equation(eqn: core.JaxprEqn) -> list[core.JaxprEqn]:
        if not concerns(eqn):
            return [eqn]
        params = {key: in_param(param) for key, param in eqn.params.items()}
        return edit(eqn.replace(params=params, effects=edit_effects(eqn.effects)))

    return in_equation(code) if isinstance(code, core.JaxprEqn) else in_param(code)


def rename_axis(code: Code, old: Hashable, new: Hashable, size: Size) -> Code:
    """Point the collectives over the axis `old` at the axis `new`."""

    def rename(names: Hashable) -> Hashable:
        if isinstance(names, tuple):
            return tuple(map(rename, names))
        return new if names == old else names

    def edit(eqn: core.JaxprEqn) -> list[core.JaxprEqn]:
        if is_sealed(eqn):
            axes = [(old, size), (new, size)]
            return [edit_sealed(eqn, lambda jaxpr: rename_axis(jaxpr, old, new, size), axes)]
        renamed = {k: rename(eqn.params[k]) for k in ("axes", "axis_name") if k in eqn.params}
        return [eqn.replace(params=eqn.params | renamed)]

    def edit_effects(effects: Effects) -> Effects:
        return {
            dataclasses.replace(effect, name=rename(effect.name))
            if is_axis_effect(effect)
            else effect
            for effect in effects
        }

    return rewrite(
        code, edit, concerns=lambda eqn: old in axis_names(eqn), edit_effects=edit_effects
    )


def silence(code: Code) -> Code:
    """Drop the prints and result-free callbacks, from code that is about to run a second time."""

    def edit(eqn: core.JaxprEqn) -> list[core.JaxprEqn]:
        names = (*compat.CALLBACKS, "probe", "rowwise")
        if known.name_of(eqn) in names and not eqn.outvars:
            return []
        if known.name_of(eqn) and "is_quiet" in eqn.params:
            # It holds Python code, and silences that when it traces it.
            changes = {"is_quiet": True, "out_effects": frozenset(eqn.effects)}
            return [eqn.replace(params=eqn.params | changes)]
        return [eqn]

    return rewrite(
        code,
        edit,
        concerns=lambda eqn: has_side_effects(eqn.effects),
        edit_effects=without_debug_effects,
    )
