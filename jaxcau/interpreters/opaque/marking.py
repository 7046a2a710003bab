"""Marking the opaque equations of a function of one example, so that `vmap` makes them row-wise.

To *mark* an equation is to wrap it in `unmapped_p`, whose batching rule binds `rowwise_p`.
"""

from jax.extend import core

from jaxcau.interpreters.opaque import trust
from jaxcau.jaxprs import compat, known, traits
from jaxcau.jaxprs.compat import AnyJaxpr, Jaxpr
from jaxcau.jaxprs.fingerprint import Identity
from jaxcau.jaxprs.rewriting import rewrite
from jaxcau.jaxprs.tracing import equations_in, inner_jaxprs, pruned
from jaxcau.primitives.rowwise import unmapped_p

_CALLS = traits.PLAIN_CALLS | {"remat2", "layer_cau"}
_CONTROL_FLOW = frozenset({"scan", "while", "cond"})


def mark_opaque(jaxpr: Jaxpr) -> Jaxpr:
    """`jaxpr`, with its opaque code marked. If it has none, it is returned as it is."""
    if not any(map(trust.has_opaque_code, jaxpr.eqns)):
        return jaxpr
    return _mark_all(pruned(jaxpr))


def _mark_all(jaxpr: AnyJaxpr) -> AnyJaxpr:
    atoms = [*compat.bare(jaxpr).outvars, *(atom for eqn in jaxpr.eqns for atom in eqn.invars)]
    used = {atom for atom in atoms if isinstance(atom, core.Var)}

    def with_drops(eqn: core.JaxprEqn) -> core.JaxprEqn:
        """`eqn`, with its unused results dropped.

        A solver also returns counters that the batch shares. They have no rows, and so would keep
        it from being row-wise, but mostly nothing reads them.
        """
        return eqn.replace(outvars=[v if v in used else core.DropVar(v.aval) for v in eqn.outvars])

    eqns = [_mark(with_drops(eqn)) for eqn in jaxpr.eqns]
    return compat.with_equations(jaxpr, eqns, jaxpr.effects)


def _mark(eqn: core.JaxprEqn) -> core.JaxprEqn:
    """Mark the opaque code in `eqn`, as deep inside its bodies as possible.

    Two things are marked as a whole. A custom derivative may hide more opaque code in its rule, and
    a solver's loop decides when to stop from all its rows.
    """
    if not trust.has_opaque_code(eqn):
        return eqn
    name = known.rule_name(eqn)
    if name in _CALLS:  # `error_if` is a call, which asks whether any row fails and then raises.
        is_transparent = not any(map(trust.reduces_under_vmap, next(inner_jaxprs(eqn)).eqns))
    else:
        is_transparent = name in _CONTROL_FLOW and not trust.has_reducing_rule(eqn)
    if is_transparent or not trust.may_be_rowwise(eqn):
        return mark_inside(eqn)
    return eqn.replace(primitive=unmapped_p, params={"eqn": Identity(eqn)})


def mark_inside(eqn: core.JaxprEqn) -> core.JaxprEqn:
    """`eqn`, with the opaque code in its bodies marked."""
    if known.rule_name(eqn) not in _CALLS | _CONTROL_FLOW:
        return eqn
    params = dict(eqn.params)
    for key, param in eqn.params.items():
        if compat.holds_jaxprs(param):
            is_branches = isinstance(param, tuple)
            params[key] = tuple(map(_mark_all, param)) if is_branches else _mark_all(param)
    return eqn.replace(params=params)


def without_marks(jaxpr: Jaxpr) -> Jaxpr:
    """`jaxpr`, with each mark that is left replaced by the equation that it wraps.

    Marks are left in a body in which nothing is mapped, because `vmap` does not enter it.
    """

    def restore(eqn: core.JaxprEqn) -> list[core.JaxprEqn]:
        original = eqn.params["eqn"].value if eqn.primitive is unmapped_p else eqn
        return [eqn.replace(primitive=original.primitive, params=original.params)]

    def has_mark(eqn: core.JaxprEqn) -> bool:
        return any(inner.primitive is unmapped_p for inner in equations_in(eqn))

    return rewrite(jaxpr, restore, concerns=has_mark)
