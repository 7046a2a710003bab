"""`vmap_chunked`: `jax.vmap`, in the memory of one chunk."""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp

from jaxcau.interpreters import memory
from jaxcau.interpreters.chunking import find_shards
from jaxcau.interpreters.graph import Batch, Group, Value
from jaxcau.interpreters.opening import open_program
from jaxcau.interpreters.planner import Plan
from jaxcau.interpreters.reports import report_plan
from jaxcau.interpreters.rows import as_rows
from jaxcau.interpreters.runner import run_program
from jaxcau.jaxprs import fingerprint
from jaxcau.jaxprs.lists import select, substitute
from jaxcau.jaxprs.tracing import types_of
from jaxcau.leaves import paths_of
from jaxcau.primitives.probe import call_path
from jaxcau.transforms.arguments import (
    Arguments,
    check_callable,
    check_sharded_flag,
    check_size,
    example_type,
    trace_example,
)


def vmap_chunked(
    f: Callable[..., Any],
    in_axes: Any = 0,
    out_axes: Any = 0,
    *,
    chunk_size: int | None = None,
    memory_limit: int | float | None = None,
    recompute: bool | None = None,
    axis_name: Hashable | None = None,
    axis_size: int | None = None,
    axis_0_is_sharded: bool | str | tuple[str, ...] | None = None,
    progress: bool = False,
) -> Callable[..., Any]:
    """`jax.vmap(f, in_axes, out_axes, axis_name, axis_size)`, computed chunk by chunk.

    The result is that of `vmap` under every transformation: pooling, keys and collectives over
    `axis_name` span the whole batch. Each pooling point in sequence costs one more pass.

    >>> import jax.numpy as jnp, jaxcau
    >>> center = jaxcau.vmap_chunked(lambda x: x - jaxcau.batch_mean(x), chunk_size=2)
    >>> center(jnp.array([0.0, 1.0, 5.0])).tolist()
    [-2.0, -1.0, 3.0]

    Args:
        chunk_size: Examples at a time on each device. With neither this nor a limit, it is `vmap`.
        memory_limit: Temporary bytes on each device, for the value and its gradient. Picks what
            the other arguments leave open, by compiling a few plans.
        recompute: True recomputes all that a later pass needs, and False stores it all. By default
            what is narrow is stored.
        axis_0_is_sharded: Chunk each shard of the mapped axis where it lies. True uses the arrays'
            own sharding, or else the first axis of the mesh; mesh axis names choose others. None
            does so wherever the sharding can be seen, which under jit needs Explicit axes.
        progress: Draw a bar for each pass on standard error.
    """
    check_callable("vmap_chunked", f)
    plan = Plan(check_size("chunk_size", chunk_size), recompute, progress=progress)
    limit, size = _check_limit(memory_limit), axis_size
    if isinstance(axis_size, numbers.Number | str):  # Otherwise None, or a symbolic size.
        size = check_size("axis_size", axis_size, least=0)
    check_sharded_flag(axis_0_is_sharded)
    if not (recompute is None or isinstance(recompute, bool)):
        raise TypeError(f"recompute must be True, False or None, but is {recompute!r}.")
    if not isinstance(progress, bool):
        raise TypeError(f"progress must be True or False, but is {progress!r}.")

    @functools.wraps(f, updated=())
    def chunked(*args: Any, **kwargs: Any) -> Any:
        arguments = Arguments.of(args, kwargs, in_axes, size)
        if arguments.size is None:
            raise ValueError("in_axes maps no array, so vmap_chunked needs axis_size.")
        whole = functools.partial(jax.vmap(f, in_axes, out_axes, axis_name, size), *args, **kwargs)
        if plan.chunk_size is None and limit is None:
            return whole()
        if not isinstance(arguments.size, int):
            raise TypeError(
                f"vmap_chunked needs a concrete batch size to cut into chunks, but it is "
                f"{arguments.size}. Export with a fixed size, or with chunk_size=None."
            )
        shards = find_shards(
            arguments.mapped, arguments.mapped_axes, arguments.size, axis_0_is_sharded
        )
        fits = limit is None and arguments.size <= (plan.chunk_size or 0) * shards.count
        if arguments.size == 0 or (fits and not progress and call_path.value is None):
            return whole()
        batch = Batch((Group(arguments.size),), axis_name, shards)
        return _run(f, arguments, out_axes, batch, plan, limit)

    return chunked


def _check_limit(limit: Any) -> int | None:
    is_real = isinstance(limit, numbers.Real) and not isinstance(limit, bool)
    if limit is not None and not (is_real and 1 <= limit < float("inf")):
        raise ValueError(
            f"memory_limit must be None or a positive number of bytes, but is {limit!r}."
        )
    return None if limit is None else int(limit)


def _run(
    f: Callable[..., Any],
    arguments: Arguments,
    out_axes: Any,
    batch: Batch,
    plan: Plan,
    limit: int | None,
) -> Any:
    def on_example(*mapped: Any) -> Any:
        args, kwargs = arguments.with_mapped(mapped)
        return f(*args, **kwargs)

    (group,) = batch.groups
    avals = list(map(example_type, arguments.mapped, arguments.mapped_axes))
    example = trace_example(on_example, avals, out_axes, batch.axis_name, batch.size)
    values = [*map(Value, types_of(example.captured)), *(Value(a, group, True) for a in avals)]
    program = open_program(batch, [example.jaxpr], [values])
    axes = select(example.axes, example.is_traced)
    for position, (value, axis) in enumerate(zip(program.outputs, axes, strict=True)):
        if value.mapped and axis is None:
            result = example.structure.unflatten(range(len(example.leaves)))
            path = select(paths_of(result), example.is_traced)[position]
            raise ValueError(
                f"out_axes is None for result{path}, which differs between the examples. Pool it, "
                "or give it an axis."
            )

    inputs = dict(zip(values, [*example.captured, *arguments.rows()], strict=True))
    if limit is not None:
        identity = fingerprint.of_jaxpr(example.jaxpr), batch.size, batch.axis_name, batch.shards
        plan = memory.fit(program, inputs, limit, plan, identity)
    if plan.chunk_size is None and plan.progress:
        plan = dataclasses.replace(plan, chunk_size=batch.size, recompute=False)
    report_plan("vmap_chunked", program, plan)
    arrays = run_program(plan, program, inputs)

    def output(value: Value, axis: int | None) -> Any:
        if axis is None:
            return arrays[value]
        rows = batch.shards.place(as_rows(arrays[value], value, group, batch))
        return jnp.moveaxis(rows, 0, axis) if axis else rows

    outputs = map(output, program.outputs, axes)
    return example.structure.unflatten(substitute(example.leaves, example.is_traced, outputs))
