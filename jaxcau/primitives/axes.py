"""Decides which vmap is the batch.

When a vmap reaches a call, the call decides the `Role` of that axis. It then maps its body with a
`Label`, which records the role, as the `axis_name`. The batching rules of everything in the body
read that label, so nested calls and pooling follow the decision of the outermost call.
"""

import contextlib
import dataclasses
import enum
from collections.abc import Hashable
from typing import Any

import jax

from jaxcau.jaxprs.mapping import Axis


class Role(enum.Enum):
    """What a vmap axis is to a call: pooling combines the entries of a `BATCH` axis only."""

    BATCH = enum.auto()
    INDEPENDENT = enum.auto()

    def __repr__(self) -> str:
        return f"jaxcau.{self.name}"

    __str__ = __repr__


BATCH = Role.BATCH
"""As an `axis_name`, makes the axis a batch axis of every call under it."""

INDEPENDENT = Role.INDEPENDENT
"""As an `axis_name`, makes the axis mean what a Python loop means."""


@dataclasses.dataclass(frozen=True)
class Label:
    """The `axis_name` of a vmap that jaxcau makes on behalf of one of the user's axes."""

    role: Role | None
    """None until a call has decided."""
    user_name: Hashable
    """The `axis_name` of the user's vmap."""
    whole_size: int | None = None
    """The full length of the axis, if this vmap holds only a chunk or one kind of object."""


def label_of(axis_name: Hashable) -> Label:
    """The label of any vmap axis. A name of the user's has no role yet, unless it is a `Role`."""
    if isinstance(axis_name, Label):
        return axis_name
    return Label(axis_name if isinstance(axis_name, Role) else None, axis_name)


def decide(label: Label, *, inputs_mapped: bool, layer_mapped: bool) -> Label:
    """Give an axis its role, unless it has one: it is the batch if it maps the inputs alone.

    An axis that maps the layer's parameters or state is an ensemble, so it is independent. JAX
    offers the axes to a call from the innermost out.
    """
    if label.role is not None:
        return label
    role = BATCH if inputs_mapped and not layer_mapped else INDEPENDENT
    return dataclasses.replace(label, role=role)


class PartialBatchError(ValueError):
    """Pooling met a vmap that holds only a part of its batch."""

    def __str__(self) -> str:
        return (
            "Pooling would see one chunk, or one kind of object, instead of the whole batch. "
            "This happens when it appears only in a custom derivative rule. Pool outside the "
            "rule, or use jax.vmap."
        )


def is_batch_axis(axis: Axis) -> bool:
    """Whether a pooling primitive should pool over the axis that its batching rule was given.

    Raises if the axis is one chunk or group of the batch, over which pooling would be wrong.
    """
    label = label_of(axis.name)
    if label.role is BATCH and label.whole_size is not None:
        raise PartialBatchError
    return label.role is BATCH


def pools_over(axis: Axis, spans: tuple[Hashable, ...]) -> bool:
    """Like `is_batch_axis`, but false for an axis that is named in `spans`.

    A collective after the pooling reduces over those axes, and they must not be counted twice.
    """
    return label_of(axis.name).user_name not in spans and is_batch_axis(axis)


# A user context is part of every JAX cache key, so code traced outside `strict` is checked again.
strictness = jax.make_user_context(False)


def strict() -> contextlib.AbstractContextManager[Any]:
    """A context in which pooling over an axis that is not named `BATCH` raises."""
    return strictness(True)
