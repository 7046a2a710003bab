"""Describing a map over kinds for `explain`."""

from collections.abc import Iterator

from jaxcau.interpreters.kinds.graph import JointProgram, Pool, Whole
from jaxcau.primitives.probe import call_path, probe_p


def report_kinds(program: JointProgram) -> None:
    """Under `explain`, leave the description in the jaxpr."""
    if call_path.value is not None:
        count = len(program.batch.groups)
        heading = f"ObjectStack: {program.batch.size} examples of {count} kind{'s' * (count != 1)}"
        text = "\n  ".join([heading, *_describe(program)])
        probe_p.bind(path=(*call_path.value, text), pools=None, serial=object(), axes=())


def _describe(program: JointProgram) -> Iterator[str]:
    for task in program.tasks:
        if isinstance(task, Pool):
            yield f"pools {task.name}"
        elif isinstance(task, Whole) and task.inputs:
            yield f"on the whole batch: {task.name}"
            yield from (f"  {line}" for inner in task.programs for line in _describe(inner))
