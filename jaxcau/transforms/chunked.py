"""`chunked`: any function of whole arrays, in the memory of one chunk."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jaxcau.aliases import AxisSpec, PyTree
from jaxcau.jaxprs.compat import Jaxpr
from jaxcau.jaxprs.lists import select, substitute
from jaxcau.jaxprs.tracing import Aval, is_tracer, run, trace, types_of
from jaxcau.primitives.chunked import Chunking, chunked_p
from jaxcau.primitives.shards import Shards, find_shards, unseen_shards
from jaxcau.pytrees.skeleton import Skeleton
from jaxcau.rules import closures
from jaxcau.transforms.arguments import Arguments, also_a_decorator, check_callable
from jaxcau.transforms.in_place import call_watching_arguments
from jaxcau.transforms.options import ShardedFlag, check_options

_USE_AUTO = 'To have the axes found, pass in_axes="auto" and a memory_limit.'


@also_a_decorator
def chunked(
    f: Callable[..., PyTree],
    in_axes: AxisSpec | Literal["auto"] = 0,
    *,
    chunk_size: int | None = None,
    memory_limit: int | float | str | None = None,
    recompute: bool | None = None,
    axis_0_is_sharded: bool | str | tuple[str, ...] | None = None,
    progress: bool = False,
) -> Callable[..., PyTree]:
    """`f`, computed a few rows at a time. It equals `f` under every transformation.

    `f` is written for the whole batch and sees its true shape. Means, batch statistics, random
    numbers and products between rows are all those of `f`. What cannot be cut runs on whole arrays,
    with a `WholeBatchWarning` if they are large. Wrap a whole training step, gradient included.

    >>> import jax.numpy as jnp, jaxcau
    >>> center = jaxcau.chunked(lambda x: x - x.mean(), chunk_size=2)
    >>> center(jnp.array([0.0, 1.0, 5.0])).tolist()
    [-2.0, -1.0, 3.0]
    >>> pairs = lambda n: jnp.sort(jnp.arange(n)[:, None] * jnp.arange(n) % 7)[:, n // 2].sum()
    >>> int(jaxcau.chunked(pairs, "auto", memory_limit="1MiB")(2000))
    5142

    Args:
        in_axes: "auto" finds what to cut, and needs a `memory_limit`. Or the axis to cut in each
            positional argument, or None, as for `jax.vmap`; they need not be equally long, and
            keywords are passed whole. Under a limit, other axes are added where they are needed.
        chunk_size: Rows at a time on each device. With neither this nor a limit, it calls `f`.
        memory_limit: Temporary bytes on each device, as a number or a string such as "8GiB". Picks
            what the other arguments leave open. What fits whole runs whole.
        recompute: True computes again all that a later pass needs, and False stores it all. By
            default what is narrow is stored, and in a deep network enough to bound the work.
        axis_0_is_sharded: Cut each shard of the rows where it lies. True uses the arrays' own
            sharding, or else the first axis of the mesh; mesh axis names choose others. None does
            so wherever the sharding can be seen, which under jit needs Explicit axes.
        progress: Show the search for a plan, and a bar for each pass, on standard error.
    """
    check_callable("chunked", f)
    options = check_options(
        "chunked", chunk_size, memory_limit, recompute, axis_0_is_sharded, progress
    )
    check_auto(in_axes, options)

    @functools.wraps(f, updated=())
    def chunked_f(*args: PyTree, **kwargs: PyTree) -> PyTree:
        arguments = named_arguments(options, args, in_axes)
        if options.chunk_size is None and options.memory_limit is None:
            return f(*args, **kwargs)
        if arguments:
            axes: Sequence[int | None] = arguments.mapped_axes
            chunking = for_rows(options, arguments, axis_0_is_sharded)
        else:  # NumPy arrays are traced too, or NumPy would compute with them whole.
            arguments = Arguments.all_arrays(args, kwargs)
            axes = [None] * len(arguments.mapped)
            chunking = for_any_axes(options, arguments.mapped, axis_0_is_sharded)

        def on_rows(*rows: Array) -> PyTree:
            new_args, new_kwargs = arguments.with_mapped(rows)
            return call_watching_arguments(f, (args, kwargs), new_args, new_kwargs or kwargs)

        return bind_chunked(on_rows, arguments.mapped, axes, chunking)

    return chunked_f


def check_auto(in_axes: AxisSpec, options: Chunking) -> None:
    if not isinstance(in_axes, str):
        return
    if in_axes != "auto":
        raise ValueError(f'in_axes must be "auto", or axes as for jax.vmap, but is {in_axes!r}.')
    if options.memory_limit is None:
        raise ValueError(
            f'{options.name}(f, "auto") cuts only as much as it must, so it needs a memory_limit, '
            'such as memory_limit="2GiB".'
        )
    if options.chunk_size is not None:
        raise ValueError(
            'A chunk_size is for an axis that in_axes names, but in_axes is "auto". Leave it out, '
            "or name the axis: under a memory_limit, others are still added where needed."
        )


def named_arguments(
    options: Chunking, args: tuple[PyTree, ...], in_axes: AxisSpec
) -> Arguments | None:
    """The arguments with the axes that `in_axes` names, or None if all axes are to be found."""
    if isinstance(in_axes, str):
        return None
    try:
        # Files of unequal length are mostly a mistake, unless a limit is to find the axes.
        may_differ = options.name != "streamed" or options.memory_limit is not None
        arguments = Arguments.of(args, {}, in_axes, sizes_may_differ=may_differ)
    except ValueError as error:
        if options.memory_limit is not None:
            error.add_note(_USE_AUTO)
        raise
    if arguments.size is not None:
        return arguments
    if options.memory_limit is None or options.chunk_size is not None:
        raise ValueError(
            f"in_axes={in_axes!r} cuts no array among the {len(args)} positional arguments, so "
            f"{options.name} has no rows. Give the axis of one, and pass it by position. "
            + _USE_AUTO
        )
    return None


def for_rows(options: Chunking, arguments: Arguments, axis_0_is_sharded: ShardedFlag) -> Chunking:
    """Return `options` with the number of rows in `arguments`, and their sharding, filled in."""
    if not isinstance(arguments.size, int):
        raise TypeError(
            f"{options.name} needs a concrete batch size to cut into chunks, but it is "
            f"{arguments.size}. Export with a fixed size, or with chunk_size=None."
        )
    shards = find_shards(arguments.mapped, arguments.mapped_axes, arguments.size, axis_0_is_sharded)
    options = dataclasses.replace(options, rows=arguments.size, shards=shards)
    return _with_unseen_shards(options, arguments.mapped, axis_0_is_sharded)


def for_any_axes(options: Chunking, arrays: Sequence[Any], flag: ShardedFlag) -> Chunking:
    """Return `options` with the devices that the first axes of the `arrays` are spread over."""
    arrays = [x for x in arrays if x.ndim]
    shards = find_shards(arrays, [0] * len(arrays), 0, flag)
    shards = Shards() if shards.are_explicit else shards  # Each array's type then tells.
    return _with_unseen_shards(dataclasses.replace(options, shards=shards), arrays, flag)


def _with_unseen_shards(options: Chunking, arrays: Sequence[Array], flag: ShardedFlag) -> Chunking:
    is_open = options.memory_limit is not None and flag is None and not options.shards.names
    return dataclasses.replace(options, unseen_shards=unseen_shards(arrays)) if is_open else options


class Traced(NamedTuple):
    """A function of whole batches, as a jaxpr."""

    body: Jaxpr
    captured: list[Array]
    """The values that the function closed over. The jaxpr takes these first, and then the rows."""
    out_axes: list[int | None]
    rebuild: Callable[[Sequence[Array]], PyTree]
    """Builds the function's result from the jaxpr's outputs, and puts the static leaves back."""


def trace_batch(
    function: Callable[..., PyTree],
    avals: Sequence[Aval],
    chunking: Chunking,
    out_axes_of: Callable[[PyTree], Sequence[int | None]] | None = None,
    edit: Callable[[Jaxpr], Jaxpr] = lambda body: body,
) -> Traced:
    """Trace `function` on whole batches. Only the results that are tracers become outputs.

    `out_axes_of(result)` gives the axis of the rows in each leaf, where the caller knows it. `edit`
    rewrites the jaxpr.
    """
    found: list[Any] = []

    def flat_function(*xs: Array) -> list[Array]:
        result = function(*xs)
        leaves, structure = jax.tree.flatten(result)
        computed, skeleton = Skeleton.from_leaves(structure, leaves, list(map(is_tracer, leaves)))
        out_axes = out_axes_of(result) if out_axes_of else [None] * len(leaves)
        found[:] = skeleton, select(out_axes, skeleton.is_data)
        closures.end_of_function()
        return computed

    body, captured = trace(flat_function, avals, chunking.name)
    skeleton, out_axes = found
    return Traced(*_with_iotas(edit(body), captured, chunking), out_axes, skeleton.fill)


def bind_chunked(
    function: Callable[..., PyTree],
    rows: Sequence[Array],
    axes: Sequence[int | None],
    chunking: Chunking,
    **options: Any,
) -> PyTree:
    """Compute `function(*rows)` as one `chunked_p` equation. `options` go to `trace_batch`."""
    body, captured, out_axes, rebuild = trace_batch(function, types_of(rows), chunking, **options)
    params = {"call_jaxpr": body, "in_axes": axes, "out_axes": out_axes, "chunking": chunking}
    return rebuild(chunked_p.bind(*captured, *rows, **params))


def _with_iotas(body: Jaxpr, captured: list[Any], chunking: Chunking) -> tuple[Jaxpr, list[Any]]:
    """Replace each captured `np.arange(rows)` by an iota in the jaxpr.

    `x[np.arange(len(x)), labels]` treats each row by itself, but that can be seen only if the
    indices are an iota, and not an arbitrary constant.
    """

    def source_of(x: Any) -> Callable[[], Array] | None:
        if isinstance(x, jax.Array) or np.ndim(x) != 1:
            return None
        rows = len(x)
        if rows != chunking.rows and chunking.memory_limit is None:
            return None
        if x.dtype.kind in "iu" and np.array_equal(x, np.arange(rows)):
            return lambda: lax.iota(x.dtype, rows)
        # Indexing tests `indices < 0` in NumPy, so an all-False mask is captured too.
        return (lambda: lax.full((rows,), False)) if x.dtype == bool and not np.any(x) else None

    sources = list(map(source_of, captured))
    if not any(sources):
        return body, captured

    def function(*xs: Array) -> list[Array]:
        made = [source() for source in sources if source]
        return run(body, *substitute(captured, sources, made), *xs)

    return trace(function, body.in_avals[len(captured) :], "chunked")
