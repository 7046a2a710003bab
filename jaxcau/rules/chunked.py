"""The JVP, transpose, batching and dead-code rules of `chunked_p`.

Each transforms the body, which is a jaxpr of the whole batch, and binds `chunked_p` again. No rule
cuts anything: that is left to the lowering. The JVP rule does ask what a plan would store, since it
must decide now what its two calls hand on.
"""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.extend import core
from jax.interpreters import ad
from jax.interpreters import partial_eval as pe

from jaxcau.interpreters.fit.handing_on import Handover, find_handover
from jaxcau.interpreters.fit.lowering import has_symbolic_shapes, lower_chunked, run_chunked_eagerly
from jaxcau.interpreters.fit.reports.whole_arrays import WholeBatchWarning
from jaxcau.interpreters.graph.nodes import size_in_bytes
from jaxcau.jaxprs import compat
from jaxcau.jaxprs.caching import cached_per_jaxpr
from jaxcau.jaxprs.compat import Jaxpr
from jaxcau.jaxprs.effects import axis_names, has_side_effects
from jaxcau.jaxprs.lists import reject, scatter, select, split_at, substitute
from jaxcau.jaxprs.mapping import Axis, Dim, dims_of, moved_by_vmap, register_batching, vmap_flat
from jaxcau.jaxprs.replaying import replay, unrepeatable_results, with_jits_opened
from jaxcau.jaxprs.tracing import Aval, pruned, run, trace, types_of
from jaxcau.jaxprs.transposing import transpose_body
from jaxcau.primitives.chunked import Chunking, Derivative, RowAxes, chunked_p, effects_of_chunked
from jaxcau.primitives.finding_pools import contents_of
from jaxcau.rules import closures
from jaxcau.rules.dce import Pruned, prune_body, prune_equation
from jaxcau.rules.jvp import Tangents, linearize
from jaxcau.rules.second_copies import bind_second_copy, read_by_rules, small_results_of_rules
from jaxcau.rules.transpose import are_linear
from jaxcau.rules.zeros import are_nonzero, with_zeros

Values = Sequence[Array]

# Bytes for the scalars of a loss, and for XLA keeping small arrays of both calls at once.
_AROUND_THE_CALLS = 2048


def _evaluate(body: Jaxpr, operands: Values) -> list[Array]:
    """Evaluate `body` as it is. Unlike in a layer's body, its calls have yet to meet a batch."""
    return run(body, *operands)


def _bind(
    body: Jaxpr,
    operands: Values,
    in_axes: Sequence[Dim],
    out_axes: Sequence[Dim],
    chunking: Chunking,
) -> list[Array]:
    closures.check_captured(operands, chunking.name)
    return chunked_p.bind(
        *operands, call_jaxpr=body, in_axes=in_axes, out_axes=out_axes, chunking=chunking
    )


class _Halves(NamedTuple):
    """The bodies of the two calls of a JVP: one for the value, and one for the tangents."""

    forward: Jaxpr
    """`(*constants, *operands) -> (*outputs, *handed on)`."""
    constants: list[Array]
    linear: Jaxpr
    """`(*constants, *operands, *handed on, *nonzero tangents) -> nonzero output tangents`, without
    the inputs that it does not read."""
    used: list[bool]
    """For each of those inputs, whether `linear` takes it."""
    out_axes: RowAxes
    """The axis of the rows in each result of `forward`, where it is known."""
    nonzero_out: list[bool]
    """For each output, whether its tangent can be other than zero."""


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
    constants = [*captured, *linearized.constants]
    num_outputs = len(out_axes)
    handover = Handover({}, out_axes, 0)
    if not has_symbolic_shapes(forward):
        # The residuals stand in `(*operands, *new residuals)`, and `forward` returns the new ones.
        places = select(
            linearized.residual_sources,
            read_by_rules(linearized.linear)[: len(linearized.residual_sources)],
        )
        unseen = [num_outputs + place - len(avals) for place in places if place >= len(avals)]
        all_axes = (None,) * len(constants) + in_axes
        handover = find_handover(forward, all_axes, out_axes, chunking, unseen)
    computed_once = [
        *unrepeatable_results(forward),
        *small_results_of_rules(forward, handover.affordable, handover.tied),
    ]
    # The variables that the linear half may take from the forward one, each with its row axis.
    offered = dict.fromkeys(computed_once) | handover.worth_it

    def push_forward(*args: Array) -> list[Array]:
        inputs, known, tangents = split_at(args, len(forward.in_avals), len(offered))
        results = replay(forward, inputs, dict(zip(offered, known, strict=True)), bind_second_copy)
        available = [*inputs[len(constants) :], *results[num_outputs:]]
        residuals = [available[place] for place in linearized.residual_sources]
        return run(linearized.linear, *residuals, *tangents)

    tangent_avals = linearized.linear.in_avals[len(linearized.residual_sources) :]
    in_avals = [*forward.in_avals, *(var.aval for var in offered), *tangent_avals]

    # Dead-code elimination shows which of the offered variables the linear half really reads.
    traced, new_constants = trace(push_forward, in_avals, chunking.name)
    linear, used = pe.dce_jaxpr(compat.bare(traced), [True] * len(traced.out_avals))
    num_inputs = len(new_constants) + len(forward.in_avals)
    used_inputs, is_handed, used_tangents = split_at(used, num_inputs, len(offered))
    handed = select(offered, is_handed)

    # The forward half now returns those in place of the residuals.
    bare = compat.bare(forward)
    forward = compat.close(
        bare.replace(
            invars=[*map(core.Var, types_of(new_constants)), *bare.invars],
            outvars=[*bare.outvars[:num_outputs], *handed],
        )
    )
    return _Halves(
        forward=pruned(forward),
        constants=[*new_constants, *constants],
        linear=compat.close(linear),
        used=[*used_inputs, *[True] * len(handed), *used_tangents],
        out_axes=(*handover.out_axes, *(offered[var] for var in handed)),
        nonzero_out=linearized.nonzero_out,
    )


def chunked_jvp(
    primals: Values,
    tangents: Tangents,
    *,
    call_jaxpr: Jaxpr,
    in_axes: RowAxes,
    out_axes: RowAxes,
    chunking: Chunking,
) -> tuple[Values, Tangents]:
    """jvp(chunked(f)) = chunked(f), chunked(linearize(f)).

    The linear call computes its residuals again, so that none of them exists for the whole batch.
    """
    body, nonzero = call_jaxpr, are_nonzero(tangents)
    if compat.uses_refs(body.effects):
        return _jvp_without_chunks(primals, tangents, body, chunking.name)
    with closures.explained(body, chunking.name):
        halves = _split(body, types_of(primals), nonzero, in_axes, out_axes, chunking)
    num_outputs = len(out_axes)
    operands = [*halves.constants, *primals]
    axes = [
        *[None] * len(halves.constants),
        *in_axes,
        *halves.out_axes[num_outputs:],
        *select(in_axes, nonzero),
    ]
    linear_in_axes = select(axes, halves.used)
    linear_out_axes = select(halves.out_axes[:num_outputs], halves.nonzero_out)

    forward_chunking = chunking
    if chunking.memory_limit is not None:
        reserved = chunking.reserved + _bytes_between_calls(halves, num_outputs, chunking)
        chunking = dataclasses.replace(chunking, reserved=reserved, derivative=None)
        num_tangents = sum(nonzero)
        is_tangent = [False] * (len(axes) - num_tangents) + [True] * num_tangents
        linear = tuple(select(is_tangent, halves.used))
        derivative = Derivative(halves.linear, linear, linear_in_axes, linear_out_axes)
        forward_chunking = dataclasses.replace(chunking, derivative=derivative)

    results = _bind(halves.forward, operands, in_axes, halves.out_axes, forward_chunking)
    outputs, handed_on = split_at(results, num_outputs)
    linear_operands = select([*operands, *handed_on, *select(tangents, nonzero)], halves.used)
    out_tangents = _bind(halves.linear, linear_operands, linear_in_axes, linear_out_axes, chunking)
    return outputs, with_zeros(outputs, halves.nonzero_out, out_tangents)


def _bytes_between_calls(halves: _Halves, num_outputs: int, chunking: Chunking) -> int:
    """The bytes on one device that the program around the two calls holds.

    These are the values handed on, the outputs and their cotangents. Neither call counts them as
    its temporary arrays, so they are taken off the memory limit of both.
    """
    sizes = [
        size_in_bytes(aval) // (1 if axis is None else chunking.shards.count)
        for aval, axis in zip(halves.forward.out_avals, halves.out_axes, strict=True)
    ]
    outputs, handed_on = split_at(sizes, num_outputs)
    return sum(handed_on) + _AROUND_THE_CALLS + 2 * sum(outputs)


def _jvp_without_chunks(
    primals: Values, tangents: Tangents, body: Jaxpr, name: str
) -> tuple[Values, Tangents]:
    """JAX's JVP of the whole body, for one that uses a Ref and so must run only once."""
    warnings.warn(
        f"The function of {name} uses a Ref, so its derivative cannot compute it again, and runs "
        "on the whole batch. The result is exact. Take the gradient inside the chunked function.",
        WholeBatchWarning,
        stacklevel=2,
    )
    varied = [type(tangent) is not ad.Zero for tangent in tangents]

    def function(*xs: Array) -> list[Array]:
        return run(body, *substitute(primals, varied, xs))

    return jax.jvp(function, select(primals, varied), select(tangents, varied))


def chunked_transpose(
    cotangents: Tangents,
    *operands: Any,
    call_jaxpr: Jaxpr,
    in_axes: RowAxes,
    out_axes: RowAxes,
    chunking: Chunking,
) -> Sequence[Array | None]:
    """transpose(chunked(f)) = chunked(transpose(f))."""
    linear, nonzero = are_linear(operands), are_nonzero(cotangents)
    if not any(nonzero):
        return [None] * len(operands)
    args = [*reject(operands, linear), *select(cotangents, nonzero)]
    axes = [*reject(in_axes, linear), *select(out_axes, nonzero)]
    transposed, constants = transpose_body(
        call_jaxpr, chunking.name, types_of(args), linear, nonzero, _evaluate
    )
    in_cotangents = _bind(transposed, [*constants, *args], axes, select(in_axes, linear), chunking)
    return scatter(linear, in_cotangents)


def batch_chunked(
    axis: Axis,
    values: Values,
    dims: Sequence[Dim],
    *,
    call_jaxpr: Jaxpr,
    in_axes: RowAxes,
    out_axes: RowAxes,
    chunking: Chunking,
) -> tuple[Values, Sequence[Dim]]:
    """vmap(chunked(f)) = chunked(vmap(f)). Each chunk has all of the new axis."""
    body = call_jaxpr
    # Pooling and collectives in the body can see an axis over which no operand is mapped.
    is_visible = contents_of(body).reads_labels or axis.name in axis_names(body)
    if all(dim is None for dim in dims) and not is_visible:
        return _bind(body, values, in_axes, out_axes, chunking), [None] * len(out_axes)
    mapped: list[bool] = []

    def mapped_body(*operands: Array) -> list[Array]:
        outputs, mapped[:] = vmap_flat(lambda *xs: run(body, *xs), axis, operands, dims)
        return outputs

    chunking = dataclasses.replace(chunking, derivative=None)
    new_body, constants = trace(mapped_body, types_of(values), chunking.name)
    out_dims = dims_of(mapped)
    new_in_axes = list(map(moved_by_vmap, in_axes, dims))
    new_out_axes = list(map(moved_by_vmap, out_axes, out_dims))
    return _bind(new_body, [*constants, *values], new_in_axes, new_out_axes, chunking), out_dims


def prune_chunked(used_out: list[bool], eqn: core.JaxprEqn) -> Pruned:
    """Drop the results that are not used, and the operands that only they needed."""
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
