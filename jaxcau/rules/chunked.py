"""The rules of `chunked_p`. Each transforms the whole-batch body, and binds again."""

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core
from jax.interpreters import ad
from jax.interpreters import partial_eval as pe

from jaxcau.interpreters.cuts.graph import size_in_bytes
from jaxcau.interpreters.plan.handing_on import Handover, find_handover
from jaxcau.interpreters.plan.report import WholeBatchWarning
from jaxcau.interpreters.run.lowering import has_symbolic_shapes, lower_chunked, run_chunked_eagerly
from jaxcau.jaxprs import compat
from jaxcau.jaxprs.caching import cached_per_jaxpr
from jaxcau.jaxprs.compat import Jaxpr
from jaxcau.jaxprs.effects import axis_names, has_side_effects
from jaxcau.jaxprs.lists import reject, scatter, select, split_at, substitute
from jaxcau.jaxprs.mapping import Axis, Dim, dims_of, moved_by_vmap, register_batching, vmap_flat
from jaxcau.jaxprs.replaying import replay, unrepeatable_results, with_jits_opened
from jaxcau.jaxprs.tracing import Aval, pruned, run, trace, types_of
from jaxcau.primitives.chunked import Chunking, RowAxes, chunked_p, effects_of_chunked
from jaxcau.primitives.finding_pools import contents_of
from jaxcau.rules.dce import Pruned, prune_body, prune_equation
from jaxcau.rules.jvp import linearize
from jaxcau.rules.second_copies import bind_second_copy, small_results_of_rules
from jaxcau.rules.transpose import are_linear, transpose_body
from jaxcau.rules.zeros import are_nonzero, with_zeros

Values = Sequence[Any]

# Bytes for the scalars of a loss, and for XLA keeping small arrays of both calls at once.
_AROUND_THE_CALLS = 2048


def _evaluate(body: Jaxpr, operands: Values) -> list[Any]:
    """Unlike in a layer's body, the calls in this one have yet to meet their batch."""
    return run(body, *operands)


def _bind(
    body: Jaxpr,
    operands: Values,
    in_axes: Sequence[Dim],
    out_axes: Sequence[Dim],
    chunking: Chunking,
) -> list[Any]:
    return chunked_p.bind(
        *operands, call_jaxpr=body, in_axes=in_axes, out_axes=out_axes, chunking=chunking
    )


class _Halves(NamedTuple):
    """The bodies of the two calls of a JVP: one for the value, and one for the tangents."""

    forward: Jaxpr
    """`(*constants, *operands) -> (*outputs, *handed on)`."""
    constants: list[Any]
    linear: Jaxpr
    """From the `used` ones of `(*constants, *operands, *handed on, *nonzero tangents)`."""
    used: list[bool]
    out_axes: RowAxes
    """For the results of `forward`."""
    nonzero_out: list[bool]


@cached_per_jaxpr
def _split(
    body: Jaxpr,
    avals: Sequence[Aval],
    nonzero: Sequence[bool],
    in_axes: RowAxes,
    out_axes: RowAxes,
    chunking: Chunking,
) -> _Halves:
    """Linearize `body`, so that the linear half computes its residuals again.

    It starts from the operands and from the few values that the forward half hands on: those that
    cannot be computed twice, and those that `find_handover` finds worth keeping.
    """
    linearized = linearize(body, chunking.name, avals, nonzero, _evaluate)
    forward, captured = with_jits_opened(linearized.forward)
    constants, count = [*captured, *linearized.constants], len(out_axes)
    handover = Handover({}, out_axes, 0)
    if not has_symbolic_shapes(forward):
        handover = find_handover(forward, (None,) * len(constants) + in_axes, out_axes, chunking)
    once = [*unrepeatable_results(forward), *small_results_of_rules(forward, handover.affordable)]
    offered = dict.fromkeys(once) | handover.worth_it

    def push_forward(*args: Any) -> list[Any]:
        inputs, known, tangents = split_at(args, len(forward.in_avals), len(offered))
        results = replay(forward, inputs, dict(zip(offered, known, strict=True)), bind_second_copy)
        available = [*inputs[len(constants) :], *results[count:]]
        residuals = [available[place] for place in linearized.residual_sources]
        return run(linearized.linear, *residuals, *tangents)

    tangent_avals = linearized.linear.in_avals[len(linearized.residual_sources) :]
    in_avals = [*forward.in_avals, *(var.aval for var in offered), *tangent_avals]
    traced, more = trace(push_forward, in_avals, chunking.name)
    linear, used = pe.dce_jaxpr(compat.bare(traced), [True] * len(traced.out_avals))
    before, is_handed, after = split_at(used, len(more) + len(forward.in_avals), len(offered))
    handed = select(offered, is_handed)
    bare = compat.bare(forward)
    forward = compat.close(
        bare.replace(
            invars=[*map(core.Var, types_of(more)), *bare.invars],
            outvars=[*bare.outvars[:count], *handed],
        )
    )
    return _Halves(
        pruned(forward),
        [*more, *constants],
        compat.close(linear),
        [*before, *[True] * len(handed), *after],
        (*handover.out_axes, *map(offered.__getitem__, handed)),
        linearized.nonzero_out,
    )


def chunked_jvp(
    primals: Values,
    tangents: Values,
    *,
    call_jaxpr: Jaxpr,
    in_axes: RowAxes,
    out_axes: RowAxes,
    chunking: Chunking,
) -> Any:
    """jvp(chunked(f)) = chunked(f), chunked(linearize(f)).

    The linear call computes its residuals again, so that none of them exists for the whole batch.
    """
    body, nonzero = call_jaxpr, are_nonzero(tangents)
    if compat.uses_refs(body.effects):
        return _jvp_without_chunks(primals, tangents, body, chunking.name)
    halves = _split(body, types_of(primals), nonzero, in_axes, out_axes, chunking)
    count, operands = len(out_axes), [*halves.constants, *primals]
    axes = [
        *[None] * len(halves.constants),
        *in_axes,
        *halves.out_axes[count:],
        *select(in_axes, nonzero),
    ]
    linear_axes = select(axes, halves.used), select(halves.out_axes[:count], halves.nonzero_out)
    for_value = chunking
    if chunking.memory_limit is not None:
        pairs = zip(halves.forward.out_avals, halves.out_axes, strict=True)
        sizes = [
            size_in_bytes(a) // (1 if axis is None else chunking.shards.count) for a, axis in pairs
        ]
        held = sum(sizes[count:])
        # The results and their cotangents are now temporary arrays of the program around the calls.
        held += _AROUND_THE_CALLS + 2 * sum(sizes[:count])
        chunking = dataclasses.replace(chunking, reserved=chunking.reserved + held, gradient=None)
        is_tangent = select(
            [False] * (len(axes) - sum(nonzero)) + [True] * sum(nonzero), halves.used
        )
        gradient = functools.partial(
            _gradient_call, halves.linear, is_tangent, *linear_axes, chunking
        )
        for_value = dataclasses.replace(chunking, gradient=gradient)

    results = _bind(halves.forward, operands, in_axes, halves.out_axes, for_value)
    outputs, handed_on = split_at(results, count)
    linear_operands = select([*operands, *handed_on, *select(tangents, nonzero)], halves.used)
    out_tangents = _bind(halves.linear, linear_operands, *linear_axes, chunking)
    return outputs, with_zeros(outputs, halves.nonzero_out, out_tangents)


def _gradient_call(
    linear: Jaxpr,
    is_tangent: list[bool],
    in_axes: Sequence[Dim],
    out_axes: Sequence[Dim],
    chunking: Chunking,
) -> dict[str, Any]:
    """The parameters that `chunked_transpose` would bind."""
    avals = (*reject(linear.in_avals, is_tangent), *linear.out_avals)
    flags = tuple(is_tangent), (True,) * len(out_axes)
    body, constants = transpose_body(linear, chunking.name, avals, *flags, _evaluate)
    return {
        "call_jaxpr": body,
        "in_axes": (*[None] * len(constants), *reject(in_axes, is_tangent), *out_axes),
        "out_axes": tuple(select(in_axes, is_tangent)),
        "chunking": chunking,
    }


def _jvp_without_chunks(primals: Values, tangents: Values, body: Jaxpr, name: str) -> Any:
    warnings.warn(
        f"The function of {name} uses a Ref, so its derivative cannot compute it again, and runs "
        "on the whole batch. The result is exact. Take the gradient inside the chunked function.",
        WholeBatchWarning,
        stacklevel=2,
    )
    varied = [type(tangent) is not ad.Zero for tangent in tangents]

    def function(*xs: Any) -> list[Any]:
        return run(body, *substitute(primals, varied, xs))

    return jax.jvp(function, select(primals, varied), select(tangents, varied))


def chunked_transpose(
    cotangents: Values,
    *operands: Any,
    call_jaxpr: Jaxpr,
    in_axes: RowAxes,
    out_axes: RowAxes,
    chunking: Chunking,
) -> Values:
    """transpose(chunked(f)) = chunked(transpose(f))."""
    linear, nonzero = are_linear(operands), are_nonzero(cotangents)
    if not any(nonzero):
        return [None] * len(operands)
    args = [*reject(operands, linear), *select(cotangents, nonzero)]
    axes = [*reject(in_axes, linear), *select(out_axes, nonzero)]
    transposed, constants = transpose_body(
        call_jaxpr, chunking.name, types_of(args), linear, nonzero, _evaluate
    )
    return scatter(
        linear, _bind(transposed, [*constants, *args], axes, select(in_axes, linear), chunking)
    )


def batch_chunked(
    axis: Axis,
    values: Values,
    dims: Sequence[Dim],
    *,
    call_jaxpr: Jaxpr,
    in_axes: RowAxes,
    out_axes: RowAxes,
    chunking: Chunking,
) -> Any:
    """vmap(chunked(f)) = chunked(vmap(f)). Each chunk has all of the new axis."""
    body = call_jaxpr
    is_visible = contents_of(body).reads_labels or axis.name in axis_names(body)
    if all(dim is None for dim in dims) and not is_visible:
        return _bind(body, values, in_axes, out_axes, chunking), [None] * len(out_axes)
    mapped: list[bool] = []

    def mapped_body(*operands: Any) -> list[Any]:
        outputs, mapped[:] = vmap_flat(lambda *xs: run(body, *xs), axis, operands, dims)
        return outputs

    chunking = dataclasses.replace(chunking, gradient=None)
    new_body, constants = trace(mapped_body, types_of(values), chunking.name)
    new_axes = (
        list(map(moved_by_vmap, in_axes, dims)),
        list(map(moved_by_vmap, out_axes, dims_of(mapped))),
    )
    return _bind(new_body, [*constants, *values], *new_axes, chunking), dims_of(mapped)


def prune_chunked(used_out: list[bool], eqn: core.JaxprEqn) -> Pruned:
    params = eqn.params
    body, used_in = prune_body(params["call_jaxpr"], tuple(used_out))
    body = params["call_jaxpr"] if body is None else body
    changes = {
        "call_jaxpr": body,
        "in_axes": tuple(select(params["in_axes"], used_in)),
        "out_axes": tuple(select(params["out_axes"], used_out)),
    }
    if not any(used_out) and not has_side_effects(body.effects):  # A progress bar alone is no use.
        return [False] * len(eqn.invars), None
    effects = effects_of_chunked(body, params["chunking"], select(eqn.invars, used_in))
    return prune_equation(eqn, used_in, used_out, params=params | changes, effects=effects)


ad.primitive_jvps[chunked_p] = chunked_jvp
ad.primitive_transposes[chunked_p] = chunked_transpose
register_batching(chunked_p, batch_chunked)
pe.dce_rules[chunked_p] = compat.dce_rule(prune_chunked)
chunked_p.def_impl(run_chunked_eagerly)
compat.register_lowering(chunked_p, lower_chunked)
