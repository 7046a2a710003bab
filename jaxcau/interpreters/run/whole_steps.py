"""What exists between two passes, and the steps that work on it."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from jax import Array

from jaxcau.interpreters.cuts.program import Program, Step, Total, Var, run_steps
from jaxcau.jaxprs.shardings import as_type


@dataclasses.dataclass
class Arrays:
    whole: dict[Var, Any]
    stored: dict[Var, Any] = dataclasses.field(default_factory=dict)
    """What passes keep for each other, chunk by chunk."""
    totals: dict[Total, Sequence[Array]] = dataclasses.field(default_factory=dict)
    """The parts that have been combined so far."""
    latest: Array | None = None
    """A result of the last pass."""

    def whole_of(self, var: Var) -> Any:
        return self.whole.get(var, var.value.constant)


def run_whole_steps(
    steps: Sequence[Step], arrays: Arrays, run_body: Callable[[Program, Sequence[Any]], Any]
) -> None:
    for is_plain, group in itertools.groupby(steps, _is_plain):
        if is_plain:
            run_steps(list(group), None, arrays.whole, lambda var, _: arrays.whole_of(var), {})
            continue
        for step in group:
            context = arrays.totals.pop(step) if isinstance(step, Total) else run_body
            results = step.apply(context, *map(arrays.whole_of, step.inputs))
            for var, x in zip(step.outputs, results, strict=True):
                arrays.whole[var] = as_type(x, var.value.aval)


def _is_plain(step: Step) -> bool:
    return not (isinstance(step, Total) or step.programs)


def first_state(total: Total, step: Step, arrays: Arrays) -> list[Array]:
    """The state that `step` starts folding into."""
    assert total.start is not None
    pairs = zip(step.inputs, step.reads, strict=True)
    return list(total.start(*(None if cut else arrays.whole_of(var) for var, cut in pairs)))
