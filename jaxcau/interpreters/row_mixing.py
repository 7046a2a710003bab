"""Finding where a function of a whole batch lets one row see another.

The function is traced at a number of rows that is a multiple of a *marker*: a prime that divides no
other length in it. An axis then holds rows exactly if the marker divides its length, whatever
reshapes and transposes came before.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import partial_eval as pe

from jaxcau.interpreters.loop import ROWS, chunk_loop_p
from jaxcau.jaxprs import compat
from jaxcau.jaxprs.tracing import all_equations, inner_jaxprs, type_of_atom
from jaxcau.primitives.index import index_p
from jaxcau.primitives.operators import Pooled
from jaxcau.primitives.tags import tag_p
from jaxcau.primitives.whole import whole_p


def choose_marker(jaxpr: Any, size: int) -> int:
    """A marker for the function that gave `jaxpr` on `size` rows. Below `size` if there is one."""
    atoms = [atom for eqn in all_equations(jaxpr) for atom in (*eqn.invars, *eqn.outvars)]
    atoms += compat.bare(jaxpr).invars
    lengths = {size, *(n for atom in atoms for n in getattr(atom.aval, "shape", ()) if n)}
    return next(
        number
        for number in itertools.chain(range(size, 1, -1), itertools.count(size + 1))
        if all(number % factor for factor in range(2, math.isqrt(number) + 1))
        and all(length % number for length in lengths)
    )


def find_mixing(marked: Any, marker: int, at_other_size: Any) -> str | None:
    """What in the trace `marked` depends on the other rows, or on their number."""
    live, other = _live_equations(marked), _live_equations(at_other_size)
    for eqn in live:
        if _mixes(eqn, marker):
            return f"it applies {eqn.primitive} across the rows"
    if set(_inexact_literals(live)) != set(_inexact_literals(other)):
        return "it computes with the number of rows"
    return None


def _live_equations(jaxpr: Any) -> list[core.JaxprEqn]:
    # The sum in the gradient of a summed loss is dead code.
    bare = compat.bare(jaxpr)
    return list(all_equations(pe.dce_jaxpr(bare, [True] * len(bare.outvars))[0]))


def _inexact_literals(eqns: Sequence[core.JaxprEqn]) -> Iterator[str]:
    for atom in (atom for eqn in eqns for atom in eqn.invars if isinstance(atom, core.Literal)):
        is_inexact = jnp.issubdtype(type_of_atom(atom).dtype, jnp.inexact)
        if is_inexact and atom.val not in (0, 1):  # Fill values come and go with the shapes.
            yield str(atom.val)


def _mixes(eqn: core.JaxprEqn, marker: int) -> bool:
    def holds_rows(length: int) -> bool:
        return length > 0 and length % marker == 0

    def row_axes(atom: Any) -> set[int]:
        return {i for i, n in enumerate(getattr(atom.aval, "shape", ())) if holds_rows(n)}

    primitive, params = eqn.primitive, eqn.params
    if primitive is tag_p:
        return False
    if primitive is index_p:
        return holds_rows(params["count"])
    if primitive is whole_p:
        return any(map(holds_rows, _pooled_sizes(params["operator"])))
    if primitive is chunk_loop_p:
        loop = params["loop"]
        return holds_rows(loop.chunking.size) and set(loop.results) != {ROWS}
    if primitive.name == "scan":
        return holds_rows(params["length"]) and compat.scan_counts(eqn)[1] > 0
    if any(inner_jaxprs(eqn)) and not primitive.name.startswith(("scatter", "reduce")):
        return False  # Its own equations are looked at.
    takes_rows, gives_rows = (any(map(row_axes, atoms)) for atoms in (eqn.invars, eqn.outvars))
    if not takes_rows:
        is_float_iota = primitive.name == "iota" and jnp.issubdtype(params["dtype"], jnp.inexact)
        if is_float_iota:
            return holds_rows(params["shape"][params["dimension"]])
        return gives_rows and primitive.name in ("random_bits", "random_split")
    sizes = [type_of_atom(v).size for v in eqn.outvars if row_axes(v)]
    pairs_rows = any(size and size % marker**2 == 0 for size in sizes)
    if pairs_rows or (eqn.outvars and not gives_rows):
        return True
    return not row_axes(eqn.invars[0]).isdisjoint(_axes_worked_along(eqn))


def _pooled_sizes(operator: Any) -> Iterator[int]:
    while operator is not None:
        if isinstance(operator, Pooled):
            yield operator.level.axis.size
        operator = getattr(operator, "inner", None)


def _axes_worked_along(eqn: core.JaxprEqn) -> Sequence[int]:
    """The axes of the first operand along which `eqn` moves values without changing the shape."""
    name, params = eqn.primitive.name, eqn.params
    if name.startswith("cum"):
        return [params["axis"]]
    if name == "sort":
        return [params["dimension"]]
    if name == "rev":
        return params["dimensions"]
    if name == "fft":
        return range(type_of_atom(eqn.invars[0]).ndim)[-len(params["fft_lengths"]) :]
    if name == "conv_general_dilated":
        return params["dimension_numbers"].lhs_spec[2:]
    return [axis for axis, size in enumerate(params.get("window_dimensions", ())) if size > 1]
