"""The search over what passes store: each of its plans is right, and it ends in good time."""

import functools
import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_close, normal, shaped

import jaxcau
from benchmarks import programs
from jaxcau.interpreters.cuts.cutting import Cutter
from jaxcau.interpreters.cuts.options.propagation import Seeds, named_seeds
from jaxcau.interpreters.fit import fitting
from jaxcau.interpreters.graph.flattening import flatten
from jaxcau.interpreters.plan import speed, storage
from jaxcau.interpreters.plan.planner import Planner
from jaxcau.interpreters.plan.plans import Plan
from jaxcau.interpreters.run.copies import computed_once
from jaxcau.interpreters.run.runner import run_plan
from jaxcau.transforms.options import check_options


@jax.grad
def step(weights, h):
    for weight in weights:
        h = jnp.tanh(h @ weight)
        h = h - h.mean(0)
    return jnp.mean(h**3)


def planner_for(*args):
    params = jax.make_jaxpr(jaxcau.chunked(step, (None, 0), chunk_size=4))(*args).eqns[-1].params
    graph = flatten(params["call_jaxpr"])
    seeds = named_seeds(graph, params["in_axes"], params["out_axes"], params["chunking"])
    return Planner(Cutter(graph, seeds).along_first().program, None)


def deep_plans(depth):
    return list(planner_for([shaped(64, 64)] * depth, shaped(4096, 64)).by_falling_memory())


def test_the_plans_go_from_the_least_work_to_storing_nothing():
    plans = deep_plans(6)
    assert len(plans) > 3
    assert all(a.peak > b.peak for a, b in itertools.pairwise(plans))
    # Each layer has a product going forward and two going back, but for the input's gradient.
    one_product = 2 * 4096 * 64 * 64
    assert plans[0].products == (3 * 6 - 1) * one_product < plans[-1].products
    assert not any(plans[-1].kept)


@pytest.mark.slow
def test_each_plan_gives_the_functions_numbers():
    weights, xs = list(normal(0, 3, 24, 24) / 4), normal(1, 14, 24)
    planner = planner_for(weights, xs)
    footprints = list(map(planner.footprint, planner.by_falling_memory()))
    assert len(footprints) > 2
    for footprint in footprints:
        plan = Plan(footprint, dict.fromkeys(footprint.schedule.by_rows, 4))
        actual = jax.jit(functools.partial(run_plan, plan))([*weights, xs])
        assert_close(actual, step(weights, xs), atol=1e-6)


def test_a_hasty_search_finds_nearly_as_little_work(monkeypatch):
    """It is how a network of hundreds of layers is searched."""
    careful = deep_plans(16)
    monkeypatch.setattr(storage, "_MANY_VALUES", 10)
    monkeypatch.setattr(storage, "_PRICES_FOR_EACH_DROP", 8)
    hasty = deep_plans(16)
    assert len(hasty) < len(careful)
    for share in 2, 4:
        room = careful[0].peak / share
        works = [min(plan.work for plan in own if plan.peak <= room) for own in (hasty, careful)]
        assert works[0] < 1.25 * works[1]


def test_a_search_stops_when_its_effort_is_spent(monkeypatch):
    def cuttings_tried():
        f, shapes = programs.pairs(n=24, width=8)
        graph = flatten(jax.make_jaxpr(f)(*shapes))
        context = fitting.Context(check_options("chunked", None), speed.CPU)
        with mock.patch.object(fitting, "CuttingFitter", wraps=fitting.CuttingFitter) as made:
            fitter = fitting.Fitter(Cutter(graph, Seeds()), context)
            fitter.search(fitter.whole_bytes / 20)
        return made.call_count

    assert cuttings_tried() > 3
    monkeypatch.setattr(fitting, "_EFFORT_FOR_ANY_GRAPH", 0)
    monkeypatch.setattr(fitting, "_EFFORT_PER_NODE", 2)
    assert cuttings_tried() <= 3


def test_what_a_chunk_hands_across_a_seam_is_computed_in_one_pass():
    def chunk(w, xs):
        h = computed_once(jnp.tanh(xs @ w))
        return jnp.sum(jnp.sin(h - h.mean(0) - h.mean(1, keepdims=True)) @ w.T)

    def copies(has_seams):
        graph = flatten(jax.make_jaxpr(chunk)(shaped(4, 512), shaped(512, 4)))
        context = fitting.Context(check_options("chunked", None), speed.CPU)
        plan = fitting.Fitter(Cutter(graph, Seeds()), context, 1, (), has_seams).search(2**17)
        passes = plan.schedule.passes if plan else []
        return [step.node.name for pass_ in passes for step in pass_.steps].count("once")

    assert copies(has_seams=False) > 1 >= copies(has_seams=True)
