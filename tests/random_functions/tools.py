"""The ways to run a program's function `f` in chunks."""

import contextlib
import re
from unittest import mock

import jax
from jax.sharding import AxisType

import jaxcau
from jaxcau.interpreters.plan.planner import Planner

from .programs import transformed

MESHES = {"auto mesh": AxisType.Auto, "explicit mesh": AxisType.Explicit}


@contextlib.contextmanager
def placed(program, w, rows):
    """The arguments, spread over two devices if the program has a mesh."""
    if program.tool not in MESHES:
        yield w, rows
        return
    with jax.set_mesh(jax.make_mesh((2,), ("data",), (MESHES[program.tool],))):
        specs = tuple(jax.P(*[None] * axis, "data") for axis in program.in_axes[1])
        yield w, jax.device_put(rows, specs)


def _cut(tool, program, f, **options):
    options = {"chunk_size": program.chunk_size, "recompute": program.recompute} | options
    return transformed(tool(f, program.in_axes, **options), program.outside)


def chunked(program, f):
    return _cut(jaxcau.chunked, program, f, axis_0_is_sharded=program.tool == "auto mesh" or None)


def _apply_chunked(program, f, args, run):
    cut = jaxcau.apply_chunked(f, program.in_axes, chunk_size=program.chunk_size)
    return run(transformed(cut, program.outside), *args)


def _within_a_limit(program, f, attempt, args):
    """Ask for a part of the function's own memory. If that is refused, the error names enough."""
    whole = jax.jit(f).lower(*args).compile().memory_analysis().temp_size_in_bytes
    try:
        return attempt(1 + whole * program.chunk_size // 6)
    except ValueError as error:
        if not (needed := re.search(r"No plan fits.* needs (\d+) bytes", str(error))):
            raise
    return attempt(int(needed[1]))


def _limit(program, f, args, run, tool=jaxcau.chunked):
    def attempt(limit):
        cut = _cut(tool, program, f, chunk_size=None, memory_limit=limit)
        compiled = jax.jit(cut).lower(*args).compile()
        used = compiled.memory_analysis().temp_size_in_bytes
        assert used <= limit, f"It takes {used} bytes under a limit of {limit}."
        return compiled(*args)

    return _within_a_limit(program, f, attempt, args)


def _auto(program, f, args, run):
    return _limit(program, f, args, run, lambda f, _, **given: jaxcau.chunked(f, "auto", **given))


def _streamed_with_a_limit(program, f, args, run):
    def attempt(limit):
        return _cut(jaxcau.streamed, program, f, chunk_size=None, memory_limit=limit)(*args)

    return _within_a_limit(program, f, attempt, args)


def _any_plan(program, f, args, run):
    """One of the plans that a limit chooses among. No limit would choose them for so few rows."""

    def one_of_the_plans(planner):
        plans = list(planner.by_falling_memory())
        return plans[program.steps[-1][-1] % len(plans)] if program.steps else plans[0]

    with mock.patch.object(Planner, "default", one_of_the_plans):
        return _traced(program._replace(recompute=None), f, args, run)


def _traced(program, f, args, run):
    return run(chunked(program, f), *args)


TOOLS = {
    "chunked": _traced,
    "any plan": _any_plan,
    "auto mesh": _traced,
    "explicit mesh": _traced,
    "apply_chunked": _apply_chunked,
    "eager": lambda program, f, args, run: chunked(program, f)(*args),
    "streamed": lambda program, f, args, run: _cut(jaxcau.streamed, program, f)(*args),
    "limit": _limit,
    "auto with a limit": _auto,
    "streamed with a limit": _streamed_with_a_limit,
}
"""Each takes the program, its function, the arguments, and a `run` that may run what is traced."""
