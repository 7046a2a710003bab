"""The ways to cut an equation, and the table of rules that list them.

A rule knows nothing of the batch. It lists each axis along which its primitive can be computed a
piece at a time. A matrix product `a @ b` has three ways:

    Way([0, None], [0])         the rows of `a` give the rows of the result
    Way([None, 1], [1])         the columns of `b` give its columns
    Way([1, 0], [SUMMED])       each piece of the contracted axis gives a part of a sum

A way is a promise about every division of its axis into pieces. The three above say that

    a @ b == concatenate([a[p] @ b for p in pieces], 0)
    a @ b == concatenate([a @ b[:, p] for p in pieces], 1)
    a @ b == sum(a[:, p] @ b[p] for p in pieces)

A piece may need rows of an operand other than its own. `Way([Near(0, 0, 1)], [0], ...)` says that

    diff(x) == concatenate([diff(x[start : end + 1]) for start, end in pieces])
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxcau.interpreters.graph.nodes import Node
from jaxcau.primitives.reducing import Reduction
from jaxcau.primitives.reductions import SUM

T = TypeVar("T")


class Along(NamedTuple):
    """Names a factor of an axis, for a `Way` that cannot slice that axis just anywhere.

    The axis is seen as if it were reshaped to `(outer, -1, inner)`, and only the middle is sliced.
    A plain integer `axis` in a way means `Along(axis)`.

        Way([Along(0, inner=2)], [0])   # Adding neighbours, (2N,) -> (N,): pairs stay together.
        Way([0], [Along(0, outer=3)])   # jnp.tile(x, 3), (N,) -> (3N,): a piece is in each copy.
    """

    axis: int
    outer: int = 1
    inner: int = 1


class Near(NamedTuple):
    """Names an axis of an operand, of which a piece needs other rows than its own.

    The rows from `start` to `end` of the `Way`'s axis get the operand's rows

        from  stride * start + low  up to  stride * end + high

    and the operand may have any length. The way's `apply` must give exactly the piece's own rows.

        Near(0, -1, 1)              # A window of three rows around each.
        Near(0, 5, 5)               # x[5:]
        Near(0, stride=2)           # x[::2]
        Near(0, N, N, stride=-1)    # x[::-1]. With this stride, `start` and `end` change places.

    Attributes:
        stride: A positive integer, -1, or a `Fraction`, as for upsampling. Pieces then start on
            multiples of its denominator, and `stride * end` is rounded up.
        fill: The number in the rows beyond the operand's ends. With None they may hold anything.
    """

    axis: int
    low: int = 0
    high: int = 0
    stride: int | Fraction = 1
    fill: ArrayLike | None = 0


@dataclasses.dataclass(frozen=True)
class Combined:
    """Says how the parts that the pieces give for a result combine into its total.

    Results of one way that have an equal `Combined` are reduced together, as are the best value and
    its position in an `argmax`.
    """

    reduce: Callable[[Sequence[Array]], Sequence[Array]]
    """Combines the parts along their leading axis, in any order, and drops that axis."""
    can_drift: bool = False
    """Whether rounding errors pile up over very many chunks."""

    @staticmethod
    @functools.cache
    def each(reducer: Callable[..., Array], can_drift: bool = False) -> "Combined":
        """Combine each part by itself, with a function such as `lax.reduce_max`."""
        return Combined(lambda parts: [reducer(x, (0,)).astype(x.dtype) for x in parts], can_drift)

    @staticmethod
    @functools.lru_cache(maxsize=256)
    def by(reduction: Reduction) -> "Combined":
        """Combine the parts with the reduction of a pooling function."""
        if reduction == SUM:
            return SUMMED
        return Combined(lambda parts: [x.squeeze(0) for x in reduction.reduce(parts, (0,))], True)


SUMMED = Combined.each(jnp.sum, can_drift=True)


class Carry(NamedTuple):
    """Declares that each piece of a `Way` hands a state to the next, as the steps of a scan do.

    The pieces then run in order. The way's `apply(piece, state, *operands)` returns
    `(new_state, results)`, where both states are lists of arrays. For a cumulative sum of a vector:

        def apply(piece, state, x):
            sums = state[0] + jnp.cumsum(x)
            return [sums[-1]], [sums]

        Way([0], [0], apply, carry=Carry(lambda x: [jnp.zeros(())]))

    A way with a carry is not used when the rows are spread over a mesh.

    Attributes:
        start: `start(*operands)` returns the state before the first piece. It gets None in place
            of the operands that are sliced.
        reverse: Whether the pieces run from the last to the first.
        is_result: Whether the final state is the equation's leading results, as a scan's is.
            `Way.results` then lists only the others.
    """

    start: Callable[..., Sequence[Array]]
    reverse: bool = False
    is_result: bool = False


Carried = tuple[Sequence[Array], Sequence[Array]]
"""What `apply` returns if the way has a carry: the new state, and the results."""

Entry = int | Along | Near | Combined | Reduction | str | None
"""What a way says about one operand or result."""


@dataclasses.dataclass(frozen=True)
class Way:
    """One axis along which an equation can be computed a piece at a time.

    A rule given to `register_cuts` returns these. For `x.sum(1)` of a matrix:

        Way([0], [0])       # Some rows of `x` give the same entries of the result.
        Way([1], ["sum"])   # Some columns give a part of it, and the parts are added up.

    All the axes that one way names must have the same length, but for those that are `Near`. Most
    ways need only the first two arguments.

    Attributes:
        operands: For each operand, the axis that is sliced, or None if each piece reads all of it.
            It is a `Near` if a piece needs neighbouring rows too.
        results: For each result of `apply`, the axis that it is a slice of, or how its parts
            combine: "sum", "prod", "max", "min", "and", "or", "xor", or a `Reduction`. Results with
            the same `Reduction` are reduced together.
        apply: `apply(piece, *operands)` gets a `Piece` and the sliced operands, and returns a list
            of results. The default binds the primitive with unchanged parameters, which is wrong
            if they hold the length of the axis, or if the result depends on where the piece lies.
        finish: `finish(totals, *operands)` turns the combined results of `apply` into the list of
            the equation's results, as a mean divides a sum. It gets None in place of the operands
            that are sliced. With `finish`, every result of `apply` must be combined.
        carry: A `Carry`, if each piece needs a state from the one before. `apply` then has the form
            `apply(piece, state, *operands) -> (new_state, results)`.
        identity: Give this to accumulate in place, as a scatter-add does. `apply` then gets the
            total so far in place of its first operand, and returns it updated. The total starts as
            an array filled with this number, and `finish` combines it with the real first operand.
        picks_rows: Whether the equation only picks a few rows, as `x[0]` does. It is then left
            uncut if its operand is an argument that is on the device anyway.
        needs_one_device: Whether to ignore this way on a mesh, where `apply` would run under a
            `vmap` over the devices.
        needs_plain_rows: Whether to use this way only if its axis is exactly the rows that the
            caller named, and not, say, the N * T rows of a reshaped batch.
    """

    operands: Sequence[int | Along | Near | None]
    results: Sequence[int | Along | Combined | Reduction | str]
    apply: Callable[..., Any] | None = None
    finish: Callable[..., Sequence[Array]] | None = None
    carry: Carry | None = None
    identity: ArrayLike | None = None
    picks_rows: bool = False
    needs_one_device: bool = False
    needs_plain_rows: bool = False

    @functools.cached_property
    def nears(self) -> list[Near | None]:
        """For each operand, its entry if that is `Near`. It is empty if none is."""
        nears = [entry if isinstance(entry, Near) else None for entry in self.operands]
        return nears if any(nears) else []


Rule = Callable[[Node], Iterable[Way]]

RULES: dict[str, Rule] = {}
"""The built-in rules. The keys are names, since JAX does not export every primitive."""


def rule_for(*names: str) -> Callable[[Rule], Rule]:
    """A decorator that registers a rule for the primitives with these names."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def same_axis(
    node: Node, axes: Iterable[int], apply: Callable[..., Sequence[Array]] | None = None
) -> Iterable[Way]:
    """For each of `axes`, a way that slices it in every result and every non-scalar operand.

    If `apply` is given, it is called as `apply(axis, piece, *operands)`.
    """
    for axis in axes:
        operands = [axis if value.ndim else None for value in node.inputs]
        yield Way(operands, [axis] * len(node.outputs), apply and functools.partial(apply, axis))


def other_axes(ndim: int, excluded: Iterable[int]) -> list[int]:
    left_out = {axis % ndim for axis in excluded}
    return [axis for axis in range(ndim) if axis not in left_out]


def replaced(items: Sequence[T], position: int, item: T) -> tuple[T, ...]:
    return *items[:position], item, *items[position + 1 :]
