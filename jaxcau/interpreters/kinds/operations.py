"""An equation where it stands in a group's code, and how vmap treats it there."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

from jax.extend import core

from jaxcau.interpreters.kinds.graph import Group, Value
from jaxcau.jaxprs.mapping import Axis, mapped_outputs
from jaxcau.jaxprs.rewriting import rename_axis
from jaxcau.jaxprs.tracing import Aval, FlatFunction, bind_equation
from jaxcau.primitives.axes import Label
from jaxcau.primitives.finding_pools import contents_of_equation


@dataclasses.dataclass(frozen=True, eq=False)
class Operation:
    eqn: core.JaxprEqn
    inputs: list[Value]
    label: Label
    group: Group
    owner: Hashable

    @property
    def mapped(self) -> tuple[bool, ...]:
        return tuple(value.mapped for value in self.inputs)

    @property
    def out_avals(self) -> list[Aval]:
        return [var.aval for var in self.eqn.outvars]

    def axis(self) -> Axis:
        """An axis for a part of the batch, on which pooling raises."""
        return Axis(self.label, 2)

    def on_whole_batch(self) -> tuple[FlatFunction, Hashable]:
        """The equation as a function to vmap over the whole batch, and that vmap's name."""
        eqn, name = self.eqn, self.label.user_name
        if self.label.role is not None and contents_of_equation(eqn).reads_labels:
            name = dataclasses.replace(self.label, whole_size=None)
            (eqn,) = rename_axis(eqn, self.label.user_name, name, self.label.whole_size)
        return lambda *operands: bind_equation(eqn, operands), name

    def mapped_outputs(self, *, on_part: bool) -> list[bool]:
        """Ask JAX's batching. Dataflow alone would take a shared `scan` carry for a mapped one."""
        avals: Sequence[Any] = [value.aval for value in self.inputs]
        if on_part:
            return mapped_outputs(
                lambda *xs: bind_equation(self.eqn, xs), self.axis(), avals, self.mapped
            )
        function, name = self.on_whole_batch()
        return mapped_outputs(function, Axis(name, self.label.whole_size), avals, self.mapped)
