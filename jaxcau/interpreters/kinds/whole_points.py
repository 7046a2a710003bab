"""The pooling points that need every example at once."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from jax.extend import core

from jaxcau.interpreters.kinds.builder import Builder, UnlikeKindsError, describe_types
from jaxcau.interpreters.kinds.equivalence import meaning_of
from jaxcau.interpreters.kinds.graph import Arrays, Batch, Value
from jaxcau.interpreters.kinds.meetings import Meeting, meet
from jaxcau.interpreters.kinds.rows import join_rows, take_rows
from jaxcau.interpreters.kinds.sites import Site
from jaxcau.jaxprs.mapping import Axis, dims_of, vmap_flat
from jaxcau.jaxprs.shardings import cast_like
from jaxcau.jaxprs.tracing import types_of
from jaxcau.primitives.axes import BATCH
from jaxcau.primitives.operators import BatchFunction, Pooled, merge_levels
from jaxcau.primitives.whole import Level, levels_of, whole_p


def add(builder: Builder, site: Site) -> list[Value]:
    if site.eqn.primitive is whole_p:
        operator = site.eqn.params["operator"]
        name, mapped = operator.name, operator.mapped_outputs(site.mapped)
    else:
        name, mapped = site.eqn.primitive.name, site.mapped_outputs(on_part=False)
    node = meet(builder, site, name, mapped, (site.owner, len(site.inputs), tuple(mapped)))
    can_flatten = len(builder.batch.groups) > 1 and all(_unwrap(m.site) for m in node.members)
    run = _run_batch_function if can_flatten else _run_under_vmap
    node.apply = lambda arrays, _: run(node, builder.batch, arrays)
    return node.members[-1].outputs


def _run_under_vmap(node: Meeting, batch: Batch, arrays: Arrays) -> Arrays:
    sites = [member.site for member in node.members]
    positions = [group.positions for group in batch.groups]
    operands = [
        _join(node, [arrays[value] for value in column], positions)
        if all(value.mapped for value in column)
        else _shared(node, column, arrays)
        for column in zip(*(site.inputs for site in sites), strict=True)
    ]
    dims = dims_of(sites[0].mapped)

    def over_batch(site: Site, *xs: Any) -> list[Any]:
        function, name = site.on_whole_batch()
        return vmap_flat(function, Axis(name, batch.size), xs, dims)[0]

    _check_alike(node, over_batch, operands)
    results = over_batch(sites[0], *operands)
    return {
        value: take_rows(result, member.site.group.positions)
        if value.mapped
        else cast_like(result, value.aval)
        for member in node.members
        for value, result in zip(member.outputs, results, strict=True)
    }


def _unwrap(site: Site) -> tuple[BatchFunction, list[Level]] | None:
    """The function in a `whole_p` and its batch axes, if it has met no other transformation."""
    operator = site.eqn.params["operator"] if site.eqn.primitive is whole_p else None
    levels = [Level(Axis(None, site.group.size), site.mapped)]
    while isinstance(operator, Pooled):
        levels.append(operator.level)
        operator = operator.inner
    if not isinstance(operator, BatchFunction) or any(
        any(operator.copies(level.mapped)) for level in levels
    ):
        return None
    return operator, levels


def _run_batch_function(node: Meeting, batch: Batch, arrays: Arrays) -> Arrays:
    """Inner batch axes, such as the tokens of a sequence, may have another size in each group."""
    unwrapped: dict[Site, Any] = {member.site: _unwrap(member.site) for member in node.members}
    sizes = [[level.axis.size for level in levels] for _, levels in unwrapped.values()]
    counts = np.zeros(batch.size, int)
    for group, own in zip(batch.groups, sizes, strict=True):
        counts[group.positions] = math.prod(own[1:])
    starts = np.cumsum(counts) - counts
    positions = [
        (starts[group.positions, None] + np.arange(math.prod(own[1:]))).ravel()
        for group, own in zip(batch.groups, sizes, strict=True)
    ]
    operator, total = unwrapped[node.members[0].site][0], int(counts.sum())

    def operand(i: int) -> Any:
        if not operator.per_example_in[i]:
            return _shared(node, [site.inputs[i] for site in unwrapped], arrays)
        pieces = [
            merge_levels(arrays[site.inputs[i]], levels, levels_of(i, levels))
            for site, (_, levels) in unwrapped.items()
        ]
        return _join(node, pieces, positions)

    def over_batch(site: Site, *xs: Any) -> list[Any]:
        function, levels = unwrapped[site]
        avals = site.out_avals
        for level in levels[1:]:
            pairs = zip(avals, function.mapped_outputs(level.mapped), strict=True)
            avals = [
                core.mapped_aval(aval.shape[0], 0, aval) if is_mapped else aval
                for aval, is_mapped in pairs
            ]
        params = site.eqn.params | {"operator": function, "out_avals": tuple(avals)}
        # Bound again, so that an outer batch axis can still join.
        bind = functools.partial(whole_p.bind, **params)
        return vmap_flat(bind, Axis(BATCH, total), xs, dims_of(function.per_example_in))[0]

    operands = list(map(operand, range(len(operator.per_example_in))))
    _check_alike(node, over_batch, operands)
    results = over_batch(node.members[0].site, *operands)
    return {
        value: take_rows(result, rows).reshape(*own, *result.shape[1:]) if value.mapped else result
        for member, rows, own in zip(node.members, positions, sizes, strict=True)
        for value, result in zip(member.outputs, results, strict=True)
    }


def _join(node: Meeting, pieces: list[Any], positions: Sequence[Any]) -> Any:
    if len({(piece.shape[1:], piece.dtype) for piece in pieces}) > 1:
        raise UnlikeKindsError(f"{node.name} cannot join {describe_types(pieces)} into one batch")
    return join_rows(pieces, positions)


def _shared(node: Meeting, column: Sequence[Value], arrays: Arrays) -> Any:
    if len(set(column)) > 1:
        raise UnlikeKindsError(f"a shared operand of {node.name} is not the same for each")
    return arrays[column[0]]


def _check_alike(node: Meeting, over_batch: Callable[..., Any], operands: Sequence[Any]) -> None:
    """The first group's code is about to run for all."""

    def meaning(site: Site) -> Hashable:
        return meaning_of(functools.partial(over_batch, site), types_of(operands))

    sites = {
        member.site.eqn.params.get("operator", member.site): member.site for member in node.members
    }
    if len(sites) > 1 and len(set(map(meaning, sites.values()))) > 1:
        raise UnlikeKindsError(f"{node.name} computes something else for each")
