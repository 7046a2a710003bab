"""Tags: empty arrays whose only content is whether they are mapped, for each vmap axis.

A call decides whether an axis is its batch from which of its arguments are mapped. It cannot look
at its operands for that: differentiation derives calls with other operands (residuals, cotangents),
and those must make the same decision. So each call has tags as extra operands, which the derived
calls take over.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.extend import core
from jax.typing import ArrayLike

from jaxcau.jaxprs.shardings import on_active_mesh

tag_p = core.Primitive("tag")
"""`tag_p.bind(*values, shape=)` is an empty boolean array, mapped when any of the values is."""

tag_p.def_abstract_eval(
    lambda *_, shape: on_active_mesh(jax.core.ShapedArray(shape, np.dtype(bool)))
)

Tag: TypeAlias = Any
"""A tag's array, or in a batching rule the bool that says whether it is mapped."""

NEVER_MAPPED = np.False_

# A constant array is hoisted out of a `cond` as an operand, and a `cond` with a per-example
# predicate broadcasts all its operands. Nothing else can map this one.
BRANCH_WITNESS = np.zeros((0, 0), bool)


class Tags(NamedTuple):
    """The leading operands of a call."""

    inputs: Tag
    """Mapped when an input or a carry is."""
    layer: Tag
    """Mapped when a parameter or a state is."""
    branch: Tag
    """Mapped inside a `cond` whose predicate is mapped."""


NUM_TAGS = len(Tags._fields)


def tag(values: Sequence[ArrayLike], shape: tuple[int, ...] = (0,)) -> Tag:
    """A tag that is mapped on each axis on which any of `values` is."""
    return tag_p.bind(*values, shape=shape) if values else NEVER_MAPPED


_serial_numbers = itertools.cycle(range(1, 1 << 16))


def as_residuals(tags: Tags) -> Tags:
    """Copies of `tags` for the linear call of a JVP, each with a shape that no other tag has.

    `cond` keeps residuals of equal type from different branches in one slot, which is mapped if
    either is. Distinct shapes keep two tags from being merged in that way.
    """
    inputs, layer = (tag([old], (0, next(_serial_numbers))) for old in tags[:2])
    return Tags(inputs, layer, NEVER_MAPPED)
