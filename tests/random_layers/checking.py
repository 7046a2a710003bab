"""Running one program both ways, and judging the results."""

import re
import traceback
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from tests.searching import run_compiled, run_eagerly, run_interpreted

from . import errors
from .evaluation import make_inputs
from .product import Product, mesh_context
from .programs import resolve
from .reference import Reference

# Relative to the largest entry of each result, by the narrowest type in the program.
TOLERANCES = {"bfloat16": 4e-2, "float16": 5e-3, "float32": 1e-4, "float64": 1e-9}
NEAR_ZERO = 1e-3
"""A smaller output or derivative is what remains of terms of about one, and has their rounding.
Its error is taken relative to this."""


class Verdict(NamedTuple):
    outcome: str
    """"agrees", "documented error", "trivial", "ill-conditioned" or "fails".

    A trivial program agrees too, but its output or a derivative is near zero, as many faults'
    would be.
    """
    kind: str = ""
    """Equal for errors that are likely to have one cause."""
    details: str = ""


def check(program, product=Product):
    verdict = _check(program, product, run_interpreted)
    # StableHLO's interpreter differs from XLA and from eager JAX on a few programs, so
    # XLA has the last word.
    is_in_doubt = verdict.kind.startswith("wrong") or "interpreter failed" in verdict.kind
    return _check(program, product, run_compiled) if is_in_doubt else verdict


def _check(program, product, run):
    options, root = resolve(program)
    with jax.enable_x64(options.x64):
        inputs = make_inputs(options, root)
        try:
            actual = _run_product(product(), options, root, inputs, run)
        except Exception as error:
            return _judge_error(error, root)
        if promised := errors.promised(root):
            return Verdict("fails", f"missing error: {promised.name}", f"It returned\n{actual}")
        try:
            expected = run(partial(Reference().results, options, root), inputs)
        except Exception as error:
            return Verdict("fails", f"reference: {_summary(error)}", traceback.format_exc())

    tolerance = TOLERANCES[_narrowest_type(options, root)]
    return compare(actual, expected, tolerance, partial(_agrees_with_more_digits, program, product))


def compare(actual, expected, tolerance, agrees_with_more_digits):
    """The verdict on all the results. The names of derivatives have a space in them."""
    floors = {name: NEAR_ZERO for name in expected if name == "y" or " " in name}
    wrong = {}
    for name in sorted(expected, key=lambda name: " " in name):
        error = _relative_error(actual[name], expected[name], floors.get(name, 0))
        if not error <= tolerance:
            wrong[name] = error
    if not wrong:
        is_trivial = any(_scale(expected[name]) < NEAR_ZERO for name in floors)
        return Verdict("trivial" if is_trivial else "agrees")
    if all(error < 30 * tolerance for error in wrong.values()) and agrees_with_more_digits():
        return Verdict("ill-conditioned")
    name, error = next(iter(wrong.items()))
    details = f"{name} is off by {error:.2g}:\n{actual[name]}\nshould be\n{expected[name]}"
    return Verdict("fails", f"wrong {'derivative' if ' ' in name else 'value'}", details)


def _run_product(evaluator, options, root, inputs, run):
    with warnings.catch_warnings(), mesh_context(root):
        warnings.simplefilter("error")
        for warning in errors.WARNINGS:
            if any(map(warning.applies, root.walk())):
                warnings.filterwarnings("ignore", f".*{warning.message}")
        if any(map(_is_control_flow_on_an_explicit_axis, root.walk())):
            inputs = jax.device_put(inputs, jax.P())
        return _runner(options, root, run)(partial(evaluator.results, options, root), inputs)


def _is_control_flow_on_an_explicit_axis(node):
    """JAX itself cannot map its operands over such an axis, if they start on no mesh."""
    return node.kind in ("cond", "scan", "while") and node.is_on_explicit_axis


def _runner(options, root, default):
    # Outside jit, JAX cannot constrain an array that is on one device.
    if options.run == "eagerly" and not any(node.flag("shards") == "auto" for node in root.walk()):
        return run_eagerly
    is_sharded = any(node.has_mesh for node in root.walk())
    return run_compiled if is_sharded or options.run == "compiled" else default


def _judge_error(error, root):
    for documented in errors.ERRORS:
        if documented.covers(error, root):
            return Verdict("documented error", documented.name)
    return Verdict("fails", _summary(error), "".join(traceback.format_exception(error)))


def _summary(error):
    """The error's type, where it was raised, and its first words without names or numbers."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    words = re.sub(r"\[.*?\]|\(.*?\)|\{.*?\}|\d+", "", str(error)).split()[:7]
    return f"{type(error).__name__} in {Path(frame.filename).name}: {' '.join(words)}"


def _scale(tree):
    return max((np.abs(leaf).max() for leaf in jax.tree.leaves(tree)), default=1.0)


def _relative_error(actual, expected, floor):
    """Infinite for a NaN, and for another structure, shape or dtype."""
    types = lambda tree: jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype), tree)
    if types(actual) != types(expected):
        return np.inf
    differences = jax.tree.leaves(jax.tree.map(np.subtract, actual, expected))
    if not all(np.isfinite(difference).all() for difference in differences):
        return np.inf
    return _scale(differences) / max(_scale(expected), floor) if differences else 0.0


def _narrowest_type(options, root):
    values = {node.flag("value") for node in root.walk()}
    # The mean of 32-bit integers is float32 in either mode.
    values |= {"float64" if options.x64 and "integer" not in values else "float32"}
    return next(name for name in TOLERANCES if name in values)


def _agrees_with_more_digits(program, product):
    """Whether a small error was rounding: in float64 the program agrees to its last digits."""

    def widen(node):
        kind, options, *children = node
        is_narrow = options.get("value") in TOLERANCES
        return kind, options | {"value": "real"} if is_narrow else options, *map(widen, children)

    wide = program[0] | {"x64": True}, widen(program[1])
    return wide != program and check(wide, product).outcome in ("agrees", "trivial")
