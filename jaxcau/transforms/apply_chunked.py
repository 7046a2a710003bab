"""`apply_chunked`: `chunked` with NetKet's conventions, which also cuts opaque code."""

import functools
from collections.abc import Callable, Sequence

import jax
from jax import Array

from jaxcau.aliases import AxisSpec, PyTree, PyTreeDef
from jaxcau.interpreters.opaque.retracing import as_rowwise, row_axis, with_opaque_parts_rowwise
from jaxcau.jaxprs.compat import Jaxpr
from jaxcau.jaxprs.tracing import trace, types_of
from jaxcau.layers.leaf_uses import paths_of
from jaxcau.primitives.chunked import Chunking
from jaxcau.primitives.rowwise import resized
from jaxcau.transforms.arguments import Arguments, also_a_decorator, check_callable
from jaxcau.transforms.chunked import bind_chunked, for_rows
from jaxcau.transforms.in_place import call_warning_of_changes
from jaxcau.transforms.options import check_argnums, check_options


@also_a_decorator
def apply_chunked(
    f: Callable[..., PyTree],
    in_axes: AxisSpec = 0,
    *,
    chunk_size: int | None,
    axis_0_is_sharded: bool | str | tuple[str, ...] | None = None,
    check_rows: bool = True,
    pvary_argnums: tuple[int, ...] | None = None,
) -> Callable[..., PyTree]:
    """Apply `f`, which takes and returns batches, in chunks. The result is that of `f`.

    It is `chunked`, with one promise more: that a callback or a foreign primitive in `f` treats the
    rows independently. So those are cut too. All else is exact even if it mixes the rows.

    >>> import jax.numpy as jnp, jaxcau
    >>> jaxcau.apply_chunked(lambda xs, k: xs * k, chunk_size=2)(jnp.arange(5), 10).tolist()
    [0, 10, 20, 30, 40]

    Args:
        in_axes: The axis to cut in each positional argument, or None. An integer is for the first
            argument alone. Other arguments, and keywords, are passed whole.
        chunk_size: Rows at a time on each device. None calls `f` as it is.
        axis_0_is_sharded: As for `chunked`.
        check_rows: False extends the promise to all of `f`, and calls it on each chunk. Each result
            is joined along its own axis that follows the chunk's size.
        pvary_argnums: For NetKet, whose own version runs in a `shard_map`. It has no effect here.
    """
    check_callable("apply_chunked", f)
    options = check_options("apply_chunked", chunk_size, axis_0_is_sharded=axis_0_is_sharded)
    check_argnums(pvary_argnums)
    if options.chunk_size is None:
        return f
    given = tuple(in_axes) if isinstance(in_axes, tuple | list) else (in_axes,)

    @functools.wraps(f, updated=())
    def chunked(*args: PyTree, **kwargs: PyTree) -> PyTree:
        if len(args) < len(given):
            raise TypeError(
                f"in_axes of apply_chunked describes {len(given)} positional arguments, but the "
                f"call has {len(args)}. Keywords are passed whole: pass the rows by position."
            )
        arguments = Arguments.of(args, {}, given + (None,) * (len(args) - len(given)))
        if arguments.size is None:
            return f(*args, **kwargs)
        chunking = for_rows(options, arguments, axis_0_is_sharded)
        if chunking.is_one_chunk:
            return f(*args, **kwargs)

        def on_rows(*rows: Array) -> PyTree:
            return call_warning_of_changes(f, *arguments.with_mapped(rows)[0], **kwargs)

        rows, axes = arguments.mapped, arguments.mapped_axes
        if chunking.shards.are_explicit:
            rows = list(map(chunking.shards.place, rows, axes))
        chunks = _Chunks(on_rows, rows, tuple(axes), chunking, in_axes)
        if not check_rows:
            return bind_chunked(chunks.call_on_each, rows, axes, chunking)
        edit = functools.partial(with_opaque_parts_rowwise, chunks.trace_at, chunking)
        return bind_chunked(on_rows, rows, axes, chunking, edit=edit)

    return chunked


class _Chunks:
    """Traces the function for a chunk of any number of rows."""

    def __init__(
        self,
        function: Callable[..., PyTree],
        rows: Sequence[Array],
        axes: tuple[int, ...],
        chunking: Chunking,
        in_axes: AxisSpec,
    ) -> None:
        self._function, self._avals, self._axes = function, types_of(rows), axes
        self._chunking, self._in_axes = chunking, in_axes
        self._structures: dict[int, PyTreeDef] = {}

    def trace_at(self, size: int) -> tuple[Jaxpr, list[Array]]:
        def flat_function(*chunk: Array) -> list[Array]:
            leaves, self._structures[size] = jax.tree.flatten(self._function(*chunk))
            return leaves

        try:
            return trace(flat_function, resized(self._avals, self._axes, size), "chunk")
        except (TypeError, ValueError) as error:
            error.add_note(
                f"apply_chunked cut only what in_axes={self._in_axes!r} names, and passed all else "
                "whole. To cut several arguments, give a tuple such as (0, 0)."
            )
            raise

    def call_on_each(self, *rows: Array) -> PyTree:
        """Call the function on each chunk and join the results, as `check_rows=False` asks."""
        sizes = self._chunking.sizes
        # A second size shows which axis of each result has the rows.
        first, second = sizes if len(sizes) > 1 else (sizes[0], 2 * sizes[0])
        traces = {size: self.trace_at(size) for size in (first, second)}
        structure = self._structures[first]
        if structure != self._structures[second]:
            raise ValueError(
                f"The function of apply_chunked returns {structure} for {first} rows, but "
                f"{self._structures[second]} for {second}. Its result must have one structure."
            )
        paths = paths_of(structure.unflatten(range(structure.num_leaves)))
        out_axes = []
        for path, a, b in zip(
            paths, *(jaxpr.out_avals for jaxpr, _ in traces.values()), strict=True
        ):
            out_axes.append(axis := row_axis(a, b, first, second))
            if axis is None:
                raise ValueError(
                    f"apply_chunked cannot join result{path}: its shape is {a.shape} for {first} "
                    f"rows and {b.shape} for {second}, but exactly one axis must have one entry "
                    "for each row. To reduce over the rows, leave out check_rows=False."
                )
        return structure.unflatten(as_rowwise(traces, rows, self._axes, tuple(out_axes)))
