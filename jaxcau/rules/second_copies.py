"""A `custom_vjp` that is still there after a chunked call has been differentiated once.

The derivative's call computes the function again, so the rule then stands in two calls. A second
`grad` would give each copy a part of the cotangent, and clip(a) + clip(b) is not clip(a + b). So
the value's call hands the rule's results on, where they are small. Where they are wide, the second
copy raises if it is ever differentiated, unless its rule is linear.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core

from jaxcau.interpreters.cuts.flattening import flatten
from jaxcau.interpreters.cuts.graph import Value, size_in_bytes
from jaxcau.jaxprs import compat
from jaxcau.jaxprs.compat import Jaxpr
from jaxcau.jaxprs.lists import select, substitute
from jaxcau.jaxprs.tracing import bind_equation, equations_in, trace, types_of
from jaxcau.rules.zeros import has_tangent


def _rules_in(eqn: core.JaxprEqn) -> list[core.JaxprEqn]:
    return [
        inner for inner in equations_in(eqn) if compat.operation_name(inner) == "custom_vjp_call"
    ]


def small_results_of_rules(jaxpr: Jaxpr, most_bytes: float) -> list[core.Var]:
    return [
        var
        for eqn in jaxpr.eqns
        if all(size_in_bytes(var.aval) <= most_bytes for var in eqn.outvars) and _rules_in(eqn)
        for var in eqn.outvars
    ]


def bind_second_copy(eqn: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    rules, varied = _rules_in(eqn), list(map(has_tangent, types_of(operands)))
    if not (rules and any(varied)):
        return bind_equation(eqn, operands)

    @jax.custom_jvp
    def guard(xs: list[Any]) -> list[Any]:
        return xs

    def check(primals: Any, tangents: Any) -> Any:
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
    avals = [atom.aval for atom in rule.invars]
    varied = list(map(has_tangent, avals))
    varied[: rule.params.get("num_consts", 0)] = [False] * rule.params.get("num_consts", 0)
    observed = [has_tangent(var.aval) for var in rule.outvars]
    out_avals = select([var.aval for var in rule.outvars], observed)

    def pull_back(*args: Any) -> Sequence[Any]:
        xs, cotangents = args[: len(avals)], list(args[len(avals) :])

        def function(*varied_xs: Any) -> list[Any]:
            return select(bind_equation(rule, substitute(xs, varied, varied_xs)), observed)

        backward = jax.vjp(function, *select(xs, varied))[1]
        results = backward(cotangents)
        jax.linear_transpose(backward, cotangents)(results)
        return results

    try:
        graph = flatten(trace(pull_back, [*avals, *out_avals], "linearity")[0])
    except Exception:  # JAX refuses to transpose what is not linear, in many ways.
        return False
    # It does transpose a rule that adds a constant.
    reached = graph.reached_from(graph.inputs[len(graph.inputs) - len(out_avals) :])
    sums = [
        n for n in graph.nodes if n.name in ("add", "add_any", "sub") and n.outputs[0] in reached
    ]
    terms = [*graph.outputs, *(value for node in sums for value in node.inputs)]
    return all(value in reached or _is_zero(value) for value in terms)


def _is_zero(value: Value) -> bool:
    while value.producer and value.producer.name in ("broadcast_in_dim", "convert_element_type"):
        value = value.producer.inputs[0]
    return value.constant is not None and not value.ndim and bool(value.constant == 0)
