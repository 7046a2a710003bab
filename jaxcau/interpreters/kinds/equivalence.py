"""Whether two kinds of object do the same thing, so that the code of one can run for both."""

import functools
from collections.abc import Callable, Hashable, Sequence

import jax
from jax import Array
from jax.extend import core
from jax.interpreters import partial_eval as pe

from jaxcau.jaxprs import compat, fingerprint, known
from jaxcau.jaxprs.compat import AnyJaxpr
from jaxcau.jaxprs.lists import select, substitute
from jaxcau.jaxprs.rewriting import rewrite
from jaxcau.jaxprs.tracing import (
    Aval,
    FlatFunction,
    has_custom_derivative,
    inner_jaxprs,
    trace,
    types_of,
)
from jaxcau.primitives.finding_pools import contents_of_equation
from jaxcau.primitives.whole import whole_p
from jaxcau.rules.zeros import has_tangent


def meaning_of(function: FlatFunction, avals: Sequence[Aval]) -> Hashable:
    """Return a fingerprint that is equal only for functions with equal values and derivatives."""
    values, rules = _describe(function, avals)
    # A custom_vjp has no JVP. One can still be traced, but holds a new closure each time.
    has_jvp = rules != ["custom_vjp_call"]
    return values, bool(rules) and _describe_derivative(function, avals, has_jvp)


def _describe(function: FlatFunction, avals: Sequence[Aval]) -> tuple[Hashable, list[str]]:
    """Return a fingerprint of the jaxpr, and the names of its equations that hold a custom rule."""
    jaxpr, captured = trace(function, avals, "meaning")
    live, _ = pe.dce_jaxpr(compat.bare(jaxpr), [True] * len(jaxpr.out_avals), instantiate=True)
    # Operators are new objects in every trace, so they are described by what they compute.
    outline = fingerprint.of_jaxpr(rewrite(live, _without_operator, concerns=_pools))
    described = outline, _meanings_of_operators(live), *map(fingerprint.of_array, captured)
    return described, list(map(compat.operation_name, filter(has_custom_derivative, live.eqns)))


def _pools(eqn: core.JaxprEqn) -> bool:
    return contents_of_equation(eqn).pools


def _without_operator(eqn: core.JaxprEqn) -> list[core.JaxprEqn]:
    is_whole = eqn.primitive is whole_p
    return [eqn.replace(params=eqn.params | {"operator": None}) if is_whole else eqn]


def _meanings_of_operators(jaxpr: AnyJaxpr) -> tuple[Hashable, ...]:
    """The meaning of each `whole_p` in `jaxpr`, at any depth, traced on the mesh that it is on."""
    meanings: list[Hashable] = []

    def add_inner(eqn: core.JaxprEqn) -> None:
        meanings.extend(map(_meanings_of_operators, inner_jaxprs(eqn)))

    for eqn in filter(_pools, jaxpr.eqns):
        with eqn.ctx.manager:
            if eqn.primitive is whole_p:
                meanings.append(meaning_of(eqn.params["operator"], [x.aval for x in eqn.invars]))
            elif known.name_of(eqn) == compat.SHARD_MAP:
                _call_inside(eqn, functools.partial(add_inner, eqn))
            else:
                add_inner(eqn)
    return tuple(meanings)


def _call_inside(shard_map: core.JaxprEqn, function: Callable[[], None]) -> None:
    """Call `function` with the manual axes and checks that hold in the body of `shard_map`."""
    params = shard_map.params
    inside = jax.shard_map(
        function,
        mesh=params["mesh"],
        in_specs=(),
        out_specs=None,
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )
    jax.make_jaxpr(inside)()


def _describe_derivative(function: FlatFunction, avals: Sequence[Aval], has_jvp: bool) -> Hashable:
    """Return a fingerprint of the VJP, or else of the JVP, or None if neither can be traced.

    A custom rule is a Python function, so two can be compared only by tracing them.
    """
    varied = list(map(has_tangent, avals))

    def at(xs: Sequence[Array]) -> FlatFunction:
        def inexact_outputs(*varied_xs: Array) -> list[Array]:
            ys = function(*substitute(xs, varied, varied_xs))
            return select(ys, list(map(has_tangent, types_of(ys))))

        return inexact_outputs

    def forward(*xs: Array) -> list[Array]:
        return jax.linearize(at(xs), *select(xs, varied))[1](*select(xs, varied))

    def backward(*xs: Array) -> list[Array]:
        ys, pull_back = jax.vjp(at(xs), *select(xs, varied))
        return pull_back(ys)

    for derivative in [backward, forward] if has_jvp else [backward]:
        try:
            return _describe(derivative, avals)[0]
        except Exception:  # A rule may refuse, and then it refuses the user too.
            continue
    return None
