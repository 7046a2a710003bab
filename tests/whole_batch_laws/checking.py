"""Running a program whole and in chunks, in float64, and comparing the two."""

import traceback
import warnings

import jax
import numpy as np

import jaxcau

from .programs import arguments, function_of, transformed

DOCUMENTED_ERRORS = "No plan fits", "recompute=False"


def two_devices():
    return jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))


def sharded(program, x):
    return jax.device_put(x, jax.P(*[None] * program.axis, "data"))


def in_chunks(program, f, w, x):
    in_axes, size = (None, program.axis), {"chunk_size": program.chunk_size}
    options = {"recompute": program.recompute}
    if program.tool == "streamed":
        return jaxcau.streamed(f, in_axes, **size, **options)(w, x)
    if program.tool == "mesh":
        with jax.set_mesh(two_devices()):
            x = sharded(program, x)
            cut = jaxcau.chunked(f, in_axes, axis_0_is_sharded=True, **size, **options)
            return jax.jit(transformed(cut, program.outside))(w, x)
    if program.tool == "apply_chunked":
        cut = jaxcau.apply_chunked(f, in_axes, **size)
    elif program.tool == "limit":
        cut = jaxcau.chunked(f, in_axes, memory_limit=20_000 * program.chunk_size, **size)
    else:
        cut = jaxcau.chunked(f, in_axes, **size, **options)
    return jax.jit(transformed(cut, program.outside))(w, x)


def other_references(program, reference, w, x):
    """In JAX 0.10.2, XLA miscompiles some dynamic slices that are out of range."""
    with jax.disable_jit():
        eager = reference(jax.numpy.asarray(w), jax.numpy.asarray(x))
    if program.tool != "mesh":
        return [eager]
    with jax.set_mesh(two_devices()):
        return [eager, reference(w, sharded(program, x))]


def are_close(actual, expected):
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    return all(
        (a.shape, a.dtype) == (b.shape, b.dtype) and np.allclose(a, b, 1e-6, 1e-7, equal_nan=True)
        for a, b in pairs
    )


def check(program):
    """An outcome, and details if it "fails"."""
    with jax.enable_x64(), warnings.catch_warnings(action="error"):
        warnings.simplefilter("ignore", jaxcau.WholeBatchWarning)
        f, (w, x) = function_of(program), arguments(program)
        reference = jax.jit(transformed(f, program.outside))
        try:
            expected = reference(w, x)
        except (TypeError, NotImplementedError):  # Such as forward mode through a custom_vjp.
            return "JAX refuses", ""
        try:
            actual = in_chunks(program, f, w, x)
        except Exception as error:
            if isinstance(error, ValueError) and any(map(str(error).count, DOCUMENTED_ERRORS)):
                return "documented error", ""
            return "fails", "".join(traceback.format_exception(error, limit=-6, chain=False))
        if are_close(actual, expected):
            return "agrees", ""
        # Rounding may decide a comparison of two values that are equal in exact arithmetic.
        noise = 1 + 1e-13 * np.random.default_rng(0).normal(size=(8, *x.shape))
        if not all(are_close(reference(w, x * own), expected) for own in noise):
            return "ill-conditioned", ""
        if any(are_close(actual, other) for other in other_references(program, reference, w, x)):
            return "XLA disagrees with itself", ""
        return "fails", f"Another number:\n{actual}\nwhere the function gives\n{expected}"


def shrink(program):
    """A failing program from which nothing more can be left out."""
    steps = program.steps
    smaller = [program._replace(steps=steps[:i] + steps[i + 1 :]) for i in range(len(steps))]
    smaller += [program._replace(inside=()), program._replace(outside=())]
    for candidate in smaller:
        if candidate != program and check(candidate)[0] == "fails":
            return shrink(candidate)
    return program
