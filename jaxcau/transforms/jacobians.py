"""Jacobians and Hessians, a few rows or columns at a time.

The function is linearised once. Its linear map is then applied to each unit vector, under a `vmap`
in one chunked call. The rows of that call are the numbers of the directions, so a chunk makes its
own unit vectors and the identity matrix never exists.
"""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcau.aliases import PyTree
from jaxcau.interpreters.opaque.marking import mark_opaque, without_marks
from jaxcau.jaxprs.shardings import weakened, zeros_of
from jaxcau.jaxprs.tracing import Aval, run, trace, types_of
from jaxcau.primitives.axes import INDEPENDENT
from jaxcau.primitives.chunked import Chunking
from jaxcau.transforms.arguments import Arguments, check_callable, example_type
from jaxcau.transforms.chunked import bind_chunked, for_rows, trace_batch
from jaxcau.transforms.options import check_options

Function = Callable[..., PyTree]
Argnums = int | Sequence[int]


def jacfwd_chunked(
    fun: Function,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    *,
    chunk_size: int | None = None,
    memory_limit: int | float | str | None = None,
) -> Function:
    """`jax.jacfwd(fun, argnums, has_aux, holomorphic)`, a few columns at a time.

    >>> import jax.numpy as jnp, jaxcau
    >>> jaxcau.jacfwd_chunked(lambda x: x[:2] * x[2], chunk_size=2)(jnp.arange(1.0, 4)).tolist()
    [[3.0, 0.0, 1.0], [0.0, 3.0, 2.0]]

    Args:
        chunk_size: Elements of the input at a time. With neither this nor a limit, all at once.
        memory_limit: As for `chunked`. It covers `fun` too, which is then traced as by `jax.jit`.
    """
    options = check_options("jacfwd_chunked", chunk_size, memory_limit)
    return _jacobian(_FORWARD, fun, argnums, has_aux, options, holomorphic=holomorphic)


def jacrev_chunked(
    fun: Function,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    chunk_size: int | None = None,
    memory_limit: int | float | str | None = None,
) -> Function:
    """`jax.jacrev(fun, argnums, has_aux, holomorphic, allow_int)`, a few rows at a time.

    Args:
        chunk_size: Elements of the output at a time. With neither this nor a limit, all at once.
        memory_limit: As for `jacfwd_chunked`.
    """
    options = check_options("jacrev_chunked", chunk_size, memory_limit)
    return _jacobian(
        _REVERSE, fun, argnums, has_aux, options, holomorphic=holomorphic, allow_int=allow_int
    )


def hessian_chunked(
    fun: Function,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    *,
    chunk_size: int | None = None,
    memory_limit: int | float | str | None = None,
) -> Function:
    """`jax.hessian(fun, argnums, has_aux, holomorphic)`, a few columns at a time.

    Args:
        chunk_size: Elements of the input at a time, for one element of the output. With neither
            this nor a limit, all at once.
        memory_limit: As for `jacfwd_chunked`.
    """
    options = check_options("hessian_chunked", chunk_size, memory_limit)
    check_callable(options.name, fun)
    outputs_at_a_time = None if chunk_size is None and memory_limit is None else 1
    gradient = jacrev_chunked(fun, argnums, has_aux, holomorphic, chunk_size=outputs_at_a_time)
    return _jacobian(_FORWARD, gradient, argnums, has_aux, options, holomorphic=holomorphic)


class _Mode(NamedTuple):
    """What differs between forward and reverse mode."""

    in_jax: Function
    linearize: Function
    """`(f, *inputs, has_aux=True) -> (outputs, a linear map, aux)`."""
    is_reverse: bool


_FORWARD = _Mode(jax.jacfwd, jax.linearize, is_reverse=False)
_REVERSE = _Mode(jax.jacrev, jax.vjp, is_reverse=True)


def _jacobian(
    mode: _Mode, fun: Function, argnums: Argnums, has_aux: bool, options: Chunking, **flags: bool
) -> Function:
    check_callable(options.name, fun)
    positions, is_single = _positions(argnums)

    @functools.wraps(fun, updated=())
    def jacobian(*args: PyTree, **kwargs: PyTree) -> PyTree:
        _check_inputs(mode, positions, args, flags)
        chosen = tuple(args[position] for position in positions)
        inputs, in_structure = jax.tree.flatten(chosen)
        out_structures = []

        def f(leaves: Sequence[Array]) -> tuple[list[Array], PyTree]:
            new_args = list(args)
            for position, value in zip(positions, in_structure.unflatten(leaves), strict=True):
                new_args[position] = value
            result = fun(*new_args, **kwargs)
            output, aux = _as_pair(options.name, result) if has_aux else (result, None)
            out_structures.append(jax.tree.structure(output))
            return jax.tree.leaves(output), aux

        out_types, linearized = _linearize(mode, f, inputs, options)
        _check_outputs(mode, out_types, flags["holomorphic"])
        blocks, aux = _blocks(mode, linearized, types_of(inputs), out_types, options)
        rows = [in_structure.unflatten(row) for row in blocks]
        result = out_structures[0].unflatten([row[0] if is_single else row for row in rows])
        return (result, aux) if has_aux else result

    return jacobian


def _linearize(
    mode: _Mode, f: Function, inputs: list[Array], options: Chunking
) -> tuple[Sequence[Aval], Callable[[], tuple[Function, PyTree]]]:
    """The types of `f`'s outputs, and a function that gives its linear map and its `aux`."""
    if options.memory_limit is None:
        outputs, linear, aux = mode.linearize(f, inputs, has_aux=True)
        return types_of(outputs), lambda: (linear, aux)

    # The limit must cover `f` and its residuals, so `f` waits to be run inside the chunked call.
    def on_leaves(*leaves: Array) -> tuple[list[Array], PyTree]:
        outputs, aux = f(leaves)
        types.extend(types_of(outputs))
        return outputs, aux

    def replay(leaves: Sequence[Array]) -> tuple[list[Array], PyTree]:
        return traced.rebuild(run(traced.body, *traced.captured, *leaves))

    types: list[Aval] = []
    traced = trace_batch(on_leaves, types_of(inputs), options)
    return types, lambda: mode.linearize(replay, inputs, has_aux=True)[1:]


def _blocks(
    mode: _Mode,
    linearized: Callable[[], tuple[Function, PyTree]],
    in_types: Sequence[Aval],
    out_types: Sequence[Aval],
    options: Chunking,
) -> tuple[list[list[Array]], PyTree]:
    """The derivative of each output leaf by each input leaf, and `aux`."""
    # The linear map takes leaves like the `seeds` to leaves like the `images`.
    seeds, images = (out_types, in_types) if mode.is_reverse else (in_types, out_types)
    *starts, count = itertools.accumulate((seed.size for seed in seeds), initial=0)
    places = list(zip(seeds, starts, strict=True))
    axis = 0 if mode.is_reverse else -1

    def on_directions(numbers: Array) -> tuple[list[list[Array]], PyTree]:
        linear, aux = linearized()

        def on_one(number: Array) -> list[Array]:
            results = linear([_unit(seed, number - start) for seed, start in places])
            pairs = zip(results[0] if mode.is_reverse else results, images, strict=True)
            # As in JAX, a block has the dtype of its leaf, even if that is an integer.
            return [zeros_of(aval) if y.dtype == jax.dtypes.float0 else y for y, aval in pairs]

        # Directions are independent, so code that has no rule for cutting it can be cut too.
        jaxpr, captured = trace(on_one, [example_type(numbers)], options.name)
        mapped = functools.partial(run, mark_opaque(jaxpr), *captured)
        stacks = jax.vmap(mapped, out_axes=axis, axis_name=INDEPENDENT)(numbers)
        return [
            [
                _directions_of_leaf(stack, axis % stack.ndim, numbers - start, seed.size)
                for seed, start in places
            ]
            for stack in stacks
        ], aux

    numbers = jnp.arange(count)
    chunking = for_rows(options, Arguments.of((numbers,), {}, 0), False)
    flat_blocks, aux = bind_chunked(on_directions, [numbers], [0], chunking, edit=without_marks)

    def block(image: int, seed: int) -> Array:
        # Inside the call, this reshape would round a chunk up to whole rows of the leaf.
        first, second = seeds[seed].shape, images[image].shape
        shaped = flat_blocks[image][seed].reshape(
            first + second if mode.is_reverse else second + first
        )
        return weakened(shaped) if images[image].weak_type else shaped

    return [
        [block(j, i) if mode.is_reverse else block(i, j) for j in range(len(in_types))]
        for i in range(len(out_types))
    ], aux


def _unit(aval: Aval, position: Array) -> Array:
    """Return an array of type `aval` with a one at the flat index `position`, and else zeros."""
    is_hit = lax.iota(position.dtype, aval.size).reshape(aval.shape) == position
    # The zeros bring the sharding and the varying axes.
    return zeros_of(aval) + is_hit.astype(aval.dtype)


def _directions_of_leaf(stack: Array, axis: int, positions: Array, size: int) -> Array:
    """Select from `stack` the directions of one leaf, whose `positions` are in `range(size)`."""
    if size == len(positions):
        return stack
    # Each chunk scatters its directions into the result. A slice would need the whole stack first.
    shape = *stack.shape[:axis], size, *stack.shape[axis + 1 :]
    target = zeros_of(jax.typeof(stack).update(shape=shape)).at[*[slice(None)] * axis, positions]
    return target.set(stack, mode="drop", unique_indices=True, wrap_negative_indices=False)


def _positions(argnums: Any) -> tuple[tuple[int, ...], bool]:
    """Return `argnums` as a tuple, and whether it was a single integer."""
    try:
        return (operator.index(argnums),), True
    except TypeError:
        return tuple(map(operator.index, argnums)), False


def _as_pair(name: str, result: PyTree) -> tuple[PyTree, PyTree]:
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(
            f"{name} has has_aux=True, so its function must return (output, aux), but it returned "
            f"{jax.tree.structure(result)}. Return a pair, or leave out has_aux."
        )
    return result[0], result[1]


# To reject the same arguments and dtypes as JAX, these trace `jax.jacfwd` or `jax.jacrev` of a
# dummy function. Nothing is computed.


class _Accepted(Exception):
    """Raised by the dummy function: JAX has called it, so the inputs passed its checks."""


def _check_inputs(
    mode: _Mode, positions: Sequence[int], args: Sequence[PyTree], flags: dict[str, bool]
) -> None:
    def stop(*_: PyTree) -> None:
        raise _Accepted

    with contextlib.suppress(_Accepted):
        jax.eval_shape(lambda: mode.in_jax(stop, positions, **flags)(*args))


def _check_outputs(mode: _Mode, avals: Sequence[Aval], holomorphic: bool) -> None:
    def stand_in(_: Array) -> list[Array]:
        return [jnp.zeros((), dtype) for dtype in dict.fromkeys(aval.dtype for aval in avals)]

    if mode.is_reverse or holomorphic:  # Otherwise any dtype will do.
        check = mode.in_jax(stand_in, holomorphic=holomorphic)
        jax.eval_shape(check, 0j if holomorphic else 0.0)
