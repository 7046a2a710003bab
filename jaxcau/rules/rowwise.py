"""The rules of `rowwise_p` and `unmapped_p`. Each wraps the function, and binds again."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad

from jaxcau.interpreters.opaque import trust
from jaxcau.interpreters.opaque.marking import mark_inside
from jaxcau.jaxprs import compat
from jaxcau.jaxprs.effects import axis_names, has_side_effects, without_debug_effects
from jaxcau.jaxprs.fingerprint import Identity
from jaxcau.jaxprs.lists import reject, scatter, select, split_at, substitute
from jaxcau.jaxprs.mapping import Axis, Dim, dims_of, moved_by_vmap, register_batching, vmap_flat
from jaxcau.jaxprs.shardings import zeros_of
from jaxcau.jaxprs.tracing import as_function, bind_equation, inner_jaxprs, types_of
from jaxcau.primitives.axes import label_of
from jaxcau.primitives.finding_pools import contents_of
from jaxcau.primitives.rowwise import (
    RowFunction,
    bind_rowwise,
    call_rows,
    resized,
    rowwise_p,
    unmapped_p,
)
from jaxcau.rules.lowering import implement
from jaxcau.rules.transpose import are_linear
from jaxcau.rules.zeros import are_nonzero, has_tangent, reached_outputs, with_zeros

Values = Sequence[Any]


def _bind(function: RowFunction, operands: Values) -> list[Any]:
    return bind_rowwise(function, operands, function.sample(types_of(operands))[0])


def batch_unmapped(axis: Axis, values: Values, dims: Sequence[Dim], *, eqn: Identity) -> Any:
    """vmap(eqn) = rowwise(vmap(eqn)), if each result has rows and nothing is meant to run once."""
    inner: core.JaxprEqn = eqn.value
    is_live = [not isinstance(var, core.DropVar) for var in inner.outvars]
    # With a size in its label, pooling in a derivative rule raises and does not see one chunk.
    label = dataclasses.replace(label_of(axis.name), whole_size=axis.size)
    mapped: list[bool] = []
    function: RowFunction

    def on_rows(*operands: Any) -> list[Any]:
        rows = Axis(label, function.rows_in(types_of(operands)))
        outputs, mapped[:] = vmap_flat(
            lambda *xs: select(bind_equation(inner, xs), is_live), rows, operands, dims
        )
        return list(map(rows.to_front, outputs, dims_of(mapped)))

    has_jax_code = any(inner_jaxprs(inner))
    function = RowFunction(
        inner.primitive.name, on_rows, tuple(dims), (0,) * sum(is_live), has_jax_code=has_jax_code
    )
    if any(dim is not None for dim in dims):
        sample, _ = function.sample(types_of(values))
        is_opaque = any(map(trust.has_opaque_code, sample.eqns))
        # All that a masked loop leaves unmapped, it has not touched. Each row can have a copy.
        has_rows = all(mapped) or (any(mapped) and trust.has_masked_loop(inner))
        if is_opaque and has_rows and not _has_shared_work(function, sample, values):
            unused = [zeros_of(var.aval) for var in inner.outvars]
            return substitute(unused, is_live, bind_rowwise(function, values, sample)), dims_of(
                is_live
            )
    outputs, flags = vmap_flat(as_function(mark_inside(inner)), axis, values, dims)
    return outputs, dims_of(flags)


def _has_shared_work(function: RowFunction, sample: Any, values: Values) -> bool:
    """Whether it has a `custom_vjp` or `io_callback` of shared values, which must run once."""
    few = list(_once_only(sample))
    if not few:
        return False
    more, _ = dataclasses.replace(function, sample_rows=3).sample(types_of(values))
    return any(a == b for a, b in zip(few, _once_only(more), strict=False))


def _once_only(jaxpr: Any, lengths: tuple[int, ...] = ()) -> Iterator[Any]:
    """For each such equation, its operands' shapes and the lengths of the scans around it."""
    for eqn in jaxpr.eqns:
        if compat.operation_name(eqn) in ("custom_vjp_call", "io_callback"):
            yield lengths, [getattr(atom.aval, "shape", ()) for atom in eqn.invars]
        for inner in inner_jaxprs(eqn):
            yield from _once_only(inner, (*lengths, eqn.params.get("length", 1)))


def _quietly(function: RowFunction) -> Any:
    return functools.partial(call_rows, function=function, is_quiet=True)


def rowwise_jvp(primals: Values, tangents: Values, *, function: RowFunction, **params: Any) -> Any:
    """Residuals have no rows that could be relied on, so the tangents start from the primals."""
    outputs = rowwise_p.bind(*primals, function=function, **params)
    varied, observed = are_nonzero(tangents), list(map(has_tangent, params["out_avals"]))
    if not any(observed):
        return outputs, with_zeros(outputs, observed, [])
    if has_side_effects(without_debug_effects(params["out_effects"])):
        raise NotImplementedError(
            f"The derivative of {function} in a chunked map computes it again, which would repeat "
            "an io_callback. Call that outside it, or use jax.pure_callback."
        )

    def push_forward(observed: Sequence[bool], *args: Any) -> list[Any]:
        xs, dxs = split_at(args, len(varied))

        def of_varied(*varied_xs: Any) -> list[Any]:
            return select(_quietly(function)(*substitute(xs, varied, varied_xs)), observed)

        return jax.linearize(of_varied, *select(xs, varied))[1](*dxs)

    def linear(observed: Sequence[bool]) -> RowFunction:
        return dataclasses.replace(
            function,
            name=f"jvp({function})",
            apply=functools.partial(push_forward, observed),
            in_axes=(*function.in_axes, *select(function.in_axes, varied)),
            out_axes=tuple(select(function.out_axes, observed)),
        )

    operands = [*primals, *select(tangents, varied)]
    sample, captured = linear(observed).sample(types_of(operands))
    is_tangent = [False] * (len(captured) + len(primals)) + [True] * sum(varied)
    reached = reached_outputs(sample, is_tangent)
    nonzero = substitute(observed, observed, reached)
    if all(reached):
        return outputs, with_zeros(
            outputs, nonzero, bind_rowwise(linear(nonzero), operands, sample)
        )
    return outputs, with_zeros(
        outputs, nonzero, _bind(linear(nonzero), operands) if any(reached) else []
    )


def rowwise_transpose(
    cotangents: Values, *operands: Any, function: RowFunction, **_: Any
) -> Values:
    """The cotangent of what the rows share is a sum over them."""
    linear, nonzero = are_linear(operands), are_nonzero(cotangents)
    if not any(nonzero):
        return [None] * len(operands)
    linear_avals, linear_axes = (
        [x.aval for x in select(operands, linear)],
        select(function.in_axes, linear),
    )

    def pull_back(*args: Any) -> Values:
        known, out_cotangents = split_at(args, len(linear) - sum(linear))
        xs = scatter([not flag for flag in linear], known)
        avals = resized(linear_avals, tuple(linear_axes), transposed.rows_in(types_of(args)))

        def of_linear(*ys: Any) -> list[Any]:
            return select(_quietly(function)(*substitute(xs, linear, ys)), nonzero)

        return jax.linear_transpose(of_linear, *avals)(out_cotangents)

    transposed = dataclasses.replace(
        function,
        name=f"transpose({function})",
        apply=pull_back,
        in_axes=(*reject(function.in_axes, linear), *select(function.out_axes, nonzero)),
        out_axes=tuple(linear_axes),
    )
    return scatter(
        linear, _bind(transposed, [*reject(operands, linear), *select(cotangents, nonzero)])
    )


def batch_rowwise(
    axis: Axis, values: Values, dims: Sequence[Dim], *, function: RowFunction, **params: Any
) -> Any:
    """vmap(rowwise(f)) = rowwise(vmap(f))."""
    is_visible = "call_jaxpr" in params and (
        contents_of(params["call_jaxpr"]).reads_labels
        or axis.name in axis_names(params["call_jaxpr"])
    )
    if all(dim is None for dim in dims) and not is_visible:
        return rowwise_p.bind(*values, function=function, **params), [None] * len(function.out_axes)
    mapped: list[bool] = []

    def apply(*operands: Any) -> list[Any]:
        inner = functools.partial(call_rows, function=function, is_quiet=params["is_quiet"])
        outputs, mapped[:] = vmap_flat(inner, axis, operands, dims)
        return outputs

    new = dataclasses.replace(
        function, apply=apply, in_axes=tuple(map(moved_by_vmap, function.in_axes, dims))
    )
    sample, _ = new.sample(types_of(values))
    new = dataclasses.replace(
        new, out_axes=tuple(map(moved_by_vmap, function.out_axes, dims_of(mapped)))
    )
    return bind_rowwise(new, values, sample), dims_of(mapped)


register_batching(unmapped_p, batch_unmapped)
register_batching(rowwise_p, batch_rowwise)
ad.primitive_jvps[rowwise_p] = rowwise_jvp
ad.primitive_transposes[rowwise_p] = rowwise_transpose
implement(rowwise_p, call_rows)
implement(unmapped_p, lambda *operands, eqn: bind_equation(eqn.value, operands))
