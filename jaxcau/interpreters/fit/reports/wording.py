"""How sizes, types and lists are written in reports and errors."""

from collections.abc import Iterable

from jaxcau.interpreters.cuts.program import Var
from jaxcau.interpreters.plan.plans import Plan

MOST_LISTED = 4


def show_bytes(count: float) -> str:
    for unit, name in (2**30, "GiB"), (2**20, "MiB"):
        if count >= unit:
            return f"{count / unit:,.1f} {name}"
    return f"{round(count):,} bytes"


def show_row(var: Var) -> str:
    """The type of one row, such as `float32[32]`."""
    shape, cut = list(var.value.shape), var.cut
    if cut:
        length = cut.outer * cut.inner
        shape[cut.axis : cut.axis + 1] = [length] if length > 1 else []
    return f"{var.value.aval.dtype}{shape}"


def show_sizes(plan: Plan) -> str:
    """The chunk sizes at every depth of `plan`."""
    return some(dict.fromkeys(str(n) for own in plan.all_plans() for n in own.sizes.values()))


def show_chunks(plan: Plan) -> str:
    return f"in chunks of {sizes}" if (sizes := show_sizes(plan)) else "without chunks"


def some(items: Iterable[str], separator: str = ", ") -> str:
    """Join the first few items, and count the rest: `a, b, c, d, and 2 more`."""
    texts = list(items)
    if len(texts) > MOST_LISTED:
        texts = [*texts[:MOST_LISTED], f"and {len(texts) - MOST_LISTED} more"]
    return separator.join(texts)
