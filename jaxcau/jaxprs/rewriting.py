"""Editing the equations of a jaxpr at every depth."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

from jax.extend import core

from jaxcau.jaxprs import compat
from jaxcau.jaxprs.tracing import has_side_effects, is_axis_effect, names_axis

Edit = Callable[[core.JaxprEqn], list[core.JaxprEqn]]


def rewrite(
    jaxpr: Any,
    edit: Edit,
    *,
    concerns: Callable[[core.JaxprEqn], bool],
    edit_effects: Callable[[Any], Any] = lambda effects: effects,
) -> Any:
    """Replace each equation that it `concerns` by `edit(eqn)`, inner jaxprs first."""
    if not any(map(concerns, jaxpr.eqns)):
        return jaxpr

    def rewrite_param(param: Any) -> Any:
        if compat.is_jaxpr(param):
            return rewrite(param, edit, concerns=concerns, edit_effects=edit_effects)
        return tuple(map(rewrite_param, param)) if type(param) is tuple else param

    eqns = []
    for eqn in jaxpr.eqns:
        if concerns(eqn):
            params = {key: rewrite_param(param) for key, param in eqn.params.items()}
            eqns += edit(eqn.replace(params=params, effects=edit_effects(eqn.effects)))
        else:
            eqns.append(eqn)
    return compat.with_equations(jaxpr, eqns, edit_effects(jaxpr.effects))


def rename_axis(jaxpr: Any, old: Hashable, new: Hashable) -> Any:
    """Point the collectives over the axis `old` at the axis `new`."""

    def rename(names: Any) -> Any:
        if isinstance(names, tuple):
            return tuple(map(rename, names))
        return new if names == old else names

    def edit(eqn: core.JaxprEqn) -> list[core.JaxprEqn]:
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
        jaxpr, edit, concerns=lambda eqn: names_axis(eqn.effects, old), edit_effects=edit_effects
    )


def is_message(eqn: core.JaxprEqn) -> bool:
    """Whether `eqn` only tells the host something, as a print does."""
    names = ("debug_print", "debug_callback", "io_callback", "probe")
    return eqn.primitive.name in names and not eqn.outvars


def silence(jaxpr: Any) -> Any:
    """Drop the prints and result-free callbacks, from code that is about to run a second time."""

    def edit(eqn: core.JaxprEqn) -> list[core.JaxprEqn]:
        return [] if is_message(eqn) else [eqn]

    def edit_effects(effects: Any) -> Any:
        return {effect for effect in effects if "Debug" not in type(effect).__name__}

    return rewrite(
        jaxpr, edit, concerns=lambda eqn: has_side_effects(eqn.effects), edit_effects=edit_effects
    )
