"""Evaluating a jaxpr an equation at a time, to open its jits or to skip what is already known."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax.extend import core

from jaxcau.jaxprs import compat
from jaxcau.jaxprs.compat import Jaxpr
from jaxcau.jaxprs.effects import has_side_effects, without_debug_effects
from jaxcau.jaxprs.rewriting import silence
from jaxcau.jaxprs.tracing import bind_equation, source_of, trace

Apply = Callable[[core.JaxprEqn, list[Any]], Sequence[Any]]


def interpret(jaxpr: Any, apply: Apply, *args: Any) -> list[Any]:
    """Evaluate `jaxpr`, with `apply(eqn, operands)` giving the results of each equation."""
    bare = compat.bare(jaxpr)
    inputs = [*getattr(jaxpr, "consts", ()), *args]
    values = dict(zip([*bare.constvars, *bare.invars], inputs, strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for eqn in bare.eqns:
        values.update(zip(eqn.outvars, apply(eqn, list(map(read, eqn.invars))), strict=True))
    return list(map(read, bare.outvars))


def with_jits_opened(jaxpr: Jaxpr) -> tuple[Jaxpr, list[Any]]:
    """An equal jaxpr with no `jit` at its top level, and the constants that it takes first."""

    def apply(eqn: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        if eqn.primitive.name != "jit":
            return bind_equation(eqn, operands)
        if compat.is_library_call(eqn):  # The lines inside are not those of this use.
            return interpret(eqn.params["jaxpr"], functools.partial(from_line_of, eqn), *operands)
        with source_of(eqn):
            return interpret(eqn.params["jaxpr"], apply, *operands)

    def from_line_of(call: core.JaxprEqn, eqn: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        return apply(eqn.replace(source_info=call.source_info), operands)

    return trace(functools.partial(interpret, jaxpr, apply), jaxpr.in_avals, "opened")


def _must_not_repeat(eqn: core.JaxprEqn) -> bool:
    quiet = silence(eqn)
    return bool(quiet) and has_side_effects(without_debug_effects(quiet[0].effects))


def unrepeatable_results(jaxpr: Jaxpr) -> list[core.Var]:
    """What `replay` must be told: the results of equations with effects other than printing."""
    return [var for eqn in jaxpr.eqns if _must_not_repeat(eqn) for var in eqn.outvars]


def replay(
    jaxpr: Jaxpr, args: Sequence[Any], known: Mapping[core.Var, Any], bind: Apply
) -> list[Any]:
    """Evaluate `jaxpr` for a second time: with no effects, and with `known` values as they were."""

    def apply(eqn: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        if all(var in known for var in eqn.outvars):
            return [known[var] for var in eqn.outvars]
        results = bind(silence(eqn)[0], operands)
        return list(map(known.get, eqn.outvars, results))

    return interpret(jaxpr, apply, *args)
