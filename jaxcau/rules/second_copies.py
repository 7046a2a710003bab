"""Keeps second derivatives of a chunked function right when it contains a `custom_vjp`.

The JVP of a chunked call is two calls, and the second computes the function again. A `custom_vjp`
that survives this differentiation therefore appears in both. A second `grad` would give each copy
a part of the cotangent, which is wrong for a rule that is not linear: clip(a) + clip(b) is not
clip(a + b).

If the results of the `custom_vjp` are small, the first call hands them on, and there is no second
copy. If they are large, the second copy raises when it is differentiated, unless its rule is
linear.
"""

from collections.abc import Container, Sequence

import jax
from jax import Array
from jax.extend import core

from jaxcau.interpreters.graph.flattening import flatten
from jaxcau.interpreters.graph.nodes import size_in_bytes
from jaxcau.jaxprs import compat, known
from jaxcau.jaxprs.compat import Jaxpr
from jaxcau.jaxprs.lists import select, substitute
from jaxcau.jaxprs.tracing import bind_equation, equations_in, trace, types_of
from jaxcau.rules.zeros import has_tangent


def _rules_in(eqn: core.JaxprEqn) -> list[core.JaxprEqn]:
    """The `custom_vjp` calls in `eqn`, at any depth."""
    return [
        inner for inner in equations_in(eqn) if compat.operation_name(inner) == "custom_vjp_call"
    ]


def read_by_rules(linear: Jaxpr) -> list[bool]:
    """Which inputs of a linearized function go to an equation that may hold a backward rule."""
    read = {
        id(atom)
        for eqn in linear.eqns
        if any(compat.is_hijax(x) or known.name_of(x) == "custom_lin" for x in equations_in(eqn))
        for atom in eqn.invars
    }
    return [id(var) in read for var in compat.bare(linear).invars]


def small_results_of_rules(
    jaxpr: Jaxpr, most_bytes: float, tied: Container[core.Var]
) -> list[core.Var]:
    """The results of the equations that contain a `custom_vjp`, if none is too large or `tied`."""
    return [
        var
        for eqn in jaxpr.eqns
        if all(size_in_bytes(var.aval) <= most_bytes and var not in tied for var in eqn.outvars)
        and _rules_in(eqn)
        for var in eqn.outvars
    ]


def bind_second_copy(eqn: core.JaxprEqn, operands: list[Array]) -> Sequence[Array]:
    """Bind `eqn` in the derivative's call, behind a guard if it contains a `custom_vjp`.

    The guard is the identity. Its JVP raises unless every such rule is linear.
    """
    rules, varied = _rules_in(eqn), list(map(has_tangent, types_of(operands)))
    if not (rules and any(varied)):
        return bind_equation(eqn, operands)

    @jax.custom_jvp
    def guard(xs: list[Array]) -> list[Array]:
        return xs

    def check(
        primals: tuple[list[Array]], tangents: tuple[list[Array]]
    ) -> tuple[list[Array], list[Array]]:
        if not all(map(_is_linear, rules)):
            raise NotImplementedError(
                "This is a second derivative of a chunked function with a custom_vjp whose rule is "
                "not linear, and whose result is too wide to keep. Its cotangent would reach it in "
                "two parts. Take the first gradient inside the chunked function, or pass "
                "recompute=False."
            )
        return guard(*primals), tangents[0]

    guard.defjvp(check, symbolic_zeros=True)
    return bind_equation(eqn, substitute(operands, varied, guard(select(operands, varied))))


def _is_linear(rule: core.JaxprEqn) -> bool:
    """Whether the backward function of a `custom_vjp` call is linear in the cotangents.

    It is if JAX can transpose it, and each of its results and each term of its sums either depends
    on a cotangent or is zero.
    """
    avals = [atom.aval for atom in rule.invars]
    varied = list(map(has_tangent, avals))
    num_consts = rule.params.get("num_consts", 0)
    varied[:num_consts] = [False] * num_consts
    observed = [has_tangent(var.aval) for var in rule.outvars]
    out_avals = select([var.aval for var in rule.outvars], observed)

    def pull_back(*args: Array) -> Sequence[Array]:
        xs, cotangents = args[: len(avals)], list(args[len(avals) :])

        def function(*varied_xs: Array) -> list[Array]:
            return select(bind_equation(rule, substitute(xs, varied, varied_xs)), observed)

        _, backward = jax.vjp(function, *select(xs, varied))
        results = backward(cotangents)
        jax.linear_transpose(backward, cotangents)(results)
        return results

    try:
        graph = flatten(trace(pull_back, [*avals, *out_avals], "linearity")[0])
    except Exception:  # JAX refuses to transpose what is not linear, in many ways.
        return False
    # JAX does transpose a rule that adds a constant, so look for such a constant.
    cotangent_inputs = graph.inputs[len(graph.inputs) - len(out_avals) :]
    reached = graph.reached_from(cotangent_inputs)
    sums = [
        node
        for node in graph.nodes
        if node.name in ("add", "add_any", "sub") and node.outputs[0] in reached
    ]
    terms = [*graph.outputs, *(value for node in sums for value in node.inputs)]
    return all(value in reached or value.number() == 0 for value in terms)
