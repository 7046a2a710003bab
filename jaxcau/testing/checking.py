"""`check_layer`: run every check, and report those that fail."""

import numbers
import textwrap
import warnings
from collections.abc import Callable, Iterable

import jax
import numpy as np

import jaxcau
from jaxcau.aliases import PyTree
from jaxcau.testing import laws
from jaxcau.testing.child_updates import check_child_updates
from jaxcau.testing.comparing import NotApplicable, Violation, to_numpy
from jaxcau.testing.differences import check_finite_differences
from jaxcau.testing.samples import AnyArray
from jaxcau.testing.subject import Subject

_CHECKS: dict[str, Callable[[Subject], None]] = {
    "hooks": laws.check_hooks,
    "batch": laws.check_batch,
    "child_updates": check_child_updates,
    "nested": laws.check_nested,
    "chunked": laws.check_chunked,
    "ensemble": laws.check_ensemble,
    "shares": laws.check_shares,
    "finite_differences": check_finite_differences,
}
_PREREQUISITES = "hooks", "batch"

CHECKS = tuple(_CHECKS)
"""The names of the checks, in the order in which they run."""


class LayerCheckError(AssertionError):
    """A layer failed some checks.

    Attributes:
        failures: What went wrong, by the name of the check.
        inputs: The batch on which it did, by names such as `args[0]`, `mask` and `layer.hidden`.
    """

    failures: dict[str, str]
    inputs: dict[str, AnyArray]


def check_layer(
    layer: jaxcau.Layer,
    /,
    *example: PyTree,
    skip: str | Iterable[str] = (),
    batched: bool = False,
    tolerance: float | None = None,
    **kwargs: PyTree,
) -> dict[str, str]:
    """Check that `layer`, in its present mode, gives one answer however it is batched.

    `example` and `kwargs` are the arguments of a call for one example, which is varied into a batch
    of six. `rng=` is shared by the batch, and supplied if missing.

    >>> import jax.numpy as jnp, jaxcau
    >>> jaxcau.testing.check_layer(jaxcau.nn.BatchNorm(2), jnp.ones(2))["chunked"]
    'passed'

    Args:
        skip: Names from `CHECKS`. A layer that changes its gradient on purpose, by `stop_gradient`
            or a custom rule, skips "finite_differences".
        batched: The array arguments are already a batch, of even size and at least 4, to be used
            as it is.
        tolerance: The difference that rounding may make, relative to an array's largest entry. By
            default, the square root of the precision of the narrowest dtype.

    Returns:
        For each check, "passed", "skipped" or "not applicable".

    Raises:
        LayerCheckError: Says which checks fail, where, and on what input.
    """
    if not isinstance(layer, jaxcau.Layer):
        raise TypeError(f"check_layer takes a jaxcau.Layer, not {type(layer).__name__}.")
    skipped = {skip} if isinstance(skip, str) else set(skip)
    for name in skipped.difference(CHECKS):
        raise ValueError(f"There is no check {name!r} to skip. There are: {', '.join(CHECKS)}.")
    if not (tolerance is None or (isinstance(tolerance, numbers.Real) and 0 < tolerance < 1)):
        raise ValueError(f"tolerance must be None or between 0 and 1, but is {tolerance!r}.")

    # Accelerators round the operands of a product, which would swamp the tolerance.
    with warnings.catch_warnings(), jax.default_matmul_precision("highest"):
        warnings.simplefilter("ignore", jaxcau.DroppedUpdateWarning)  # It has its own check.
        warnings.simplefilter("ignore", jaxcau.WholeBatchWarning)
        subject = Subject(layer, example, kwargs, batched, tolerance)
        outcomes, errors = _run_checks(subject, skipped)
    if errors:
        causes = (error for error in errors.values() if not isinstance(error, Violation))
        raise _report(subject, errors) from next(causes, None)
    return outcomes


def _run_checks(subject: Subject, skipped: set[str]) -> tuple[dict[str, str], dict[str, Exception]]:
    outcomes, errors = dict.fromkeys(CHECKS, "skipped"), {}
    for name, check in _CHECKS.items():
        if name in skipped:
            continue
        try:
            check(subject)
            outcomes[name] = "passed"
        except NotApplicable:
            outcomes[name] = "not applicable"
        except Exception as error:
            errors[name] = error
            if name in _PREREQUISITES:
                break
    return outcomes, errors


def _report(subject: Subject, errors: dict[str, Exception]) -> LayerCheckError:
    failures = {
        name: str(error)
        if isinstance(error, Violation)
        else f"It raised {type(error).__name__}: {error}"
        for name, error in errors.items()
    }
    lines = [f"{type(subject.layer).__name__} fails {', '.join(failures)}."]
    for name, text in failures.items():
        lines += [f"{name}: {_CHECKS[name].__doc__}", textwrap.indent(text, "  ")]
    if not failures.keys().isdisjoint(_PREREQUISITES):
        lines.append("The later checks need this one, and were not run.")
    lines.append(f"The input was this batch of {subject.size}, which is in this error's `inputs`:")
    for name, rows in subject.batch.items():
        values = np.array2string(
            to_numpy(rows), precision=4, threshold=48, edgeitems=2, prefix=f"  {name} = "
        )
        lines.append(f"  {name} = {values}")
    report = LayerCheckError("\n".join(lines))
    report.failures, report.inputs = failures, subject.batch
    return report
