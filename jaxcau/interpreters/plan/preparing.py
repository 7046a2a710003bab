"""Keeps the light work on a weight beside the product that reads it, inside the pass.

    for chunk in x:                                      for chunk in x:
        chunk @ scaled      # computed before the loop   ->  chunk @ (w.astype(bfloat16) * scale)

On the left all the scaled weights exist at once. And XLA picks a product's kernel by what it sees
around it: the cast of a float8 operand, or the flip that makes a convolution a gradient.

Each pass then has a copy of its own, which XLA may round differently. So a value is prepared only
for products, whose results `ties` takes to differ anyway, and by steps that cannot amplify that.
"""

from collections.abc import Iterable, Sequence

from jaxcau.interpreters.cuts.program import Form, Step, Total, Var
from jaxcau.interpreters.cuts.ties.finding import is_inexact
from jaxcau.jaxprs import traits

_MOVES = traits.VIEWS - {"once", "optimization_barrier"} | traits.REARRANGING
_SMOOTH = frozenset({"add", "convert_element_type", "div", "mul", "neg", "sub"})
_BITWISE = frozenset({"and", "or", "shift_left", "shift_right_arithmetic", "shift_right_logical"})
# Narrower floats are so coarse that another rounding would be another number.
_FINEST_COARSE_FLOAT = 1
_MOST_STEPS = 16


def find_prepared(steps: Sequence[Step], shared: Iterable[Var]) -> dict[Var, list[Step]]:
    """For those of `shared` that a pass with these `steps` makes itself, the steps in order."""
    others = {x for step in steps if step.node.name not in traits.PRODUCTS for x in step.inputs}
    found = {var: _steps_behind(var) for var in shared if var not in others}
    return {var: own for var, own in found.items() if own}


def sources_of(steps: Sequence[Step]) -> list[Var]:
    made = {var for step in steps for var in step.outputs}
    return list(dict.fromkeys(var for step in steps for var in step.inputs if var not in made))


def _steps_behind(var: Var) -> list[Step]:
    """It stops at what is small beside `var`, such as a scale, and holds no more than `var` did."""
    steps: dict[Step, None] = {}

    def visit(own: Var, depth: int) -> None:
        step = own.producer
        is_small = own.value.size * _MOST_STEPS < var.value.size
        if step and step not in steps and depth and not is_small and _can_move(step):
            for source in step.inputs:
                visit(source, depth - 1)
            steps[step] = None

    visit(var, _MOST_STEPS)
    held = sum(x.value.nbytes for x in sources_of(list(steps)) if x.producer)
    is_gain = len(steps) <= _MOST_STEPS and held <= var.value.nbytes * (1 + 1 / _MOST_STEPS)
    return list(steps) if is_gain else []


def _can_move(step: Step) -> bool:
    node = step.node
    if step.rows or step.is_helper or node.opened or isinstance(step, Total):
        return False
    if any(var.form is not Form.WHOLE for var in step.inputs):
        return False
    if node.name in _MOVES:
        return True
    if not any(map(is_inexact, node.inputs)):  # As when integers of four bits are unpacked.
        return node.name in _SMOOTH | _BITWISE
    (result, *_) = node.outputs
    is_fine = is_inexact(result) and result.aval.dtype.itemsize > _FINEST_COARSE_FLOAT
    return node.name in _SMOOTH and is_fine
