"""Describing a map over kinds for `explain`."""

from collections.abc import Iterator

from jaxcau.interpreters.kinds.graph import Pool, Program, Whole
from jaxcau.primitives.probe import call_path, probe_p


def report_kinds(program: Program) -> None:
    """Under `explain`, leave the description in the jaxpr."""
    if call_path.value is not None:
        count = len(program.batch.groups)
        heading = f"ObjectStack: {program.batch.size} examples of {count} kind{'s' * (count != 1)}"
        text = "\n  ".join([heading, *_describe(program)])
        probe_p.bind(path=(*call_path.value, text), pools=None, serial=object(), axes=())


def _describe(program: Program) -> Iterator[str]:
    for node in program.nodes:
        if isinstance(node, Pool):
            yield f"pools {node.name}"
        elif isinstance(node, Whole) and node.inputs:
            yield f"on the whole batch: {node.name}"
            yield from (f"  {line}" for inner in node.programs for line in _describe(inner))
