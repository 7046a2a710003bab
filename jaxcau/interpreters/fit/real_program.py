"""Fits a whole jitted program into a device's memory, for `jaxcau.jit`.

The search is that of `limit`, with two differences. A trial is the real program, with its donation
and its shardings, so the executable that was checked is the one that runs. And what counts is the
total on a device: arguments, results, constants and temporaries.
"""

import logging
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax
from jax import Array

from jaxcau.interpreters.fit import limit
from jaxcau.interpreters.fit.lowering import Call
from jaxcau.interpreters.fit.reports import explaining, whole_arrays
from jaxcau.interpreters.fit.reports.wording import show_bytes, show_chunks
from jaxcau.interpreters.fit.trials import Count, count_bytes
from jaxcau.interpreters.plan.plans import Plan
from jaxcau.jaxprs.settings import Settings, for_rewriting
from jaxcau.jaxprs.tracing import FlatFunction, run

T = TypeVar("T")

_LOGGER = logging.getLogger("jaxcau")


class Fitted(NamedTuple, Generic[T]):
    program: T
    report: str
    """For `explain`."""


def fit_program(
    call: Call,
    lower: Callable[[FlatFunction | None], tuple[T, jax.stages.Lowered]],
    uncounted: int,
) -> Fitted[T]:
    """The program that fits `call.chunking.memory_limit`, of which some is `reserved`.

    `lower(function)` makes a program that runs a function of the call's operands, or for None the
    user's own. `uncounted` bytes are on the device, but not in the compiler's count.
    """
    chunking = call.chunking
    programs: dict[Hashable, T] = {}
    counts: dict[Hashable, Count | None] = {}

    def beyond_the_reserved(analysis: Any) -> int:
        passed = analysis.argument_size_in_bytes + analysis.output_size_in_bytes
        held = max(passed - analysis.alias_size_in_bytes + uncounted, chunking.reserved)
        return held + analysis.temp_size_in_bytes - chunking.reserved

    def measure(plan: Plan | None) -> Count | None:
        if (key := plan and plan.key) not in counts:
            with users_settings.restored():
                programs[key], lowered = lower(_function_of(call, plan) if plan else None)
                counts[key] = count_bytes(lowered, True, beyond_the_reserved)
        return counts[key]

    users_settings = Settings.now()
    with for_rewriting(call.body):
        _, plan = limit.choose_plan(call.fitter, measure)
    count = measure(plan)
    total = f"{show_bytes(chunking.reserved + count.by_xla)} in all" if count else "no count"
    if plan:
        whole_arrays.warn_of_unknown_parameters(chunking.name, call.graph)
        whole = counts.get(None) or Count(call.fitter.whole_bytes / chunking.shards.count)
        work = plan.work.total / max(call.fitter.whole_work.total, 1)
        _LOGGER.info(
            "%s needs about %s whole. It runs %s: %s, for %.0f%% more work.",
            chunking.name,
            show_bytes(chunking.reserved + whole.by_xla),
            show_chunks(plan),
            total,
            100 * max(work - 1, 0),
        )
    temporary = count and count._replace(by_xla=max(count.by_xla, 0))
    report = explaining.describe(call.graph, plan, chunking, temporary)
    budget = f"{total}, of memory={show_bytes(chunking.memory_limit or 0)}"
    return Fitted(programs[plan and plan.key], f"{report}\n  {budget}")


def _function_of(call: Call, plan: Plan) -> FlatFunction:
    with for_rewriting(call.body):
        jaxpr, constants = call.trace(plan)

    def function(*operands: Array) -> Sequence[Array]:
        with for_rewriting(jaxpr):
            return run(jaxpr, *constants, *operands)

    return function
