"""The text that `jaxcau.explain` gives for one chunked call."""

import collections
import itertools
from collections.abc import Iterator

from jaxcau.interpreters.cuts.program import Form, Program, Total, Var
from jaxcau.interpreters.fit.reports.whole_arrays import worth_listing
from jaxcau.interpreters.fit.reports.wording import MOST_LISTED, show_bytes, show_row, some
from jaxcau.interpreters.fit.trials import Count
from jaxcau.interpreters.graph.costs import work_of_graph
from jaxcau.interpreters.graph.nodes import Graph, Node
from jaxcau.interpreters.plan.plans import Plan
from jaxcau.interpreters.plan.schedule import PlannedPass
from jaxcau.interpreters.ways.chunks import Rows
from jaxcau.interpreters.ways.way import SUMMED
from jaxcau.primitives.chunked import Chunking

# What is recomputed is listed from this share of a pass's work, or if it is a product.
_WORTH_LISTING = 0.1


def describe(graph: Graph, plan: Plan | None, chunking: Chunking, measured: Count | None) -> str:
    """Without a plan the call runs whole. `measured` is XLA's count of the plan's bytes, if any."""
    noun = "row" if chunking.name in ("chunked", "jit", "streamed") else "example"
    named = f"{chunking.rows} {noun}s"
    if chunking.shards.names:
        named += f" on {chunking.shards.count} devices"
    if plan is None:
        return f"{chunking.name}: {named if chunking.rows else 'all'} at once"
    # Rows that were guessed from the named ones need no mention of their own.
    axes = {rows.origin or rows for own in plan.all_plans() for rows in own.sizes}
    is_plain = len(axes) == 1 and min(axes).is_named
    count = len(plan.schedule.passes)
    passes = {0: "", 1: "1 pass, "}.get(count, f"{count} passes, ")
    work = plan.work.total / max(work_of_graph(graph).total, 1)
    heading = f"{named} in chunks of {_named_size(plan)}" if is_plain else _axes(plan)
    lines = [
        f"{chunking.name}: {heading}",
        f"{passes}{work:.1f} times the work of one, "
        f"in about {_memory(measured or Count(plan.nbytes))}",
        *_describe_passes(plan, noun, is_plain),
    ]
    held = worth_listing(plan)
    lines += [f"holds whole {array}" for array in held[:MOST_LISTED]]
    if rest := held[MOST_LISTED:]:
        size = show_bytes(sum(array.var.value.nbytes for array in rest))
        lines.append(f"holds whole {len(rest)} more that are no larger ({size} in all, at most)")
    return "\n  ".join(lines)


def _named_size(plan: Plan) -> int:
    """How many of the named rows a chunk has. Strides round the user's number up."""
    sizes = [item for own in plan.all_plans() for item in own.sizes.items()]
    rows, size = max(sizes, key=lambda item: item[0].is_named)
    return round(size * (rows.origin or rows).length / rows.length)


def _memory(count: Count) -> str:
    text = show_bytes(count.by_xla)
    if count.hidden > count.by_xla / 2:
        text += f", and up to {show_bytes(count.hidden)} that XLA does not count"
    return text


def _axes(plan: Plan) -> str:
    """Such as `4096 rows in chunks of 64; 1000 rows in chunks of 100`."""
    texts = itertools.starmap(_rows_in_chunks, plan.sizes.items())
    if not plan.sizes and not plan.bodies:
        return "no axis is cut"
    return some(dict.fromkeys(texts), "; ") or "no axis is cut outside its control flow"


def _rows_in_chunks(rows: Rows, size: int) -> str:
    count = rows.together.count
    text = f"{count * rows.length} rows in chunks of {size}"
    return f"{text} from each of {count} devices" if count > 1 else text


def _along(pass_: PlannedPass, size: int) -> str:
    """Names the axis of a pass by its largest value, which is what the user will know."""
    made = [(var, var.cut, step) for step in pass_.steps for var in step.outputs if var.cut]
    read = [
        (x, cut, s) for s in pass_.steps for x, cut in zip(s.inputs, s.reads, strict=True) if cut
    ]
    text = _rows_in_chunks(pass_.rows, size)
    if not made + read:
        node = pass_.steps[0].node
        return f"along {node.title} at {node.user_line()}: {text}"
    var, cut, step = max(made + read, key=lambda found: found[0].value.nbytes)
    return f"along axis {cut.axis} of {var.value} at {step.node.user_line()}: {text}"


def _describe_passes(plan: Plan, noun: str, is_plain: bool) -> Iterator[str]:
    """The lines for each pass, with those inside a chunk or inside control flow indented."""
    schedule = plan.schedule
    numbers = {pass_: number for number, pass_ in enumerate(schedule.passes, 1)}
    completed = {total: numbers[pass_] for pass_ in schedule.passes for total, _ in pass_.terms}
    done: set[Node] = set()
    yield from list(dict.fromkeys(plan.notes))[:MOST_LISTED]
    for item in schedule.items:
        if isinstance(item, PlannedPass):
            size = plan.sizes[item.rows]
            yield f"pass {numbers[item]}: {_goals(item, schedule.program, size, noun)}"
            if not is_plain:
                yield f"  {_along(item, size)}"
            if awaited := _awaited(item, completed):
                yield f"  waits for {some(dict.fromkeys(awaited))}"
            if repeated := _repeated(item, done):
                yield f"  recomputes {some(dict.fromkeys(repeated))}"
            done.update(step.node for step in item.steps)
            if recut := plan.recuts.get(item):
                yield "  cuts each chunk again:"
                yield from (f"    {line}" for line in _describe_passes(recut.plan, "row", False))
        elif plan.has_plans_in(item):
            yield f"on whole arrays: {item.node.title} at {item.node.user_line()}"
            for body in (plan.bodies[body] for body in item.bodies if body in plan.bodies):
                yield from (f"  {line}" for line in _describe_passes(body, noun, is_plain))


def _repeated(pass_: PlannedPass, done: set[Node]) -> list[str]:
    """The heavier operations of a pass that an earlier one has run too, the heaviest first."""
    least = _WORTH_LISTING * pass_.work.total
    steps = [s for s in pass_.steps if s.node in done and (s.work.products or s.work.total > least)]
    steps.sort(key=lambda step: -step.work.total)
    return [f"{step.node.title} at {step.node.user_line()}" for step in steps]


def _goals(pass_: PlannedPass, program: Program, chunk_size: int, noun: str) -> str:
    """What a pass is for, such as `pools sum; stores nothing`."""
    goals = []
    totals = dict.fromkeys(total for total, _ in pass_.terms)
    if counts := collections.Counter(map(_total_name, totals)):
        pooled = (f"{count} × {name}" if count > 1 else name for name, count in counts.items())
        goals.append(f"pools {some(pooled)}")
    if returned := [var for var in pass_.written if var in program.outputs]:
        goals.append(f"returns {some(show_row(var) for var in returned)}")
    stored = [var for var in (*pass_.written, *pass_.stored) if var not in returned]
    if rows := [var for var in stored if var.cut]:
        size = show_bytes(sum(var.value.nbytes for var in rows))
        types = some(show_row(var) for var in rows)
        goals.append(f"stores {types} for each {noun} ({size})")
    if notes := [var for var in stored if not var.cut]:
        size = show_bytes(
            pass_.rows.num_chunks(chunk_size) * sum(var.value.nbytes for var in notes)
        )
        goals.append(f"stores {some(map(show_row, notes))} for each chunk ({size})")
    return "; ".join(goals if stored else [*goals, "stores nothing"])


def _total_name(total: Total) -> str:
    if reduction := total.node.params.get("reduction"):
        return type(reduction).__name__.lower()
    return "sum" if total.combined is SUMMED else total.node.title.removeprefix("reduce_")


def _awaited(pass_: PlannedPass, numbers: dict[Total, int]) -> list[str]:
    """The latest totals, and the whole arrays, that the pass cannot start without.

    They are found by going back from its inputs, through the steps on whole arrays. `numbers` gives
    the pass that completes each total.
    """
    totals: list[Total] = []
    rows: list[str] = []
    seen: set[Var] = set()
    inputs = [*pass_.shared, *(var for var, _ in pass_.sliced)]
    # Each variable comes with the node that reads it, or None if the pass itself does.
    stack: list[tuple[Var, Node | None]] = [(var, None) for var in inputs]
    while stack:
        var, reader = stack.pop()
        if var in seen or not (step := var.producer):
            continue
        seen.add(var)
        if isinstance(step, Total):
            totals.append(step)
        elif step.rows:
            node = reader or next((s for s in pass_.steps if var in s.inputs), step).node
            rows.append(f"all the rows of {node.title}'s operand at {node.user_line()}")
        else:
            stack += [(source, step.node) for source in step.inputs]
    last = max((numbers[total] for total in totals), default=0)
    nodes = [_first_node(total) for total in reversed(totals) if numbers[total] == last]
    return [*(f"{node.title} at {node.user_line()}" for node in nodes), *rows]


def _first_node(total: Total) -> Node:
    """The operation that makes the parts, and not one that rearranges them."""
    step = total.terms[0][0].producer
    while step and step.inputs and step.inputs[0].form is Form.PART:
        step = step.inputs[0].producer
    return step.node if step else total.node
