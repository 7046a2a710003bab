"""An equation that every group reaches, and that runs once for all of them."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from jaxcau.interpreters.kinds.builder import Builder, Signature, describe_types
from jaxcau.interpreters.kinds.graph import Value, Whole
from jaxcau.interpreters.kinds.operations import Operation
from jaxcau.jaxprs.effects import has_side_effects
from jaxcau.jaxprs.lists import reject, select


class GroupEntry(NamedTuple):
    """One group's equation in a joint node, and the values that stand for its results."""

    op: Operation
    outputs: list[Value]


@dataclasses.dataclass(eq=False, kw_only=True)
class JointNode(Whole):
    """A node that runs the corresponding equations of all the groups as one."""

    entries: list[GroupEntry] = dataclasses.field(default_factory=list)


def add_to_joint_node(
    builder: Builder, op: Operation, name: str, mapped: Sequence[bool], details: Hashable
) -> JointNode:
    """Add `op` to the node of its group's next pooling point, and return that node.

    All the groups get the same values for the outputs that are not `mapped`. `details` must be
    equal for all the groups.
    """
    # Empty outputs may be tags, whose shapes differ between traces. Each group keeps its own.
    per_group = [flag or not aval.size for aval, flag in zip(op.out_avals, mapped, strict=True)]
    shared_avals = reject(op.out_avals, per_group)

    def make() -> JointNode:
        node = JointNode(name=name, inputs=[], apply=lambda *_: {})
        node.produce(list(map(Value, shared_avals)))
        return node

    description = f"{name} with shared results ({describe_types(shared_avals)})"
    node = builder.point(Signature(description, details), make)
    shared = iter(node.outputs)
    outputs = [
        Value(aval, op.group if flag else None, flag) if is_separate else next(shared)
        for aval, flag, is_separate in zip(op.out_avals, mapped, per_group, strict=True)
    ]
    node.entries.append(GroupEntry(op, outputs))
    node.inputs += op.inputs
    node.has_effects |= has_side_effects(op.eqn.effects)
    node.produce([*node.outputs, *select(outputs, per_group)])
    return node
