"""Running a schedule inside one compiled program: a loop for each pass, and between them the steps
on whole arrays."""

import itertools
from collections.abc import Sequence

from jax import Array

from jaxcau.interpreters.cuts.program import Program, Step
from jaxcau.interpreters.plan.schedule import PlannedPass, Schedule, Sizes
from jaxcau.interpreters.run.loops import run_pass
from jaxcau.interpreters.run.whole_steps import Arrays, run_whole_steps


def run_schedule(
    schedule: Schedule, sizes: Sizes, progress: bool, arguments: Sequence[Array]
) -> list[Array]:
    program, passes = schedule.program, schedule.passes
    arrays = Arrays(dict(zip(program.inputs, arguments, strict=True)))

    def run_body(body: Program, operands: Sequence[Array]) -> list[Array]:
        return run_schedule(schedule.inner[body], sizes, False, operands)

    for is_pass, items in itertools.groupby(schedule.items, lambda x: isinstance(x, PlannedPass)):
        if not is_pass:
            run_whole_steps([item for item in items if isinstance(item, Step)], arrays, run_body)
            continue
        for pass_ in (item for item in items if isinstance(item, PlannedPass)):
            title = f"pass {passes.index(pass_) + 1} of {len(passes)}" if progress else None
            run_pass(pass_, sizes, arrays, title)
    return list(map(arrays.whole_of, program.outputs))
