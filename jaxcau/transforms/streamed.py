"""`streamed`: the plan of `chunked`, run from Python on data that the device cannot hold."""

import dataclasses
import functools
import os
import shutil
from collections.abc import Callable
from typing import Literal

import jax
from jax import Array

from jaxcau.aliases import AxisSpec, Leaf, PyTree
from jaxcau.interpreters.fit.streaming import find_stream_axes, plan_stream
from jaxcau.interpreters.graph.flattening import flatten
from jaxcau.interpreters.stream.compiling import StreamPlan
from jaxcau.interpreters.stream.host import from_host
from jaxcau.interpreters.stream.runner import run_stream
from jaxcau.interpreters.stream.sources import Source, type_of_source
from jaxcau.jaxprs.caching import LruCache, tracing_context
from jaxcau.jaxprs.lists import select
from jaxcau.jaxprs.replaying import with_constants_hoisted
from jaxcau.jaxprs.settings import for_rewriting
from jaxcau.jaxprs.surroundings import Surroundings
from jaxcau.jaxprs.tracing import Aval, is_tracer, types_of
from jaxcau.primitives.chunked import RowAxes
from jaxcau.pytrees.axis_specs import flat_axes
from jaxcau.transforms.arguments import Arguments, also_a_decorator, check_callable
from jaxcau.transforms.chunked import check_auto, named_arguments, trace_batch
from jaxcau.transforms.in_place import call_watching_arguments
from jaxcau.transforms.options import check_options

_ROOM_IN_MEMORY = 4 * 2**30
_plans: LruCache[StreamPlan] = LruCache(32)


@also_a_decorator
def streamed(
    f: Callable[..., PyTree],
    in_axes: AxisSpec | Literal["auto"] = 0,
    *,
    chunk_size: int | None = None,
    memory_limit: int | float | str | None = None,
    spill_to: str | os.PathLike[str] | None = None,
    progress: bool = False,
    recompute: bool | None = None,
) -> Callable[..., PyTree]:
    """`f`, computed on arguments that stay on the host or on disk, a few rows at a time.

    As for `chunked`, `f` is written for whole arrays and the result is that of `f`. A cut argument
    is anything with `shape`, `dtype` and slicing: a NumPy array, a memory map, an h5py or Zarr data
    set. Results with rows are NumPy arrays. It cannot be traced, so put `jax.grad` inside `f`.

    >>> import numpy as np, jaxcau
    >>> jaxcau.streamed(lambda x: x - x.mean(), chunk_size=2)(np.array([0.0, 1.0, 5.0])).tolist()
    [-2.0, -1.0, 3.0]

    Args:
        in_axes: The axis to cut in each positional argument, or None. Keywords are passed whole.
            With a `memory_limit`, "auto" finds those axes.
        chunk_size: Rows at a time. By default it is picked for speed.
        memory_limit: Bytes on the device, apart from the arguments that are not cut and the small
            results. A number, or a string such as "8GiB".
        spill_to: A folder for what passes store for each other. By default that stays in memory.
        progress: Show the pass, its rows and the time left, on standard error.
        recompute: True computes again all that a later pass needs, and False stores it all. By
            default it stores what saves time, up to 4 GiB in memory, or half of the free space
            under `spill_to`.
    """
    check_callable("streamed", f)
    options = check_options("streamed", chunk_size, memory_limit, recompute, None, progress)
    check_auto(in_axes, options)
    if spill_to is not None and not (
        isinstance(spill_to, str | os.PathLike) and os.path.isdir(spill_to)
    ):
        raise ValueError(f"spill_to must be None or a folder that exists, but is {spill_to!r}.")

    @functools.wraps(f, updated=())
    def streamed_f(*args: PyTree, **kwargs: PyTree) -> PyTree:
        _check_not_traced([*jax.tree.leaves((args, kwargs)), jax.device_put(0)])
        with_paths, structure = jax.tree.flatten_with_path(args)
        names = ["args" + jax.tree_util.keystr(path) for path, _ in with_paths]
        leaves = [leaf for _, leaf in with_paths]
        if isinstance(in_axes, str):
            specs = [0 if getattr(leaf, "shape", ()) else None for leaf in leaves]
        else:
            specs = flat_axes(in_axes, args, "in_axes")
        shapes = structure.unflatten(map(_stand_in, names, leaves, specs))
        named = named_arguments(options, shapes, in_axes)
        arguments = named or Arguments.all_arrays(shapes, {})
        chunking = dataclasses.replace(options, rows=arguments.size or 0, progress=False)

        def on_rows(*rows: Array) -> PyTree:
            return call_watching_arguments(
                f, (args, kwargs), arguments.with_mapped(rows)[0], kwargs
            )

        avals = types_of(arguments.mapped)
        body, captured, _, rebuild = trace_batch(on_rows, avals, chunking)
        _check_not_traced(captured)
        around = Surroundings.of_arguments(captured)
        with for_rewriting(body), around.entered():
            body, hoisted = with_constants_hoisted(body)
            captured = [*hoisted, *captured]
            graph = flatten(body, is_final=True)
            axes: RowAxes = (*[None] * len(captured), *arguments.mapped_axes)
            key = (
                tracing_context(),
                graph.fingerprint(),
                axes,
                bool(named),
                chunking,
                str(spill_to),
                around,
            )
            room = _ROOM_IN_MEMORY if spill_to is None else shutil.disk_usage(spill_to).free // 2

            def new_plan() -> StreamPlan:
                on_host = graph.inputs[len(captured) :]
                found = axes if named else find_stream_axes(graph, on_host, chunking)
                return plan_stream(graph, found, chunking, room, spill_to is not None)

            plan = _plans.get_or_make(key, new_plan)
            arrays, titles = (select(own, arguments.is_mapped) for own in (leaves, names))
            sources = map(_source, arrays, avals, plan.in_axes[len(captured) :], titles)
            return rebuild(run_stream(plan, [*captured, *sources], spill_to, progress))

    return streamed_f


def _check_not_traced(values: list[Leaf]) -> None:
    if any(map(is_tracer, values)):
        raise TypeError(
            "A streamed function runs a loop in Python, so it cannot be called under jit, grad or "
            "vmap. Put those inside: streamed(jax.grad(f)). For arrays on the device, and for "
            "explain, use chunked."
        )


def _stand_in(name: str, leaf: Leaf, axis: int | None) -> Leaf:
    """For an argument that is cut, return its shape and the dtype that JAX would give it."""
    if axis is None or isinstance(leaf, jax.Array):
        return leaf
    return type_of_source(leaf, name)


def _source(array: Leaf, aval: Aval, axis: int | None, name: str) -> Source | Array:
    """What "auto" has found no reason to cut is read at once."""
    source = Source.of(array, aval, axis or 0, name)
    return from_host(source.read_all(), aval) if axis is None else source
