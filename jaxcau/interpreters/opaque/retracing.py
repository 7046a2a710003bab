"""Making code row-wise from traces of it at the sizes of its chunks, for `apply_chunked`.

A function of whole batches has no form for one example. So it is traced again for a chunk, and an
axis whose length follows the number of rows is taken to hold them.
"""

from collections.abc import Callable, Mapping, Sequence

import jax
from jax import Array
from jax.extend import core

from jaxcau.interpreters.opaque import trust
from jaxcau.jaxprs import known
from jaxcau.jaxprs.compat import Jaxpr
from jaxcau.jaxprs.rewriting import rewrite
from jaxcau.jaxprs.tracing import (
    Aval,
    FlatFunction,
    as_function,
    inner_jaxprs,
    run,
    trace,
    types_of,
)
from jaxcau.primitives.chunked import Chunking, RowAxes
from jaxcau.primitives.finding_pools import contents_of_equation
from jaxcau.primitives.rowwise import RowFunction, bind_rowwise

Traces = Mapping[int, tuple[Jaxpr, list[Array]]]
"""For each number of rows, a jaxpr and the values that it takes first."""


def row_axis(first: Aval, second: Aval, first_rows: int, second_rows: int) -> int | None:
    """The one axis in which two types differ, if its lengths are those numbers of rows.

    For shapes (3, 100) and (3, 10), from traces with 100 and 10 rows, it is 1.
    """
    lengths = list(zip(first.shape, second.shape, strict=False))
    differing = [axis for axis, (a, b) in enumerate(lengths) if a != b]
    if first.ndim != second.ndim or len(differing) != 1:
        return None
    (axis,) = differing
    return axis if lengths[axis] == (first_rows, second_rows) else None


def as_rowwise(
    traces: Traces, rows: Sequence[Array], in_axes: RowAxes, out_axes: RowAxes
) -> list[Array]:
    """Apply a function that has these `traces` to each chunk of `rows`."""
    # Each trace has captured some arrays. They all become operands, each of them once.
    shared = list({id(x): x for _, captured in traces.values() for x in captured}.values())
    places = {id(x): place for place, x in enumerate(shared)}
    count = len(shared)

    def at(jaxpr: Jaxpr, positions: list[int]) -> FlatFunction:
        return lambda *xs: run(jaxpr, *(xs[place] for place in positions), *xs[count:])

    functions = {
        n: at(jaxpr, [places[id(x)] for x in captured]) for n, (jaxpr, captured) in traces.items()
    }
    function = _by_size(
        "the function of apply_chunked",
        functions,
        (None,) * count + in_axes,
        out_axes,
        has_jax_code=True,
    )
    operands = [*shared, *rows]
    return bind_rowwise(function, operands, function.sample(types_of(operands))[0])


def _by_size(
    name: str,
    functions: Mapping[int, FlatFunction],
    in_axes: RowAxes,
    out_axes: RowAxes,
    has_jax_code: bool,
) -> RowFunction:
    """A `RowFunction` that calls `functions[n]` when its operands have `n` rows."""
    position, axis = next((i, axis) for i, axis in enumerate(in_axes) if axis is not None)

    def apply(*operands: Array) -> Sequence[Array]:
        return functions[operands[position].shape[axis]](*operands)

    return RowFunction(
        name,
        apply,
        in_axes,
        out_axes,
        sample_rows=next(iter(functions)),
        is_resizable=False,
        has_jax_code=has_jax_code,
    )


def with_opaque_parts_rowwise(
    trace_at: Callable[[int], tuple[Jaxpr, list[Array]]], chunking: Chunking, body: Jaxpr
) -> Jaxpr:
    """`body`, in which each callback and foreign primitive on the rows takes a chunk at a time.

    `trace_at(n)` traces the same function on `n` rows. The opaque equations of those traces are
    paired with the body's by their order, so all must have the same primitives in the same order.
    """
    whole = _opaque_equations(body)
    if not whole:
        return body
    try:
        copies = {size: _opaque_equations(trace_at(size)[0]) for size in chunking.sizes}
    except Exception:  # The function works only on the whole batch, which is still exact.
        return body
    primitives = [eqn.primitive for eqn in whole]
    if any([eqn.primitive for eqn in eqns] != primitives for eqns in copies.values()):
        return body
    in_order = zip(*copies.values(), strict=True)

    def replace(eqn: core.JaxprEqn) -> core.JaxprEqn:
        its_copies = dict(zip(copies, next(in_order), strict=True))
        return _rowwise_equation(eqn, its_copies, chunking.rows)

    return _each_opaque(body, replace)


def _each_opaque(jaxpr: Jaxpr, edit: Callable[[core.JaxprEqn], core.JaxprEqn]) -> Jaxpr:
    """`jaxpr`, with `edit` applied to each callback and foreign primitive, at any depth."""
    return rewrite(
        jaxpr, lambda eqn: [edit(eqn) if _is_leaf(eqn) else eqn], concerns=trust.has_opaque_code
    )


def _opaque_equations(jaxpr: Jaxpr) -> list[core.JaxprEqn]:
    """The equations that `_each_opaque` would edit, in its order."""
    found = []

    def note(eqn: core.JaxprEqn) -> core.JaxprEqn:
        found.append(eqn)
        return eqn

    _each_opaque(jaxpr, note)
    return found


def _is_leaf(eqn: core.JaxprEqn) -> bool:
    """Whether `eqn` is opaque and has no JAX code inside.

    An exported function, or anything that holds a jaxpr, is JAX code and may well pool. A Ref
    is one buffer, which cannot be passed a chunk at a time.
    """
    return (
        trust.is_opaque(eqn)
        and not any(isinstance(atom.aval, jax.ref.AbstractRef) for atom in eqn.invars + eqn.outvars)
        and known.name_of(eqn) not in ("call_exported", "rowwise")
        and not any(inner_jaxprs(eqn))
        and not contents_of_equation(eqn).pools
    )


def _rowwise_equation(
    eqn: core.JaxprEqn, copies: Mapping[int, core.JaxprEqn], rows: int
) -> core.JaxprEqn:
    """`eqn` as a `rowwise_p` equation, given its `copies` for each size of chunk.

    It is left as it is unless some operand and every result have an axis of rows, and the shapes
    of the copy differ in nothing else.
    """
    size, copy = next(iter(copies.items()))
    pairs = list(zip([*eqn.invars, *eqn.outvars], [*copy.invars, *copy.outvars], strict=False))
    axes = [row_axis(a.aval, b.aval, rows, size) for a, b in pairs]
    is_explained = all(
        axis is not None or getattr(a.aval, "shape", ()) == getattr(b.aval, "shape", ())
        for axis, (a, b) in zip(axes, pairs, strict=True)
    )
    in_axes, out_axes = tuple(axes[: len(eqn.invars)]), tuple(axes[len(eqn.invars) :])
    if (
        not is_explained
        or None in out_axes
        or set(in_axes) <= {None}
        or len(eqn.invars) != len(copy.invars)
    ):
        return eqn
    functions = {n: as_function(sized) for n, sized in {**copies, rows: eqn}.items()}
    function = _by_size(eqn.primitive.name, functions, in_axes, out_axes, has_jax_code=False)
    avals = [atom.aval for atom in eqn.invars]
    sample, _ = function.sample(avals)
    (call,) = trace(lambda *xs: bind_rowwise(function, xs, sample), avals, function.name)[0].eqns
    return eqn.replace(primitive=call.primitive, params=call.params)
