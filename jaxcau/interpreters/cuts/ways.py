"""The ways to cut an equation, and the table of rules that list them.

A rule knows nothing of the batch. It lists each axis along which its primitive can be computed a
piece at a time. A matrix product `a @ b` has three ways:

    Way([0, None], [0])         the rows of `a` give the rows of the result
    Way([None, 1], [1])         the columns of `b` give its columns
    Way([1, 0], [SUMMED])       each piece of the contracted axis gives a part of a sum
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcau.interpreters.cuts.graph import Node
from jaxcau.primitives.reducing import Reduction
from jaxcau.primitives.reductions import SUM


class Along(NamedTuple):
    """A factor of an axis of length `outer * factor * inner`. A plain integer is all of it."""

    axis: int
    outer: int = 1
    inner: int = 1


@dataclasses.dataclass(frozen=True)
class Combined:
    """A result of which each piece gives a part. Results with an equal `Combined` go together."""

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
        if reduction == SUM:
            return SUMMED
        return Combined(lambda parts: [x.squeeze(0) for x in reduction.reduce(parts, (0,))], True)


SUMMED = Combined.each(jnp.sum, can_drift=True)


class Carry(NamedTuple):
    """State that each chunk hands to the next. The chunks then run in order."""

    start: Callable[..., Sequence[Array]]
    """The state before the first chunk, from the operands. It gets None for those that are cut."""
    reverse: bool = False
    is_result: bool = False
    """Whether the last state is the equation's leading results, which `Way.results` leaves out."""


@dataclasses.dataclass(frozen=True)
class Way:
    """One axis along which an equation can be computed a piece at a time."""

    operands: Sequence[int | Along | None]
    """For each operand, the axis that is sliced, or None if it is read whole."""
    results: Sequence[int | Along | Combined | Reduction | str]
    """For each result of `apply`, the axis that it is a slice of, or how its parts combine: by
    "sum", "prod", "max", "min", "and", "or" or "xor", or together with the others of one
    `Reduction`."""
    apply: Callable[..., Any] | None = None
    """`apply(piece, *operands)` gives the results for one `Piece`. By default the primitive is
    bound with the same parameters. With a carry: `apply(piece, state, *operands)` gives
    `(state, results)`."""
    finish: Callable[..., Sequence[Array]] | None = None
    """`finish(totals, *operands)` turns combined parts into the equation's results. It gets None
    for the operands that are cut."""
    carry: Carry | None = None
    identity: Any = None
    """If given, `apply` gets the total so far as its first operand, and updates it in place. This
    is the number that the total starts from."""
    picks_rows: bool = False
    """It only moves a few rows, which is cheaper on the whole array if that exists anyway."""
    needs_one_device: bool = False
    """On a mesh a chunk runs under a vmap over the devices, which this way does not support."""
    needs_plain_rows: bool = False
    """Its axis must be exactly the rows that the user named, and not groups or parts of them."""


Rule = Callable[[Node], Iterable[Way]]

RULES: dict[str, Rule] = {}
"""By the primitive's name, since JAX does not export every primitive."""


def rule_for(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def same_axis(node: Node, axes: Iterable[int], apply: Any = None) -> Iterable[Way]:
    """A way for each of `axes`, which is the same axis in every operand that is not a scalar."""
    for axis in axes:
        operands = [axis if value.ndim else None for value in node.inputs]
        yield Way(operands, [axis] * len(node.outputs), apply and functools.partial(apply, axis))


def other_axes(ndim: int, excluded: Iterable[int]) -> list[int]:
    left_out = {axis % ndim for axis in excluded}
    return [axis for axis in range(ndim) if axis not in left_out]


def replaced(items: Sequence[Any], position: int, item: Any) -> tuple[Any, ...]:
    return *items[:position], item, *items[position + 1 :]
