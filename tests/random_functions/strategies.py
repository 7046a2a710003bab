"""Drawing programs. The weights favour what is quick to check."""

from hypothesis import strategies as st

from tests.searching import distinct

from .operands import OPERATIONS
from .programs import TRANSFORMATIONS, Program

TOOLS = {
    "chunked": 46,
    "any plan": 15,
    "apply_chunked": 15,
    "eager": 2,
    "streamed": 5,
    "auto mesh": 5,
    "explicit mesh": 4,
    "limit": 2,
    "auto with a limit": 2,
    "streamed with a limit": 1,
    "memory": 5,
}
# Under a limit a chunk must be much smaller than the batch, and for memory a row must show.
ROWS = {tool: [90, 97] for tool in TOOLS if "limit" in tool} | {"memory": [30_000, 30_011]}


def weighted(weights):
    return st.sampled_from([key for key, weight in weights.items() for _ in range(weight)])


_operations = weighted(
    dict.fromkeys(OPERATIONS, 3)
    | dict.fromkeys(["binary", "contract", "reduce", "reshape", "rearrange", "scan"], 6)
    | dict.fromkeys(["solve", "factorise", "effect_in_control_flow"], 1)
)
_steps = st.tuples(
    _operations,
    st.sampled_from([0, 0, 0, 1]),
    st.sampled_from(range(6)),
    st.sampled_from(range(10_000)),
)
_transformations = weighted(dict.fromkeys(TRANSFORMATIONS, 1) | {"grad": 4, "vjp": 2})


@st.composite
def programs(draw, tool=None):
    tool = tool or draw(weighted(TOOLS))
    # Plans differ only where there are several passes.
    length = draw(weighted({2: 2, 3: 3, 4: 3, 5: 2, 6: 1})) + 3 * (tool == "any plan")
    steps = [draw(_steps) for _ in range(length)]
    rows = draw(st.sampled_from(ROWS.get(tool, [6, 8] if "mesh" in tool else [6, 7, 8])))
    # For memory, only the batch may be large.
    as_long = [5] if tool == "memory" else [rows]
    shape = list(draw(st.sampled_from([[], [3], [3], as_long, [2, 3], [4, 4]])))
    shape.insert(axis := draw(st.sampled_from(range(len(shape) + 1))), rows)
    stack = [draw(_transformations) for _ in range(draw(weighted({0: 5, 1: 9, 2: 5, 3: 1})))]
    # A streamed function cannot be transformed, and a limit is for the chunked call alone.
    is_all_inside = "streamed" in tool or tool in ROWS
    inside = len(stack) if is_all_inside else draw(st.sampled_from(range(len(stack) + 1)))
    return Program(
        steps,
        tuple(shape),
        axis,
        tool,
        chunk_size=draw(st.sampled_from([2, 3, 1, 4, 5])),
        recompute=draw(st.sampled_from([None, None, True, False])),
        inside=tuple(stack[:inside]),
        outside=tuple(stack[inside:]),
        dtype=draw(weighted({"float64": 7, "float32": 1})),
        compiles=draw(weighted({False: 7, True: 1})),
    )


def distinct_programs(seed, tool=None):
    """Endless programs, no two of which share a step."""
    return distinct(programs(tool), seed, lambda program: program.steps)
