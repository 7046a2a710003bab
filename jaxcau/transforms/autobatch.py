"""`autobatch`: running an already batched, stateful function on one micro-batch after another."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcau.aliases import Leaf, PyTree, PyTreeDef
from jaxcau.jaxprs.lists import split_at
from jaxcau.jaxprs.shardings import MeshAxes, shard_axis
from jaxcau.jaxprs.tracing import is_tracer, run, trace, types_of
from jaxcau.layers.leaf_uses import paths_of
from jaxcau.primitives.shards import Shards, shards_in_types
from jaxcau.pytrees.skeleton import Skeleton
from jaxcau.pytrees.statics import check_integer, is_array, is_data
from jaxcau.transforms.arguments import check_callable

Step = Callable[[PyTree, PyTree], tuple[PyTree, PyTree]]
"""`(micro-batch, state) -> (out, state)`."""


def autobatch(
    fn: Callable[..., tuple[PyTree, PyTree]], max_batch_size: int | None
) -> Callable[..., tuple[PyTree, PyTree]]:
    """Split the batch of `fn(params, X, training, state, rng) -> (out, state)` into micro-batches.

    Each micro-batch gets the state of the one before, and the same `rng`. The result is the
    outputs, joined along their leading axis, and the last state. So statistics are per
    micro-batch: for those of the whole batch, use `chunked`.

    >>> import numpy as np
    >>> def center(params, X, training, state, rng):
    ...     return X - X.mean(), state + 1
    >>> out, calls = autobatch(center, 2)(None, np.array([0.0, 2.0, 10.0, 14.0]), True, 0, None)
    >>> out.tolist(), calls
    ([-1.0, 1.0, -2.0, 2.0], 2)

    Outside `jit` this is a Python loop that calls `fn` once for each micro-batch, so `fn` need not
    be traceable. Under `jit` it is a `scan`, once the state's type no longer changes.

    Args:
        fn: `X` is a pytree of arrays with one leading size, which every output array has too.
        max_batch_size: With None, or a batch that fits, the result is one plain call of `fn`.
    """
    check_callable("autobatch", fn)
    if max_batch_size is not None:
        check_integer(max_batch_size, "max_batch_size must be a positive integer or None")

    @functools.wraps(fn, updated=())
    def in_micro_batches(
        params: PyTree, X: PyTree, training: bool | Array, state: PyTree, rng: PyTree
    ) -> tuple[PyTree, PyTree]:
        if max_batch_size is None or (total := _batch_size(X)) <= max_batch_size:
            return fn(params, X, training, state, rng)

        X, spread = _gathered(X)

        def step(micro_batch: PyTree, state: PyTree) -> tuple[PyTree, PyTree]:
            result = fn(params, spread(micro_batch), training, state, rng)
            out, state = _checked(result, _batch_size(micro_batch))
            # A NumPy function may write each result into the same buffer.
            out = jax.tree.map(lambda y: y.copy() if isinstance(y, np.ndarray) else y, out)
            return _gathered(out)[0], state

        size, start = int(max_batch_size), 0
        outputs: list[PyTree] = []
        is_staged = _is_staging()
        while start < total:
            count = (total - start) // size
            if is_staged and count > 1 and _has_tracers(params, X, training, state, rng, outputs):
                out, state, done = _scan(step, _rows(X, start, count * size), state, count)
            else:
                (out, state), done = step(_rows(X, start, size), state), 1
            if outputs:
                _check_alike(outputs[0], out, start)
            outputs.append(out)
            start += done * size
        return spread(jax.tree.map(_join, *outputs)), state

    return in_micro_batches


def _is_staging() -> bool:
    """Whether operations are being recorded. An eager `grad` has tracers, yet runs them at once."""
    return is_tracer(lax.neg(np.int32(0)))


def _has_tracers(*trees: PyTree) -> bool:
    return any(map(is_tracer, jax.tree.leaves(trees)))


def _gathered(tree: PyTree) -> tuple[PyTree, Callable[[PyTree], PyTree]]:
    """Remove any explicit sharding of the rows, since JAX cannot slice such an axis.

    Returns the new tree, and a function that shards the rows of a tree in the old way.
    """

    def rows_over(names: MeshAxes, x: Leaf) -> Leaf:
        divides = isinstance(x, jax.Array) and len(x) % (shards.count if names else 1) == 0
        return shard_axis(x, 0, names, shards.mesh) if divides else x

    arrays = [x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)]
    shards = shards_in_types(arrays, [0] * len(arrays)) or Shards()
    if not shards.names:
        return tree, lambda other: other
    spread = functools.partial(jax.tree.map, functools.partial(rows_over, shards.names))
    return jax.tree.map(functools.partial(rows_over, None), tree), spread


def _rows(X: PyTree, start: int, count: int) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[start : start + count], X)


def _join(*pieces: Leaf) -> Leaf:
    if len(pieces) == 1 or not is_array(pieces[0]):
        return pieces[0]
    is_numpy = all(isinstance(piece, np.ndarray) for piece in pieces)
    return np.concatenate(pieces) if is_numpy else jnp.concatenate(pieces)


# Under jit


@dataclasses.dataclass(frozen=True)
class _TracedStep:
    call: Callable[[Sequence[Array], PyTree], list[list[Array]]]
    """`(the state's arrays, micro-batch) -> [the next state's arrays, the output's arrays]`."""
    state: Skeleton
    out: Skeleton
    keeps_state_type: bool


def _trace_step(step: Step, micro_batch: PyTree, state: PyTree) -> _TracedStep:
    carry, state_in = Skeleton.of(state)
    rows, structure = jax.tree.flatten(micro_batch)
    skeletons: list[Skeleton] = []

    def flat_step(*operands: Array) -> list[Array]:
        carry_in, rows_in = split_at(operands, len(carry))
        out, state = step(structure.unflatten(rows_in), state_in.fill(carry_in))
        (carry_out, state_out), (outputs, out) = Skeleton.of(state), Skeleton.of(out)
        skeletons.extend([state_out, out])
        return [*carry_out, *outputs]

    jaxpr, captured = trace(flat_step, types_of([*carry, *rows]), "autobatch")
    state_out, out = skeletons
    num_carried = sum(state_out.is_data)

    def call(carry: Sequence[Array], micro_batch: PyTree) -> list[list[Array]]:
        return split_at(run(jaxpr, *captured, *carry, *jax.tree.leaves(micro_batch)), num_carried)

    keeps_type = state_out == state_in and tuple(jaxpr.out_avals[:num_carried]) == types_of(carry)
    return _TracedStep(call, state_out, out, keeps_type)


def _scan(step: Step, X: PyTree, state: PyTree, count: int) -> tuple[PyTree, PyTree, int]:
    """Run all `count` micro-batches of `X`, or only the first if it changes the state's type.

    Returns the output, the state and how many ran. Either way `step` is traced once.
    """
    total = _batch_size(X)
    first = _rows(X, 0, total // count)
    traced, carry = _trace_step(step, first, state), Skeleton.of(state)[0]
    if not traced.keeps_state_type:
        carry, outputs = traced.call(carry, first)
        return traced.out.fill(outputs), traced.state.fill(carry), 1
    stacked = jax.tree.map(lambda x: x.reshape(count, total // count, *x.shape[1:]), X)
    carry, outputs = lax.scan(lambda *xs: tuple(traced.call(*xs)), carry, stacked)
    outputs = [y.reshape(total, *y.shape[2:]) for y in outputs]
    return traced.out.fill(outputs), traced.state.fill(carry), count


# Checks


def _batch_size(X: PyTree) -> int:
    leaves = jax.tree.leaves(X)
    if not leaves:
        raise ValueError(f"autobatch needs at least one array in X, but X is {X!r}.")
    for position, leaf in enumerate(leaves):
        if not getattr(leaf, "shape", ()):
            raise ValueError(
                f"autobatch splits every leaf of X along its leading axis, but "
                f"X{paths_of(X)[position]} is {leaf!r}, which has none. Pass what the batch "
                "shares in params, and make a list of examples an array."
            )
        if leaf.shape[0] != leaves[0].shape[0]:
            paths = paths_of(X)
            raise ValueError(
                f"The arrays in X must have the same leading size, but X{paths[0]} has "
                f"{leaves[0].shape[0]} and X{paths[position]} has {leaf.shape[0]}."
            )
    return leaves[0].shape[0]


def _checked(result: PyTree, size: int) -> tuple[PyTree, PyTree]:
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(
            f"The function of autobatch must return (out, state), but returned "
            f"{jax.tree.structure(result)}. Return `out, state` even if the state is None."
        )
    out, state = result
    for position, leaf in enumerate(jax.tree.leaves(out)):
        if is_data(leaf) and np.shape(leaf)[:1] != (size,):
            raise ValueError(
                f"autobatch joins outputs along their leading axis, but out"
                f"{paths_of(out)[position]} has shape {np.shape(leaf)} for a micro-batch of "
                f"{size}. Return one row for each example, and keep totals in the state."
            )
    return out, state


def _check_alike(first: PyTree, out: PyTree, start: int) -> None:
    def outline(tree: PyTree) -> tuple[PyTreeDef, list[object]]:
        leaves, structure = jax.tree.flatten(tree)
        return structure, [leaf.shape[1:] if is_array(leaf) else leaf for leaf in leaves]

    if (expected := outline(first)) != (found := outline(out)):
        raise ValueError(
            "autobatch needs outputs of the same structure and row shapes from every micro-batch, "
            f"but the first gave {expected[0]} with rows {expected[1]}, and the one from example "
            f"{start} on gave {found[0]} with rows {found[1]}."
        )
