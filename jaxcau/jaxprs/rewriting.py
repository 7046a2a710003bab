"""Editing the equations of a jaxpr at every depth."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

from jax.extend import core

from jaxcau.jaxprs import compat
from jaxcau.jaxprs.effects import (
    axis_names,
    has_side_effects,
    is_axis_effect,
    without_debug_effects,
)
from jaxcau.jaxprs.sealed import edit_sealed, is_sealed

Edit = Callable[[core.JaxprEqn], list[core.JaxprEqn]]


def rewrite(
    code: Any,
    edit: Edit,
    *,
    concerns: Callable[[core.JaxprEqn], bool],
    edit_effects: Callable[[Any], Any] = lambda effects: effects,
) -> Any:
    """Replace each equation that it `concerns` by `edit(eqn)`, inner jaxprs first.

    `code` is a jaxpr, or one equation, for which the result is a list of equations. To reach
    into hijax operations and custom derivative rules as well, `edit` must call `edit_sealed`.
    """

    def in_param(param: Any) -> Any:
        if type(param) is tuple:
            return tuple(map(in_param, param))
        if isinstance(param, tuple) and compat.holds_jaxprs(param):  # A linear solve's are named.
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


def rename_axis(code: Any, old: Hashable, new: Hashable, size: Any) -> Any:
    """Point the collectives over the axis `old` at the axis `new`."""

    def rename(names: Any) -> Any:
        if isinstance(names, tuple):
            return tuple(map(rename, names))
        return new if names == old else names

    def edit(eqn: core.JaxprEqn) -> list[core.JaxprEqn]:
        if is_sealed(eqn):
            axes = [(old, size), (new, size)]
            return [edit_sealed(eqn, lambda jaxpr: rename_axis(jaxpr, old, new, size), axes)]
        renamed = {k: rename(eqn.params[k]) for k in ("axes", "axis_name") if k in eqn.params}
        return [eqn.replace(params=eqn.params | renamed)]

    def edit_effects(effects: Any) -> Any:
        return {
            dataclasses.replace(effect, name=rename(effect.name))
            if is_axis_effect(effect)
            else effect
            for effect in effects
        }

    return rewrite(
        code, edit, concerns=lambda eqn: old in axis_names(eqn), edit_effects=edit_effects
    )


def silence(code: Any) -> Any:
    """Drop the prints and result-free callbacks, from code that is about to run a second time."""

    def edit(eqn: core.JaxprEqn) -> list[core.JaxprEqn]:
        names = ("debug_print", "debug_callback", "io_callback", "probe", "rowwise")
        if eqn.primitive.name in names and not eqn.outvars:
            return []
        if "is_quiet" in eqn.params:  # It holds Python code, and silences that when it traces it.
            changes = {"is_quiet": True, "out_effects": frozenset(eqn.effects)}
            return [eqn.replace(params=eqn.params | changes)]
        return [eqn]

    return rewrite(
        code,
        edit,
        concerns=lambda eqn: has_side_effects(eqn.effects),
        edit_effects=without_debug_effects,
    )
