"""Mapping a function over several kinds of object at once."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcau.aliases import AxisSpec, Leaf, PyTree, PyTreeDef
from jaxcau.interpreters.kinds.graph import Arrays, Batch, Group, JointProgram, Symbol
from jaxcau.interpreters.kinds.opening import open_program
from jaxcau.interpreters.kinds.reports import report_kinds
from jaxcau.interpreters.kinds.rows import as_rows, join_rows, take_rows
from jaxcau.interpreters.kinds.runner import run_program
from jaxcau.interpreters.opaque.marking import mark_opaque, without_marks
from jaxcau.jaxprs import fingerprint
from jaxcau.jaxprs.lists import scatter, split_at
from jaxcau.jaxprs.mapping import dims_of
from jaxcau.layers.leaf_uses import advice_on_state, paths_of
from jaxcau.primitives.chunked import Chunking
from jaxcau.pytrees.statics import is_array, spelling, static_key
from jaxcau.transforms.arguments import Arguments, Example, example_type, trace_example
from jaxcau.transforms.chunked import bind_chunked
from jaxcau.transforms.kinds import Stacked


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What one kind returned."""

    structure: PyTreeDef
    positions: np.ndarray
    axes: list[int | None]
    leaves: list[Leaf]
    """The leaves of the result. One that `out_axes` maps has a row for each object."""
    identities: list[Hashable]
    """For each leaf: equal between kinds only if the leaf is provably the same. None if mapped."""

    def children(self) -> list["Outcome"]:
        """For a result that is a list, the outcome for each item."""
        structures = self.structure.children()
        counts = [structure.num_leaves for structure in structures]
        columns = (
            split_at(column, *counts) for column in (self.axes, self.leaves, self.identities)
        )
        return [
            Outcome(structure, self.positions, axes, leaves, identities)
            for structure, axes, leaves, identities in zip(structures, *columns, strict=False)
        ]


def map_over_kinds(
    func: Callable[..., PyTree],
    kinds: Sequence[Stacked],
    arguments: Arguments,
    out_axes: AxisSpec,
    axis_name: Hashable,
    chunk_size: int | None,
    *,
    keeps_statics: bool,
) -> list[Outcome]:
    """Trace `func` once for each kind, run the jaxprs together, and return what each kind gave."""
    groups = [Group(len(stacked.positions), stacked.positions) for stacked in kinds]
    batch, rows = Batch(tuple(groups), axis_name), arguments.rows()
    inputs: Arrays = {}
    shared: dict[Hashable, Symbol] = {}

    def share(x: Array) -> Symbol:
        key = fingerprint.Identity(x) if isinstance(x, jax.Array) else fingerprint.of_array(x)
        value = shared.setdefault(key, Symbol(jax.typeof(x)))
        inputs[value] = x
        return value

    examples, values = [], []
    for stacked, group in zip(kinds, groups, strict=True):

        def on_example(*xs: Array, stacked: Stacked = stacked) -> PyTree:
            data, mapped = split_at(xs, len(stacked.data))
            args, kwargs = arguments.with_mapped(mapped)
            return func(stacked.kind.build(data), *args, **kwargs)

        arrays = [*stacked.data, *(take_rows(x, stacked.positions) for x in rows)]
        mapped = {Symbol(example_type(x), group, mapped=True): x for x in arrays}
        avals = [value.aval for value in mapped]
        example = trace_example(
            on_example, avals, out_axes, axis_name, batch.size, keeps_statics=keeps_statics
        )
        examples.append(example)
        values.append([*map(share, example.captured), *mapped])
        inputs |= mapped

    is_chunked = chunk_size is not None and chunk_size < max(group.size for group in groups)
    jaxprs = [mark_opaque(example.jaxpr) if is_chunked else example.jaxpr for example in examples]
    program = open_program(batch, jaxprs, values)
    report_kinds(program)
    results = (
        _run_in_chunks(program, inputs, chunk_size) if is_chunked else run_program(program, inputs)
    )

    def outcome(example: Example, group: Group, outputs: list[Symbol]) -> Outcome:
        leaves, identities = [], []
        for leaf, value, axis in zip(
            example.result.leaves,
            scatter(example.result.is_data, outputs),
            example.axes,
            strict=True,
        ):
            if value is None:
                leaves.append(leaf)
                identities.append(_identity(leaf))
            else:
                leaves.append(
                    results[value] if axis is None else as_rows(results[value], value, group)
                )
                identities.append(None if value.mapped else value)
        return Outcome(
            example.result.structure, np.asarray(group.positions), example.axes, leaves, identities
        )

    by_group = split_at(program.outputs, *(sum(example.result.is_data) for example in examples))
    return list(map(outcome, examples, groups, by_group))


def _run_in_chunks(program: JointProgram, inputs: Arrays, chunk_size: int | None) -> Arrays:
    """Run the program under `chunked`, which cuts the objects of each kind separately."""
    mapped, outputs = (
        [value for value in inputs if value.mapped],
        list(dict.fromkeys(program.outputs)),
    )
    chunking = Chunking(
        "ObjectStack", max(group.size for group in program.batch.groups), chunk_size
    )

    def run(*rows: Array) -> list[Array]:
        results = run_program(program, inputs | dict(zip(mapped, rows, strict=True)))
        return [results[value] for value in outputs]

    arrays = bind_chunked(
        run,
        [inputs[value] for value in mapped],
        [0] * len(mapped),
        chunking,
        out_axes_of=lambda _: dims_of([value.mapped for value in outputs]),
        edit=without_marks,
    )
    return dict(zip(outputs, arrays, strict=True))


def _identity(leaf: Leaf) -> Hashable:
    try:
        return fingerprint.of_array(leaf) if is_array(leaf) else static_key(leaf)
    except TypeError:
        return fingerprint.Identity(leaf)


def combine(outcomes: Sequence[Outcome]) -> PyTree:
    """Join the kinds' outcomes into one result, with the objects in their original order."""
    first = outcomes[0]
    structure = first.structure
    for other in outcomes[1:]:
        if other.structure != structure or spelling(other.structure) != spelling(structure):
            raise ValueError(
                "ObjectStack needs a consistent Pytree structure from every object, but object "
                f"{first.positions[0]} gives\n  {structure}\nand object {other.positions[0]} "
                f"gives\n  {other.structure}\nUse ObjectStack.map for results that differ."
            )
    numbered = structure.unflatten(range(structure.num_leaves))
    paths = paths_of(numbered)
    leaves = []
    for i, (path, axis) in enumerate(zip(paths, first.axes, strict=True)):
        if axis is None:
            identities = {outcome.identities[i] for outcome in outcomes}
            if None in identities or len(identities) > 1:
                raise ValueError(
                    f"out_axes is None for result{path}, which differs between the objects, or "
                    "which each kind computes in its own way. Pool it, or give it an axis."
                    + advice_on_state(numbered, i)
                )
            leaves.append(first.leaves[i])
        else:
            pieces = _with_one_type(path, [outcome.leaves[i] for outcome in outcomes])
            joined = join_rows(pieces, [outcome.positions for outcome in outcomes])
            leaves.append(jnp.moveaxis(joined, 0, axis) if axis else joined)
    return structure.unflatten(leaves)


def _with_one_type(path: str, pieces: list[Array]) -> list[Array]:
    """Cast the kinds' results to one dtype, or raise if that would lose information."""
    avals = list(map(jax.typeof, pieces))
    types = dict.fromkeys(f"{aval.dtype}{list(aval.shape[1:])}" for aval in avals)
    if len(types) == 1:
        return pieces
    with jax.numpy_dtype_promotion("standard"):  # The check below is stricter.
        dtype = jnp.result_type(*pieces)
    holds_numbers = jnp.issubdtype(dtype, jnp.inexact) and jnp.finfo(dtype).bits >= 32
    is_exact = all((a.weak_type and holds_numbers) or np.can_cast(a.dtype, dtype) for a in avals)
    if len({aval.shape[1:] for aval in avals}) > 1 or not is_exact:
        raise ValueError(
            f"result{path} is {' for some objects and '.join(types)} for others, which one array "
            "cannot hold exactly. Give them one shape and dtype, or use ObjectStack.map."
        )
    return [piece.astype(dtype) for piece in pieces]
