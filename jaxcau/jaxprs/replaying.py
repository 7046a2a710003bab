"""Evaluating a jaxpr an equation at a time, to open its jits or to skip what is already known."""

import functools
from collections.abc import Callable, Mapping, Sequence

from jax import Array, lax
from jax.extend import core

from jaxcau.jaxprs import compat
from jaxcau.jaxprs.compat import AnyJaxpr, Jaxpr
from jaxcau.jaxprs.control_flow import BODIES, with_other_bodies
from jaxcau.jaxprs.effects import has_side_effects, without_debug_effects
from jaxcau.jaxprs.known import rule_name
from jaxcau.jaxprs.lists import select, substitute
from jaxcau.jaxprs.rewriting import silence
from jaxcau.jaxprs.tracing import (
    all_equations,
    bind_equation,
    equations_in,
    inner_jaxprs,
    source_of,
    trace,
)

Apply = Callable[[core.JaxprEqn, list[Array]], Sequence[Array]]


def interpret(jaxpr: AnyJaxpr, apply: Apply, *args: Array) -> list[Array]:
    """Evaluate `jaxpr`, with `apply(eqn, operands)` giving the results of each equation."""
    bare = compat.bare(jaxpr)
    inputs = [*compat.consts_of(jaxpr), *args]
    values = dict(zip([*bare.constvars, *bare.invars], inputs, strict=True))

    def read(atom: core.Var | core.Literal) -> Array:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for eqn in bare.eqns:
        values.update(zip(eqn.outvars, apply(eqn, list(map(read, eqn.invars))), strict=True))
    return list(map(read, bare.outvars))


def through_bodies(eqn: core.JaxprEqn, apply: Apply, operands: list[Array]) -> list[Array] | None:
    """Evaluate a call or control flow, with `apply` for the equations inside. None for all else.

    This drops custom derivatives, so it is for code that will not be transformed any more.
    """
    name = rule_name(eqn)
    if name == compat.CHECKPOINT:
        guarded = compat.operands_behind_barrier(eqn)
        behind = lax.optimization_barrier(select(operands, guarded))
        return interpret(eqn.params["jaxpr"], apply, *substitute(operands, guarded, behind))
    if callee := compat.callee_of(eqn):
        return interpret(callee[0], apply, *select(operands, callee[1]))
    if name not in BODIES:
        return None
    bodies = BODIES[name](eqn.params)
    return with_other_bodies(eqn, lambda i, xs: interpret(bodies[i], apply, *xs), operands)


def reaching(is_sought: Callable[[core.JaxprEqn], bool], bind: Apply = bind_equation) -> Apply:
    """Opens the calls and control flow around each equation that `is_sought`, for `bind`."""

    def apply(eqn: core.JaxprEqn, operands: list[Array]) -> Sequence[Array]:
        if any(map(is_sought, equations_in(eqn))):
            with source_of(eqn), eqn.ctx.manager:
                if (results := through_bodies(eqn, apply, operands)) is not None:
                    return results
        return (bind if is_sought(eqn) else bind_equation)(eqn, operands)

    return apply


def with_constants_hoisted(jaxpr: Jaxpr) -> tuple[Jaxpr, list[Array]]:
    """Make the arrays that an inner `jit` closes over leading inputs of `jaxpr`, and return them.

    An executable that is cached then holds none of them, and serves for other values too.
    """

    def holds_constants(eqn: core.JaxprEqn) -> bool:
        return any(map(compat.consts_of, inner_jaxprs(eqn)))

    if not any(map(holds_constants, all_equations(jaxpr))):
        return jaxpr, []
    apply = reaching(holds_constants)
    return trace(functools.partial(interpret, jaxpr, apply), jaxpr.in_avals, "hoisted")


def with_jits_opened(jaxpr: Jaxpr) -> tuple[Jaxpr, list[Array]]:
    """Inline the `jit` equations at the top level of `jaxpr`.

    Returns the new jaxpr, and the constants that it takes as its leading inputs.
    """

    def apply(eqn: core.JaxprEqn, operands: list[Array]) -> Sequence[Array]:
        if rule_name(eqn) != compat.JIT:
            return bind_equation(eqn, operands)
        if compat.is_library_call(eqn):
            # JAX caches the trace of such a function, so its source lines are of an earlier use.
            return interpret(eqn.params["jaxpr"], functools.partial(from_line_of, eqn), *operands)
        with source_of(eqn):
            return interpret(eqn.params["jaxpr"], apply, *operands)

    def from_line_of(
        call: core.JaxprEqn, eqn: core.JaxprEqn, operands: list[Array]
    ) -> Sequence[Array]:
        return apply(eqn.replace(source_info=call.source_info), operands)

    return trace(functools.partial(interpret, jaxpr, apply), jaxpr.in_avals, "opened")


def _must_not_repeat(eqn: core.JaxprEqn) -> bool:
    quiet = silence(eqn)
    return bool(quiet) and has_side_effects(without_debug_effects(quiet[0].effects))


def unrepeatable_results(jaxpr: Jaxpr) -> list[core.Var]:
    """The results of the equations that must not run twice, as their effects go beyond printing.

    Save these in the first evaluation, and pass them to `replay` as `known`.
    """
    return [var for eqn in jaxpr.eqns if _must_not_repeat(eqn) for var in eqn.outvars]


def replay(
    jaxpr: Jaxpr, args: Sequence[Array], known: Mapping[core.Var, Array], bind: Apply
) -> list[Array]:
    """Evaluate `jaxpr` for a second time: with no effects, and with `known` values as they were."""

    def apply(eqn: core.JaxprEqn, operands: list[Array]) -> Sequence[Array]:
        if all(var in known for var in eqn.outvars):
            return [known[var] for var in eqn.outvars]
        results = bind(silence(eqn)[0], operands)
        return [known.get(var, result) for var, result in zip(eqn.outvars, results, strict=True)]

    return interpret(jaxpr, apply, *args)
