"""`vmap_chunked`: `jax.vmap`, in the memory of one chunk. It is `chunked` of `vmap`."""

import functools
import numbers
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxcau.aliases import AxisSpec, PyTree
from jaxcau.interpreters.opaque.marking import mark_opaque, without_marks
from jaxcau.jaxprs import known
from jaxcau.jaxprs.lists import select
from jaxcau.jaxprs.mapping import dims_of, vmap_flat
from jaxcau.jaxprs.shardings import shard_axis
from jaxcau.jaxprs.tracing import all_equations, run
from jaxcau.layers.leaf_uses import advice_on_state, paths_of
from jaxcau.primitives.chunked import Chunking
from jaxcau.primitives.probe import call_path
from jaxcau.primitives.shards import Shards, shards_in_types
from jaxcau.transforms.arguments import (
    Arguments,
    Example,
    also_a_decorator,
    check_callable,
    check_size,
    example_type,
    trace_example,
)
from jaxcau.transforms.chunked import bind_chunked, for_rows
from jaxcau.transforms.in_place import call_warning_of_changes
from jaxcau.transforms.options import check_argnums, check_options


@also_a_decorator
def vmap_chunked(
    f: Callable[..., PyTree],
    in_axes: AxisSpec = 0,
    out_axes: AxisSpec = 0,
    *,
    chunk_size: int | None = None,
    memory_limit: int | float | str | None = None,
    recompute: bool | None = None,
    axis_name: Hashable | None = None,
    axis_size: int | None = None,
    axis_0_is_sharded: bool | str | tuple[str, ...] | None = None,
    progress: bool = False,
    pvary_argnums: tuple[int, ...] | None = None,
) -> Callable[..., PyTree]:
    """`jax.vmap(f, in_axes, out_axes, axis_name, axis_size)`, computed chunk by chunk.

    The result is that of `vmap` under every transformation: pooling, keys and collectives over
    `axis_name` span the whole batch. Each pooling point in sequence costs one more pass.

    >>> import jax.numpy as jnp, jaxcau
    >>> center = jaxcau.vmap_chunked(lambda x: x - jaxcau.batch_mean(x), chunk_size=2)
    >>> center(jnp.array([0.0, 1.0, 5.0])).tolist()
    [-2.0, -1.0, 3.0]

    Args:
        chunk_size: Examples at a time on each device. With neither this nor a limit, it is `vmap`.
        memory_limit, recompute, axis_0_is_sharded, progress: As for `chunked`.
        pvary_argnums: For NetKet, whose own version runs in a `shard_map`. It has no effect here.
    """
    check_callable("vmap_chunked", f)
    options = check_options(
        "vmap_chunked", chunk_size, memory_limit, recompute, axis_0_is_sharded, progress
    )
    check_argnums(pvary_argnums)
    size = axis_size
    if isinstance(axis_size, numbers.Number | str):  # Otherwise None, or a symbolic size.
        size = check_size("axis_size", axis_size, least=0)

    @functools.wraps(f, updated=())
    def chunked(*args: PyTree, **kwargs: PyTree) -> PyTree:
        arguments = Arguments.of(args, kwargs, in_axes, size)
        if arguments.size is None:
            raise ValueError("in_axes maps no array, so vmap_chunked needs axis_size.")
        watched = functools.partial(call_warning_of_changes, f)
        whole = jax.vmap(watched, in_axes, out_axes, axis_name, size)
        if options.chunk_size is None and options.memory_limit is None:
            return whole(*args, **kwargs)
        chunking = for_rows(options, arguments, axis_0_is_sharded)
        if chunking.rows == 0 or (chunking.is_one_chunk and call_path.value is None):
            return whole(*args, **kwargs)
        return _run(watched, arguments, out_axes, axis_name, chunking)

    return chunked


def _run(
    f: Callable[..., PyTree],
    arguments: Arguments,
    out_axes: AxisSpec,
    axis_name: Hashable,
    chunking: Chunking,
) -> PyTree:
    """Trace `f` for one example, and bind the vmap of that jaxpr as one chunked call."""

    def on_example(*mapped: Array) -> PyTree:
        args, kwargs = arguments.with_mapped(mapped)
        return f(*args, **kwargs)

    dims, shards = arguments.mapped_axes, chunking.shards
    avals = list(map(example_type, arguments.mapped, dims))
    example = trace_example(on_example, avals, out_axes, axis_name, chunking.rows)
    jaxpr, positions = mark_opaque(example.jaxpr), select(example.axes, example.result.is_data)
    # all_gather gives each row a copy of all the rows, whose type would name one mesh axis twice.
    # So the rows are traced unsharded, and are sharded again when the jaxpr is cut.
    sees_all_rows = any(known.name_of(eqn) == "all_gather" for eqn in all_equations(jaxpr))
    in_types = None if sees_all_rows else shards_in_types(arguments.mapped, dims)
    axis = (in_types or Shards()).axis(axis_name, chunking.rows)

    def on_batch(*rows: Array) -> list[Array]:
        if sees_all_rows:
            rows = tuple(shard_axis(x, dim, None) for x, dim in zip(rows, dims, strict=True))
        outputs, mapped = vmap_flat(
            functools.partial(run, jaxpr, *example.captured), axis, rows, dims
        )
        _check_unmapped_results(example, mapped)
        return [
            y
            if position is None
            else jnp.moveaxis(shards.place(axis.to_front(y, dim)), 0, position)
            for y, dim, position in zip(outputs, dims_of(mapped), positions, strict=True)
        ]

    def row_axes(outputs: list[Array]) -> list[int | None]:
        return [
            None if position is None else position % y.ndim
            for y, position in zip(outputs, positions, strict=True)
        ]

    outputs = bind_chunked(
        on_batch, arguments.mapped, dims, chunking, out_axes_of=row_axes, edit=without_marks
    )
    return example.result.fill(outputs)


def _check_unmapped_results(example: Example, mapped: Sequence[bool]) -> None:
    """Raise if `out_axes` is None for one of the jaxpr's outputs that vmap has mapped."""
    skeleton = example.result
    leaf_numbers = range(len(skeleton.leaves))
    for number, is_mapped in zip(select(leaf_numbers, skeleton.is_data), mapped, strict=True):
        if is_mapped and example.axes[number] is None:
            result = skeleton.structure.unflatten(leaf_numbers)
            raise ValueError(
                f"out_axes is None for result{paths_of(result)[number]}, which differs between "
                "the examples. Pool it, or give it an axis." + advice_on_state(result, number)
            )
