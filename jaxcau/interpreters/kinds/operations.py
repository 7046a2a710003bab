"""An equation of one group's jaxpr, with the context that decides how vmap treats it."""

import dataclasses
from collections.abc import Hashable

from jax.extend import core

from jaxcau.interpreters.kinds.graph import Group, Symbol
from jaxcau.jaxprs.mapping import Axis, mapped_outputs
from jaxcau.jaxprs.rewriting import rename_axis
from jaxcau.jaxprs.tracing import Aval, FlatFunction, bind_equation
from jaxcau.primitives.axes import Label
from jaxcau.primitives.finding_pools import contents_of_equation


@dataclasses.dataclass(frozen=True, eq=False)
class Operation:
    """An equation, its operands in the program, and the label of the axis that maps it.

    `owner` identifies the shared layer that it is in, so that the statistics of two layers are
    never pooled together.
    """

    eqn: core.JaxprEqn
    inputs: list[Symbol]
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
        """Return an axis that stands for a part of the batch. Pooling over it raises."""
        return Axis(self.label, 2)

    def on_whole_batch(self) -> tuple[FlatFunction, Hashable]:
        """The equation as a function to vmap over the whole batch, and that vmap's name."""
        eqn, name = self.eqn, self.label.user_name
        if self.label.role is not None and contents_of_equation(eqn).reads_labels:
            name = dataclasses.replace(self.label, whole_size=None)
            (eqn,) = rename_axis(eqn, self.label.user_name, name, self.label.whole_size)
        return lambda *operands: bind_equation(eqn, operands), name

    def mapped_outputs(self, *, on_part: bool) -> list[bool]:
        """Find which outputs vmap would map, by tracing the equation's batching rule.

        Dataflow alone would take a shared `scan` carry for a mapped one. With `on_part`, the axis
        is a part of the batch, so an equation that pools raises `PartialBatchError`.
        """
        avals = [value.aval for value in self.inputs]
        if on_part:
            return mapped_outputs(
                lambda *xs: bind_equation(self.eqn, xs), self.axis(), avals, self.mapped
            )
        function, name = self.on_whole_batch()
        return mapped_outputs(function, Axis(name, self.label.whole_size), avals, self.mapped)
