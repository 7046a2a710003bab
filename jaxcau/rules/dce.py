"""Dead-code rules. Each returns which operands are still used, and the smaller equation."""

from collections.abc import Sequence
from typing import Any

from jax.extend import core
from jax.interpreters import partial_eval as pe

from jaxcau.jaxprs import compat
from jaxcau.jaxprs.caching import cached_per_jaxpr
from jaxcau.jaxprs.compat import AnyJaxpr, Jaxpr
from jaxcau.jaxprs.effects import has_side_effects
from jaxcau.jaxprs.lists import select
from jaxcau.jaxprs.tracing import all_equations
from jaxcau.primitives.call import effects_of_call, layer_cau_p
from jaxcau.primitives.guards import BranchError, detach_p, keep_shared_p
from jaxcau.primitives.tags import NUM_TAGS

Pruned = tuple[list[bool], core.JaxprEqn | None]


def prune_equation(
    eqn: core.JaxprEqn, used_in: list[bool], used_out: list[bool], **changes: Any
) -> Pruned:
    """Keep the used operands and results of `eqn`, or drop it if nothing would notice."""
    if not any(used_out) and not has_side_effects(eqn.effects):
        return [False] * len(eqn.invars), None
    invars, outvars = select(eqn.invars, used_in), select(eqn.outvars, used_out)
    return used_in, eqn.replace(invars=invars, outvars=outvars, **changes)


@cached_per_jaxpr
def prune_body(body: Jaxpr, used_out: Sequence[bool]) -> tuple[Jaxpr | None, list[bool]]:
    """`body` without dead code, and which inputs it still uses.

    If nothing changes it gives None for the body, because a cached result must not refer to its
    key.
    """
    pruned, used_in = pe.dce_jaxpr(compat.bare(body), used_out)
    is_same = all(used_in) and all(used_out) and _size(pruned) == _size(body)
    return None if is_same else compat.close(pruned), used_in


def _size(jaxpr: AnyJaxpr) -> int:
    return sum(1 + len(eqn.invars) + len(eqn.outvars) for eqn in all_equations(jaxpr))


def prune_call(used_out: list[bool], eqn: core.JaxprEqn) -> Pruned:
    """Prune the body. The tags stay although nothing reads them: a later vmap will."""
    body, used_in = prune_body(eqn.params["body"], tuple(used_out))
    body = eqn.params["body"] if body is None else body
    effects = effects_of_call(body, select(eqn.invars[NUM_TAGS:], used_in))
    params = eqn.params | {"body": body}
    return prune_equation(
        eqn, [True] * NUM_TAGS + used_in, used_out, params=params, effects=effects
    )


def prune_detach(used_out: list[bool], eqn: core.JaxprEqn) -> Pruned:
    return prune_equation(eqn, list(used_out), used_out)


def prune_keep_shared(used_out: list[bool], eqn: core.JaxprEqn) -> Pruned:
    if isinstance(eqn.params["errors"][0], BranchError):
        return [True] * len(eqn.invars), eqn
    errors = tuple(select(eqn.params["errors"], used_out))
    return prune_equation(eqn, [*used_out, *used_out], used_out, params={"errors": errors})


pe.dce_rules[layer_cau_p] = compat.dce_rule(prune_call)
pe.dce_rules[detach_p] = compat.dce_rule(prune_detach)
pe.dce_rules[keep_shared_p] = compat.dce_rule(prune_keep_shared)
