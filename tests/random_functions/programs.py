"""A program as plain data, and the function that it stands for."""

import math
import random
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from . import edges, higher_order, long_axes, operations  # noqa: F401  (they register themselves)
from .operands import OPERATIONS


class Program(NamedTuple):
    """It prints as Python, for `--replay` and for tests of shrunk programs."""

    steps: list[tuple[str, int, int, int]]
    """An operation, how many values back its two operands are, and the seed of its choices."""
    shape: tuple[int, ...]
    axis: int
    tool: str
    """A key of `tools.TOOLS`."""
    chunk_size: int
    recompute: bool | None
    inside: tuple[str, ...]
    outside: tuple[str, ...]
    dtype: str = "float64"
    compiles: bool = True
    """False lets StableHLO's interpreter run it, which takes a fraction of the time."""
    optimised: bool = False
    """Whether XLA optimises it, as it does for users. Faults of rounding show only then."""

    @property
    def rows(self):
        return self.shape[self.axis]

    @property
    def in_axes(self):
        return None, (self.axis, 0)


def arguments(program):
    """A weight, and two arrays with rows."""
    rng = np.random.default_rng(len(program.steps))
    shapes = (3, 3), program.shape, (program.rows,)
    w, x, y = (rng.normal(size=shape).astype(program.dtype) for shape in shapes)
    return w, (x, y)


def function_of(program):
    """Its results are the last value and the one in the middle."""
    most_entries = max(1500, 24 * program.rows**2)

    def function(w, rows):
        x, y = rows
        values = [jnp.asarray(y), jnp.asarray(w), x, x * jnp.cos(w[0, 0])]
        for name, first, second, seed in program.steps:
            a, b = values[-1 - first], values[(-1 - second) % len(values)]
            result = jnp.atleast_1d(OPERATIONS[name](a, b, random.Random(seed).randrange))
            is_small = result.ndim <= 4 and 0 < math.prod(result.shape) <= most_entries
            values.append(result.astype(x.dtype) if is_small else a)
        return values[-1], values[-1 - len(program.steps) // 2]

    return transformed(function, program.inside)


def _grad(f):
    def loss(w, rows):
        result = f(w, rows)
        ys = [y.ravel() for y in jax.tree.leaves(result)]
        return sum(jnp.sum(jnp.sin(y) * jnp.cos(lax.iota(y.dtype, len(y)) + 1)) for y in ys), result

    return jax.grad(loss, (0, 1), has_aux=True)


def _pull_back(f):
    """The cotangent of the weight alone, as in a training step."""

    def pulled_back(w, rows):
        result, pull_back = jax.vjp(lambda w: f(w, rows), w)
        return pull_back(jax.tree.map(jnp.cos, result))

    return pulled_back


def _jvp(f):
    return lambda *args: jax.jvp(f, args, jax.tree.map(jnp.sin, args))


def _linearize(f):
    return lambda *args: jax.linearize(f, *args)[1](*jax.tree.map(jnp.sin, args))


def _vmap_over_rows(f):
    def mapped(w, rows):
        x, y = rows
        return jax.vmap(lambda x: f(w, (x, y)), -1)(jnp.stack([x, jnp.sin(x)], -1))

    return mapped


TRANSFORMATIONS = {
    "grad": _grad,
    "vjp": _pull_back,
    "jvp": _jvp,
    "linearize": _linearize,
    "vmap": lambda f: lambda w, rows: jax.vmap(f, (0, None))(jnp.stack([w, w.T]), rows),
    "vmap over rows": _vmap_over_rows,
    "scan": lambda f: lambda w, rows: lax.map(lambda w: f(w, rows), jnp.stack([w, w.T])),
    "checkpoint": jax.checkpoint,
    "jit": jax.jit,
}


def transformed(function, names):
    for name in names:
        function = TRANSFORMATIONS[name](function)
    return function
