"""An equation that every group reaches, and that runs once for all of them."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from jaxcau.interpreters.kinds.builder import JointBuilder, Signature, describe_types
from jaxcau.interpreters.kinds.graph import Symbol, Whole
from jaxcau.interpreters.kinds.operations import Operation
from jaxcau.jaxprs.effects import has_side_effects
from jaxcau.jaxprs.lists import reject, select


class GroupEntry(NamedTuple):
    """One group's equation in a joint task, and the values that stand for its results."""

    op: Operation
    outputs: list[Symbol]


@dataclasses.dataclass(eq=False, kw_only=True)
class JointTask(Whole):
    """A task that runs the corresponding equations of all the groups as one."""

    entries: list[GroupEntry] = dataclasses.field(default_factory=list)


def add_to_joint_task(
    builder: JointBuilder, op: Operation, name: str, mapped: Sequence[bool], details: Hashable
) -> JointTask:
    """Add `op` to the task of its group's next pooling point, and return that task.

    All the groups get the same values for the outputs that are not `mapped`. `details` must be
    equal for all the groups.
    """
    # Empty outputs may be tags, whose shapes differ between traces. Each group keeps its own.
    per_group = [flag or not aval.size for aval, flag in zip(op.out_avals, mapped, strict=True)]
    shared_avals = reject(op.out_avals, per_group)

    def make() -> JointTask:
        task = JointTask(name=name, inputs=[], apply=lambda *_: {})
        task.produce(list(map(Symbol, shared_avals)))
        return task

    description = f"{name} with shared results ({describe_types(shared_avals)})"
    task = builder.point(Signature(description, details), make)
    shared = iter(task.outputs)
    outputs = [
        Symbol(aval, op.group if flag else None, flag) if is_separate else next(shared)
        for aval, flag, is_separate in zip(op.out_avals, mapped, per_group, strict=True)
    ]
    task.entries.append(GroupEntry(op, outputs))
    task.inputs += op.inputs
    task.has_effects |= has_side_effects(op.eqn.effects)
    task.produce([*task.outputs, *select(outputs, per_group)])
    return task
