"""Marking the opaque equations of a function of one example, so that `vmap` makes them row-wise.

To *mark* an equation is to wrap it in `unmapped_p`, whose batching rule binds `rowwise_p`.
"""

from typing import Any

from jax.extend import core

from jaxcau.interpreters.opaque import trust
from jaxcau.jaxprs import compat
from jaxcau.jaxprs.compat import Jaxpr
from jaxcau.jaxprs.fingerprint import Identity
from jaxcau.jaxprs.rewriting import rewrite
from jaxcau.jaxprs.tracing import equations_in, inner_jaxprs, pruned
from jaxcau.primitives.rowwise import unmapped_p

_CALLS = frozenset({"jit", "call", "closed_call", "eval_jaxpr", "remat2", "layer_cau"})
_CONTROL_FLOW = frozenset({"scan", "while", "cond"})


def mark_opaque(jaxpr: Jaxpr) -> Jaxpr:
    is_plain = not any(map(trust.has_opaque_code, jaxpr.eqns))
    return jaxpr if is_plain else _mark_all(pruned(jaxpr))


def _mark_all(jaxpr: Any) -> Any:
    atoms = [*compat.bare(jaxpr).outvars, *(atom for eqn in jaxpr.eqns for atom in eqn.invars)]
    used = {atom for atom in atoms if isinstance(atom, core.Var)}

    def with_drops(eqn: core.JaxprEqn) -> core.JaxprEqn:
        """A solver also returns counters that the batch shares. Mostly nothing reads them."""
        return eqn.replace(outvars=[v if v in used else core.DropVar(v.aval) for v in eqn.outvars])

    return compat.with_equations(
        jaxpr, [_mark(with_drops(eqn)) for eqn in jaxpr.eqns], jaxpr.effects
    )


def _mark(eqn: core.JaxprEqn) -> core.JaxprEqn:
    """Mark as far in as possible. A custom derivative hides more such code in its rule, and a
    solver's loop is steered by all its rows, so those are marked as a whole."""
    if not trust.has_opaque_code(eqn):
        return eqn
    name = eqn.primitive.name
    if name in _CALLS:  # `error_if` is a call, which asks whether any row fails and then raises.
        is_transparent = not any(map(trust.reduces_under_vmap, next(inner_jaxprs(eqn)).eqns))
    else:
        is_transparent = name in _CONTROL_FLOW and not trust.has_reducing_rule(eqn)
    if is_transparent or not trust.may_be_rowwise(eqn):
        return mark_inside(eqn)
    return eqn.replace(primitive=unmapped_p, params={"eqn": Identity(eqn)})


def mark_inside(eqn: core.JaxprEqn) -> core.JaxprEqn:
    """`eqn`, with the opaque code in its bodies marked."""
    if eqn.primitive.name not in _CALLS | _CONTROL_FLOW:
        return eqn
    params = {
        key: (tuple(map(_mark_all, param)) if isinstance(param, tuple) else _mark_all(param))
        for key, param in eqn.params.items()
        if compat.holds_jaxprs(param)
    }
    return eqn.replace(params=eqn.params | params)


def without_marks(jaxpr: Jaxpr) -> Jaxpr:
    """`vmap` passes over a body in which nothing is mapped, and leaves its marks there."""

    def restore(eqn: core.JaxprEqn) -> list[core.JaxprEqn]:
        original = eqn.params["eqn"].value if eqn.primitive is unmapped_p else eqn
        return [eqn.replace(primitive=original.primitive, params=original.params)]

    return rewrite(
        jaxpr,
        restore,
        concerns=lambda eqn: any(e.primitive is unmapped_p for e in equations_in(eqn)),
    )
