"""Drawing programs. The weights favour what is quick to check."""

import random

from . import long_axes
from .operands import OPERATIONS
from .programs import TRANSFORMATIONS, Program
from .tools import MESHES

TOOLS = {
    "any room": 100,
    "chunked": 40,
    "any plan": 6,
    "apply_chunked": 8,
    "eager": 2,
    "streamed": 8,
    "auto mesh": 4,
    "explicit mesh": 4,
    "spread weights": 3,
    "limit": 1,
    "auto with a limit": 5,
    "the limit of a named axis": 4,
    "streamed with a limit": 2,
    "jit": 5,
    "jit on an auto mesh": 2,
    "jit on an explicit mesh": 2,
    "memory": 4,
}
# Under a limit a chunk must be much smaller than the batch, and for memory a row must show.
ROWS = {tool: [60, 67] for tool in TOOLS if "limit" in tool or tool == "jit"}
ROWS |= {tool: [60, 62] for tool in TOOLS if tool.startswith("jit on")}
ROWS |= {"any room": [12, 13, 16], "memory": [30_000, 30_011]}


OPERATION_WEIGHTS = (
    dict.fromkeys(sorted(OPERATIONS), 3)
    | dict.fromkeys(["binary", "contract", "reduce", "reshape", "rearrange", "scan"], 6)
    | dict.fromkeys(["new_axis", "attend", "loops", "neighbours"], 12)
    | dict.fromkeys(["selection_at_an_edge", "integer_totals", "float_totals"], 6)
    | dict.fromkeys(["namesake", "narrow_extremes", "solver"], 2)
    | dict.fromkeys(["solve", "factorise", "effect_in_control_flow"], 1)
)
TRANSFORMATION_WEIGHTS = dict.fromkeys(TRANSFORMATIONS, 1) | {"grad": 4, "vjp": 2}


def _suits(name, tool):
    if tool == "memory":  # These would pair 30,000 rows, or make another axis as long.
        return OPERATIONS[name].__module__ != long_axes.__name__
    # Whoever calls apply_chunked promises that code without a rule does not mix the rows.
    return (name, tool) != ("namesake", "apply_chunked")


def draw_program(rng, tool):
    def weighted(weights):
        return rng.choices(list(weights), weights.values())[0]

    # Plans differ only where there are several passes.
    length = weighted({1: 2, 2: 4, 3: 3, 4: 2, 5: 1}) + 3 * (tool == "any plan")
    operations = {name: n for name, n in OPERATION_WEIGHTS.items() if _suits(name, tool)}
    steps = [
        (weighted(operations), weighted({0: 3, 1: 1}), rng.randrange(6), rng.randrange(10_000))
        for _ in range(length)
    ]
    rows = rng.choice(ROWS.get(tool, [6, 8, 12] if tool in MESHES else [6, 7, 8]))
    # For memory, only the batch may be large.
    as_long, unrelated = ([5], [7]) if tool == "memory" else ([rows], [rows // 2 + 4])
    shape = rng.choice([[], [3], [3], as_long, unrelated, [2, 3], [4, 4]])
    shape.insert(axis := rng.randint(0, len(shape)), rows)
    stack = [weighted(TRANSFORMATION_WEIGHTS) for _ in range(weighted({0: 7, 1: 10, 2: 3, 3: 0.5}))]
    # A streamed function cannot be transformed, and a limit is for the chunked call alone.
    is_all_inside = "streamed" in tool or (tool in ROWS and tool != "any room")
    inside = len(stack) if is_all_inside else rng.randint(0, len(stack))
    optimised = tool != "memory" and rng.random() < 0.37
    return Program(
        steps,
        tuple(shape),
        axis,
        tool,
        chunk_size=rng.randint(1, 5),
        recompute=rng.choice([None, None, True, False]),
        inside=tuple(stack[:inside]),
        outside=tuple(stack[inside:]),
        dtype=weighted({"float64": 3, "float32": 1}),
        compiles=optimised or rng.random() < 1 / 16,
        optimised=optimised,
    )


def endless_programs(seed, tools=TOOLS):
    """The same ones for the same arguments."""
    rng = random.Random(f"{seed} {list(tools)}")
    while True:
        yield draw_program(rng, *rng.choices(list(tools), [TOOLS[tool] for tool in tools]))
