"""Symbolic zeros, which keep differentiation away from values that have no derivative."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad

from jaxcau.jaxprs import compat
from jaxcau.jaxprs.lists import substitute
from jaxcau.jaxprs.tracing import Aval


def has_tangent(aval: Aval) -> bool:
    return aval.to_tangent_aval().dtype != jax.dtypes.float0


def are_nonzero(tangents: Iterable[Any]) -> tuple[bool, ...]:
    return tuple(
        type(t) is not ad.Zero and t.dtype != jax.dtypes.float0 for t in map(_typed, tangents)
    )


def _typed(tangent: Any) -> Any:
    return tangent if type(tangent) is ad.Zero else jax.typeof(tangent)


def zero_tangent(primal: Any) -> ad.Zero:
    return ad.Zero(jax.typeof(primal).to_tangent_aval())


def with_zeros(primals: Sequence[Any], nonzero: Sequence[bool], tangents: Iterable[Any]) -> Any:
    """A tangent for each primal: the given ones where `nonzero`, and zeros elsewhere."""
    return substitute(map(zero_tangent, primals), nonzero, tangents)


def reached_outputs(jaxpr: Any, sources: Sequence[bool]) -> list[bool]:
    """Which outputs of a linear jaxpr depend on the inputs `sources`. The others are zero."""
    bare = compat.bare(jaxpr)
    reached = {var for var, flag in zip(bare.invars, sources, strict=True) if flag}

    def is_reached(atom: Any) -> bool:
        return not isinstance(atom, core.Literal) and atom in reached

    for eqn in bare.eqns:
        if any(map(is_reached, eqn.invars)):
            reached.update(eqn.outvars)
    return [is_reached(atom) and has_tangent(atom.aval) for atom in bare.outvars]
