"""Tags: empty arrays that carry one bit for each vmap axis, whether they are mapped on it.

A call cannot decide its batch from its operands, because the calls that differentiation derives
from it have other operands (residuals, cotangents) and must decide the same. They share its tags.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from jaxcau.jaxprs.shardings import on_active_mesh

tag_p = core.Primitive("tag")
"""`tag_p.bind(*values, shape=)` is an empty boolean array, mapped when any of the values is."""

tag_p.def_abstract_eval(
    lambda *_, shape: on_active_mesh(jax.core.ShapedArray(shape, np.dtype(bool)))
)

NEVER_MAPPED = np.False_

# A constant array is hoisted out of a `cond` as an operand, and a `cond` with a per-example
# predicate broadcasts all its operands. Nothing else can map this one.
BRANCH_WITNESS = np.zeros((0, 0), bool)


class Tags(NamedTuple):
    """The leading operands of a call."""

    inputs: Any
    """Mapped when an input or a carry is."""
    layer: Any
    """Mapped when a parameter or a state is."""
    branch: Any
    """Mapped inside a `cond` whose predicate is mapped."""


NUM_TAGS = len(Tags._fields)


def tag(values: Sequence[Any], shape: tuple[int, ...] = (0,)) -> Any:
    return tag_p.bind(*values, shape=shape) if values else NEVER_MAPPED


_serial_numbers = itertools.cycle(range(1, 1 << 16))


def as_residuals(tags: Tags) -> Tags:
    """Copies of `tags` for a linear call.

    `cond` keeps residuals of equal type from different branches in one slot, which is mapped if
    either is. A shape of its own keeps each tag's bit from mixing with another's.
    """
    inputs, layer = (tag([old], (0, next(_serial_numbers))) for old in tags[:2])
    return Tags(inputs, layer, NEVER_MAPPED)
