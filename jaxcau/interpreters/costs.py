"""Rough costs of code for one example. They steer the planner, and never affect a result."""

import math
from typing import Any

from jax.extend import core

from jaxcau.jaxprs.tracing import Aval, inner_jaxprs, type_of_atom

# An elementwise operation waits for memory, so it takes as long as several multiplications.
_WORK_PER_ELEMENT = 8
_VIEWS = frozenset({"broadcast_in_dim", "reshape", "squeeze", "stop_gradient", "tag", "name"})


def size_in_bytes(aval: Aval) -> int:
    return math.prod(aval.shape) * aval.dtype.itemsize if hasattr(aval, "shape") else 0


def _elements(atoms: Any) -> int:
    return max((math.prod(getattr(atom.aval, "shape", ())) for atom in atoms), default=0)


def work(eqn: core.JaxprEqn) -> float:
    """Floating-point operations, or their equivalent in time."""
    name, params = eqn.primitive.name, eqn.params
    if name == "dot_general":
        shape = type_of_atom(eqn.invars[0]).shape
        contracted = math.prod(shape[i] for i in params["dimension_numbers"][0][0])
        return (2 * contracted + _WORK_PER_ELEMENT) * _elements(eqn.outvars)
    if name == "conv_general_dilated":
        kernel = type_of_atom(eqn.invars[1]).shape
        out_features = kernel[params["dimension_numbers"].rhs_spec[0]]
        return 2 * math.prod(kernel) / max(out_features, 1) * _elements(eqn.outvars)
    if inner := [work(e) for jaxpr in inner_jaxprs(eqn) for e in jaxpr.eqns]:
        return sum(inner) * _repeats(eqn)
    return 0 if name in _VIEWS else _WORK_PER_ELEMENT * _elements([*eqn.invars[:1], *eqn.outvars])


def scratch(eqn: core.JaxprEqn) -> float:
    """Bytes of the values inside `eqn`."""
    inner = [e for jaxpr in inner_jaxprs(eqn) for e in jaxpr.eqns]
    total = sum(scratch(e) + sum(size_in_bytes(v.aval) for v in e.outvars) for e in inner)
    return total * _repeats(eqn)


def _repeats(eqn: core.JaxprEqn) -> int:
    if eqn.primitive.name == "while":
        return 10  # Unknown, but a loop is seldom cheap.
    return eqn.params["length"] if eqn.primitive.name == "scan" else 1
