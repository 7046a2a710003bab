"""The rules of `rowwise_p` and `unmapped_p`.

`rowwise_p` holds a Python function and not a jaxpr. So each rule wraps that function in one that
applies the transformation, and binds again. The wrapper must still work for any number of rows.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend import core
from jax.interpreters import ad

from jaxcau.interpreters.opaque import trust
from jaxcau.interpreters.opaque.marking import mark_inside
from jaxcau.jaxprs import compat
from jaxcau.jaxprs.compat import AnyJaxpr, Jaxpr
from jaxcau.jaxprs.effects import axis_names, has_side_effects, without_debug_effects
from jaxcau.jaxprs.fingerprint import Identity
from jaxcau.jaxprs.lists import reject, scatter, select, split_at, substitute
from jaxcau.jaxprs.mapping import Axis, Dim, dims_of, moved_by_vmap, register_batching, vmap_flat
from jaxcau.jaxprs.shardings import zeros_of
from jaxcau.jaxprs.tracing import FlatFunction, as_function, bind_equation, inner_jaxprs, types_of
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
from jaxcau.rules.jvp import Tangents
from jaxcau.rules.lowering import implement
from jaxcau.rules.transpose import are_linear
from jaxcau.rules.zeros import are_nonzero, has_tangent, reached_outputs, with_zeros

Values = Sequence[Array]
Batched = tuple[Values, Sequence[Dim]]
Shape = tuple[int, ...]


def _bind(function: RowFunction, operands: Values) -> list[Array]:
    return bind_rowwise(function, operands, function.sample(types_of(operands))[0])


def batch_unmapped(axis: Axis, values: Values, dims: Sequence[Dim], *, eqn: Identity) -> Batched:
    """vmap(unmapped(eqn)) = rowwise(vmap(eqn)), where the mapped axis becomes the rows.

    That holds if each result has rows, and nothing in the equation is meant to run once for the
    whole batch. Otherwise the equation is batched as usual, with the opaque code inside it marked.
    """
    inner: core.JaxprEqn = eqn.value
    is_live = [not isinstance(var, core.DropVar) for var in inner.outvars]
    # With a size in its label, pooling in a derivative rule raises and does not see one chunk.
    label = dataclasses.replace(label_of(axis.name), whole_size=axis.size)
    mapped: list[bool] = []
    function: RowFunction

    def on_rows(*operands: Array) -> list[Array]:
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
        # A masked loop has not changed the results that it leaves unmapped, so each row can have
        # a copy of them.
        has_rows = all(mapped) or (any(mapped) and trust.has_masked_loop(inner))
        if is_opaque and has_rows and not _has_shared_work(function, sample, values):
            unused = [zeros_of(var.aval) for var in inner.outvars]
            results = bind_rowwise(function, values, sample)
            return substitute(unused, is_live, results), dims_of(is_live)
    outputs, flags = vmap_flat(as_function(mark_inside(inner)), axis, values, dims)
    return outputs, dims_of(flags)


def _has_shared_work(function: RowFunction, sample: Jaxpr, values: Values) -> bool:
    """Whether `function` has a `custom_vjp` or an `io_callback` of values that the rows share.

    Such an equation must run once, and not once for each chunk. It is recognized by having the same
    shapes in `sample` as in a trace with another number of rows.
    """
    few = list(_once_only(sample))
    if not few:
        return False
    more, _ = dataclasses.replace(function, sample_rows=3).sample(types_of(values))
    return any(a == b for a, b in zip(few, _once_only(more), strict=False))


def _once_only(jaxpr: AnyJaxpr, lengths: Shape = ()) -> Iterator[tuple[Shape, list[Shape]]]:
    """For each `custom_vjp` and `io_callback`: the lengths of the scans around it, and the shapes
    of its operands.
    """
    for eqn in jaxpr.eqns:
        if compat.operation_name(eqn) in ("custom_vjp_call", "io_callback"):
            yield lengths, [getattr(atom.aval, "shape", ()) for atom in eqn.invars]
        for inner in inner_jaxprs(eqn):
            yield from _once_only(inner, (*lengths, eqn.params.get("length", 1)))


def _quietly(function: RowFunction) -> FlatFunction:
    """`function` without its debug prints and callbacks, which the primal call has already run."""
    return functools.partial(call_rows, function=function, is_quiet=True)


def rowwise_jvp(
    primals: Values, tangents: Tangents, *, function: RowFunction, **params: Any
) -> tuple[Values, Tangents]:
    """jvp(rowwise(f)) = rowwise(forward), rowwise(linear), for the two halves of linearize(f).

    The value comes from the forward half and not from `f`, since a custom rule may give another.
    The linear call starts again from the primals, and takes no residuals, because nothing says
    which axis of a residual holds the rows.
    """
    varied = are_nonzero(tangents)
    observed = [has_tangent(aval) for aval in params["out_avals"]]
    if not any(observed):
        outputs = rowwise_p.bind(*primals, function=function, **params)
        return outputs, with_zeros(outputs, observed, [])
    if has_side_effects(without_debug_effects(params["out_effects"])):
        raise NotImplementedError(
            f"The derivative of {function} in a chunked map computes it again, which would repeat "
            "an io_callback. Call that outside it, or use jax.pure_callback."
        )

    def linearize(*xs: Array) -> tuple[Values, Callable[..., Values]]:
        def of_varied(*varied_xs: Array) -> Values:
            return function.apply(*substitute(xs, varied, varied_xs))

        return jax.linearize(of_varied, *select(xs, varied))

    forward = dataclasses.replace(function, apply=lambda *xs: linearize(*xs)[0])
    if params["is_quiet"]:
        forward = dataclasses.replace(forward, apply=_quietly(forward))
    outputs = _bind(forward, primals)

    def push_forward(observed: Sequence[bool], *args: Array) -> list[Array]:
        xs, dxs = split_at(args, len(varied))
        structures = []

        def residuals_of(*xs: Array) -> list[Array]:
            residuals, structure = jax.tree.flatten(linearize(*xs)[1])
            structures.append(structure)
            return residuals

        residuals = _quietly(dataclasses.replace(function, apply=residuals_of))(*xs)
        return select(structures[0].unflatten(residuals)(*dxs), observed)

    def linear(observed: Sequence[bool]) -> RowFunction:
        """The function `(*primals, *nonzero tangents) -> tangents of the observed outputs`."""
        return dataclasses.replace(
            function,
            name=f"jvp({function})",
            apply=functools.partial(push_forward, observed),
            in_axes=(*function.in_axes, *select(function.in_axes, varied)),
            out_axes=tuple(select(function.out_axes, observed)),
        )

    # A trace shows which outputs the tangents reach. The others get symbolic zeros.
    operands = [*primals, *select(tangents, varied)]
    sample, captured = linear(observed).sample(types_of(operands))
    is_tangent = [False] * (len(captured) + len(primals)) + [True] * sum(varied)
    reached = reached_outputs(sample, is_tangent)
    nonzero = substitute(observed, observed, reached)
    if all(reached):
        out_tangents = bind_rowwise(linear(nonzero), operands, sample)
    elif any(reached):
        out_tangents = _bind(linear(nonzero), operands)
    else:
        out_tangents = []
    return outputs, with_zeros(outputs, nonzero, out_tangents)


def rowwise_transpose(
    cotangents: Tangents, *operands: Any, function: RowFunction, **_: Any
) -> Sequence[Array | None]:
    """transpose(rowwise(f)) = rowwise(transpose(f)).

    An operand that the rows share gets a cotangent that is a sum over them. Its axis is None, which
    means just that in `RowFunction.out_axes`.
    """
    linear, nonzero = are_linear(operands), are_nonzero(cotangents)
    if not any(nonzero):
        return [None] * len(operands)
    linear_avals = [x.aval for x in select(operands, linear)]
    linear_axes = select(function.in_axes, linear)

    def pull_back(*args: Array) -> Values:
        known, out_cotangents = split_at(args, len(linear) - sum(linear))
        xs = scatter([not flag for flag in linear], known)
        avals = resized(linear_avals, tuple(linear_axes), transposed.rows_in(types_of(args)))

        def of_linear(*ys: Array) -> list[Array]:
            return select(_quietly(function)(*substitute(xs, linear, ys)), nonzero)

        return jax.linear_transpose(of_linear, *avals)(out_cotangents)

    transposed = dataclasses.replace(
        function,
        name=f"transpose({function})",
        apply=pull_back,
        in_axes=(*reject(function.in_axes, linear), *select(function.out_axes, nonzero)),
        out_axes=tuple(linear_axes),
    )
    in_cotangents = _bind(transposed, [*reject(operands, linear), *select(cotangents, nonzero)])
    return scatter(linear, in_cotangents)


def batch_rowwise(
    axis: Axis, values: Values, dims: Sequence[Dim], *, function: RowFunction, **params: Any
) -> Batched:
    """vmap(rowwise(f)) = rowwise(vmap(f))."""
    # Pooling and collectives inside can see an axis over which no operand is mapped.
    is_visible = "call_jaxpr" in params and (
        contents_of(params["call_jaxpr"]).reads_labels
        or axis.name in axis_names(params["call_jaxpr"])
    )
    if all(dim is None for dim in dims) and not is_visible:
        return rowwise_p.bind(*values, function=function, **params), [None] * len(function.out_axes)
    mapped: list[bool] = []

    def apply(*operands: Array) -> list[Array]:
        inner = functools.partial(call_rows, function=function, is_quiet=params["is_quiet"])
        outputs, mapped[:] = vmap_flat(inner, axis, operands, dims)
        return outputs

    in_axes = tuple(map(moved_by_vmap, function.in_axes, dims))
    batched = dataclasses.replace(function, apply=apply, in_axes=in_axes)
    sample, _ = batched.sample(types_of(values))  # This also fills in `mapped`.
    out_axes = tuple(map(moved_by_vmap, function.out_axes, dims_of(mapped)))
    batched = dataclasses.replace(batched, out_axes=out_axes)
    return bind_rowwise(batched, values, sample), dims_of(mapped)


register_batching(unmapped_p, batch_unmapped)
register_batching(rowwise_p, batch_rowwise)
ad.primitive_jvps[rowwise_p] = rowwise_jvp
ad.primitive_transposes[rowwise_p] = rowwise_transpose
implement(rowwise_p, call_rows)
implement(unmapped_p, lambda *operands, eqn: bind_equation(eqn.value, operands))
