"""Transpose rules. Each returns a cotangent for every operand that the equation is linear in."""

from collections.abc import Sequence
from typing import Any

from jax.interpreters import ad

from jaxcau.jaxprs.compat import Effects, Jaxpr
from jaxcau.jaxprs.effects import is_axis_effect
from jaxcau.jaxprs.lists import reject, scatter, select, split_at, substitute
from jaxcau.jaxprs.tracing import Aval, types_of
from jaxcau.jaxprs.transposing import transpose_body
from jaxcau.primitives.call import layer_cau_p, run_body
from jaxcau.primitives.operators import PullBack, PushForward
from jaxcau.primitives.pool import pool_p
from jaxcau.primitives.reducing import Reduction
from jaxcau.primitives.reductions import SUM
from jaxcau.primitives.tags import NUM_TAGS, tag, tag_p
from jaxcau.primitives.whole import Operator, whole_p
from jaxcau.rules.zeros import are_nonzero

Values = Sequence[Any]
"""Arrays, and JAX's stand-ins for them: `ad.UndefinedPrimal`, `ad.Zero` and None."""


def are_linear(operands: Values) -> tuple[bool, ...]:
    return tuple(map(ad.is_undefined_primal, operands))


def call_transpose(cotangents: Values, *values: Any, body: Jaxpr, **params: Any) -> Values:
    """transpose(call(body)) = call(transpose(body)), with the same tags."""
    tags, operands = split_at(values, NUM_TAGS)
    linear, nonzero = are_linear(operands), are_nonzero(cotangents)
    if not any(nonzero):
        return [None] * len(values)
    cotangents = select(cotangents, nonzero)
    # If the user applied the call to linear values, as under `jax.linear_transpose`, its tags were
    # made from those and are unknown here. The cotangents then tell which axes are mapped.
    tags = [tag(cotangents) if ad.is_undefined_primal(old) else old for old in tags]
    args = [*reject(operands, linear), *cotangents]
    transposed, constants = transpose_body(
        body, params["name"], types_of(args), linear, nonzero, run_body
    )
    results = layer_cau_p.bind(*tags, *constants, *args, body=transposed, **params)
    return [None] * NUM_TAGS + scatter(linear, results)


def tag_transpose(cotangent: Any, *values: Any, **_: Any) -> Values:
    return [None] * len(values)


def pool_transpose(cotangents: Values, *parts: Any, reduction: Reduction, **params: Any) -> Values:
    """Every example receives the sum, so every example's cotangent flows back to each."""
    if reduction != SUM:
        raise TypeError(f"Pooling by {reduction} is not linear, so it cannot be transposed.")
    if not any(are_nonzero(cotangents)):
        return [None]
    return pool_p.bind(*cotangents, reduction=SUM, **params)


def whole_transpose(
    cotangents: Values,
    *operands: Any,
    operator: Operator,
    out_avals: Sequence[Aval],
    out_effects: Effects,
) -> Values:
    """The transpose of a linear function is its pull-back, at any point."""
    linear, nonzero = are_linear(operands), are_nonzero(cotangents)
    if not any(nonzero):
        return [None] * len(operands)
    name = f"transpose({operator.name})"
    if isinstance(operator, PushForward) and not any(linear[: len(operator.varied)]):
        # Going back to the function itself spares forward mode, which a custom_vjp lacks.
        primals = list(operands[: len(operator.varied)])
        varied = substitute(operator.varied, operator.varied, linear[len(primals) :])
        observed = substitute(operator.observed, operator.observed, nonzero)
        pull_back = PullBack(name, operator.inner, tuple(varied), tuple(observed))
    else:
        zeros = [ad.zeros_like_aval(x.aval) for x in select(operands, linear)]
        primals = substitute(operands, linear, zeros)
        pull_back = PullBack(name, operator, linear, nonzero)
    results = whole_p.bind(
        *primals,
        *select(cotangents, nonzero),
        operator=pull_back,
        out_avals=tuple(x.aval for x in select(operands, linear)),
        out_effects=frozenset(filter(is_axis_effect, out_effects)),
    )
    return scatter(linear, results)


ad.primitive_transposes[layer_cau_p] = call_transpose
ad.primitive_transposes[tag_p] = tag_transpose
ad.primitive_transposes[pool_p] = pool_transpose
ad.primitive_transposes[whole_p] = whole_transpose
