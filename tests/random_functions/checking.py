"""Running a program whole and in chunks, and comparing the results and the effects."""

import contextlib
import traceback
import warnings
from typing import NamedTuple

import jax
import numpy as np

import jaxcau
from tests.searching import run_compiled, run_interpreted

from .higher_order import EVENTS
from .memory import unlisted_memory
from .programs import arguments, function_of, transformed
from .tools import MESHES, TOOLS, placed

# The relative and absolute tolerances, and the noise that shows whether rounding could exceed them.
ROUNDING = {"float64": (1e-6, 1e-7, 1e-13), "float32": (2e-3, 2e-4, 1e-5)}


class Verdict(NamedTuple):
    outcome: str
    details: str = ""


AGREES = Verdict("agrees")


@contextlib.contextmanager
def _configured(program):
    """`jax.enable_x64` is for one thread, and callbacks may run on others."""
    new = {
        "jax_enable_x64": program.dtype == "float64",
        "jax_disable_most_optimizations": not program.optimised,
    }
    old = {name: jax.config.values[name] for name in new}
    try:
        for name, value in new.items():
            jax.config.update(name, value)
        yield
    finally:
        for name, value in old.items():
            jax.config.update(name, value)


def suits_the_interpreter(program):
    return program.rows < 20 and program.tool not in MESHES


def check(program, may_interpret=True):
    with _configured(program), warnings.catch_warnings(action="error"):
        warnings.simplefilter("ignore", jaxcau.WholeBatchWarning)
        if program.tool == "memory":
            return _check_memory(program)
        if may_interpret and suits_the_interpreter(program):
            run = run_compiled if program.compiles else run_interpreted
            verdict = _check_results(program, run, run_interpreted)
            # The interpreter lacks a few operations and rounds in its own way, so XLA has the last
            # word.
            if verdict.outcome != "fails" and "interpreter" not in verdict.details:
                return verdict
        return _check_results(program, run_compiled, run_compiled)


def compile_whole(program):
    """What `check` asks of JAX alone on a mesh. XLA's partitioner aborts on a few programs."""
    with _configured(program), placed(program, *arguments(program)) as sharded:
        jax.jit(transformed(function_of(program), program.outside)).lower(*sharded).compile()


def _failure(error):
    return Verdict("fails", "".join(traceback.format_exception(error, limit=-6, chain=False)))


def _refusal(error):
    """Such as forward mode through a custom_vjp, or a sharding that JAX cannot infer."""
    return Verdict("JAX refuses", f"{type(error).__name__}: {str(error)[:50]}")


def _check_memory(program):
    """A plan with many passes may take more than the allowance, which is right if it stays so."""
    verdict = _check_memory_once(program)
    if not verdict.details.startswith("It takes"):
        return verdict
    longer = tuple(10 * n if n == program.rows else n for n in program.shape)
    return _check_memory_once(program._replace(shape=longer))


def _check_memory_once(program):
    f = function_of(program)
    struct = lambda *shape: jax.ShapeDtypeStruct(shape, program.dtype)
    args = struct(3, 3), (struct(*program.shape), struct(program.rows))
    try:
        jax.jit(f).lower(*args)
    except Exception as error:
        return _refusal(error)
    try:
        complaint = unlisted_memory(program, f, args)
    except Exception as error:
        return _failure(error)
    if complaint is None:
        return Verdict("warns of its memory")
    return Verdict("fails", complaint) if complaint else AGREES


def _observed(program, call, *args):
    """The result of a call, and what its callbacks saw."""
    EVENTS.clear()
    result = jax.device_get(call(*args))
    jax.effects_barrier()
    seen = {}
    for tag, x in EVENTS:
        seen.setdefault(tag, []).append(x)
    is_differentiated_outside = {"grad", "vjp", "jvp", "linearize"} & set(program.outside)
    if is_differentiated_outside and "checkpoint" in program.inside + program.outside:
        # As the manual says, a checkpoint may then repeat its callbacks another number of times.
        return result, {tag: np.concatenate(xs, None).mean() for tag, xs in seen.items()}
    # Callbacks come in any order. apply_chunked may also give them a chunk at a time.
    values = {tag: np.sort(np.concatenate(xs, None)) for tag, xs in seen.items()}
    shapes = {tag: np.array(sorted(x.size for x in xs)) for tag, xs in seen.items()}
    return result, values, {} if program.tool == "apply_chunked" else shapes


def _are_close(program, actual, expected):
    rtol, atol, _ = ROUNDING[program.dtype]
    return jax.tree.structure(actual) == jax.tree.structure(expected) and all(
        (a.shape, a.dtype) == (b.shape, b.dtype) and np.allclose(a, b, rtol, atol, equal_nan=True)
        for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    )


def _check_results(program, run, run_whole):
    f, args = function_of(program), arguments(program)
    reference = jax.jit(transformed(f, program.outside))
    try:
        if program.tool.startswith("jit"):  # JAX then keeps dead code, and may refuse it.
            jax.jit(f, keep_unused=True).lower(*args)
        if program.tool in MESHES:
            with placed(program, *args) as sharded:
                reference.lower(*sharded).compile()
        expected = _observed(program, run_whole, reference, *args)
    except Exception as error:
        return _refusal(error)
    try:
        with placed(program, *args) as sharded:
            actual = _observed(program, TOOLS[program.tool], program, f, sharded, run)
    except Exception as error:
        return Verdict("documented error") if _is_documented(error, program) else _failure(error)
    if _are_close(program, actual, expected):
        return AGREES
    if run_whole is run_compiled and (
        excuse := _excuse(program, reference, args, actual, expected)
    ):
        return Verdict(excuse)
    return Verdict("fails", f"Another number:\n{actual}\nwhere the function gives\n{expected}")


def _is_documented(error, program):
    if program.tool == "streamed with a limit":
        return "No plan fits" in str(error) and "must hold whole on the device" in str(error)
    has_rule = any(name.startswith("custom") for name, *_ in program.steps)
    has_effect = any(name.startswith("effect") for name, *_ in program.steps)
    # A custom_vjp of what a Ref holds, which jax.checkpoint cannot differentiate either.
    if has_rule and has_effect and "rule for 'custom_lin' not implemented" in str(error):
        return len(program.outside) > 1
    # A second derivative, taken outside, through a custom_vjp that is not linear.
    return has_rule and len(program.outside) > 1 and "recompute=False" in str(error)


def _excuse(program, reference, args, actual, expected):
    """Why the function's own result cannot be relied on, if it cannot."""
    # Rounding may decide a comparison of two values that are equal in exact arithmetic.
    rng, noise = np.random.default_rng(0), ROUNDING[program.dtype][2]
    for _ in range(8):
        near = jax.tree.map(lambda x: x * rng.normal(1, noise, x.shape).astype(x.dtype), args)
        if not _are_close(program, _observed(program, reference, *near), expected):
            return "ill-conditioned"
    # In JAX 0.10.2, XLA miscompiles some dynamic slices that are out of range.
    with jax.disable_jit():
        others = [_observed(program, reference, *jax.device_put(args))]
    with placed(program, *args) as sharded:
        others.append(_observed(program, reference, *sharded))
    if any(_are_close(program, actual, other) for other in others):
        return "XLA disagrees with itself"
    return None


def shrink(program, check=check):
    """A failing program from which nothing more can be left out.

    A trial costs a compilation, so there is time for dozens. Hypothesis's shrinker wants thousands.
    """
    for field in "steps", "inside", "outside":
        items = getattr(program, field)
        for i in range(len(items)):
            candidate = program._replace(**{field: items[:i] + items[i + 1 :]})
            if check(candidate).outcome == "fails":
                return shrink(candidate, check)
    return program
