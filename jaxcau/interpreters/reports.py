"""Describing a plan for `explain`."""

from collections.abc import Iterator

from jaxcau.interpreters.builder import describe_types
from jaxcau.interpreters.graph import Program, Whole
from jaxcau.interpreters.planner import Plan, Planner, total_work
from jaxcau.interpreters.stages import Pass, passes_of
from jaxcau.primitives.probe import call_path, probe_p


def report_plan(title: str, program: Program, plan: Plan) -> None:
    """Under `explain`, leave the description in the jaxpr."""
    if call_path.value is not None:
        batch = program.batch
        heading = f"{title}: {batch.size} examples"
        if len(batch.groups) > 1:
            heading += f" of {len(batch.groups)} kinds"
        if batch.shards.names:
            heading += f" on {batch.shards.count} devices"
        heading += " at once" if plan.chunk_size is None else f" in chunks of {plan.chunk_size}"
        text = "\n  ".join([heading, *_describe(program, plan)])
        probe_p.bind(path=(*call_path.value, text), pools=None, serial=object(), axes=())


def _describe(program: Program, plan: Plan) -> Iterator[str]:
    planner = Planner(program)
    items = planner.schedule(plan)
    passes = passes_of(items)
    work = total_work(items) / max(total_work(planner.schedule(Plan(None))), 1)
    yield f"{len(passes)} pass{'es' * (len(passes) != 1)}, {max(work, 1):.1f} times the work of one"
    for item in items:
        if isinstance(item, Pass):
            yield f"pass {passes.index(item) + 1}: {_goals(item, program)}"
        elif isinstance(item, Whole) and item.inputs:
            yield f"on the whole batch: {item.name}"
            for inner in item.programs:
                yield from (f"  {line}" for line in _describe(inner, plan))


def _goals(own: Pass, program: Program) -> str:
    stored = [value for value in own.written if value.mapped and value not in program.outputs]
    returned = [value for value in own.written if value in program.outputs]
    goals = [f"pools {pool.name}" for pool, _ in own.pooled[:4]]
    if len(own.pooled) > 4:
        goals.append(f"pools {len(own.pooled) - 4} more")
    if returned:
        goals.append(f"returns {describe_types([value.aval for value in returned])}")
    size = sum(own.group.size * value.aval.size * value.aval.dtype.itemsize for value in stored)
    types = describe_types([value.aval for value in stored])
    goals.append(
        f"stores {types} for each example ({size:,} bytes)" if stored else "stores nothing"
    )
    return "; ".join(goals)
