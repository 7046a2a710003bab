"""Checking the gradient against finite differences."""

import functools
from collections.abc import Callable

import jax
import numpy as np

from jaxcau.testing import samples
from jaxcau.testing.comparing import NotApplicable, Violation, to_numpy
from jaxcau.testing.samples import AnyArray
from jaxcau.testing.subject import (
    Arrays,
    Result,
    Subject,
    differentiable,
    evaluate,
    over_batch,
    updated,
)

# Rounding spoils short steps, and a kink spoils long ones. So one step that agrees is enough.
STEPS = 1e-7, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1
TOLERANCE = 0.01


def check_finite_differences(subject: Subject) -> None:
    """The gradient must give the slope that finite differences give."""
    if not (subject.weights and subject.expected.gradients):
        raise NotApplicable
    arguments = subject.params, subject.state, subject.batch, subject.weights
    with jax.enable_x64(True):
        wide = jax.tree.map(lambda x: to_numpy(x) if samples.is_inexact(x) else x, arguments)
        run = jax.jit(functools.partial(evaluate, over_batch(subject.call)))
        try:
            run(*wide)
        except (TypeError, ValueError):  # The layer has dtypes written into it.
            pass
        else:
            return _compare_here_or_nearby(run, *wide)
    _compare_here_or_nearby(subject.flat, *arguments)


def _compare_here_or_nearby(run: Callable[..., Result], params: Arrays, *others: Arrays) -> None:
    try:
        _compare_slopes(run, params, *others)
    except Violation:
        # A parameter that starts at zero may sit on a kink, such as that of relu.
        random = np.random.default_rng(3)
        nudged = {
            name: np.asarray(0.01 * samples.noise(random, to_numpy(x)), x.dtype)
            for name, x in params.items()
            if samples.is_inexact(x) and not np.any(x)
        }
        if not nudged:
            raise
        _compare_slopes(run, params | nudged, *others)


def _compare_slopes(
    run: Callable[..., Result], params: Arrays, state: Arrays, batch: Arrays, weights: Arrays
) -> None:
    """For each array x and a random direction d, compare <grad, d> with a central difference:

    (loss(x + h d) - loss(x - h d)) / 2h. The losses are subtracted term by term, to round less.
    """

    def terms_at(changes: Arrays) -> np.ndarray:
        per_example = run(
            updated(params, changes), state, updated(batch, changes), weights
        ).per_example
        terms = [_finite(per_example[name]) * to_numpy(w) for name, w in weights.items()]
        return np.concatenate([term.real.ravel() for term in terms])

    random = np.random.default_rng(2)
    gradients = jax.tree.map(to_numpy, run(params, state, batch, weights).gradients)
    floor = 1e-6 * np.linalg.norm(terms_at({}))
    for name, value in differentiable(params, batch).items():
        x = to_numpy(value)
        # Steps in proportion to the values, which may be far from 1.
        scale = np.abs(_finite(x)).max(initial=0) or 1.0
        direction = scale * samples.noise(random, x)
        parts = (gradients[name] * direction).real
        slope, allowed = parts.sum(), TOLERANCE * np.linalg.norm(parts) + floor

        estimates = []
        for step in STEPS:
            ahead, behind = (
                terms_at({name: np.asarray(x + h * direction, value.dtype)}) for h in (step, -step)
            )
            estimates.append((ahead - behind).sum() / (2 * step))
            # A short step that changes nothing may have been rounded away.
            is_informative = step == STEPS[-1] or (ahead != behind).any()
            if is_informative and abs(estimates[-1] - slope) <= allowed:
                break
        else:
            raise Violation(
                f"Along a random direction in {name}, the gradient gives a slope of {slope:.4g}, "
                f"but steps from {STEPS[0]:g} to {STEPS[-1]:g} give "
                f"{', '.join(f'{estimate:.4g}' for estimate in estimates)}. If the layer changes "
                'its gradient on purpose, pass skip="finite_differences".'
            )


def _finite(array: AnyArray) -> np.ndarray:
    values = to_numpy(array)
    return np.where(np.isfinite(values), values, 0)
