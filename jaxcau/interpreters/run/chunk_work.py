"""What one pass does to one chunk, as a function from arrays to arrays.

It knows nothing of the loop around it, so the compiled loop in `loops` and the Python loop of
`streamed` both use it.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from jaxcau.interpreters.cuts.chunks import Chunk, Cut, largest_position
from jaxcau.interpreters.cuts.program import Total, Var, run_steps
from jaxcau.interpreters.plan.schedule import PlannedPass
from jaxcau.interpreters.run.devices import on_each_device
from jaxcau.primitives.shards import Shards

Stored: TypeAlias = Any
"""What a pass stores of one variable: an array, or for the state of a carry a list of arrays."""


class ChunkInputs(NamedTuple):
    """What a chunk reads. The first three follow the lists of the same names in `PlannedPass`."""

    shared: list[Array]
    sliced: list[Array]
    """This chunk's slices, reshaped by `Cut.split`."""
    recalled: list[Stored]
    states: list[Sequence[Array]]
    """The state of each of `ChunkWork.folded`, before this chunk."""


class ChunkOutputs(NamedTuple):
    """What a chunk gives. The first two follow the lists of the same names in `PlannedPass`."""

    written: list[Array]
    """This chunk's rows, reshaped by `Cut.split`."""
    stored: list[Stored]
    parts: list[Sequence[Array]]
    """This chunk's parts of each of `ChunkWork.combined`."""
    states: list[Sequence[Array]]
    """The state of each of `ChunkWork.folded`, after this chunk."""


@dataclasses.dataclass(frozen=True, eq=False)
class ChunkWork:
    """The steps of a pass, as a function of one chunk.

    On a mesh, every array but the shared ones has an axis for the devices. It comes just before
    the rows in sliced and written arrays, and first in the others.
    """

    pass_: PlannedPass
    shards: Shards

    def __post_init__(self) -> None:
        if self.pass_.rows > largest_position():  # The start of a late chunk would wrap around.
            raise ValueError(
                f"Cutting {self.pass_.rows:,} rows into chunks needs positions which int32 cannot "
                "hold. Enable jax_enable_x64."
            )

    @property
    def folded(self) -> list[Total]:
        """The totals whose state a step updates itself, such as the carry of a running sum."""
        return [total for total, _ in self.pass_.terms if total.start]

    @property
    def combined(self) -> list[Total]:
        """The totals of which each chunk gives a part, for the caller to combine."""
        return list(dict.fromkeys(total for total, _ in self.pass_.terms if not total.start))

    def __call__(self, size: int, start: int | Array, inputs: ChunkInputs) -> ChunkOutputs:
        """Run on `size` rows of each device, from row number `start` of that device."""
        if not self.shards.names:
            return self._on_one_device(Chunk(start, size), inputs)
        leaves, structure = jax.tree.flatten(inputs)
        dims: list[int | None] = [None] * len(inputs.shared)
        dims += [cut.row_axis for _, cut in self.pass_.sliced]
        dims += [0] * (len(leaves) - len(dims))
        structures = []

        def flat(first: Array, *xs: Array) -> list[Array]:
            chunk = Chunk(first, size, self.shards)
            results = self._on_one_device(chunk, structure.unflatten(xs))
            outputs, out_tree = jax.tree.flatten(results)
            structures.append(out_tree)
            return outputs

        count = self.shards.count
        # The position of each device's first row in the whole batch.
        firsts = start + jnp.arange(count) * (self.pass_.rows // count)
        positions = {i: var.cut.row_axis for i, var in enumerate(self.pass_.written) if var.cut}
        outputs = on_each_device(
            flat, self.shards, [firsts, *leaves], [0, *dims], lambda i: positions.get(i, 0)
        )
        return structures[0].unflatten(outputs)

    def _on_one_device(self, chunk: Chunk, inputs: ChunkInputs) -> ChunkOutputs:
        pass_ = self.pass_
        arrays: dict[Var, Stored] = dict(zip(pass_.recalled, inputs.recalled, strict=True))
        # What comes from whole arrays. One array may be read with several cuts, or with none.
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
                # Only a sum has several terms.
                parts[total] = [parts[total][0] + new[0]] if total in parts else new
        return ChunkOutputs(
            [var.cut.split(read(var, var.cut)) for var in pass_.written if var.cut],
            [read(var, var.cut) for var in pass_.stored],
            list(parts.values()),
            list(states.values()),
        )
