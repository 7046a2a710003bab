"""Each way that a rule offers gives what the uncut primitive gives, however the rows lie in it."""

import functools
import math
from unittest import mock

import jax
import pytest
from helpers import assert_close, assert_equal
from jax import lax
from jax.extend import core
from primitive_cases import CASES, WITHOUT_A_RULE

from jaxcau.interpreters.cuts.building import build_program
from jaxcau.interpreters.cuts.options import demands
from jaxcau.interpreters.cuts.options.propagation import Candidates, apply_way, length_of
from jaxcau.interpreters.graph.flattening import flatten
from jaxcau.interpreters.plan.planner import Planner
from jaxcau.interpreters.plan.plans import Plan
from jaxcau.interpreters.run.runner import run_plan
from jaxcau.interpreters.ways.chunks import Rows
from jaxcau.interpreters.ways.families import ways_of
from jaxcau.interpreters.ways.way import RULES
from jaxcau.jaxprs import traits
from jaxcau.primitives.shards import Shards


def layouts(length, way):
    """`(outer, rows, inner, chunk size)`: the plain one, and one with the rows in the middle."""
    if way.nears:  # Another file tries these in many geometries.
        inner = math.lcm(*(near.stride.denominator for near in way.nears if near))
        if length >= 2 * inner:
            yield 1, length // inner, inner, 2
        return
    if length > 1:
        yield 1, length, 1, 2 if length % 2 else 3 if length % 3 else length - 1
    if length > 3 and length % 2 == 0:
        inner = 2 if way.carry or length % 12 == 0 else 1
        outer = 1 if way.carry else 2
        yield outer, length // (outer * inner), inner, 1


def cut_one_node(graph, node, way, layout, shards):
    outer, rows, inner, size = layout
    rows = Rows(rows, size, shards, is_named=True)
    chosen = {node: apply_way(node, way, rows, outer, inner)}
    with mock.patch.object(demands, "starting_from_whole", lambda *_: set()):  # It must be cut.
        planner = Planner(build_program(graph, Candidates(), chosen, Candidates(), False), None)
    plan = Plan(planner.footprint(planner.default()), {rows: min(size, rows.local_length)})
    assert plan.schedule.passes
    return functools.partial(run_plan, plan)


def graph_of(case):
    graph = flatten(jax.make_jaxpr(case.function)(*case.args))
    return graph, next(node for node in reversed(graph.nodes) if node.name == case.name)


def check(case, runs):
    both = lambda *xs: (jax.tree.leaves(case.function(*xs)), [run(xs) for run in runs])
    expected, actual = jax.jit(both)(*case.args)
    for own in actual:
        assert [x.dtype for x in own] == [x.dtype for x in expected]
        if case.is_exact:
            assert_equal(own, expected)
        else:
            assert_close(own, expected, rtol=case.tolerance, atol=case.tolerance / 10)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.title)
def test_a_primitive(case):
    with jax.enable_x64(case.x64):
        graph, node = graph_of(case)
        ways = [way for way in ways_of(node) if length_of(node, way) > 1]
        assert len(ways) == case.count
        runs = [
            cut_one_node(graph, node, way, layout, Shards())
            for way in ways
            for layout in layouts(length_of(node, way), way)
        ]
        check(case, runs)


NEED_POSITIONS = """
    iota slice pad rev dynamic_slice dynamic_update_slice argmax gather scatter
    scatter-add scatter-max top_k random_bits random_split pool
"""
ON_A_MESH = [case for case in CASES if case.name in NEED_POSITIONS.split()]


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize(
    "case", {c.name: c for c in ON_A_MESH[::-1]}.values(), ids=lambda c: c.title
)
def test_a_way_that_needs_positions_on_two_devices(case, axis_type):
    mesh = jax.make_mesh((2,), ("data",), (axis_type,))
    with jax.enable_x64(case.x64), jax.set_mesh(mesh):
        graph, node = graph_of(case)
        runs = [
            cut_one_node(graph, node, way, (1, rows, 1, 2), Shards(("data",), mesh.abstract_mesh))
            for way in ways_of(node)
            if (rows := length_of(node, way)) > 2 and rows % 2 == 0 and not way.carry
            if all(near.stride.denominator == 1 for near in way.nears if near)
        ]
        assert runs
        check(case._replace(args=jax.device_put(case.args, jax.P())), runs)


def test_each_primitive_of_jax_has_a_rule_or_a_reason():
    exported = {x.name for x in vars(core.primitives).values() if isinstance(x, core.Primitive)}
    exported |= {
        x.name for m in (lax, lax.linalg) for x in vars(m).values() if type(x) is core.Primitive
    }
    excused = {name for names in WITHOUT_A_RULE.values() for name in names.split()}
    assert len(exported) > 150
    assert exported - set(RULES) - excused == set()
    assert excused & set(RULES) == set()


def test_each_rule_has_a_case():
    # These two are made by a mesh and by `vmap_chunked`, and are tested with those.
    # Kernels have test files of their own.
    elsewhere = "all_gather", "rowwise", *traits.KERNELS
    tested = {RULES[name] for name in (*elsewhere, *(case.name for case in CASES))}
    assert {name for name, rule in RULES.items() if rule not in tested} == set()
