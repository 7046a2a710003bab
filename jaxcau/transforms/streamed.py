"""`streamed`: the plan of `chunked`, run from Python on data that the device cannot hold."""

import dataclasses
import functools
import os
import shutil
from collections.abc import Callable

import jax
from jax import Array

from jaxcau.interpreters.cuts.flattening import flatten
from jaxcau.interpreters.stream.planning import StreamPlan, plan_stream
from jaxcau.interpreters.stream.runner import run_stream
from jaxcau.interpreters.stream.sources import Source, type_of_source
from jaxcau.jaxprs.caching import LruCache, tracing_context
from jaxcau.jaxprs.lists import select
from jaxcau.jaxprs.replaying import with_constants_hoisted
from jaxcau.jaxprs.settings import for_rewriting
from jaxcau.jaxprs.tracing import is_tracer, types_of
from jaxcau.pytrees import AxisSpec, Leaf, PyTree
from jaxcau.pytrees.axis_specs import flat_axes
from jaxcau.transforms.arguments import Arguments, also_a_decorator, check_callable
from jaxcau.transforms.chunked import check_has_rows, trace_batch
from jaxcau.transforms.in_place import call_watching_arguments
from jaxcau.transforms.options import check_options

_ROOM_IN_MEMORY = 4 * 2**30
_plans: LruCache[StreamPlan] = LruCache(32)


@also_a_decorator
def streamed(
    f: Callable[..., PyTree],
    in_axes: AxisSpec = 0,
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
        shapes = map(_stand_in, names, leaves, flat_axes(in_axes, args, "in_axes"))
        arguments = Arguments.of(structure.unflatten(shapes), {}, in_axes)
        check_has_rows("streamed", arguments, in_axes, len(args))
        chunking = dataclasses.replace(options, rows=arguments.size, progress=False)

        def on_rows(*rows: Array) -> PyTree:
            return call_watching_arguments(f, args, arguments.with_mapped(rows)[0], kwargs)

        avals, axes = types_of(arguments.mapped), arguments.mapped_axes
        body, captured, _, rebuild = trace_batch(on_rows, avals, chunking)
        _check_not_traced(captured)
        with for_rewriting(body):
            body, hoisted = with_constants_hoisted(body)
            captured = [*hoisted, *captured]
            graph, all_axes = flatten(body, is_final=True), (*[None] * len(captured), *axes)
            key = tracing_context(), graph.fingerprint(), all_axes, chunking, str(spill_to)
            room = _ROOM_IN_MEMORY if spill_to is None else shutil.disk_usage(spill_to).free // 2
            plan = _plans.get_or_make(
                key, lambda: plan_stream(graph, all_axes, chunking, room, spill_to is not None)
            )
            is_cut = arguments.is_mapped
            sources = map(Source.of, select(leaves, is_cut), avals, axes, select(names, is_cut))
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
