"""The error for a limit that no plan fits: what would do, and what stands in the way."""

import warnings
from collections.abc import Hashable, Iterator

from jaxcau.interpreters.cuts.program import Form, Total, Var
from jaxcau.interpreters.fit.reports.whole_arrays import WholeArray, advice_on_solvers, whole_arrays
from jaxcau.interpreters.fit.reports.wording import MOST_LISTED, show_bytes, show_chunks
from jaxcau.interpreters.graph.nodes import Node
from jaxcau.interpreters.plan.footprint import Item, StoredRows, bytes_in_step
from jaxcau.interpreters.plan.plans import Plan
from jaxcau.interpreters.plan.schedule import PlannedPass
from jaxcau.interpreters.ways.families import ways_of
from jaxcau.jaxprs import known, traits
from jaxcau.primitives.chunked import Chunking

MARGIN = 1.02
"""XLA may place a few buffers differently in the user's program than in ours, compiled alone."""

Obstacle = tuple[float, str]
"""Some bytes, and what they are."""


class NoPlanFitsError(ValueError):
    """Even the plan with the least memory exceeds the limit. The message says why."""

    def __init__(self, message: str, needed: int | None = None) -> None:
        super().__init__(message)
        self.needed = needed
        """The least limit that was found to do, if any was."""


def margin_of(chunking: Chunking) -> float:
    return 1 if chunking.is_total else MARGIN


def refusal(chunking: Chunking, plan: Plan, least: float, whole: float) -> NoPlanFitsError:
    """The smallest `plan` takes `least` bytes, and the function without chunks takes `whole`."""
    needed = int(margin_of(chunking) * least) + 1 + chunking.reserved
    in_units = f" ({show_bytes(needed)})" if needed >= 2**20 else ""
    how = show_chunks(plan)
    option = "memory" if chunking.is_total else "memory_limit"
    whole += chunking.reserved * chunking.is_total
    as_it_is = f"Whole, the function takes {show_bytes(whole)}. " if whole < 2**63 else ""
    obstacles = sorted(dict.fromkeys(_obstacles(plan)), key=lambda obstacle: -obstacle[0])
    lines = [
        f"No plan fits {option}={chunking.memory_limit}. The smallest that was found, {how}, "
        f"needs {needed} bytes{in_units}. {as_it_is}"
        "Raise the limit, or change what takes the most:",
        *(text for _, text in obstacles[:MOST_LISTED]),
        *advice_on_solvers(plan),
    ]
    if chunking.is_total:
        lines.append(f"the arguments, results and constants: {show_bytes(chunking.reserved)}")
    elif chunking.reserved:
        lines.append(
            f"{show_bytes(chunking.reserved)} for the results, and what they hand to the derivative"
        )
    if chunking.unseen_shards.names:
        lines.append(
            "copies of the arguments, if they are spread over the mesh, which cannot be seen under "
            "jit. Pass axis_0_is_sharded=True if their rows are, and False if they are not."
        )
    return NoPlanFitsError("\n  ".join(lines), needed)


def warn_of_the_workspace(chunking: Chunking, workspace: float) -> None:
    warnings.warn(
        f"{chunking.name} exceeds its limit by up to {show_bytes(workspace)}, which cuBLAS takes "
        "as its workspace for a product of any size. All else is within the limit. Raise it by "
        "that much to have it hold.",
        stacklevel=2,
    )


def _obstacles(plan: Plan) -> Iterator[Obstacle]:
    """What takes memory at the moment when `plan` takes the most."""
    if item := max(plan.schedule.items, key=plan.bytes_during, default=None):
        readers = {array.var: array.node for array in whole_arrays(plan.schedule)}
        for buffer in plan.footprint.alive_during(item)[:MOST_LISTED]:
            yield from _for_buffer(buffer.key, readers)
        yield from _inside(plan, item)


def _for_buffer(key: Hashable, readers: dict[Var, Node]) -> Iterator[Obstacle]:
    var = (
        key.var
        if isinstance(key, StoredRows)
        else key.outputs[0]
        if isinstance(key, Total)
        else key
    )
    assert isinstance(var, Var) and var.producer
    node = readers.get(var, var.producer.node)
    if isinstance(var.producer, Total):
        yield _obstacle("a total", var, var.producer.node, "every chunk adds to all of it")
    elif not isinstance(key, StoredRows):
        yield _obstacle("held whole", var, node, _why_whole(node))
    elif not var.producer.runs_once:
        yield _obstacle("stored", var, node, "recompute=True would not store it, at more work")
    elif node.has_effects or var.producer.folds_into:
        yield _obstacle("stored", var, node, "this operation can run only once")
    else:
        yield _obstacle("stored", var, node, "it meets something that was selected from it")


def _inside(plan: Plan, item: Item) -> Iterator[Obstacle]:
    if not isinstance(item, PlannedPass):
        inner = [plan.bodies[body] for body in item.bodies if body in plan.bodies]
        yield from (obstacle for own in inner for obstacle in _obstacles(own))
        if not inner and (size := bytes_in_step(item)):
            place = f"{item.node.title} at {item.node.user_line()}"
            yield size, f"the arrays inside {place}: about {show_bytes(size)}"
        return
    if recut := plan.recuts.get(item):
        yield from _obstacles(recut.plan)
    else:
        size = plan.footprint.chunk(item).per_row * plan.sizes[item.rows]
        yield size, f"the arrays of one chunk: about {show_bytes(size)}"
    for step in (step for step in item.steps if step.node.name not in (*traits.VIEWS, "transpose")):
        for var in (var for var in step.outputs if var.form is Form.PART):
            yield _obstacle(
                "each chunk's part of a total", var, step.node, "it has none of the rows"
            )


def _why_whole(node: Node) -> str:
    if node.has_effects:
        return f"{node.title} has side effects, which each chunk would repeat"
    if node.bodies:
        return f"each step of the {node.title} needs all of it"
    if list(ways_of(node)):
        return f"{node.title} cannot be cut along the same axis as what is around it"
    if known.rule_name(node.eqn) in known.PARAMETERS:
        return f"{node.title} cannot be cut along any axis of these operands"
    return f"jaxcau has no rule for {node.title}; see jaxcau.extend.register_cuts"


def _obstacle(kind: str, var: Var, node: Node, reason: str) -> Obstacle:
    below = f"\n    in {line}" if (line := node.library_line()) else ""
    return var.value.nbytes, f"{kind}: {WholeArray(var, node)}{below}\n    {reason}"
