"""JVP rules. Each returns the outputs, and their tangents as linear operations on the inputs'."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
from jax import Array
from jax.interpreters import ad
from jax.interpreters import partial_eval as pe

from jaxcau.jaxprs import compat
from jaxcau.jaxprs.caching import cached_per_jaxpr
from jaxcau.jaxprs.compat import Effects, Jaxpr
from jaxcau.jaxprs.effects import is_axis_effect
from jaxcau.jaxprs.lists import select, split_at, substitute
from jaxcau.jaxprs.tracing import Aval, Evaluate, FlatFunction, trace, types_of
from jaxcau.primitives.call import layer_cau_p, run_body
from jaxcau.primitives.guards import detach_p, keep_shared_p
from jaxcau.primitives.operators import PushForward, under_derivative
from jaxcau.primitives.pool import pool, pool_p
from jaxcau.primitives.reducing import Axes, Names, Reduction, reduction_jvp
from jaxcau.primitives.reductions import SUM
from jaxcau.primitives.tags import NUM_TAGS, Tags, as_residuals, tag_p
from jaxcau.primitives.whole import Operator, whole_p
from jaxcau.rules.zeros import are_nonzero, has_tangent, reached_outputs, with_zeros, zero_tangent

Values = Sequence[Array]
Tangents: TypeAlias = Sequence[Any]
"""For each value, an array or an `ad.Zero`."""


class Linearized(NamedTuple):
    """A body split in two, so that nothing is computed twice."""

    forward: Jaxpr
    """`(*constants, *operands) -> (*outputs, *new residuals)`."""
    constants: list[Array]
    linear: Jaxpr
    """`(*residuals, *nonzero tangents) -> nonzero output tangents`."""
    residual_sources: list[int]
    """Where each residual stands in `(*operands, *new residuals)`."""
    nonzero_out: list[bool]


@cached_per_jaxpr
def linearize(
    body: Jaxpr, name: str, avals: Sequence[Aval], nonzero: Sequence[bool], evaluate: Evaluate
) -> Linearized:
    """Split `body` with `jax.linearize`, for tangents of the operands that are `nonzero`."""
    # The linear half can only be traced inside the trace of the forward one, which leaves it here.
    found: list[tuple[Jaxpr, list[int], list[bool]]] = []

    def forward(prepare: Callable[..., Any], *operands: Array) -> list[Array]:
        varied = select(operands, nonzero)
        outputs, push = jax.linearize(
            prepare(lambda *xs: evaluate(body, substitute(operands, nonzero, xs))), *varied
        )
        linear, residuals = trace(push, [a.to_tangent_aval() for a in types_of(varied)], name)
        nonzero_out = reached_outputs(linear, [False] * len(residuals) + [True] * len(varied))
        linear = compat.close(pe.dce_jaxpr(compat.bare(linear), nonzero_out, instantiate=True)[0])
        # An operand that came back as a new residual would be saved by `scan` at every step.
        places = {id(x): place for place, x in enumerate(operands)}
        new = [x for x in residuals if id(x) not in places]
        places |= {id(x): place for place, x in enumerate(new, start=len(operands))}
        found.append((linear, [places[id(x)] for x in residuals], nonzero_out))
        return [*outputs, *new]

    try:
        forward_jaxpr, constants = trace(functools.partial(forward, lambda f: f), avals, name)
    except TypeError as error:
        # `jax.jvp` takes a symbolic zero from a rule that did not declare it, and this does not.
        if "SymbolicZero" not in str(error):
            raise
        forward_jaxpr, constants = trace(functools.partial(forward, _through_jvp), avals, name)
    return Linearized(forward_jaxpr, constants, *found[0])


def _through_jvp(function: FlatFunction) -> FlatFunction:
    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(functools.partial(jax.jvp, function))
    return wrapped


def call_jvp(
    primals: Values, tangents: Tangents, *, body: Jaxpr, **params: Any
) -> tuple[Values, Tangents]:
    """jvp(call(body)) = call(forward), call(linear). Both take the call's tags."""
    tags, operands = split_at(primals, NUM_TAGS)
    nonzero = are_nonzero(tangents[NUM_TAGS:])
    halves = linearize(body, params["name"], types_of(operands), nonzero, run_body)

    results = layer_cau_p.bind(*tags, *halves.constants, *operands, body=halves.forward, **params)
    outputs, new_residuals = split_at(results, len(body.out_avals))
    available = [*operands, *new_residuals]
    out_tangents = layer_cau_p.bind(
        *as_residuals(Tags(*tags)),
        *(available[place] for place in halves.residual_sources),
        *select(tangents[NUM_TAGS:], nonzero),
        body=halves.linear,
        **params,
    )
    return outputs, with_zeros(outputs, halves.nonzero_out, out_tangents)


def tag_jvp(primals: Values, tangents: Tangents, **params: Any) -> tuple[Array, ad.Zero]:
    """Tangents do not reach a tag, so the vmap in `jacfwd` is never taken for the batch."""
    tag = tag_p.bind(*primals, **params)
    return tag, zero_tangent(tag)


def pool_jvp(
    parts: Values, tangents: Tangents, *, reduction: Reduction, axes: Axes, spans: Names
) -> tuple[Values, Tangents]:
    """The tangent of a total is a sum of terms: over `axes` here, and over the batch by a pool."""
    totals = pool(reduction, parts, axes, spans)
    sums = reduction_jvp(reduction, totals, parts, tangents, axes)
    return totals, [
        zero_tangent(total) if term is None else pool(SUM, [term], spans=spans)[0]
        for total, term in zip(totals, sums, strict=True)
    ]


def whole_jvp(
    primals: Values,
    tangents: Tangents,
    *,
    operator: Operator,
    out_avals: Sequence[Aval],
    out_effects: Effects,
) -> tuple[Values, Tangents]:
    """Bind the operator for the outputs, and its `PushForward` for their tangents.

    Residuals would have no shapes until the batch is known, so the second starts from the primals.
    """
    varied, observed = are_nonzero(tangents), tuple(map(has_tangent, out_avals))
    outputs = whole_p.bind(
        *primals,
        operator=under_derivative(operator, varied),
        out_avals=out_avals,
        out_effects=out_effects,
    )
    out_tangents = whole_p.bind(
        *primals,
        *select(tangents, varied),
        operator=PushForward(f"jvp({operator.name})", operator, varied, observed),
        out_avals=tuple(aval.to_tangent_aval() for aval in select(out_avals, observed)),
        out_effects=frozenset(filter(is_axis_effect, out_effects)),
    )
    return outputs, with_zeros(outputs, observed, out_tangents)


def detach_jvp(primals: Values, tangents: Tangents) -> tuple[Values, Tangents]:
    return detach_p.bind(*primals), list(map(zero_tangent, primals))


def keep_shared_jvp(
    primals: Values, tangents: Tangents, *, errors: Sequence[str]
) -> tuple[Values, Tangents]:
    return keep_shared_p.bind(*primals, errors=errors), list(tangents[: len(errors)])


ad.primitive_jvps[layer_cau_p] = call_jvp
ad.primitive_jvps[tag_p] = tag_jvp
ad.primitive_jvps[pool_p] = pool_jvp
ad.primitive_jvps[whole_p] = whole_jvp
ad.primitive_jvps[detach_p] = detach_jvp
ad.primitive_jvps[keep_shared_p] = keep_shared_jvp
