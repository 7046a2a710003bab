"""A function of one example as a flat graph, in which the pooling points are tasks.

The batch is one or more *groups*: examples of one kind, which run the same code. A value is either
shared by the whole batch, or belongs to a group.
"""

import dataclasses
from collections.abc import Callable, Hashable

import numpy as np
from jax import Array

from jaxcau.jaxprs.tracing import Aval, FlatFunction
from jaxcau.primitives.axes import Label
from jaxcau.primitives.reducing import Axes, Reduction


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    """The examples of one kind. They share a jaxpr, and run under one vmap."""

    size: int
    positions: np.ndarray | None = None
    """Where its examples stand in the batch. None if it is the whole batch."""


@dataclasses.dataclass(frozen=True)
class Batch:
    groups: tuple[Group, ...]
    axis_name: Hashable

    @property
    def size(self) -> int:
        return sum(group.size for group in self.groups)


@dataclasses.dataclass(eq=False, slots=True)
class Symbol:
    """A variable of the program. With no `group`, all the groups share it."""

    aval: Aval
    """For one example."""
    group: Group | None = None
    mapped: bool = False
    """Whether vmap would map it. A group's value is not if, say, it is a shared `scan` carry."""
    producer: "Task | None" = None


Arrays = dict[Symbol, Array]
"""For each value its array, with a row for each example of its group if it is mapped."""


@dataclasses.dataclass(eq=False, kw_only=True)
class Task:
    name: str
    inputs: list[Symbol]
    outputs: list[Symbol] = dataclasses.field(default_factory=list)
    has_effects: bool = False

    def produce(self, outputs: list[Symbol]) -> list[Symbol]:
        self.outputs = outputs
        for value in outputs:
            value.producer = self
        return outputs


@dataclasses.dataclass(eq=False, kw_only=True)
class GroupStep(Task):
    """Code that each example runs by itself, or that runs once if it has no group."""

    group: Group | None
    apply: FlatFunction
    label: Label | None = None
    """The name that its vmap must have, if anything in it reads that."""


@dataclasses.dataclass(frozen=True, eq=False)
class Contribution:
    """What one group puts into a `Pool`."""

    group: Group
    parts: list[Symbol]
    axes: Axes


@dataclasses.dataclass(eq=False, kw_only=True)
class Pool(Task):
    """A reduction over all the examples, to which each group contributes."""

    reduction: Reduction
    contributions: list[Contribution]
    spans: tuple[Hashable, ...] | None
    """As for `pool_p`. None for a collective, which no further batch axis may join."""


@dataclasses.dataclass(eq=False, kw_only=True)
class Whole(Task):
    """Code that takes and returns arrays for the whole batch, with a leading axis where mapped."""

    apply: Callable[[Arrays, "RunProgram"], Arrays]
    programs: list["JointProgram"] = dataclasses.field(default_factory=list)
    """The bodies, if it is control flow."""


@dataclasses.dataclass(eq=False)
class JointProgram:
    """The code of all the groups, as one list of tasks."""

    batch: Batch
    inputs: list[Symbol]
    tasks: list[Task]
    """Each after those that it depends on."""
    outputs: list[Symbol]


RunProgram = Callable[[JointProgram, Arrays], Arrays]
