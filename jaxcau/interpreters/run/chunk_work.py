"""What one pass does to one chunk, as a function from arrays to arrays.

It knows nothing of the loop around it, so the compiled loop in `loops` and the Python loop of
`streamed` both use it.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from jaxcau.interpreters.cuts.evaluating import Read, run_steps
from jaxcau.interpreters.cuts.program import Step, Total, Var
from jaxcau.interpreters.graph.flattening import graph_of_function
from jaxcau.interpreters.graph.nodes import Graph
from jaxcau.interpreters.plan.preparing import sources_of
from jaxcau.interpreters.plan.schedule import PlannedPass
from jaxcau.interpreters.plan.windows import Windows
from jaxcau.interpreters.run.copies import EqualCopies, first_seams
from jaxcau.interpreters.run.devices import fit_for_each_device, on_each_device
from jaxcau.interpreters.run.windowed import run_on_windows
from jaxcau.interpreters.ways.chunks import OWN, Chunk, Cut, Window, largest_position
from jaxcau.jaxprs.shardings import in_memory, with_length
from jaxcau.jaxprs.tracing import Aval, types_of
from jaxcau.primitives.shards import Shards

Stored: TypeAlias = Any
"""What a pass stores of one variable: an array, or for the state of a carry a list of arrays."""


class Slice(NamedTuple):
    """Rows that a chunk reads from a whole array."""

    var: Var
    cut: Cut
    window: Window = OWN

    @property
    def is_plain(self) -> bool:
        return self.window == OWN and not self.cut.extra

    @property
    def form(self) -> Cut:
        """The cut whose `split` gives the shape in which they are handed over."""
        return self.cut if self.is_plain else self.cut.in_entries

    def type_for(self, size: int) -> Aval:
        count = Chunk(0, size, window=self.window).count(self.cut)
        return with_length(self.var.value.aval, self.cut.axis, self.cut.outer * count)


class ChunkInputs(NamedTuple):
    """What a chunk reads. The first and third follow the lists of those names in `PlannedPass`."""

    shared: list[Array]
    sliced: list[Array]
    """One for each of `ChunkWork.slices`."""
    recalled: list[Stored]
    states: list[Sequence[Array]]
    """The state of each of `ChunkWork.folded` before this chunk, and then the seams."""


class ChunkOutputs(NamedTuple):
    """What a chunk gives. The first two follow the lists of the same names in `PlannedPass`."""

    written: list[Array]
    """This chunk's rows, reshaped by `Cut.split`."""
    stored: list[Stored]
    parts: list[Sequence[Array]]
    """This chunk's parts of each of `ChunkWork.combined`."""
    states: list[Sequence[Array]]
    """The state of each of `ChunkWork.folded` after this chunk, and then the seams."""


@dataclasses.dataclass(frozen=True, eq=False)
class ChunkWork:
    """The steps of a pass, as a function of one chunk.

    On a mesh, every array but the shared ones has an axis for the devices. It comes just before
    the rows in sliced and written arrays, and first in the others.
    """

    pass_: PlannedPass
    shards: Shards
    cut_again: Callable[..., ChunkOutputs] | None = None
    """If a chunk is too large: `cut_again(function, *arguments)` runs it in smaller ones."""
    is_last: bool = False
    """Whether this is for the last chunk of the rows, which takes each array up to its end."""

    def __post_init__(self) -> None:
        if (
            self.pass_.rows.length > largest_position()
        ):  # The start of a late chunk would wrap around.
            raise ValueError(
                f"Cutting {self.pass_.rows.length:,} rows into chunks needs positions which "
                "int32 cannot hold. Enable jax_enable_x64."
            )

    @property
    def _windows(self) -> Windows:
        return self.pass_.last_windows if self.is_last else self.pass_.windows

    @functools.cached_property
    def slices(self) -> list[Slice]:
        if self.pass_.is_plain:
            return [Slice(*pair) for pair in self.pass_.sliced]
        pairs = self.pass_.sliced
        return [Slice(*pair, window) for pair in pairs for window in self._windows.of_source(*pair)]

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
            return self._on_one_device(size, start, inputs)
        leaves, structure = jax.tree.flatten(inputs)
        dims: list[int | None] = [None] * len(inputs.shared)
        dims += [own.cut.row_axis for own in self.slices]
        dims += [0] * (len(leaves) - len(dims))
        structures = []

        def flat(first: Array, *xs: Array) -> list[Array]:
            results = self._on_one_device(size, first, structure.unflatten(xs))
            outputs, out_tree = jax.tree.flatten(results)
            structures.append(out_tree)
            return outputs

        count = self.shards.count
        # The position of each device's first row in the whole batch.
        firsts = start + jnp.arange(count) * self.pass_.rows.local_length
        positions = {i: var.cut.row_axis for i, var in enumerate(self.pass_.written) if var.cut}
        outputs = on_each_device(
            flat, self.shards, [firsts, *leaves], [0, *dims], lambda i: positions.get(i, 0)
        )
        return structures[0].unflatten(outputs)

    def _on_one_device(self, size: int, start: int | Array, inputs: ChunkInputs) -> ChunkOutputs:
        steps = functools.partial(self._run_steps, size)
        if not self.cut_again:
            return steps(start, inputs)
        in_chunks = functools.partial(self.cut_again, steps)
        if self.shards.names:
            return fit_for_each_device(self.shards, in_chunks, start, inputs)
        return in_chunks(start, inputs)

    def _run_steps(self, size: int, start: int | Array, inputs: ChunkInputs) -> ChunkOutputs:
        pass_, chunk = self.pass_, Chunk(start, size, self.shards)
        # What is offloaded to the host is so only within a chunk. The loop's buffers are not.
        arrays: dict[Var, Stored] = {
            var: in_memory(x, var.value.aval.memory_space) if var.cut else x
            for var, x in zip(pass_.recalled, inputs.recalled, strict=True)
        }
        # What comes from whole arrays. One array may be read with several cuts, or with none.
        sliced = {own: own.form.merge(x) for own, x in zip(self.slices, inputs.sliced, strict=True)}
        outside: dict[tuple[Var, Cut | None], Array] = {own[:2]: x for own, x in sliced.items()}
        outside |= {(var, None): x for var, x in zip(pass_.shared, inputs.shared, strict=True)}
        chunk.states.update(zip(self.folded, inputs.states[:-1], strict=True))
        equal = EqualCopies(pass_, chunk, inputs.states[-1])

        def read_plain(var: Var, cut: Cut | None) -> Array:
            if (var, cut) in outside:
                return outside[var, cut]
            if var in pass_.prepared:
                return _prepared(var, pass_.prepared[var], outside)
            return arrays.get(var, var.value.constant)

        read: Read = read_plain
        if pass_.is_plain:
            run_steps(pass_.steps, chunk, arrays, read)
        else:
            sources = {(var, var.cut): {OWN: x} for var, x in arrays.items() if var.cut}
            for (var, cut, window), x in sliced.items():
                sources.setdefault((var, cut), {})[window] = x
            read = run_on_windows(pass_.steps, self._windows, chunk, sources, read, arrays, equal)
        parts: dict[Total, Sequence[Array]] = {}
        for total, term in pass_.terms:
            if not total.start:
                new = [arrays[var] for var in term]
                # Only a sum has several terms.
                parts[total] = [parts[total][0] + new[0]] if total in parts else new
        return ChunkOutputs(
            [var.cut.split(in_memory(read(var, var.cut))) for var in pass_.written if var.cut],
            [jax.tree.map(in_memory, read(var, var.cut)) for var in pass_.stored],
            list(parts.values()),
            [*chunk.states.values(), equal.for_the_next()],
        )


def _prepared(
    var: Var, steps: list[Step], outside: Mapping[tuple[Var, Cut | None], Array]
) -> Array:
    """It is made anew for each reader, where that needs it. XLA merges the copies."""
    made = {source: outside[source, None] for source in sources_of(steps)}
    run_steps(steps, None, made, lambda own, _: made[own])
    return made[var]


def graph_of_chunk(pass_: PlannedPass, size: int) -> Graph:
    """What a pass does to one chunk of `size` rows on one device, before any array exists."""
    work = ChunkWork(pass_, Shards())
    folding = {step.folds_into: step for step in pass_.steps}

    def rows_of(var: Var, cut: Cut) -> Aval:
        return with_length(var.value.aval, cut.axis, cut.outer * size * cut.inner)

    def state_before(sweep: Step | None) -> list[Aval]:
        assert sweep and sweep.folds_into and sweep.folds_into.start
        reads = zip(sweep.inputs, sweep.reads, strict=True)
        operands = [None if cut else var.value.aval for var, cut in reads]
        return list(types_of(jax.eval_shape(sweep.folds_into.start, *operands)))

    seams = types_of(jax.eval_shape(lambda: first_seams(pass_)))
    inputs = ChunkInputs(
        [var.value.aval for var in pass_.shared],
        [jax.typeof(jax.eval_shape(own.form.split, own.type_for(size))) for own in work.slices],
        [rows_of(x, x.cut) if x.cut else state_before(x.producer) for x in pass_.recalled],
        [*(state_before(folding[total]) for total in work.folded), list(seams)],
    )
    types = jax.core.ShapedArray((), jnp.result_type(int)), inputs
    return graph_of_function(functools.partial(work, size), types)[0]
