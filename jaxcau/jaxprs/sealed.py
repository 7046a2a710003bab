"""Editing an equation that holds some of its code as Python functions.

A hijax operation does, and so does a call with a custom derivative. Those functions cannot be
changed. So the equation is replaced by one that traces each when it is needed, and edits the trace.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.extend import core

from jaxcau.jaxprs import compat
from jaxcau.jaxprs.compat import Jaxpr
from jaxcau.jaxprs.tracing import bind_equation, run, type_of_atom

_CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")


def is_sealed(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive.name.startswith(compat.HIJAX) or eqn.primitive.name in _CUSTOM_DERIVATIVES


def edit_sealed(
    eqn: core.JaxprEqn,
    edit: Callable[[Jaxpr], Jaxpr],
    axes: Sequence[tuple[Hashable, Any]] = (),
) -> core.JaxprEqn:
    """`eqn`, with `edit` applied to its implementation and to its derivatives.

    `axes` holds the name and size of each axis that the code needs, before or after the edit.
    """

    def edited(function: Callable[..., Any], *args: Any) -> Any:
        jaxpr, shapes = jax.make_jaxpr(function, axis_env=axes, return_shape=True)(*args)
        # A rule may run when the axes are gone. A collective needs them, but a traced jit does not.
        call = jax.jit(functools.partial(run, edit(jaxpr)))
        operands = jax.tree.leaves(args)
        outputs = run(jax.make_jaxpr(lambda *xs: call(*xs), axis_env=axes)(*operands), *operands)
        return jax.tree.structure(shapes).unflatten(outputs)

    def original(*operands: Any) -> list[Any]:
        return bind_equation(eqn, operands)

    def implementation(*operands: Any) -> list[Any]:
        if eqn.primitive.name in _CUSTOM_DERIVATIVES:
            return run(eqn.params["call_jaxpr"], *operands)
        with eqn.ctx.manager:
            return list(eqn.primitive.to_lojax(*operands, **eqn.params))

    def value(*operands: Any) -> list[Any]:
        return edited(implementation, *operands)

    replacement: Any
    if compat.operation_name(eqn) == "custom_vjp_call":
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
