"""Edits a *sealed* equation: one that holds some of its code as Python functions, not as jaxprs.

Hijax operations and calls with a custom derivative are sealed. Their functions cannot be edited, so
the equation is replaced by one that traces each function when it is needed, and edits the trace.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend import core

from jaxcau.jaxprs import compat, known
from jaxcau.jaxprs.compat import Jaxpr
from jaxcau.jaxprs.mapping import Size
from jaxcau.jaxprs.tracing import bind_equation, run, type_of_atom


def is_sealed(eqn: core.JaxprEqn) -> bool:
    return compat.is_hijax(eqn) or known.name_of(eqn) in compat.CUSTOM_DERIVATIVES


def edit_sealed(
    eqn: core.JaxprEqn,
    edit: Callable[[Jaxpr], Jaxpr],
    axes: Sequence[tuple[Hashable, Size]] = (),
) -> core.JaxprEqn:
    """`eqn`, with `edit` applied to its implementation and to its derivatives.

    `axes` holds the name and size of each axis that the code needs, before or after the edit.
    """

    def edited(function: Callable[..., Any], *pytrees: Any) -> Any:
        """Compute `function(*pytrees)` by tracing it, editing the trace, and running that."""
        jaxpr, shapes = jax.make_jaxpr(function, axis_env=axes, return_shape=True)(*pytrees)
        # A derivative rule may run after the vmap that named the axes has returned. Binding a
        # collective would then fail, but binding a jit that was traced with the axes does not.
        call = jax.jit(functools.partial(run, edit(jaxpr)))
        operands = jax.tree.leaves(pytrees)
        outputs = run(jax.make_jaxpr(lambda *xs: call(*xs), axis_env=axes)(*operands), *operands)
        return jax.tree.structure(shapes).unflatten(outputs)

    def original(*operands: Array) -> list[Array]:
        return bind_equation(eqn, operands)

    def implementation(*operands: Array) -> list[Array]:
        if compat.is_hijax(eqn):
            return compat.expand_hijax(eqn, operands)
        return run(compat.primal_jaxpr(eqn), *operands)

    def value(*operands: Array) -> list[Array]:
        return edited(implementation, *operands)

    replacement: Any
    if compat.operation_name(eqn) == compat.CUSTOM_VJP:
        replacement = jax.custom_vjp(value)
        replacement.defvjp(
            lambda *operands: edited(functools.partial(jax.vjp, original), *operands),
            lambda pull_back, cotangents: edited(lambda f, ys: f(ys), pull_back, cotangents),
        )
    else:
        replacement = jax.custom_jvp(value)
        replacement.defjvp(lambda *both: edited(functools.partial(jax.jvp, original), *both))

    body = jax.make_jaxpr(replacement, axis_env=axes)(*map(type_of_atom, eqn.invars))
    return eqn.replace(primitive=core.primitives.closed_call_p, params={"call_jaxpr": body})
