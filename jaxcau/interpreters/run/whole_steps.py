"""The arrays that exist between passes, and the steps that run on them outside any loop."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from jax import Array

from jaxcau.interpreters.cuts.evaluating import run_steps
from jaxcau.interpreters.cuts.program import Step, Total, Var
from jaxcau.interpreters.graph.nodes import Graph, Node
from jaxcau.jaxprs.control_flow import with_other_bodies
from jaxcau.jaxprs.shardings import as_type, cast_like
from jaxcau.jaxprs.tracing import FlatFunction


@dataclasses.dataclass
class Arrays:
    """The values of a running program. Passes and whole steps read from it, and add to it."""

    whole: dict[Var, Any]
    stored: dict[Var, Any] = dataclasses.field(default_factory=dict)
    """What passes store for later ones, chunk by chunk. In a compiled loop each is a `Stack`."""
    totals: dict[Total, Sequence[Array]] = dataclasses.field(default_factory=dict)
    """The parts that have been combined so far."""
    latest: Array | None = None
    """A scalar that the last pass computed. New buffers depend on it, to be allocated after it."""

    def whole_of(self, var: Var) -> Array:
        """The whole array of `var`, which was either computed or is a constant."""
        return self.whole.get(var, var.value.constant)


def run_whole_steps(
    steps: Sequence[Step], arrays: Arrays, bodies: Mapping[Graph, FlatFunction]
) -> None:
    """Run steps that lie between two passes, and add their outputs to `arrays`.

    `bodies` has a function to run in place of each body of control flow that has a plan.
    """

    def is_plain(step: Step) -> bool:
        return not isinstance(step, Total) and not any(body in bodies for body in step.bodies)

    for are_plain, group in itertools.groupby(steps, is_plain):
        if are_plain:
            run_steps(list(group), None, arrays.whole, lambda var, _: arrays.whole_of(var))
            continue
        for step in group:
            operands = list(map(arrays.whole_of, step.inputs))
            if isinstance(step, Total):
                results = step.apply(None, *arrays.totals.pop(step), *operands)
            else:
                results = _with_planned_bodies(step.node, bodies, operands)
            for var, x in zip(step.outputs, results, strict=True):
                arrays.whole[var] = as_type(x, var.value.aval)


def _with_planned_bodies(
    node: Node, bodies: Mapping[Graph, FlatFunction], operands: Sequence[Array]
) -> list[Array]:
    def run_body(number: int, arguments: Sequence[Array]) -> list[Array]:
        body = node.bodies[number]
        return list(bodies.get(body, body.run)(*arguments))

    operands = list(map(cast_like, operands, (x.aval for x in node.inputs)))
    with node.as_source():
        return with_other_bodies(node.eqn, run_body, operands)


def first_state(total: Total, step: Step, arrays: Arrays) -> list[Array]:
    """The state of `total` before the first chunk, from the whole operands of its `step`."""
    assert total.start is not None
    operands = [
        None if cut else arrays.whole_of(var)
        for var, cut in zip(step.inputs, step.reads, strict=True)
    ]
    return list(total.start(*operands))
