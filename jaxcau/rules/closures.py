"""The error for a custom derivative rule that closes over a value of the chunked function.

JAX traces a rule only when it is needed. Under a derivative outside, the function's own trace has
ended by then, and what the rule closes over is gone. `jax.jit` fails in the same way.
"""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import jax
from jax.extend import core

from jaxcau.jaxprs import compat, known
from jaxcau.jaxprs.compat import Jaxpr
from jaxcau.jaxprs.lists import select, substitute
from jaxcau.jaxprs.tracing import all_equations, bind_equation, trace
from jaxcau.rules.zeros import has_tangent

_ended: weakref.WeakSet[Any] = weakref.WeakSet()


def end_of_function() -> None:
    """Call this last in the trace of a function whose values no rule can use afterwards."""
    with core.take_current_trace() as current:
        _ended.add(current)


def check_captured(values: Iterable[Any], name: str) -> None:
    """Raise if one of the `values` that a derivative has captured is from such a function."""
    if any(compat.trace_of(value) in _ended for value in values):
        raise TypeError(
            f"A custom_jvp or custom_vjp rule closes over a value of the function that {name} was "
            "given, such as the example. A derivative outside traces the rule too late for that. "
            "Pass the value to the custom function as an argument, or take the derivative inside."
        )


@contextlib.contextmanager
def explained(body: Jaxpr, name: str) -> Iterator[None]:
    """Under vmap such a value lacks the mapped axis, so differentiating `body` may fail first."""
    try:
        yield
    except (IndexError, TypeError, ValueError):
        for eqn in all_equations(body):
            if known.name_of(eqn) in compat.CUSTOM_DERIVATIVES:
                check_captured(_captured_by_rule(eqn), name)
        raise


def _captured_by_rule(eqn: core.JaxprEqn) -> list[Any]:
    avals, count = [atom.aval for atom in eqn.invars], eqn.params["num_consts"]
    varied = [number >= count and has_tangent(aval) for number, aval in enumerate(avals)]

    def derivative(*operands: jax.Array) -> list[jax.Array]:
        def function(*xs: jax.Array) -> list[jax.Array]:
            return bind_equation(eqn, substitute(operands, varied, xs))

        return jax.linearize(function, *select(operands, varied))[0]

    with contextlib.suppress(Exception):  # Then the first error is as good as this one.
        return trace(derivative, avals, "closure")[1]
    return []
