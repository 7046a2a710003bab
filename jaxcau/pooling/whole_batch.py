"""`whole_batch`: calling a function of whole-batch arrays from code for one example."""

import contextlib
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array

from jaxcau import calls
from jaxcau.aliases import PyTree
from jaxcau.calls import Tagging
from jaxcau.jaxprs.lists import select
from jaxcau.jaxprs.shardings import varying_axes
from jaxcau.jaxprs.tracing import Aval, types_of
from jaxcau.pooling.binding import bind_batch_function, output_type_of_one
from jaxcau.pooling.early_traces import ClosureError, EarlyTrace
from jaxcau.pytrees.axis_specs import flat_axes
from jaxcau.pytrees.skeleton import Skeleton
from jaxcau.pytrees.statics import is_array, is_data, is_key


def whole_batch(
    fn: Callable[..., Any], in_axes: PyTree = 0, out_axes: PyTree = 0, *, out_shape: PyTree = None
) -> Callable[..., Any]:
    """Turn a function of whole-batch arrays into one that is called for each example.

    >>> import jax, jax.numpy as jnp, jaxcau
    >>> rank = jaxcau.whole_batch(lambda xs: jnp.argsort(jnp.argsort(xs)))
    >>> jax.vmap(rank)(jnp.array([3.0, 1.0, 2.0])).tolist()
    [2, 0, 1]

    Args:
        fn: Takes traced values as arguments, not by closure.
        in_axes: A prefix of the positional arguments: 0 for what each example has, which `fn`
            gets with a leading batch axis, and None for what is shared. Keywords are per example.
        out_axes: The same for the result.
        out_shape: One example's result, as a tree of `jax.ShapeDtypeStruct`. Needed only if `fn`
            does not trace on a batch of one, or if a row's shape depends on the batch size.
    """
    if not callable(fn):
        raise TypeError(f"whole_batch takes a function, not {type(fn).__name__}.")
    name = f"whole_batch({getattr(fn, '__name__', type(fn).__name__)})"

    @functools.wraps(fn, updated=())
    def per_example(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten((args, kwargs))
        batched = _flags(in_axes, args, "in_axes")
        batched += [True] * (len(leaves) - len(batched))
        # A shared Python number stays one, so that it can be a size.
        traced = [
            is_data(x) if is_batched else is_array(x)
            for x, is_batched in zip(leaves, batched, strict=True)
        ]
        operands, arguments = Skeleton.from_leaves(structure, leaves, traced)
        batched = select(batched, traced)
        # Shared arguments play the part of a layer: an axis that maps them is not the batch.
        tagging = Tagging(
            inputs=[
                is_batched and not is_key(x)
                for x, is_batched in zip(operands, batched, strict=True)
            ],
            layer=[not is_batched for is_batched in batched],
        )
        body = functools.partial(
            _bind, name, _snapshot(fn), arguments, batched, out_axes, out_shape
        )
        return calls.call(name, body, tuple(operands), lambda _: tagging, identity=None)

    return per_example


def _flags(spec: PyTree, tree: PyTree, name: str) -> list[bool]:
    """For each leaf of `tree`, whether `in_axes` or `out_axes` says that it is per example."""
    axes = flat_axes(spec, tree, f"{name} of whole_batch")
    if any(axis not in (0, None) for axis in axes):
        raise ValueError(
            f"{name} of whole_batch holds 0 (per example) or None (shared), but is {spec!r}."
        )
    return [axis == 0 for axis in axes]


def _snapshot(fn: Callable[..., Any]) -> Callable[..., Any]:
    """A copy of `fn` whose closure keeps the values that its variables have now.

    Under jit the function runs later, by when a loop variable that it reads may have changed.
    """
    if not isinstance(fn, types.FunctionType):
        return fn

    def copy_cell(cell: types.CellType) -> types.CellType:
        with contextlib.suppress(ValueError):
            return types.CellType(cell.cell_contents)
        return cell

    cells = tuple(map(copy_cell, fn.__closure__ or ()))
    copy = types.FunctionType(fn.__code__, fn.__globals__, fn.__name__, fn.__defaults__, cells)
    copy.__kwdefaults__ = fn.__kwdefaults__
    return copy


def _bind(
    name: str,
    fn: Callable[..., Any],
    arguments: Skeleton,
    batched: Sequence[bool],
    out_axes: PyTree,
    out_shape: PyTree,
    *operands: Array,
) -> PyTree:
    """The body of the call: find the types of one example's outputs, and bind `whole_p`."""
    structures = [] if out_shape is None else [jax.tree.structure(out_shape)]

    def flat_function(*data: Array) -> list[Array]:
        args, kwargs = arguments.fill(data)
        outputs, structure = jax.tree.flatten(fn(*args, **kwargs))
        structures.append(structure)
        if structure != structures[0]:
            raise ValueError(f"{name} returned {structure}, where {structures[0]} was expected.")
        return outputs

    avals = types_of(operands)
    early_trace = None
    try:
        early_trace = EarlyTrace.of(name, flat_function, avals, batched, 1)
    except Exception as error:
        if isinstance(error, ClosureError):
            raise
        if out_shape is None:
            error.add_note(f"{name} was traced on a batch of one. If it cannot be, pass out_shape.")
            raise

    structure = structures[0]
    per_example_out = _flags(out_axes, structure.unflatten([0] * structure.num_leaves), "out_axes")
    if early_trace is not None and out_shape is None:
        pairs = zip(early_trace.jaxpr.out_avals, per_example_out, strict=True)
        out_avals = [output_type_of_one(name, aval, 1, is_batched) for aval, is_batched in pairs]
    else:
        out_avals = [_declared_type(shape, avals) for shape in jax.tree.leaves(out_shape)]
    outputs = bind_batch_function(
        name,
        flat_function,
        operands,
        per_example_in=batched,
        per_example_out=per_example_out,
        out_avals=out_avals,
        effects=() if early_trace is None else early_trace.jaxpr.effects,
        early_trace=early_trace,
        advice="If one example's result depends on the batch size, give its shape as out_shape.",
    )
    return structure.unflatten(outputs)


def _declared_type(shape: jax.ShapeDtypeStruct, operands: Sequence[Aval]) -> Aval:
    return jax.core.ShapedArray(
        shape.shape,
        jax.dtypes.canonicalize_dtype(shape.dtype, allow_extended_dtype=True),
        manual_axis_type=jax.sharding.ManualAxisType(varying=varying_axes(operands)),
    )
