"""A seeded sample of the long search, and the programs in which it has found a fault."""

import ast
from itertools import islice

import jax.numpy as jnp
import pytest

import jaxcau

from . import tools
from .checking import AGREES, check
from .programs import Program
from .strategies import TOOLS, endless_programs

# As the search prints them.
SHRUNK = {
    "a maximum in a chunk that is cut again, on a mesh with Explicit axes": (
        "[('attend', 1, 0, 2488)], (34, 60), 1, 'jit on an explicit mesh', 5, None, (), ()"
    ),
    "a scalar total in a chunk that is cut again, on a mesh with Explicit axes": (
        "[('non_finite', 0, 4, 1946), ('float_totals', 0, 4, 7340), ('custom_vjp', 1, 4, 1199)], "
        "(3, 60), 1, 'jit on an explicit mesh', 3, False, ('vjp',), (), 'float64', True, True"
    ),
    "the slice of an edge comes from an inner chunked call": (
        "[('integer_totals', 1, 2, 2439), ('nested_chunks', 0, 5, 62)], (12,), 0, "
        "'any room', 5, True, (), ('grad',)"
    ),
    "a straight-through estimator breaks the ties of a top_k": (
        "[('select', 0, 5, 4867)], (2, 3, 13), 2, 'any room', 2, False, ('vmap',), ('jvp',), "
        "'float32', True, True"
    ),
    "the least memory is in chunks of a few rows": (
        "[('setting', 0, 3, 1847), ('custom_vjp', 0, 2, 2317), ('binary', 0, 4, 6358), "
        "('scatter', 1, 1, 5422)], (3, 60), 1, 'the limit of a named axis', 4, None, "
        "('grad', 'grad'), (), 'float64', True, True"
    ),
    "the best axis of the arguments is one that the model thinks little of": (
        "[('custom_rule_on_a_weight', 0, 4, 8648), ('rearrange', 1, 2, 9487), "
        "('reduce', 0, 4, 2912), ('rearrange', 1, 0, 2928)], (67, 4, 4), 0, "
        "'the limit of a named axis', 5, None, ('vmap over rows',), (), 'float64', True, True"
    ),
    "two arguments have unrelated axes of one length": (
        "[('rearrange', 0, 1, 4982), ('attend', 0, 4, 9875), ('custom_vjp', 0, 5, 8847), "
        "('attend', 0, 5, 5524), ('variadic', 0, 1, 6836)], (2, 3, 60), 2, "
        "'the limit of a named axis', 5, None, ('scan',), (), 'float64', False, False"
    ),
    "the least memory is with the rows of both arguments as one axis": (
        "[('effect', 0, 4, 6513), ('convolve', 1, 4, 847), ('reshape', 0, 3, 2005)], (67, 3), 0, "
        "'the limit of a named axis', 4, False, ('scan',), (), 'float64', False, False"
    ),
    "the rows are contracted at once, and no computed value has them": (
        "[('contract', 1, 3, 4846), ('neighbours', 0, 2, 6463), ('new_axis', 0, 4, 8806), "
        "('loops', 0, 5, 3572), ('convolve', 1, 0, 9349)], (4, 67, 4), 1, "
        "'the limit of a named axis', 4, None, (), (), 'float32'"
    ),
    "a NaN wins an argmin over the rows of several devices": (
        "[('non_finite', 0, 0, 3759), ('winner_among_nans', 0, 2, 3127)], (6, 3), 0, "
        "'spread weights', 1, True, (), (), 'float32'"
    ),
    "a result takes the place of a donated argument of another shape": (
        "[('neighbours', 0, 2, 9191)], (60, 34), 0, 'jit', 2, False, ('vmap over rows',), ()"
    ),
    "an update from a slice of its own target, which XLA would write in place": (
        "[('convolve', 1, 1, 4022), ('dynamic', 0, 5, 4296), ('dynamic', 0, 5, 4296), "
        "('convolve', 1, 1, 4022), ('dynamic', 0, 5, 4296)], (97, 97), 1, "
        "'auto with a limit', 3, None, ('grad',), ()"
    ),
    "a minimum whose operand XLA computes twice in one pass": (
        "[('binary', 0, 1, 32), ('reduce', 0, 3, 784)], (6, 4, 4), 0, "
        "'chunked', 3, None, (), ('grad',)"
    ),
    "a while_loop under vmap, whose carry is sharded and whose predicate is not": (
        "[('while_loop', 0, 1, 2972)], (4, 4, 6), 2, 'explicit mesh', 2, None, (), (), 'float32'"
    ),
    "a maximum whose axes vmap has made NumPy integers": (
        "[('cond', 0, 1, 220), ('select', 0, 0, 294)], (8, 8), 1, "
        "'apply_chunked', 5, None, ('vmap',), ()"
    ),
    "a Ref with rows is not a callback": (
        "[('effect', 0, 0, 541)], (6,), 0, 'apply_chunked', 2, None, (), ()"
    ),
    "a stored value outlives a pass over another number of rows": (
        "[('index', 0, 5, 398), ('ragged', 0, 4, 429), ('scan', 0, 3, 4214)], (7, 3), 0, "
        "'chunked', 1, False, (), ('grad',)"
    ),
    "a Ref that a streamed function makes before a pass, and reads after it": (
        "[('binary', 0, 1, 1919), ('effect', 0, 1, 1919)], (7, 7), 0, "
        "'streamed', 4, None, ('vmap', 'grad'), ()"
    ),
    "explain lists the zeros that a scan stacks for each row": (
        "[], (30000, 4, 4), 0, 'memory', 3, None, ('grad', 'scan', 'vmap over rows'), ()"
    ),
    "explain lists a result that is a total with an entry for each row": (
        "[('cumulative', 0, 0, 3), ('index', 1, 2, 1177)], (30000,), 0, 'memory', 2, None, (), ()"
    ),
    "explain lists a result that XLA copies to another layout": (
        "[('rearrange', 0, 5, 324), ('reduce', 0, 3, 203), ('rearrange', 0, 5, 324), "
        "('gather', 0, 4, 4096)], (30000, 3), 0, 'memory', 1, True, ('jvp',), ()"
    ),
    "explain lists what a step of a loop makes for a result": (
        "[('variadic', 0, 5, 4095), ('select', 0, 3, 2652)], (30000, 5), 0, "
        "'memory', 5, False, ('scan',), (), 'float32'"
    ),
    "an axis that a reshape has mixed with a short one is found": (
        "[('reshape', 0, 0, 5829), ('rearrange', 0, 1, 6264), ('attend', 0, 3, 2343)], (3, 60), 1, "
        "'the limit of a named axis', 2, True, ('checkpoint', 'vmap'), (), 'float32'"
    ),
    "the limit that the error names is met only without chunks": (
        "[('variadic', 1, 5, 225), ('effect', 0, 0, 143), ('variadic', 1, 5, 225), "
        "('effect', 0, 0, 143), ('effect', 0, 0, 143)], (97, 97), 0, "
        "'limit', 2, None, ('grad', 'grad', 'vjp'), ()"
    ),
}


@pytest.mark.parametrize("name", SHRUNK)
def test_a_shrunk_program_agrees(name):
    assert check(Program(*ast.literal_eval(SHRUNK[name]))) == AGREES


@pytest.mark.slow
def test_what_fits_by_an_axis_that_reaches_into_a_loop_is_not_refused():
    steps = [("loops", 0, 3, 5902), ("winner_among_nans", 0, 2, 3182), ("solve", 0, 3, 4488)]
    tool, inside = "the limit of a named axis", ("checkpoint", "grad")
    assert check(Program(steps, (4, 67, 4), 1, tool, 5, None, inside, (), "float32")) == AGREES


SAMPLE = {"any room": 7, "chunked": 5, "any plan": 2, "apply_chunked": 2}


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.slow
def test_random_programs_agree(tool):
    outcomes = []
    for program in islice(endless_programs(0, [tool]), 12):
        verdict = check(program)
        assert verdict.outcome != "fails", f"{tuple(program)}\n{verdict.details}"
        outcomes.append(verdict)
        if outcomes.count(AGREES) == SAMPLE.get(tool, 1):
            return
    pytest.fail(f"Too few programs were compared: {outcomes}")


def with_a_fault(fault):
    return lambda program, f: (
        lambda w, rows: fault(jaxcau.chunked(f, (None, 0), chunk_size=2), w, rows)
    )


@pytest.mark.parametrize(
    ("step", "tool", "fault"),
    [
        (("softmax", 0, 0, 0), "chunked", lambda f, w, rows: f(w, (rows[0][::-1], rows[1]))),
        (("effect", 0, 0, 6699), "chunked", lambda f, *args: [f(*args), f(*args)][0]),
        (
            ("softmax", 0, 0, 0),
            "memory",
            lambda f, w, rows: f(w, (jnp.sort(jnp.tile(rows[0], 4), 0)[:, :3], rows[1])),
        ),
    ],
    ids=["another number", "a repeated effect", "unlisted memory"],
)
def test_a_fault_is_noticed(step, tool, fault, monkeypatch):
    program = Program([step], (30_000 if tool == "memory" else 6, 3), 0, tool, 2, None, (), ())
    assert check(program) == AGREES
    monkeypatch.setattr(tools, "chunked", with_a_fault(fault))
    assert check(program).outcome == "fails"
