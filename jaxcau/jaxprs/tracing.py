"""Traces Python functions of flat arrays to jaxprs, evaluates jaxprs, and walks through them."""

import contextlib
import pathlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend import core, linear_util, source_info_util
from jax.interpreters import partial_eval as pe

from jaxcau.jaxprs import compat
from jaxcau.jaxprs.compat import AnyJaxpr, Jaxpr

Aval = Any
"""An abstract value: the type of an array, as `jax.typeof` gives it.

It is nearly always a `jax.core.ShapedArray`, but may be the type of a `jax.Ref` or of a token.
JAX annotates these with a base class that has no shape or dtype, so the alias is `Any`.
"""
FlatFunction = Callable[..., Sequence[Any]]
"""A function that takes arrays as positional arguments, and returns a sequence of arrays."""

Evaluate = Callable[[Jaxpr, Sequence[Array]], list[Array]]
"""A way to evaluate a jaxpr on its operands."""

# Errors and profiles should point at the user's line, not at ours.
source_info_util.register_exclusion(str(pathlib.Path(__file__).parent.parent) + "/")


def trace(function: FlatFunction, avals: Sequence[Aval], name: str) -> tuple[Jaxpr, list[Array]]:
    """Trace a function of flat arrays to `(jaxpr, captured)`.

    The arrays that it closes over are `captured`, and are the jaxpr's leading inputs.
    """
    debug_info = core.DebugInfo("jaxcau", name, None, None)
    wrapped = linear_util.wrap_init(lambda *args: list(function(*args)), debug_info=debug_info)
    jaxpr, _, captured = pe.trace_to_jaxpr_dynamic(wrapped, list(avals))
    return compat.constants_as_inputs(jaxpr), list(captured)


def pruned(jaxpr: Jaxpr) -> Jaxpr:
    """`jaxpr` without its dead code, and with all its inputs."""
    used = [True] * len(jaxpr.out_avals)
    return compat.close(pe.dce_jaxpr(compat.bare(jaxpr), used, instantiate=True)[0])


def run(jaxpr: AnyJaxpr, *args: Any) -> list[Array]:
    """Evaluate a jaxpr under the current transformations."""
    return list(core.jaxpr_as_fun(compat.close(jaxpr))(*args))


def types_of(values: Sequence[Any]) -> tuple[Aval, ...]:
    return tuple(map(jax.typeof, values))


def type_of_atom(atom: core.Var | core.Literal) -> Aval:
    """`atom.aval`, typed so that a type checker allows reading its shape and dtype."""
    return atom.aval


def is_tracer(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


@contextlib.contextmanager
def source_of(eqn: core.JaxprEqn) -> Iterator[None]:
    """Attribute what is bound inside to the line and the named scopes of `eqn`."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with source_info_util.user_context(eqn.source_info.traceback, name_stack=names):
        yield


def bind_equation(eqn: core.JaxprEqn, operands: Sequence[Any]) -> list[Array]:
    """Apply the primitive of `eqn`, with its parameters, to other operands."""
    with source_of(eqn), eqn.ctx.manager:
        result = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(result) if eqn.primitive.multiple_results else [result]


def as_function(eqn: core.JaxprEqn) -> FlatFunction:
    return lambda *operands: bind_equation(eqn, operands)


def inner_jaxprs(eqn: core.JaxprEqn) -> Iterator[AnyJaxpr]:
    """The jaxprs among the parameters of `eqn`."""
    for param in compat.parameters(eqn).values():
        yield from filter(compat.is_jaxpr, param if isinstance(param, tuple) else (param,))


def all_equations(jaxpr: AnyJaxpr) -> Iterator[core.JaxprEqn]:
    """The equations of `jaxpr` at every depth, in program order."""
    for eqn in jaxpr.eqns:
        yield from equations_in(eqn)


def equations_in(eqn: core.JaxprEqn) -> Iterator[core.JaxprEqn]:
    """`eqn`, and those inside it at every depth."""
    yield eqn
    for inner in inner_jaxprs(eqn):
        yield from all_equations(inner)


def has_custom_derivative(eqn: core.JaxprEqn) -> bool:
    """Whether `eqn`, or an equation at any depth inside it, has a custom JVP or VJP."""
    names = map(compat.operation_name, equations_in(eqn))
    return any(name in compat.CUSTOM_DERIVATIVES for name in names)
