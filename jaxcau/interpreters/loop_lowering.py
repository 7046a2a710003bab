"""`chunk_loop_p` in plain JAX: a `fori_loop` over the full chunks, and then the remainder.

On a mesh every array in the loop has a leading axis for the devices. Each device slices and
accumulates by itself, and they combine once, after the loop.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxcau.interpreters.chunking import Shards, chunk_type
from jaxcau.interpreters.run.convolutions import with_fast_convolutions
from jaxcau.interpreters.loop import Loop, output_types
from jaxcau.interpreters.run.progress import Bar
from jaxcau.jaxprs.compat import Jaxpr
from jaxcau.jaxprs.lists import select, substitute
from jaxcau.jaxprs.mapping import dims_of, vmap_flat
from jaxcau.jaxprs.shardings import cast_like, weakened, zeros_of
from jaxcau.jaxprs.tracing import Aval, run, types_of
from jaxcau.primitives.pool import reduce_locally
from jaxcau.primitives.reductions import SUM, Parts, Reduction, accumulator_dtype


def run_loop(*operands: Any, bodies: tuple[Jaxpr, ...], loop: Loop) -> list[Any]:
    chunking, shards = loop.chunking, loop.chunking.shards
    bodies = tuple(map(with_fast_convolutions, bodies))
    if not shards.names:
        outputs = _run_chunks(operands, bodies, loop)
    else:
        by_device = (shards.count, chunking.local_size)
        rows = [shards.regroup(x, 1, by_device) for x in select(operands, loop.has_rows)]
        per_device = _run_chunks(substitute(operands, loop.has_rows, rows), bodies, loop)
        outputs = []
        for result, parts in loop.by_result(per_device):
            if result.reduction is None:
                outputs.append(shards.regroup(parts[0], 2, (chunking.size,)))
            else:
                outputs += reduce_locally(result.reduction, parts, (0,))
    return list(map(_as_type, outputs, output_types(bodies, loop)))


def _run_chunks(operands: Sequence[Any], bodies: Sequence[Jaxpr], loop: Loop) -> list[Any]:
    chunking, shards = loop.chunking, loop.chunking.shards
    num_full, remainder = divmod(chunking.local_size, chunking.chunk_size)
    on_rows: dict[str, Any] = {"axis": int(bool(shards.names)), "allow_negative_indices": False}

    def add_chunk(body: Jaxpr, size: int, index: Any, so_far: list[Any]) -> list[Any]:
        start = index * chunking.chunk_size
        rows = [
            lax.dynamic_slice_in_dim(x, start, size, **on_rows)
            for x in select(operands, loop.has_rows)
        ]
        outputs = _on_each_device(body, substitute(operands, loop.has_rows, rows), loop)
        updated: list[Any] = []
        for (result, old), (_, new) in zip(*map(loop.by_result, (so_far, outputs)), strict=True):
            if result.reduction is None:
                whole, piece = old[0], _on_mesh_of(*old, *new)
                updated.append(lax.dynamic_update_slice_in_dim(whole, piece, start, **on_rows))
            else:
                updated += _accumulate(result.reduction, old, new, index == 0)
        if loop.progress:
            jax.debug.callback(Bar(loop.progress, chunking.num_chunks), index + 1)
        return list(map(shards.place, map(cast_like, updated, types_of(so_far))))

    outputs = [
        _start(chunk_type(aval, chunking.local_size) if rows else _accumulator(aval), shards)
        for aval, rows in zip(bodies[0].out_avals, loop.out_has_rows, strict=True)
    ]
    if num_full:
        outputs = lax.fori_loop(
            0, num_full, lambda i, xs: add_chunk(bodies[0], chunking.chunk_size, i, xs), outputs
        )
    if remainder:
        outputs = add_chunk(bodies[-1], remainder, num_full, outputs)
    return outputs


def _on_each_device(body: Jaxpr, chunk: Sequence[Any], loop: Loop) -> list[Any]:
    shards = loop.chunking.shards
    if not shards.names:
        return run(body, *chunk)
    axis = shards.device_axis()
    outputs, mapped = vmap_flat(lambda *xs: run(body, *xs), axis, chunk, dims_of(loop.has_rows))
    return list(map(shards.place, map(axis.to_front, outputs, dims_of(mapped))))


def _on_mesh_of(whole: Any, piece: Any) -> Any:
    """What comes from a NumPy array has no mesh in its type, and an update needs one."""
    sharding = jax.typeof(whole).sharding
    lacks_mesh = sharding.mesh.explicit_axes and jax.typeof(piece).sharding.mesh.empty
    return jax.reshard(piece, sharding) if lacks_mesh else piece


def _start(aval: Aval, shards: Shards) -> Any:
    return shards.place(zeros_of(shards.device_axis().add_to(aval) if shards.names else aval))


def _accumulator(aval: Aval) -> Aval:
    if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended):
        return aval
    return aval.update(dtype=accumulator_dtype(aval.dtype), weak_type=False)


def _accumulate(reduction: Reduction, old: Parts, new: Parts, is_first: Any) -> list[Any]:
    new = [_as_dtype(part, total.dtype) for part, total in zip(new, old, strict=True)]
    pairs = list(zip(old, new, strict=True))
    if reduction == SUM:
        return [total + part for total, part in pairs]
    merged = reduce_locally(reduction, list(map(jnp.stack, pairs)), (0,))
    return [jnp.where(is_first, part, total) for part, total in zip(new, merged, strict=True)]


def _as_type(x: Any, aval: Aval) -> Any:
    x = cast_like(_as_dtype(x, aval.dtype), aval)
    return weakened(x) if aval.weak_type else x


def _as_dtype(x: Any, dtype: Any) -> Any:
    return x if x.dtype == dtype else x.astype(dtype)
