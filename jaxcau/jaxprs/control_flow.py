"""Building a `scan`, `while`, `cond` or `compute_on` again with other bodies."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxcau.jaxprs import compat
from jaxcau.jaxprs.lists import scatter, select, split_at
from jaxcau.jaxprs.shardings import broadcast_together
from jaxcau.jaxprs.tracing import trace, types_of

BODIES: dict[str, Callable[[dict[str, Any]], Sequence[compat.Jaxpr]]] = {
    "scan": lambda params: [params["jaxpr"]],
    "while": lambda params: [params["cond_jaxpr"], params["body_jaxpr"]],
    "cond": lambda params: params["branches"],
    "compute_on": lambda params: [compat.close(params["jaxpr"])],
}


def with_other_bodies(
    eqn: core.JaxprEqn, run: Callable[[int, Sequence[Any]], list[Any]], operands: Sequence[Any]
) -> list[Any]:
    """Calls the `lax` function of `eqn`, with `run` in place of its bodies.

    `run(i, operands)` stands for body `i`: for a `while` the test is 0 and the step 1.
    An operand or output that is not wanted is None, which those functions take as an empty pytree.
    """
    name, params = eqn.primitive.name, eqn.params
    if name == "scan":
        consts, first, xs = split_at(operands, *compat.scan_counts(eqn))

        def step(carry: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
            results = run(0, [*consts, *carry, *x])
            return results[: len(carry)], results[len(carry) :]

        last, ys = lax.scan(step, first, xs, params["length"], params["reverse"], params["unroll"])
        return [*last, *ys]
    if name == "while":
        for_test, for_body, first = split_at(
            operands, params["cond_nconsts"], params["body_nconsts"]
        )

        def iterate(carry: list[Any]) -> list[Any]:
            new = run(1, [*for_body, *carry])
            if not params["cond_jaxpr"].out_avals[0].ndim:
                return new
            # Under `vmap` each row has its own predicate. Rows that are done keep their carry.
            (goes_on,) = run(0, [*for_test, *carry])
            spread = (lax.expand_dims(goes_on, range(goes_on.ndim, x.ndim)) for x in new)
            return [
                jnp.where(*broadcast_together(xs)) for xs in zip(spread, new, carry, strict=True)
            ]

        return lax.while_loop(lambda carry: jnp.any(run(0, [*for_test, *carry])[0]), iterate, first)
    if name == "cond":
        branches = [functools.partial(run, i, operands[1:]) for i in range(len(params["branches"]))]
        if platforms := params.get("branches_platforms"):
            pairs = zip(platforms, branches, strict=True)
            named = {name: branch for names, branch in pairs for name in names or ["default"]}
            return lax.platform_dependent(**named)
        return lax.switch(operands[0], branches)
    if name == "compute_on":
        return _computed_on(eqn, functools.partial(run, 0), operands)
    return run(0, operands)


def _computed_on(
    eqn: core.JaxprEqn, function: Callable[[Sequence[Any]], list[Any]], operands: Sequence[Any]
) -> list[Any]:
    """JAX's function for this has no name that all its versions share."""
    are_given, are_wanted = [x is not None for x in operands], list[bool]()
    given = select(operands, are_given)

    def flat(*xs: Any) -> list[Any]:
        results = function(scatter(are_given, xs))
        are_wanted[:] = [y is not None for y in results]
        return select(results, are_wanted)

    body, captured = trace(flat, types_of(given), "compute_on")
    changes = {
        "jaxpr": body if hasattr(eqn.params["jaxpr"], "consts") else compat.bare(body),
        "out_memory_spaces": tuple(select(eqn.params["out_memory_spaces"], are_wanted)),
    }
    return scatter(are_wanted, eqn.primitive.bind(*captured, *given, **eqn.params | changes))
