"""Batching rules: what each primitive does on a batch axis, and on any other.

A rule gets the axis, the operands with that axis in them, and its position in each (None where an
operand is not mapped). JAX calls it even when no operand is mapped.
"""

import contextlib
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core
from jax.typing import ArrayLike

from jaxcau.jaxprs.caching import cached_per_jaxpr
from jaxcau.jaxprs.compat import Effects, Jaxpr
from jaxcau.jaxprs.effects import axis_names, is_axis_effect
from jaxcau.jaxprs.lists import split_at
from jaxcau.jaxprs.mapping import (
    Axis,
    Dim,
    Size,
    dims_of,
    mapped_outputs,
    register_batching,
    vmap_flat,
)
from jaxcau.jaxprs.rewriting import rename_axis
from jaxcau.jaxprs.tracing import Aval, is_tracer, trace, types_of
from jaxcau.primitives.axes import (
    BATCH,
    INDEPENDENT,
    Label,
    decide,
    is_batch_axis,
    label_of,
    pools_over,
)
from jaxcau.primitives.call import layer_cau_p, run_body, run_through_jit, runs_through_jit
from jaxcau.primitives.finding_pools import contents_of
from jaxcau.primitives.guards import BranchError, detach_p, keep_shared_p
from jaxcau.primitives.index import index_p
from jaxcau.primitives.operators import Pooled, Repeated
from jaxcau.primitives.pool import pool, pool_p
from jaxcau.primitives.probe import probe_p
from jaxcau.primitives.reducing import Axes, Names, Reduction
from jaxcau.primitives.tags import NUM_TAGS, Tags, tag_p
from jaxcau.primitives.whole import BatchAxis, Operator, whole_p
from jaxcau.rules import missing_batch

Values = Sequence[Array]
Dims = Sequence[Dim]
Batched = tuple[Sequence[ArrayLike], Dims]


def _is_mapped(dims: Dims) -> list[bool]:
    return [dim is not None for dim in dims]


def _mapped_to_front(axis: Axis, values: Values, dims: Dims) -> list[Array]:
    return [
        x if dim is None else axis.to_front(x, dim) for x, dim in zip(values, dims, strict=True)
    ]


# Calls


def answer_for_axis(label: Label, mapped: Tags, params: dict[str, Any]) -> tuple[Label, bool]:
    """Decide the role of an axis for a call, given which of its tags are `mapped` on it.

    Returns the label with that role, and the call's new `met_ambiguous_axis` parameter. That is set
    once an axis without a role has mapped both the inputs and the layer, so that it is not the
    batch.
    """
    name, body = params["name"], params["body"]
    if mapped.branch and label.role is not INDEPENDENT and contents_of(body).pools:
        raise ValueError(missing_batch.per_example_branch(name))
    answer = decide(label, inputs_mapped=mapped.inputs, layer_mapped=mapped.layer)
    missing_batch.check_strict(name, body, answer, params["strict"])
    is_ambiguous = label.role is None and mapped.inputs and mapped.layer
    return answer, params["met_ambiguous_axis"] or is_ambiguous


def batch_call(axis: Axis, values: Values, dims: Dims, **params: Any) -> Batched:
    """vmap(call(body)) = vmap(body) on the batch axis, and call(vmap(body)) on any other."""
    body, name = params["body"], params["name"]
    tags, operands = split_at(values, NUM_TAGS)
    tag_dims, operand_dims = split_at(dims, NUM_TAGS)
    label, met_ambiguous_axis = answer_for_axis(
        label_of(axis.name), Tags(*_is_mapped(tag_dims)), params
    )

    if label.role is BATCH:
        missing_batch.guard_outer_branch(name, body, Tags(*tags).branch)
        is_eager = runs_through_jit(body) and not (body.effects or any(map(is_tracer, operands)))
        run = _map_body_compiled if is_eager else _map_body
        outputs, mapped = run(body, name, axis, label, operands, operand_dims)
        return outputs, dims_of(mapped)

    mapped = [False] * len(body.out_avals)
    if any(_is_mapped(operand_dims)) or axis.name in axis_names(body):
        body, captured, mapped = _trace_mapped_body(
            body, name, axis, label, types_of(operands), tuple(operand_dims)
        )
        operands = [*captured, *operands]
    rebound = params | {"body": body, "met_ambiguous_axis": met_ambiguous_axis}
    return layer_cau_p.bind(*tags, *operands, **rebound), dims_of(mapped)


def _map_body(
    body: Jaxpr, name: str, axis: Axis, label: Label, operands: Values, dims: Dims
) -> tuple[list[Array], list[bool]]:
    """Evaluate `body` under a vmap that stands for `axis` and is named `label`."""
    contents = contents_of(body)
    axis_name: Hashable = label
    if axis.name in axis_names(body) and axis.name != label:
        # A vmap has one name, but collectives need the user's and pooling needs the label. If the
        # body has both, its collectives are renamed to the label.
        if contents.reads_labels:
            body = rename_axis(body, axis.name, label, axis.size)
        else:
            axis_name = axis.name
    if label.role is BATCH and contents.pools_in_branch:
        body = missing_batch.guard_predicates(body, name, label, axis.size)
    return vmap_flat(lambda *xs: run_body(body, xs), axis.named(axis_name), operands, dims)


def _map_body_compiled(
    body: Jaxpr, name: str, axis: Axis, label: Label, operands: Values, dims: Dims
) -> tuple[list[Array], list[bool]]:
    """`_map_body` as one cached executable, so that a repeated eager call is fast."""
    mapped_body, captured, mapped = _trace_mapped_body(
        body, name, axis, label, types_of(operands), tuple(dims)
    )
    if not runs_through_jit(mapped_body):
        run_through_jit(mapped_body, name)
    return run_body(mapped_body, [*captured, *operands]), mapped


@cached_per_jaxpr
def _trace_mapped_body(
    body: Jaxpr, name: str, axis: Axis, label: Label, avals: Sequence[Aval], dims: Dims
) -> tuple[Jaxpr, list[Array], list[bool]]:
    """The jaxpr of `_map_body`, the constants that it takes first, and its mapped outputs."""
    mapped: list[bool] = []

    def mapped_body(*operands: Array) -> list[Array]:
        outputs, mapped[:] = _map_body(body, name, axis, label, operands, dims)
        return outputs

    return *trace(mapped_body, avals, name), mapped


def batch_tag(
    axis: Axis, values: Values, dims: Dims, *, shape: tuple[Size, ...]
) -> tuple[Array, Dim]:
    """A tag is mapped if any of its operands is."""
    if not any(_is_mapped(dims)):
        return tag_p.bind(*values, shape=shape), None
    if axis.explicit_mesh_axis is None:
        return tag_p.bind(*values, shape=(axis.size, *shape)), 0
    return axis.broadcast(tag_p.bind(*values, shape=shape)), 0


# Pooling


def align_parts(axis: Axis, parts: Values, dims: Dims) -> list[Array]:
    """The parts of a reduction with the axis first. Those that broadcast get length one."""
    if not any(_is_mapped(dims)):
        parts, dims = [axis.broadcast(parts[0]), *parts[1:]], [0, *dims[1:]]
    return [
        jnp.expand_dims(part, 0) if dim is None else axis.to_front(part, dim)
        for part, dim in zip(parts, dims, strict=True)
    ]


def batch_pool(
    axis: Axis, parts: Values, dims: Dims, *, reduction: Reduction, axes: Axes, spans: Names
) -> Batched:
    """A batch axis joins the axes to reduce. Any other passes through."""
    pools = pools_over(axis, spans)
    if not pools and not any(_is_mapped(dims)):
        return pool(reduction, parts, axes, spans), [None] * len(parts)
    shifted = tuple(position + 1 for position in axes)
    totals = pool(reduction, align_parts(axis, parts, dims), (0,) * pools + shifted, spans)
    return totals, [None if pools else 0] * len(totals)


def batch_index(axis: Axis, key: Values, dims: Dims, *, count: Size, devices: int) -> Batched:
    """On a batch axis, entry `i` starts at `first + i * count`, which is row-major order."""
    if any(_is_mapped(dims)) or not is_batch_axis(axis):
        return index_p.bind(*key, count=count, devices=devices), [None, None]
    total = count * axis.size
    if not jax.export.is_symbolic_dim(total) and total * devices > np.iinfo(np.int32).max:
        raise ValueError(
            f"A batch of {total * devices:,} examples cannot be counted in int32, as batch_size, "
            "batch_index and the examples' keys need. Make each example a block of several."
        )
    first, _ = index_p.bind(*key, count=total, devices=devices)
    offsets = jnp.arange(axis.size, dtype=np.int32) * jnp.asarray(count, np.int32)
    return [axis.broadcast(first) + offsets, np.True_], [0, None]


def batch_whole(
    axis: Axis,
    values: Values,
    dims: Dims,
    *,
    operator: Operator,
    out_avals: Sequence[Aval],
    out_effects: Effects,
) -> Batched:
    """Wrap the operator in one that records this axis. It runs later, when all axes are known."""
    label = label_of(axis.name)
    collectives = {e for e in out_effects if is_axis_effect(e) and e.name == label.user_name}
    batch_axis = BatchAxis(
        axis.named(label.user_name if collectives else None), tuple(_is_mapped(dims))
    )
    operands = _mapped_to_front(axis, values, dims)
    if collectives:
        missing_batch.check_collective(operator.name, label)
        out_effects = out_effects - collectives
    if is_batch_axis(axis):
        mapped = operator.mapped_outputs(batch_axis.mapped)
        operator = Pooled(operator.name, operator, batch_axis)
    elif any(batch_axis.mapped) or collectives:
        mapped = _independent_outputs(operator, batch_axis, operands, len(out_avals))
        operator = Repeated(operator.name, operator, batch_axis, tuple(mapped))
    else:
        mapped = [False] * len(out_avals)
    out_avals = tuple(
        batch_axis.axis.add_to(aval) if flag else aval
        for aval, flag in zip(out_avals, mapped, strict=True)
    )
    outputs = whole_p.bind(
        *operands, operator=operator, out_avals=out_avals, out_effects=out_effects
    )
    return outputs, dims_of(mapped)


def _independent_outputs(
    operator: Operator, batch_axis: BatchAxis, operands: Values, count: int
) -> list[bool]:
    """Which outputs are mapped on an independent axis.

    The real batch is not known yet, so the operator is traced on a batch of two and with no batch.
    An output counts as mapped if it is in either trace, and all do if tracing fails.
    """
    avals = [
        core.mapped_aval(batch_axis.axis.size, 0, aval) if flag else aval
        for aval, flag in zip(types_of(operands), batch_axis.mapped, strict=True)
    ]
    axis = Axis(
        INDEPENDENT if batch_axis.axis.name is None else batch_axis.axis.name, batch_axis.axis.size
    )

    def mapped_with(batch_axes: list[BatchAxis]) -> list[bool]:
        return mapped_outputs(
            lambda *xs: operator.run(xs, batch_axes), axis, avals, batch_axis.mapped
        )

    # The function need not trace at these sizes, and a real fault will show when it runs.
    with contextlib.suppress(Exception):
        with_batch = mapped_with([BatchAxis(Axis(None, 2), (False,) * len(avals))])
        return [a or b for a, b in zip(with_batch, mapped_with([]), strict=True)]
    return [True] * count


# Guards and probes


def batch_detach(axis: Axis, values: Values, dims: Dims) -> Batched:
    return detach_p.bind(*values), dims


def check_shared(mapped: Sequence[bool], errors: Sequence[str]) -> None:
    """Raise if a batch axis maps a new value of `keep_shared_p`, and not the old one."""
    for error, new, old in zip(errors, *split_at(mapped, len(errors)), strict=True):
        if new and not old:
            raise ValueError(str(error))


def batch_keep_shared(axis: Axis, values: Values, dims: Dims, *, errors: Sequence[str]) -> Batched:
    """On a batch axis, raise if shared state has become mapped.

    On any other axis, bind again so that an outer vmap checks. A branch tag is checked on all.
    """
    new_dims = dims[: len(errors)]
    if label_of(axis.name).role is BATCH:
        check_shared(_is_mapped(dims), errors)
        if not isinstance(errors[0], BranchError):
            return values[: len(errors)], new_dims
    return keep_shared_p.bind(*values, errors=errors), new_dims


def batch_probe(
    axis: Axis, values: Values, dims: Dims, *, axes: tuple[tuple[Label, Size], ...], **params: Any
) -> Batched:
    """Record the axis in the probe's parameters, outermost first."""
    label = label_of(axis.name)
    size = axis.size if label.whole_size is None else label.whole_size
    return probe_p.bind(axes=((label, size), *axes), **params), []


register_batching(probe_p, batch_probe)
register_batching(layer_cau_p, batch_call)
register_batching(tag_p, batch_tag)
register_batching(pool_p, batch_pool)
register_batching(index_p, batch_index)
register_batching(whole_p, batch_whole)
register_batching(detach_p, batch_detach)
register_batching(keep_shared_p, batch_keep_shared)
