"""Finding where a function of a whole batch lets one row see another.

The function is traced at a number of rows that is a multiple of a *marker*: a prime that divides no
other length in it. An axis then holds rows exactly if the marker divides its length, whatever
reshapes and transposes came before.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval as pe

from jaxcau.interpreters.loop import ROWS, chunk_loop_p
from jaxcau.jaxprs import compat, fingerprint
from jaxcau.jaxprs.tracing import all_equations, inner_jaxprs, type_of_atom
from jaxcau.primitives.index import index_p
from jaxcau.primitives.operators import Pooled
from jaxcau.primitives.tags import tag_p
from jaxcau.primitives.whole import whole_p

Trace = tuple[Any, list[Any]]
"""A jaxpr, and the arrays that it captured."""

_POSITIONAL_SOURCES = ("random_bits", "random_split", "slice", "dynamic_slice", "pad")
_MATRIX_OPERATIONS = (
    *("geqrf", "geqp3", "householder_product", "lu", "qr", "svd"),
    "tridiagonal_solve",
)
"""Those that take matrices which are not square."""


@dataclasses.dataclass(frozen=True)
class _Rows:
    marker: int
    are_numbered: bool = False
    """The function counts its rows, as `x[jnp.arange(len(x)), labels]` does to pick from each."""

    def fill(self, length: int) -> bool:
        return length > 0 and length % self.marker == 0

    def axes(self, atom: Any) -> set[int]:
        return {i for i, n in enumerate(getattr(atom.aval, "shape", ())) if self.fill(n)}

    def made_by(self, eqn: core.JaxprEqn) -> bool:
        return any(map(self.axes, eqn.outvars))

    def size_before(self, shape: Sequence[int]) -> int:
        return math.prod(itertools.takewhile(lambda length: not self.fill(length), shape)) or 1


def choose_marker(jaxpr: Any, size: int) -> int:
    """A marker for the function that gave `jaxpr` on `size` rows. Below `size` if there is one."""
    eqns = _live_equations(jaxpr)
    atoms = [atom for eqn in eqns for atom in (*eqn.invars, *eqn.outvars)]
    atoms += compat.bare(jaxpr).invars
    lengths = {size, *(n for atom in atoms for n in getattr(atom.aval, "shape", ()) if n)}
    lengths |= {eqn.params["length"] or 1 for eqn in eqns if eqn.primitive.name == "scan"}
    lengths |= {eqn.params["loop"].chunking.size for eqn in eqns if eqn.primitive is chunk_loop_p}
    return next(
        number
        for number in itertools.chain(range(size, 1, -1), itertools.count(size + 1))
        if all(number % factor for factor in range(2, math.isqrt(number) + 1))
        and all(length % number for length in lengths)
    )


def find_mixing(marked: Trace, marker: int, at_other_size: Trace) -> str | None:
    """What in the trace `marked` depends on the other rows, or on their number."""
    live, other = _live_equations(marked[0]), _live_equations(at_other_size[0])
    rows = _Rows(marker)
    counts_in_jax = any(eqn.primitive.name == "iota" and rows.made_by(eqn) for eqn in live)
    counts_in_numpy = any(any(map(rows.fill, x.shape)) for x in _numpy_arrays(marked))
    rows = _Rows(marker, are_numbered=counts_in_jax or counts_in_numpy)
    for eqn in live:
        if _mixes(eqn, rows):
            return f"it applies {eqn.primitive} across the rows"
    if _is_left_rearranged(live, rows):
        return "it cuts or reshapes the rows in a way that depends on their number"
    if _constants(live, marked) != _constants(other, at_other_size):
        return "it computes with the number of rows"
    return None


def _live_equations(jaxpr: Any) -> list[core.JaxprEqn]:
    if any(eqn.primitive.name.startswith(compat.HIJAX) for eqn in all_equations(jaxpr)):
        jaxpr = jax.jit(core.jaxpr_as_fun(jaxpr)).trace(*jaxpr.in_avals).lojax.jaxpr
    # The sum in the gradient of a summed loss is dead code.
    bare = compat.bare(jaxpr)
    return list(all_equations(pe.dce_jaxpr(bare, [True] * len(bare.outvars))[0]))


def _numpy_arrays(trace: Trace) -> list[np.ndarray]:
    return [np.asarray(x) for x in trace[1] if not isinstance(x, jax.Array | jax.Ref)]


def _constants(eqns: Sequence[core.JaxprEqn], trace: Trace) -> set[Any]:
    """The numbers that a trace computes with. Most integers are indices, which follow its size."""
    arrays = [x for x in _numpy_arrays(trace) if jnp.issubdtype(x.dtype, jnp.inexact)]
    for eqn in eqns:
        for atom in (atom for atom in eqn.invars if isinstance(atom, core.Literal)):
            is_inexact = jnp.issubdtype(type_of_atom(atom).dtype, jnp.inexact)
            if is_inexact or eqn.primitive.name in ("mul", "div"):
                arrays.append(np.asarray(atom.val))
    constants: set[Any] = {eqn.params["y"] for eqn in eqns if eqn.primitive.name == "integer_pow"}
    for array in (array for array in arrays if array.size):
        if np.any(array != array.flat[0]):
            constants.add(fingerprint.of_array(array))
        elif array.flat[0] not in (0, 1):  # Fill values come and go with the shapes.
            constants.add(str(array.flat[0]))
    return constants


def _mixes(eqn: core.JaxprEqn, rows: _Rows) -> bool:
    primitive, params = eqn.primitive, eqn.params
    if primitive is tag_p:
        return False
    if primitive is index_p:
        return rows.fill(params["count"])
    if primitive is whole_p:
        return any(map(rows.fill, _pooled_sizes(params["operator"])))
    if primitive is chunk_loop_p:
        loop = params["loop"]
        return rows.fill(loop.chunking.size) and set(loop.results) != {ROWS}
    if primitive.name == "scan":
        return rows.fill(params["length"]) and compat.scan_counts(eqn)[1] > 0
    if any(inner_jaxprs(eqn)) and not primitive.name.startswith(("scatter", "reduce")):
        return False  # Its own equations are looked at.
    if not any(map(rows.axes, eqn.invars)):
        if primitive.name == "iota" and jnp.issubdtype(params["dtype"], jnp.inexact):
            return rows.fill(params["shape"][params["dimension"]])
        return rows.made_by(eqn) and primitive.name in _POSITIONAL_SOURCES
    sizes = [type_of_atom(v).size for v in eqn.outvars if rows.axes(v)]
    pairs_rows = any(size and size % rows.marker**2 == 0 for size in sizes)
    if pairs_rows or (eqn.outvars and not rows.made_by(eqn)):
        return True
    return not rows.axes(eqn.invars[0]).isdisjoint(_axes_worked_along(eqn, rows))


def _is_left_rearranged(eqns: Sequence[core.JaxprEqn], rows: _Rows) -> bool:
    """Rows may be joined to other rows, or merged with an axis before them, if that is undone."""
    joined: set[Any] = set()
    parted: set[Any] = set()

    def pieces(sizes: Sequence[int]) -> Any:
        return len(sizes) if len(set(sizes)) == 1 else tuple(sizes)

    for eqn in eqns:
        name, params = eqn.primitive.name, eqn.params
        if name not in ("concatenate", "tile", "split", "reshape") or not rows.axes(eqn.invars[0]):
            continue
        axes = rows.axes(eqn.invars[0])
        shapes = [type_of_atom(atom).shape for atom in (*eqn.invars, *eqn.outvars)]
        if name == "concatenate" and params["dimension"] in axes:
            joined.add(pieces([shape[params["dimension"]] for shape in shapes[:-1]]))
        elif name == "tile":
            joined |= {params["reps"][axis] for axis in axes}
        elif name == "split" and params["axis"] in axes:
            parted.add(pieces(list(map(int, params["sizes"]))))
        elif name == "reshape":
            old = [shapes[0][axis] for axis in params["dimensions"] or range(len(shapes[0]))]
            before, after = (rows.size_before(shape) for shape in (old, shapes[-1]))
            (joined if before > after else parted).add(max(before / after, after / before))
        if not parted <= joined | {1}:
            return True
    return not joined <= parted | {1}


def _pooled_sizes(operator: Any) -> Iterator[int]:
    while operator is not None:
        if isinstance(operator, Pooled):
            yield operator.level.axis.size
        operator = getattr(operator, "inner", None)


def _axes_worked_along(eqn: core.JaxprEqn, rows: _Rows) -> Sequence[int]:
    """The axes of the first operand along which `eqn` moves or combines values."""
    name, params, shape = eqn.primitive.name, eqn.params, type_of_atom(eqn.invars[0]).shape
    axes, out_shape = range(len(shape)), eqn.outvars and type_of_atom(eqn.outvars[0]).shape
    if name in _MATRIX_OPERATIONS:
        return axes[-1:] if name == "tridiagonal_solve" else axes[-2:]
    if name in ("top_k", "approx_top_k"):
        return [params.get("axis", params.get("reduction_dimension", -1)) % len(shape)]
    if name.startswith("ragged_dot"):
        return axes
    if name == "pad":
        return [axis for axis in axes if any(params["padding_config"][axis])]
    if name in ("slice", "dynamic_slice"):
        return [axis for axis in axes if shape[axis] != out_shape[axis]]
    if name == "dynamic_update_slice":
        return [axis for axis in axes if shape[axis] != type_of_atom(eqn.invars[1]).shape[axis]]
    if name == "gather" and not rows.are_numbered:
        return params["dimension_numbers"].start_index_map
    if name.startswith("scatter") and not rows.are_numbered:
        return params["dimension_numbers"].scatter_dims_to_operand_dims
    if name.startswith("cum"):
        return [params["axis"]]
    if name == "sort":
        return [params["dimension"]]
    if name == "rev":
        return params["dimensions"]
    if name == "fft":
        return axes[-len(params["fft_lengths"]) :]
    if name == "conv_general_dilated":
        return params["dimension_numbers"].lhs_spec[2:]
    return [axis for axis, size in enumerate(params.get("window_dimensions", ())) if size > 1]
