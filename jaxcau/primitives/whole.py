"""`whole_p`: a function that needs every example at once.

    outputs = whole_p.bind(*operands, operator=, out_avals=, out_effects=)

Its shapes are unknown until the batch is, so it holds Python code and not a jaxpr: an `Operator`,
which each transformation wraps in another and which runs only when nothing is left to apply.
"""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any

from jax import Array
from jax.extend import core

from jaxcau.jaxprs.compat import Effects
from jaxcau.jaxprs.mapping import Axis
from jaxcau.jaxprs.shardings import on_active_mesh
from jaxcau.jaxprs.tracing import Aval

whole_p = core.Primitive("whole_batch")
whole_p.multiple_results = True


@whole_p.def_effectful_abstract_eval
def _whole_type(
    *_: Aval, out_avals: tuple[Aval, ...], out_effects: Effects, **__: Any
) -> tuple[list[Aval], Effects]:
    return list(map(on_active_mesh, out_avals)), out_effects


@dataclasses.dataclass(frozen=True)
class BatchAxis:
    """One of the nested vmaps that make up the batch, and which operands are mapped on it.

    Under `vmap(vmap(f), axis_name=BATCH)` there are two, and the batch is their product.
    """

    axis: Axis
    mapped: tuple[bool, ...]


class Operator(abc.ABC):
    """A function of flat operands that can still take on batch axes."""

    name: str

    @abc.abstractmethod
    def run(self, operands: Sequence[Array], batch_axes: Sequence[BatchAxis]) -> list[Array]:
        """Apply it over `batch_axes`, outermost first.

        Each operand and output has a leading axis for each of those that it is mapped on.
        """

    @abc.abstractmethod
    def mapped_outputs(self, mapped: Sequence[bool]) -> list[bool]:
        """Which outputs are mapped on a batch axis, given which operands are."""

    def __call__(self, *operands: Array) -> list[Array]:
        # JAX's caches hold what is callable weakly, so they do not keep the user's closure alive.
        return self.run(operands, [])

    def __repr__(self) -> str:
        return self.name


def broadcast_batch_axes(
    x: Array, batch_axes: Sequence[BatchAxis], has: Sequence[bool], needs: Sequence[bool]
) -> Array:
    """Broadcast `x`, which `has` some of the batch axes, to all those that it `needs`."""
    position = 0
    for batch_axis, present, needed in zip(batch_axes, has, needs, strict=True):
        if needed and not present:
            x = batch_axis.axis.broadcast(x, position)
        position += needed
    return x


def batch_axes_of(index: int, batch_axes: Sequence[BatchAxis]) -> list[bool]:
    """For each batch axis, whether operand `index` is mapped on it."""
    return [batch_axis.mapped[index] for batch_axis in batch_axes]
