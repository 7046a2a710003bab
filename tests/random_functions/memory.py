"""The law of memory: without a warning, only what `explain` lists may grow with the batch.

The program is compiled for many rows, and never run.
"""

import math
import re
import warnings

import jax
from jax.extend import core

import jaxcau

from . import tools

UNITS = {"bytes": 1, "MiB": 2**20, "GiB": 2**30}
# XLA may hold a listed array again in another layout, or as an operation's scratch space.
COPIES = 4
# How many arrays a chunk may hold, each as wide as the function's widest.
ARRAYS_IN_A_CHUNK = 30


def listed_bytes(report):
    sizes = re.findall(r"\(([\d,.]+) (bytes|MiB|GiB)", report)
    return sum(float(number.replace(",", "")) * UNITS[unit] for number, unit in sizes)


def widest(jaxpr):
    avals = [var.aval for eqn in jaxpr.eqns for var in eqn.outvars]
    sizes = [8 * math.prod(getattr(aval, "shape", ())) for aval in avals]
    return max([0, *sizes, *map(widest, core.subjaxprs(jaxpr))])


def unlisted_memory(program, f, types):
    """A complaint, or "" if the law holds, or None if there was a warning."""
    cut = tools.chunked(program, f)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", jaxcau.WholeBatchWarning)
        lowered = jax.jit(cut).lower(*types)
    if caught:
        return None
    report = jaxcau.explain(cut, *types)
    one_chunk = widest(jax.make_jaxpr(f)(*types).jaxpr) * program.chunk_size / program.rows
    allowed = COPIES * listed_bytes(report) + ARRAYS_IN_A_CHUNK * one_chunk + program.rows / 2
    used = lowered.compile().memory_analysis().temp_size_in_bytes
    return f"It takes {used:,} bytes, against {allowed:,.0f}:\n{report}" if used > allowed else ""
