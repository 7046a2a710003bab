"""Hashable descriptions that are equal when two jaxprs compute the same values.

Two traces of one function compare unequal in JAX. A fingerprint ignores custom derivative
rules, which are new closures in every trace, so it says nothing about derivatives.
"""

import hashlib
import types
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxcau.jaxprs import compat
from jaxcau.jaxprs.tracing import all_equations, is_tracer

_LARGEST_ARRAY_READ = 4096
CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")


class Identity:
    """Wraps any object so that it is hashed and compared by identity."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value


def of_array(value: Any) -> Hashable:
    """By content where that is cheap or the array could change, otherwise by identity."""
    if isinstance(value, jax.Array) and (
        is_tracer(value)
        or value.size > _LARGEST_ARRAY_READ
        or not value.is_fully_addressable
        or jax.dtypes.issubdtype(value.dtype, jax.dtypes.extended)
    ):
        return Identity(value)
    if isinstance(value, jax.Ref):
        return Identity(value)
    return jax.typeof(value), hashlib.sha1(np.asarray(value).tobytes()).digest()


def _of_param(param: Any) -> Any:
    if compat.is_jaxpr(param):
        return of_jaxpr(param)
    if type(param) is dict:
        return _of_param(list(param.items()))
    if isinstance(param, tuple | list):
        return tuple(map(_of_param, param))
    if isinstance(param, np.ndarray):
        return of_array(param)
    if isinstance(param, types.FunctionType):
        return _of_function(param)
    try:
        hash(param)
    except TypeError:
        return Identity(param)
    return type(param), param


def _of_function(function: types.FunctionType) -> Hashable:
    """A callback is a new object in each trace. It is the same if it has the same code and cells.

    JAX's own wrappers have new cells too, which nothing assigns to, so those count by content.
    """
    cells = function.__closure__ or ()
    if compat.is_callback_wrapper(function):
        return function.__code__, _of_param([cell.cell_contents for cell in cells])
    defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
    return function.__code__, *map(Identity, (function.__globals__, *cells, *defaults))


def of_operation(eqn: core.JaxprEqn) -> tuple[Hashable, ...]:
    """What `eqn` does to its operands."""
    is_checkpoint = compat.operation_name(eqn) == "remat2"
    params = compat.parameters(eqn) if is_checkpoint else eqn.params
    if eqn.primitive.name in CUSTOM_DERIVATIVES:
        params = {"call_jaxpr": params["call_jaxpr"]}
    elif compat.operation_name(eqn) in CUSTOM_DERIVATIVES:
        params = {"call_jaxpr": params["_prim"].traced.jaxpr}
    described = tuple((key, _of_param(params[key])) for key in sorted(params))
    return eqn.primitive, described, _of_param(eqn.ctx)


def of_jaxpr(jaxpr: Any) -> Hashable:
    bare = compat.bare(jaxpr)
    inputs = [*bare.constvars, *bare.invars]
    numbers = {var: number for number, var in enumerate(inputs)}

    def of_atom(atom: Any) -> Hashable:
        if isinstance(atom, core.Literal):
            return atom.aval, of_array(atom.val)
        return numbers[atom]

    steps = []
    for eqn in bare.eqns:
        steps.append((of_operation(eqn), tuple(map(of_atom, eqn.invars))))
        for var in eqn.outvars:
            numbers[var] = len(numbers)
    return (
        tuple(var.aval for var in inputs),
        tuple(map(of_array, getattr(jaxpr, "consts", ()))),
        tuple(steps),
        tuple(map(of_atom, bare.outvars)),
    )


def of_constants(jaxpr: Any, captured: Sequence[Any]) -> Hashable:
    """The numbers that went into a trace from outside its arguments."""
    atoms = [atom for eqn in all_equations(jaxpr) for atom in eqn.invars]
    literals = [atom.val for atom in atoms if isinstance(atom, core.Literal)]
    return tuple(of_array(value) for value in (*literals, *captured))
