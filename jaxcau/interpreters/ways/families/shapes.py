"""Primitives that rearrange elements, or make an array from its shape alone."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable

from jax import Array, lax

from jaxcau.interpreters.graph.nodes import Node
from jaxcau.interpreters.ways.chunks import Piece
from jaxcau.interpreters.ways.families.slices import between, shifted
from jaxcau.interpreters.ways.way import Along, Way, other_axes, replaced, rule_for, same_axis

# Each piece of a concatenation may compute as many rows of every operand as it has itself.
_MOST_JOINED = 8


def _with_shape(key: str, along: Along) -> Callable[..., list[Array]]:
    """An `apply` for a primitive whose parameter `key` is the shape of its result."""

    def apply(piece: Piece, *operands: Array) -> list[Array]:
        length = along.outer * piece.size * along.inner
        return piece.bind(*operands, **{key: replaced(piece.node.params[key], along.axis, length)})

    return apply


@rule_for("broadcast_in_dim")
def broadcast(node: Node) -> Iterable[Way]:
    source = node.inputs[0].shape
    sources = {out: axis for axis, out in enumerate(node.params["broadcast_dimensions"])}
    for axis, length in enumerate(node.outputs[0].shape):
        is_kept = axis in sources and source[sources[axis]] == length
        yield Way([sources[axis] if is_kept else None], [axis], _with_shape("shape", Along(axis)))


@rule_for("iota", "empty")
def from_shape(node: Node) -> Iterable[Way]:
    def positions(axis: int, piece: Piece) -> list[Array]:
        shape = replaced(node.params["shape"], axis, piece.size)
        return [lax.broadcast_in_dim(piece.positions.astype(node.params["dtype"]), shape, (axis,))]

    for axis in range(node.outputs[0].ndim):
        if axis == node.params.get("dimension"):
            yield Way([], [axis], functools.partial(positions, axis))
        else:
            yield Way([], [axis], _with_shape("shape", Along(axis)))


@rule_for("transpose")
def transpose(node: Node) -> Iterable[Way]:
    return (Way([source], [axis]) for axis, source in enumerate(node.params["permutation"]))


@rule_for("squeeze")
def squeeze(node: Node) -> Iterable[Way]:
    kept = other_axes(node.inputs[0].ndim, node.params["dimensions"])
    return (Way([source], [axis]) for axis, source in enumerate(kept))


@rule_for("reshape")
def reshape(node: Node) -> Iterable[Way]:
    """A way for each factor that an old axis and a new one have in common.

    Let `before` be the product of the lengths before an axis, and `through` that with its own. Two
    axes share the factor between the lcm of their `before` and the gcd of their `through`.
    For example, (N, T) -> (N * T,) has two ways:

        Way([0], [Along(0, inner=T)])
        Way([1], [Along(0, outer=N)])
    """
    order = node.params["dimensions"] or range(node.inputs[0].ndim)
    old = _spans([node.inputs[0].shape[axis] for axis in order])
    for source, (before, through) in zip(order, old, strict=True):
        for axis, (new_before, new_through) in enumerate(_spans(node.outputs[0].shape)):
            low, high = math.lcm(before, new_before), math.gcd(through, new_through)
            if 0 < low < high and high % low == 0:
                result = Along(axis, low // new_before, new_through // high)
                operand = Along(source, low // before, through // high)
                yield Way([operand], [result], _with_shape("new_sizes", result))


def _spans(shape: Iterable[int]) -> list[tuple[int, int]]:
    """`(before, through)` for each axis of `shape`."""
    return list(itertools.pairwise(itertools.accumulate(shape, operator.mul, initial=1)))


@rule_for("stack")
def stack(node: Node) -> Iterable[Way]:
    for source, axis in enumerate(other_axes(node.outputs[0].ndim, [node.params["axis"]])):
        yield Way([source] * len(node.inputs), [axis])


@rule_for("unstack")
def unstack(node: Node) -> Iterable[Way]:
    for axis, source in enumerate(other_axes(node.inputs[0].ndim, [node.params["axis"]])):
        yield Way([source], [axis] * len(node.outputs))


@rule_for("tile")
def tile(node: Node) -> Iterable[Way]:
    return (Way([axis], [Along(axis, count)]) for axis, count in enumerate(node.params["reps"]))


@rule_for("concatenate")
def concatenate(node: Node) -> Iterable[Way]:
    """Joining two batches of N rows gives an axis that holds the rows twice.

    Along any other division, each piece gets the rows that each operand would have there.
    """
    axis = node.params["dimension"]
    yield from same_axis(node, other_axes(node.outputs[0].ndim, [axis]))
    counts = _multiples([value.shape[axis] for value in node.inputs])
    operands = [Along(axis, count) if count else None for count in counts]
    yield Way(operands, [Along(axis, sum(counts))])

    lengths = [value.shape[axis] for value in node.inputs]
    starts = [0, *itertools.accumulate(lengths)][:-1]

    def moved(piece: Piece, *xs: Array) -> list[Array]:
        joined = xs[0]
        for x, start, length in zip(xs[1:], starts[1:], lengths[1:], strict=True):
            joined = between(piece, axis, start, length, x, joined)
        return [joined]

    if all(lengths) and len(lengths) <= _MOST_JOINED:
        yield Way([shifted(axis, -start) for start in starts], [axis], moved)


@rule_for("split")
def split(node: Node) -> Iterable[Way]:
    axis = node.params["axis"]
    yield from same_axis(node, other_axes(node.inputs[0].ndim, [axis]))
    counts = _multiples(node.params["sizes"])

    def apply(piece: Piece, x: Array) -> list[Array]:
        return piece.bind(x, sizes=tuple(count * piece.size for count in counts))

    if all(counts):
        yield Way([Along(axis, sum(counts))], [Along(axis, count) for count in counts], apply)


def _multiples(lengths: list[int]) -> list[int]:
    """Each length, as a multiple of the greatest that divides them all."""
    return [int(length) // max(math.gcd(*lengths), 1) for length in lengths]


@rule_for("all_gather", "all_gather_invariant")
def all_gather(node: Node) -> Iterable[Way]:
    """Over devices. Each has the same chunk of its own rows."""
    new, is_tiled = node.params["all_gather_dimension"], node.params["tiled"]
    for axis in range(node.inputs[0].ndim):
        if is_tiled:
            yield Way([axis], [Along(axis, node.params["axis_size"] if axis == new else 1)])
        else:
            yield Way([axis], [axis + (axis >= new)])
