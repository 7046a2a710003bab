"""What one pass does to one chunk, as a function of arrays."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcau.interpreters.cuts.chunks import Chunk, Cut
from jaxcau.interpreters.cuts.program import Total, Var, run_steps
from jaxcau.interpreters.plan.schedule import PlannedPass
from jaxcau.interpreters.run.devices import on_each_device
from jaxcau.primitives.shards import Shards


class ChunkInputs(NamedTuple):
    """Each list follows the one of the same name in `PlannedPass`."""

    shared: list[Array]
    sliced: list[Array]
    """In the form of `Cut.split`."""
    recalled: list[Any]
    states: list[Sequence[Array]]
    """Of the totals that a step folds into."""


class ChunkOutputs(NamedTuple):
    written: list[Array]
    """In the form of `Cut.split`."""
    stored: list[Any]
    parts: list[Sequence[Array]]
    """For each of the other totals."""
    states: list[Sequence[Array]]


@dataclasses.dataclass(frozen=True, eq=False)
class ChunkWork:
    """On a mesh, all but the shared arrays have a device axis: first, or before the rows."""

    pass_: PlannedPass
    shards: Shards

    @property
    def folded(self) -> list[Total]:
        return [total for total, _ in self.pass_.terms if total.start]

    @property
    def combined(self) -> list[Total]:
        return list(dict.fromkeys(total for total, _ in self.pass_.terms if not total.start))

    def __call__(self, size: int, start: Any, inputs: ChunkInputs) -> ChunkOutputs:
        """`start` is the first row's position on its own device."""
        if not self.shards.names:
            return self._on_one_device(Chunk(start, size), inputs)
        leaves, structure = jax.tree.flatten(inputs)
        dims: list[int | None] = [None] * len(inputs.shared)
        dims += [cut.row_axis for _, cut in self.pass_.sliced]
        dims += [0] * (len(leaves) - len(dims))
        structures = []

        def flat(first: Array, *xs: Array) -> list[Array]:
            chunk = Chunk(first, size, self.shards)
            outputs, out_tree = jax.tree.flatten(
                self._on_one_device(chunk, structure.unflatten(xs))
            )
            structures.append(out_tree)
            return outputs

        count = self.shards.count
        firsts = start + jnp.arange(count) * (self.pass_.rows // count)
        positions = {i: var.cut.row_axis for i, var in enumerate(self.pass_.written) if var.cut}
        outputs = on_each_device(
            flat, self.shards, [firsts, *leaves], [0, *dims], lambda i: positions.get(i, 0)
        )
        return structures[0].unflatten(outputs)

    def _on_one_device(self, chunk: Chunk, inputs: ChunkInputs) -> ChunkOutputs:
        pass_ = self.pass_
        arrays: dict[Var, Any] = dict(zip(pass_.recalled, inputs.recalled, strict=True))
        outside: dict[tuple[Var, Cut | None], Array] = {
            (var, cut): cut.merge(x)
            for (var, cut), x in zip(pass_.sliced, inputs.sliced, strict=True)
        }
        outside |= {(var, None): x for var, x in zip(pass_.shared, inputs.shared, strict=True)}
        states = dict(zip(self.folded, inputs.states, strict=True))

        def read(var: Var, cut: Cut | None) -> Array:
            if (var, cut) in outside:
                return outside[var, cut]
            return arrays.get(var, var.value.constant)

        run_steps(pass_.steps, chunk, arrays, read, states)
        parts: dict[Total, Sequence[Array]] = {}
        for total, term in pass_.terms:
            if not total.start:
                new = [arrays[var] for var in term]
                parts[total] = [parts[total][0] + new[0]] if total in parts else new
        return ChunkOutputs(
            [var.cut.split(read(var, var.cut)) for var in pass_.written if var.cut],
            [read(var, var.cut) for var in pass_.stored],
            list(parts.values()),
            list(states.values()),
        )
