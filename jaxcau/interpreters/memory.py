"""Finding the fastest plan whose value and gradient fit in a memory limit.

A model of time and memory proposes a plan, and XLA's own analysis of the compiled value and
gradient accepts it or corrects the model.
"""

import dataclasses
import math
import warnings
from collections.abc import Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxcau.interpreters.costs import size_in_bytes
from jaxcau.interpreters.graph import Arrays, Program, Value, Whole
from jaxcau.interpreters.passes import operands_of
from jaxcau.interpreters.planner import Plan, Planner, stored_bytes, total_work
from jaxcau.interpreters.runner import run_program
from jaxcau.interpreters.stages import Pass, passes_of
from jaxcau.jaxprs.caching import LruCache, tracing_context
from jaxcau.jaxprs.lists import select, substitute
from jaxcau.rules.zeros import has_tangent

# Room for the loss around the map, and for XLA scheduling the user's program differently.
_MARGIN = 1.05
_MOST_TRIALS = 6
# Fixed costs of a chunk, in units of work: starting an operation, and reading a shared byte.
_LAUNCH = {"cpu": 1e5}
_ACCELERATOR_LAUNCH = 1e8
_WORK_PER_SHARED_BYTE = 10
# A chunk larger than it takes to make those costs this small only loses the cache.
_NEGLIGIBLE = 0.03

_plans: LruCache[Plan] = LruCache(64)


@dataclasses.dataclass(frozen=True)
class _Option:
    """What to store, and its modelled costs on one device as functions of the chunk size."""

    plan: Plan
    work: float
    work_per_chunk: float
    fixed_bytes: float
    bytes_per_example: float

    def memory(self, chunk_size: int) -> float:
        return self.fixed_bytes + chunk_size * self.bytes_per_example

    def time(self, chunk_size: int, local_size: int) -> float:
        return self.work + math.ceil(local_size / chunk_size) * self.work_per_chunk


def fit(program: Program, inputs: Arrays, limit: int, plan: Plan, identity: Hashable) -> Plan:
    """`plan`, with what it leaves open chosen to fit `limit`. A chunk size of None means vmap."""
    key = tracing_context(), identity, limit, plan
    return _plans.get_or_make(key, lambda: _search(program, inputs, limit, plan))


def _search(program: Program, inputs: Arrays, limit: int, asked: Plan) -> Plan:
    local_size = program.batch.size // program.batch.shards.count
    options = list(_options(program, asked))
    measured: dict[Plan, float] = {}

    def measure(plan: Plan, modelled: float) -> float:
        if plan not in measured:
            measured[plan] = math.ceil(_MARGIN * _measure(program, inputs, plan, modelled))
        return measured[plan]

    best: tuple[float, Plan] | None = None
    scale = 0.5  # XLA fuses away about half of the values that the model counts.
    for _ in range(_MOST_TRIALS):
        proposals = list(_proposals(options, asked, limit / scale, local_size))
        if not proposals:
            break
        time, plan, modelled = min(proposals, key=lambda proposal: proposal[0])
        if plan in measured or (best and time > 0.95 * best[0]):
            break
        needed = measure(plan, modelled)
        if needed <= limit:
            best = time, plan
        scale = max(needed / modelled, 1e-3) * (1 if needed <= limit else 1.05)
    if best:
        return best[1]

    smallest_size = asked.chunk_size or 1
    option = min(options, key=lambda option: option.memory(smallest_size))
    smallest = dataclasses.replace(option.plan, chunk_size=smallest_size)
    least = measure(smallest, option.memory(smallest_size))
    if least > limit:
        raise ValueError(
            f"No plan fits memory_limit={limit}. The smallest, with chunk_size={smallest_size}, "
            f"needs {least} bytes for its value and gradient. Raise the limit, or return less for "
            "each example."
        )
    # The model missed. Memory is close to linear in the chunk size, so halve until it fits.
    size = min(int((limit - least) / max(scale * option.bytes_per_example, 1)), local_size)
    while size > smallest_size and asked.chunk_size is None:
        plan = dataclasses.replace(smallest, chunk_size=_even_size(local_size, size))
        if measure(plan, option.memory(size)) <= limit:
            return plan
        size //= 2
    return smallest


def _options(program: Program, asked: Plan) -> Iterator[_Option]:
    planner, devices = Planner(program), program.batch.shards.count
    plans = [asked]
    if asked.recompute is None:
        priced = [dataclasses.replace(asked, price=price) for price in planner.distinct_prices()]
        plans = [dataclasses.replace(asked, recompute=True), asked, *priced]
    launch = _LAUNCH.get(jax.default_backend(), _ACCELERATOR_LAUNCH)
    for plan in plans:
        plan = dataclasses.replace(plan, chunk_size=1)
        items = planner.schedule(plan)
        passes = [*passes_of(items), *_inner_passes(program, plan)]
        shared = [sum(_bytes(v) for v in operands_of(own) if not v.mapped) for own in passes]
        yield _Option(
            plan,
            # The value, then the value again and twice as much for the gradient.
            work=4 * total_work(list(passes)) / devices,
            work_per_chunk=4 * sum(launch * len(own.steps) for own in passes)
            + 4 * _WORK_PER_SHARED_BYTE * sum(shared),
            fixed_bytes=4 * stored_bytes(items) / devices + 4 * max(shared, default=0) + 1,
            bytes_per_example=max(map(_bytes_per_example, passes), default=0) + 1,
        )


def _inner_passes(program: Program, plan: Plan) -> Iterator[Pass]:
    for node in program.nodes:
        for inner in node.programs if isinstance(node, Whole) else ():
            yield from passes_of(Planner(inner).schedule(plan))
            yield from _inner_passes(inner, plan)


def _bytes(value: Value) -> int:
    return size_in_bytes(value.aval)


def _bytes_per_example(own: Pass) -> float:
    return sum(step.scratch + sum(map(_bytes, step.outputs)) for step in own.steps if step.work)


def _proposals(
    options: list[_Option], asked: Plan, budget: float, local_size: int
) -> Iterator[tuple[float, Plan, float]]:
    """`(time, plan, memory)` for each option that the model expects to fit."""
    if asked.chunk_size is None:
        whole = max(option.bytes_per_example for option in options) * local_size + 1
        if whole <= budget:
            least_work = min(option.work for option in options)
            yield 0.75 * least_work, dataclasses.replace(asked, chunk_size=None), whole
    for option in options:
        most = (budget - option.fixed_bytes) / option.bytes_per_example
        enough = local_size * option.work_per_chunk / (_NEGLIGIBLE * option.work + 1)
        size = asked.chunk_size or _even_size(
            local_size, int(min(most, 2 * enough + 1, local_size))
        )
        if 1 <= size <= most:
            plan = dataclasses.replace(option.plan, chunk_size=size)
            yield option.time(size, local_size), plan, option.memory(size)


def _even_size(total: int, most: int) -> int:
    """A chunk size up to `most`. One that leaves no remainder halves the code to compile."""
    divisors = (size for size in range(most, most // 2, -1) if total % size == 0)
    return next(divisors, most)


def _measure(program: Program, inputs: Arrays, plan: Plan, modelled: float) -> float:
    """XLA's temporary bytes for the value, and the gradient with respect to what is shared."""
    values = list(inputs)
    inexact = [has_tangent(value.aval) for value in values]
    shared = [flag and not value.mapped for value, flag in zip(values, inexact, strict=True)]
    varied = shared if any(shared) else inexact
    quiet = dataclasses.replace(plan, progress=False)

    def outputs(*xs: Any) -> list[Any]:
        return list(run_program(quiet, program, dict(zip(values, xs, strict=True))).values())

    def value_and_gradient(*xs: Any) -> Any:
        def loss(*own: Any) -> tuple[Any, list[Any]]:
            ys = outputs(*substitute(xs, varied, own))
            squares = [jnp.sum(jnp.abs(y) ** 2) for y in ys if has_tangent(jax.typeof(y))]
            totals = [
                y
                for y, value in zip(ys, dict.fromkeys(program.outputs), strict=True)
                if not value.mapped
            ]
            return sum(squares, 0.0), totals

        return jax.value_and_grad(loss, range(sum(varied)), has_aux=True)(*select(xs, varied))

    shapes = [_placed(program, value, jax.typeof(x)) for value, x in inputs.items()]
    for function in value_and_gradient, outputs:  # Not everything has a gradient.
        try:
            analysis = jax.jit(function).lower(*shapes).compile().memory_analysis()
        except (ValueError, TypeError, NameError, NotImplementedError):
            continue
        if analysis is not None:
            return analysis.temp_size_in_bytes
    warnings.warn(
        "memory_limit is applied to an estimate, because this map cannot be compiled by itself "
        "(as inside shard_map, or under an outer named axis). Pass chunk_size to be sure.",
        stacklevel=2,
    )
    return modelled


def _placed(program: Program, value: Value, aval: Any) -> Any:
    shards = program.batch.shards
    if not (value.mapped and shards.names) or shards.are_explicit:
        return aval
    sharding = jax.NamedSharding(shards.mesh, jax.P(shards.names))
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)
