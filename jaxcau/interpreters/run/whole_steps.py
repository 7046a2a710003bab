"""The arrays that exist between passes, and the steps that run on them outside any loop."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from jax import Array

from jaxcau.interpreters.cuts.program import Program, Step, Total, Var, run_steps
from jaxcau.jaxprs.shardings import as_type


@dataclasses.dataclass
class Arrays:
    """The values of a running program. Passes and whole steps read from it, and add to it."""

    whole: dict[Var, Any]
    stored: dict[Var, Any] = dataclasses.field(default_factory=dict)
    """What passes store for later ones, chunk by chunk. In a compiled loop each is a `Stack`."""
    totals: dict[Total, Sequence[Array]] = dataclasses.field(default_factory=dict)
    """The parts that have been combined so far."""
    latest: Array | None = None
    """A scalar that the last pass computed. New buffers depend on it, to be allocated after it."""

    def whole_of(self, var: Var) -> Array:
        """The whole array of `var`, which was either computed or is a constant."""
        return self.whole.get(var, var.value.constant)


def run_whole_steps(
    steps: Sequence[Step],
    arrays: Arrays,
    run_body: Callable[[Program, Sequence[Array]], Sequence[Array]],
) -> None:
    """Run steps that lie between two passes, and add their outputs to `arrays`.

    `run_body(program, arguments)` runs a body of control flow that has passes inside it.
    """
    for is_plain, group in itertools.groupby(steps, _is_plain):
        if is_plain:
            run_steps(list(group), None, arrays.whole, lambda var, _: arrays.whole_of(var), {})
            continue
        for step in group:
            # In place of a chunk, a total takes its combined parts, and control flow `run_body`.
            context = arrays.totals.pop(step) if isinstance(step, Total) else run_body
            results = step.apply(context, *map(arrays.whole_of, step.inputs))
            for var, x in zip(step.outputs, results, strict=True):
                arrays.whole[var] = as_type(x, var.value.aval)


def _is_plain(step: Step) -> bool:
    """Whether `step` needs nothing but its operands."""
    return not (isinstance(step, Total) or step.programs)


def first_state(total: Total, step: Step, arrays: Arrays) -> list[Array]:
    """The state of `total` before the first chunk, from the whole operands of its `step`."""
    assert total.start is not None
    operands = [
        None if cut else arrays.whole_of(var)
        for var, cut in zip(step.inputs, step.reads, strict=True)
    ]
    return list(total.start(*operands))
