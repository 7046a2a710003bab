"""`apply_chunked`: a function that is already batched, in the memory of one chunk."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jaxcau.interpreters.loop_rules  # noqa: F401  (registers them)
from jaxcau.interpreters.chunking import Chunking, chunk_type, find_shards
from jaxcau.interpreters.loop import ROWS, Loop, bind_loop
from jaxcau.interpreters.row_mixing import choose_marker, find_mixing
from jaxcau.jaxprs.compat import Jaxpr
from jaxcau.jaxprs.tracing import Aval, run, trace, types_of
from jaxcau.leaves import paths_of
from jaxcau.transforms.arguments import Arguments, check_callable, check_sharded_flag, check_size


def apply_chunked(
    f: Callable[..., Any],
    in_axes: Any = 0,
    *,
    chunk_size: int | None,
    axis_0_is_sharded: bool | str | tuple[str, ...] | None = None,
    check_rows: bool = True,
) -> Callable[..., Any]:
    """Apply `f`, which takes and returns batches, to one chunk at a time, and join the results.

    `f` must treat the rows independently. If it reduces, sorts, scans or draws random numbers
    across them, this raises: write it for one example and use `vmap_chunked`. To find out, `f` is
    traced, and not run, at one more size.

    >>> import jax.numpy as jnp, jaxcau
    >>> jaxcau.apply_chunked(lambda xs, k: xs * k, chunk_size=2)(jnp.arange(5), 10).tolist()
    [0, 10, 20, 30, 40]

    Args:
        in_axes: The axis to cut in each positional argument, or None. An integer is for the first
            argument alone. Other arguments, and keywords, are passed whole. Each result is joined
            along its own axis that follows the chunk's size.
        chunk_size: Rows at a time on each device. None calls `f` as it is.
        axis_0_is_sharded: As for `vmap_chunked`.
        check_rows: False skips that check, for an `f` whose rows are independent although it pads
            or slices them.
    """
    check_callable("apply_chunked", f)
    most = check_size("chunk_size", chunk_size)
    check_sharded_flag(axis_0_is_sharded)
    if most is None:
        return f
    given = tuple(in_axes) if isinstance(in_axes, tuple | list) else (in_axes,)

    @functools.wraps(f, updated=())
    def chunked(*args: Any, **kwargs: Any) -> Any:
        if len(args) < len(given):
            raise TypeError(
                f"in_axes of apply_chunked describes {len(given)} positional arguments, but the "
                f"call has {len(args)}. Keywords are passed whole: pass the rows by position."
            )
        arguments = Arguments.of(args, {}, given + (None,) * (len(args) - len(given)))
        if arguments.size is None:
            return f(*args, **kwargs)
        shards = find_shards(
            arguments.mapped, arguments.mapped_axes, arguments.size, axis_0_is_sharded
        )
        if arguments.size <= most * shards.count:
            return f(*args, **kwargs)

        def on_rows(*rows: Any) -> Any:
            pairs = zip(rows, arguments.mapped_axes, strict=True)
            own, _ = arguments.with_mapped([jnp.moveaxis(x, 0, axis) for x, axis in pairs])
            try:
                return f(*own, **kwargs)
            except (TypeError, ValueError) as error:
                error.add_note(
                    f"apply_chunked cut only what in_axes={in_axes!r} names, and passed all else "
                    "whole. To cut several arguments, give a tuple such as (0, 0)."
                )
                raise

        return _run(on_rows, arguments.rows(), Chunking(arguments.size, most, shards), check_rows)

    return chunked


def _run(
    function: Callable[..., Any], rows: list[Any], chunking: Chunking, check_rows: bool
) -> Any:
    structures = []

    def flat_function(*chunk: Any) -> list[Any]:
        leaves, structure = jax.tree.flatten(function(*chunk))
        structures.append(structure)
        return leaves

    def trace_at(size: int) -> tuple[Jaxpr, list[Any]]:
        return trace(flat_function, [chunk_type(aval, size) for aval in types_of(rows)], "chunk")

    size = chunking.chunk_size
    traces = {own: trace_at(own) for own in chunking.sizes}
    first = traces[size][0]
    marker = marked_size = choose_marker(first, size)
    try:
        marked = trace_at(marker)
    except Exception:  # The function may need an even number of rows, say.
        marked_size = marker * size
        marked = trace_at(marked_size)
    if others := [structure for structure in structures if structure != structures[0]]:
        raise ValueError(
            f"The function of apply_chunked returns {structures[0]} for {size} rows, but "
            f"{others[0]} for another number. Its result must have one structure."
        )
    if check_rows and (reason := find_mixing(marked, marker, traces[size])):
        raise ValueError(
            f"The function of apply_chunked pools over the chunked axis: {reason}, and each chunk "
            "would see only itself. Write it for one example and use vmap_chunked, which is exact. "
            "If its rows really are independent, pass check_rows=False."
        )
    paths = paths_of(structures[0].unflatten(range(structures[0].num_leaves)))
    axes = [
        _chunked_axis(path, a, b, (size, marked_size))
        for path, a, b in zip(paths, first.out_avals, marked[0].out_avals, strict=True)
    ]

    def on_chunk(size: int, *chunk: Any) -> list[Any]:
        jaxpr, captured = traces[size]
        outputs = run(jaxpr, *captured, *chunk)
        return [jnp.moveaxis(y, axis, 0) for y, axis in zip(outputs, axes, strict=True)]

    outputs = bind_loop(on_chunk, rows, Loop(chunking, (True,) * len(rows), (ROWS,) * len(axes)))
    return structures[0].unflatten(
        [jnp.moveaxis(y, 0, axis) for y, axis in zip(outputs, axes, strict=True)]
    )


def _chunked_axis(path: str, first: Aval, second: Aval, sizes: tuple[int, ...]) -> int:
    lengths = list(zip(first.shape, second.shape, strict=False))
    differing = [axis for axis, (a, b) in enumerate(lengths) if a != b]
    if first.ndim != second.ndim or len(differing) != 1 or lengths[differing[0]] != sizes:
        raise ValueError(
            f"apply_chunked cannot join result{path}: its shape is {first.shape} for {sizes[0]} "
            f"rows and {second.shape} for {sizes[1]}, but exactly one axis must have one entry for "
            "each row. To reduce over the rows, use vmap_chunked with batch_sum."
        )
    return differing[0]
