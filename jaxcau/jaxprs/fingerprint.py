"""Hashable descriptions of jaxprs, for telling whether two traces compute the same values.

JAX compares jaxprs by identity, so two traces of one function are unequal. There are two ways to
compare their contents here:

- `of_jaxpr` is strict. Equal fingerprints mean equal values, so it can be a cache key. It ignores
  custom derivative rules, which are new closures in every trace, so it says nothing of derivatives.
- `outline` is lenient. Unequal outlines mean that the function has really changed.
"""

import hashlib
import types
import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend import core

from jaxcau.jaxprs import compat
from jaxcau.jaxprs.compat import CUSTOM_DERIVATIVES, AnyJaxpr
from jaxcau.jaxprs.tracing import all_equations, inner_jaxprs, is_tracer

_LARGEST_ARRAY_READ = 4096


class Identity:
    """Wraps any object so that it is hashed and compared by identity."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value


class _WeakIdentity:
    """The same for an array, which it does not keep alive. After that it equals no other."""

    __slots__ = "_hash", "_reference"

    def __init__(self, array: Any) -> None:
        self._hash, self._reference = id(array), weakref.ref(array)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        array = self._reference()
        return (
            isinstance(other, _WeakIdentity) and array is not None and other._reference() is array
        )


def of_array(value: Any) -> Hashable:
    """Describe an array by its contents if it is small or could be mutated, else by its
    identity."""
    if isinstance(value, jax.Array) and (
        is_tracer(value)
        or value.size > _LARGEST_ARRAY_READ
        or not value.is_fully_addressable
        or jax.dtypes.issubdtype(value.dtype, jax.dtypes.extended)
    ):
        return _WeakIdentity(value)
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
    if isinstance(param, float | complex | np.inexact):  # 0.0 equals -0.0.
        return type(param), repr(param)
    try:
        hash(param)
    except TypeError:
        return Identity(param)
    return type(param), param


def _of_function(function: types.FunctionType) -> Hashable:
    """Describe a callback by its code and by the identity of the variables that it closes over.

    The function object itself is new in each trace. So are the closure cells of JAX's wrapper
    around it, but nothing assigns to those, so they are described by their contents.
    """
    cells = function.__closure__ or ()
    if compat.is_callback_wrapper(function):
        return function.__code__, _of_param([cell.cell_contents for cell in cells])
    defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
    return function.__code__, *map(Identity, (function.__globals__, *cells, *defaults))


def of_operation(eqn: core.JaxprEqn) -> tuple[Hashable, ...]:
    """Describe what `eqn` does, apart from its operands: `(primitive, parameters, context)`."""
    name = compat.operation_name(eqn)
    if name in CUSTOM_DERIVATIVES:
        params = {"call_jaxpr": compat.primal_jaxpr(eqn)}
    else:
        params = compat.parameters(eqn) if name == compat.CHECKPOINT else eqn.params
    described = tuple((key, _of_param(params[key])) for key in sorted(params))
    return eqn.primitive, described, _of_param(eqn.ctx)


def _of_dataflow(
    jaxpr: AnyJaxpr,
    of_equation: Callable[[core.JaxprEqn], Hashable | None],
    of_literal: Callable[[core.Literal], Hashable],
) -> Hashable:
    """Describe the equations and how they connect, with variables numbered as they are defined.

    An equation for which `of_equation` gives None is left out.
    """
    bare = compat.bare(jaxpr)
    numbers = {var: number for number, var in enumerate([*bare.constvars, *bare.invars])}

    def of_atom(atom: core.Var | core.Literal) -> Hashable:
        return of_literal(atom) if isinstance(atom, core.Literal) else numbers[atom]

    steps = []
    for eqn in bare.eqns:
        operation = of_equation(eqn)
        if operation is not None:
            steps.append((operation, tuple(map(of_atom, eqn.invars))))
        for var in eqn.outvars:
            numbers[var] = len(numbers)
    return tuple(steps), tuple(map(of_atom, bare.outvars))


def of_jaxpr(jaxpr: AnyJaxpr) -> Hashable:
    """Describe all that decides a jaxpr's results: its input types, constants and equations."""
    bare = compat.bare(jaxpr)
    return (
        tuple(var.aval for var in [*bare.constvars, *bare.invars]),
        tuple(map(of_array, compat.consts_of(jaxpr))),
        _of_dataflow(jaxpr, of_operation, lambda literal: (literal.aval, of_array(literal.val))),
    )


def outline(
    jaxpr: AnyJaxpr,
    *,
    skipped: Collection[core.Primitive],
    without_params: Collection[core.Primitive],
) -> Hashable:
    """Describe only what is sure to be equal in two traces of an unchanged function.

    That is the primitives, how they connect, and those parameters that are numbers, strings or
    dtypes. Equations of the `skipped` primitives are left out, and so are all parameters but the
    jaxprs of those in `without_params`. For the values of literals, see `of_constants`.
    """

    def of_equation(eqn: core.JaxprEqn) -> Hashable | None:
        if eqn.primitive in skipped:
            return None
        params = () if eqn.primitive in without_params else eqn.params.values()
        inner = tuple(
            outline(body, skipped=skipped, without_params=without_params)
            for body in inner_jaxprs(eqn)
        )
        return eqn.primitive, tuple(filter(_is_plain, params)), inner

    return _of_dataflow(jaxpr, of_equation, lambda literal: None)


def _is_plain(param: Any) -> bool:
    if isinstance(param, tuple):
        return all(map(_is_plain, param))
    return isinstance(param, int | float | str | np.dtype)


def of_constants(jaxpr: AnyJaxpr, captured: Sequence[Array]) -> Hashable:
    """Describe the values that a trace did not get as arguments: literals and captured arrays."""
    atoms = [atom for eqn in all_equations(jaxpr) for atom in eqn.invars]
    literals = [atom.val for atom in atoms if isinstance(atom, core.Literal)]
    return tuple(of_array(value) for value in (*literals, *captured))
