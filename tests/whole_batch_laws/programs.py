"""Drawing a program, and making it a function."""

import random
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .operations import OPERATIONS, is_small

TOOLS = "chunked", "chunked", "chunked", "limit", "apply_chunked", "streamed", "mesh"


class Program(NamedTuple):
    """It prints as Python, for `--replay` and for tests of shrunk programs."""

    steps: list[tuple[str, int, int, int]]
    """An operation, how many values back its two operands are, and the seed of its choices."""
    shape: tuple[int, ...]
    axis: int
    tool: str
    chunk_size: int
    recompute: bool | None
    inside: tuple[str, ...]
    outside: tuple[str, ...]


def draw(seed):
    rng = random.Random(seed)
    steps = [
        (
            rng.choice(list(OPERATIONS)),
            rng.choice([0, 0, 0, 1]),
            rng.randrange(5),
            rng.randrange(999),
        )
        for _ in range(rng.randint(2, 6))
    ]
    rows, tool = rng.choice([6, 8]), rng.choice(TOOLS)
    shape = rng.choice([[], [3], [3], [rows], [2, 3], [4, 4]])
    shape.insert(axis := rng.randint(0, len(shape)), rows)
    transformations = ["grad", "grad", "grad", "jvp", "vmap", "checkpoint"]
    inside, outside = (tuple(rng.choices(transformations, k=rng.choice([0, 1, 1]))) for _ in "io")
    recompute = rng.choice([None, None, True, False])
    outside = () if tool == "streamed" else outside
    return Program(steps, tuple(shape), axis, tool, rng.randint(1, 5), recompute, inside, outside)


def arguments(program):
    rng = np.random.default_rng(len(program.steps))
    return rng.normal(size=(3, 3)), rng.normal(size=program.shape)


def function_of(program):
    """Its results are the last value and the one in the middle."""

    def function(w, x):
        values = [jnp.asarray(w), x, x * jnp.cos(w[0, 0])]
        for name, first, second, seed in program.steps:
            a, b = values[-1 - first], values[(-1 - second) % len(values)]
            result = jnp.atleast_1d(OPERATIONS[name](a, b, random.Random(seed).randrange))
            values.append(result.astype(x.dtype) if is_small(result.shape) else a)
        return values[-1], values[-1 - len(program.steps) // 2]

    return transformed(function, program.inside)


def _grad(f):
    def loss(w, x):
        result = f(w, x)
        ys = [y.ravel() for y in jax.tree.leaves(result)]
        return sum(jnp.sum(jnp.sin(y) * np.cos(np.arange(len(y)) + 1)) for y in ys), result

    return jax.grad(loss, (0, 1), has_aux=True)


_TRANSFORMATIONS = {
    "grad": _grad,
    "jvp": lambda f: lambda w, x: jax.jvp(f, (w, x), (jnp.cos(w), jnp.sin(x))),
    "vmap": lambda f: lambda w, x: jax.vmap(f, (0, None))(jnp.stack([w, w.T]), x),
    "checkpoint": jax.checkpoint,
}


def transformed(function, names):
    for name in names:
        function = _TRANSFORMATIONS[name](function)
    return function
