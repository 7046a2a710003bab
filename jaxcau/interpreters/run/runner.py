"""Running a plan inside one compiled program: a loop for each pass, and between them the steps on
whole arrays."""

import functools
import itertools
from collections.abc import Callable, Sequence

import jax
from jax import Array

from jaxcau.aliases import PyTree
from jaxcau.interpreters.cuts.program import Step
from jaxcau.interpreters.graph.flattening import graph_of_function
from jaxcau.interpreters.graph.nodes import Graph
from jaxcau.interpreters.plan.plans import Plan, Replan
from jaxcau.interpreters.plan.schedule import PlannedPass
from jaxcau.interpreters.run.chunk_work import ChunkWork
from jaxcau.interpreters.run.loops import run_pass
from jaxcau.interpreters.run.whole_steps import Arrays, run_whole_steps
from jaxcau.jaxprs.shardings import as_type
from jaxcau.jaxprs.tracing import FlatFunction


def run_plan(plan: Plan, arguments: Sequence[Array], progress: bool = False) -> list[Array]:
    program, passes = plan.schedule.program, plan.schedule.passes
    arrays = Arrays(dict(zip(program.inputs, arguments, strict=True)))
    bodies = planned_bodies(plan)
    for is_pass, items in itertools.groupby(
        plan.schedule.items, lambda x: isinstance(x, PlannedPass)
    ):
        if not is_pass:
            run_whole_steps([item for item in items if isinstance(item, Step)], arrays, bodies)
            continue
        for pass_ in (item for item in items if isinstance(item, PlannedPass)):
            title = f"pass {passes.index(pass_) + 1} of {len(passes)}" if progress else None
            run_pass(work_of_pass(plan, pass_), plan.sizes[pass_.rows], arrays, title)
    return [as_type(arrays.whole_of(var), var.value.aval) for var in program.outputs]


def planned_bodies(plan: Plan) -> dict[Graph, FlatFunction]:
    """For each body of control flow that has a plan, the function to run in its place."""
    return {body: lambda *xs, own=own: run_plan(own, xs) for body, own in plan.bodies.items()}


def work_of_pass(plan: Plan, pass_: PlannedPass) -> ChunkWork:
    recut = plan.recuts.get(pass_)
    return ChunkWork(
        pass_, pass_.rows.shards, recut and functools.partial(_cut_again, recut.replan)
    )


def _cut_again(replan: Replan, function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """`function(*arguments)`, by the plan that `replan` gives for its graph."""
    graph, captured, results = graph_of_function(function, jax.tree.map(jax.typeof, arguments))
    plan, operands = replan(graph), [*captured, *jax.tree.leaves(arguments)]
    return results.unflatten(run_plan(plan, operands) if plan else graph.run(*operands))
