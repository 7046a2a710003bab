"""An equation that every group reaches, and that runs once for all of them."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from jaxcau.interpreters.kinds.builder import Builder, Signature, describe_types
from jaxcau.interpreters.kinds.graph import Value, Whole
from jaxcau.interpreters.kinds.sites import Site
from jaxcau.jaxprs.effects import has_side_effects
from jaxcau.jaxprs.lists import reject, select


class Member(NamedTuple):
    """One group's equation."""

    site: Site
    outputs: list[Value]


@dataclasses.dataclass(eq=False, kw_only=True)
class Meeting(Whole):
    members: list[Member] = dataclasses.field(default_factory=list)


def meet(
    builder: Builder, site: Site, name: str, mapped: Sequence[bool], details: Hashable
) -> Meeting:
    """Join the next pooling point. The groups get the same values for its shared outputs."""
    # Empty outputs may be tags, whose shapes differ between traces. Each group keeps its own.
    is_own = [flag or not aval.size for aval, flag in zip(site.out_avals, mapped, strict=True)]
    shared_avals = reject(site.out_avals, is_own)

    def make() -> Meeting:
        node = Meeting(name=name, inputs=[], apply=lambda *_: {})
        node.produce(list(map(Value, shared_avals)))
        return node

    description = f"{name} with shared results ({describe_types(shared_avals)})"
    node = builder.point(Signature(description, details), make)
    shared = iter(node.outputs)
    outputs = [
        Value(aval, site.group if flag else None, flag) if own else next(shared)
        for aval, flag, own in zip(site.out_avals, mapped, is_own, strict=True)
    ]
    node.members.append(Member(site, outputs))
    node.inputs += site.inputs
    node.has_effects |= has_side_effects(site.eqn.effects)
    node.produce([*node.outputs, *select(outputs, is_own)])
    return node
