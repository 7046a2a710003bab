"""Errors for the cases in which a call would pool over the wrong examples."""

import jax
from jax.extend import core

from jaxcau.jaxprs import compat, known
from jaxcau.jaxprs.compat import AnyJaxpr, Jaxpr
from jaxcau.jaxprs.mapping import Size
from jaxcau.jaxprs.rewriting import rewrite
from jaxcau.jaxprs.sealed import edit_sealed, is_sealed
from jaxcau.primitives.axes import BATCH, Label, strictness
from jaxcau.primitives.finding_pools import contents_of, contents_of_equation
from jaxcau.primitives.guards import BranchError, Error, keep_shared_p
from jaxcau.primitives.tags import BRANCH_WITNESS, NEVER_MAPPED, Tag


def per_example_branch(name: str) -> str:
    """The message for pooling in control flow that only some of the examples enter."""
    return (
        f"{name} pools inside a cond or while_loop whose predicate is per example, so it cannot "
        "tell which examples take part. Pool outside it, and leave examples out with where= (or "
        "mask=). If the mapped axis is not the batch, name it jaxcau.INDEPENDENT; the batch can "
        "be named jaxcau.BATCH."
    )


def guard_outer_branch(name: str, body: Jaxpr, branch: Tag = BRANCH_WITNESS) -> None:
    """Leave a guard that raises if an outer batch axis maps the predicate of a `cond` around it.

    The call's branch tag checked that, but the call is being replaced by its body. The guard takes
    over that tag: a new constant would not be hoisted out of a loop that is already traced.
    """
    if contents_of(body).pools:
        branch = branch if branch.ndim else BRANCH_WITNESS  # A linear call has no tag of its own.
        keep_shared_p.bind(branch, NEVER_MAPPED, errors=(BranchError(per_example_branch(name)),))


def check_has_batch(name: str, body: Jaxpr, met_ambiguous_axis: bool) -> None:
    """Raise if a call pools, found no batch, and passed over a vmap that may have been meant as
    one.
    """
    if met_ambiguous_axis and contents_of(body).pools:
        raise ValueError(
            f"{name} pools, but has no batch: on the vmap axis where its inputs are mapped, its "
            "parameters or state are mapped too. Pass axis_name=jaxcau.BATCH to that vmap to pool "
            "over it, or axis_name=jaxcau.INDEPENDENT to keep its entries apart. A per-example "
            "cond, while_loop or jnp.where around a layer also maps its state: call the layer "
            "outside it, with mask= or where=."
        )


def check_strict(name: str, body: Jaxpr, label: Label, strict: bool) -> None:
    """Under `strict`, raise if a call would pool over an axis that is not named `BATCH`."""
    is_guess = label.role is BATCH and label.user_name is not BATCH
    if is_guess and (strict or strictness.value) and contents_of(body).pools:
        raise ValueError(
            f"Under jaxcau.strict(), {name} may not pool over a vmap axis that is not named. Pass "
            "axis_name=jaxcau.BATCH to that vmap, or jaxcau.INDEPENDENT if it is not the batch."
        )


def check_collective(name: str, label: Label) -> None:
    """Raise unless a function of the whole batch can have a collective over this axis."""
    if label.role is BATCH:
        raise ValueError(
            f"{name} has a collective over {label.user_name!r}, which is its batch: it gets that "
            "axis as the leading one of its arguments. Reduce over axis 0 instead."
        )
    if label.whole_size is not None:
        raise ValueError(
            f"{name} has a collective over {label.user_name!r}, of which it would see only one "
            "chunk or one kind of object. Call the collective outside it."
        )


def guard_predicates(jaxpr: AnyJaxpr, name: str, label: Label, size: Size) -> AnyJaxpr:
    """Make each cond and while_loop that pools raise if its predicate is per example."""
    axes = [(label, size), (label.user_name, size)]
    unmapped = core.Literal(NEVER_MAPPED, jax.typeof(NEVER_MAPPED))

    def guard(predicate: core.Var | core.Literal, eqn: core.JaxprEqn) -> core.JaxprEqn:
        params = {"errors": (Error(per_example_branch(name)),)}
        outvars = [core.DropVar(predicate.aval)]
        return core.new_jaxpr_eqn(
            [predicate, unmapped], outvars, keep_shared_p, params, set(), eqn.source_info, eqn.ctx
        )

    def edit(eqn: core.JaxprEqn) -> list[core.JaxprEqn]:
        if is_sealed(eqn):
            return [edit_sealed(eqn, lambda body: guard_predicates(body, name, label, size), axes)]
        if known.name_of(eqn) == compat.COND:
            return [guard(eqn.invars[0], eqn), eqn]
        if known.name_of(eqn) == compat.WHILE:
            test = eqn.params["cond_jaxpr"]
            eqns = [*test.eqns, guard(compat.bare(test).outvars[0], eqn)]
            guarded = compat.with_equations(test, eqns, test.effects)
            return [eqn.replace(params=eqn.params | {"cond_jaxpr": guarded})]
        return [eqn]

    return rewrite(jaxpr, edit, concerns=lambda eqn: contents_of_equation(eqn).pools_in_branch)
