"""Symbolic zeros, which keep differentiation away from values that have no derivative."""

from collections.abc import Iterable, Sequence

import jax
from jax import Array
from jax.extend import core
from jax.interpreters import ad

from jaxcau.jaxprs import compat
from jaxcau.jaxprs.compat import AnyJaxpr
from jaxcau.jaxprs.lists import substitute
from jaxcau.jaxprs.tracing import Aval


def has_tangent(aval: Aval) -> bool:
    return aval.to_tangent_aval().dtype != jax.dtypes.float0


def are_nonzero(tangents: Iterable[Array | ad.Zero]) -> tuple[bool, ...]:
    """For each tangent, whether it is neither a symbolic zero nor the tangent of an integer."""
    return tuple(
        type(tangent) is not ad.Zero and jax.typeof(tangent).dtype != jax.dtypes.float0
        for tangent in tangents
    )


def zero_tangent(primal: Array) -> ad.Zero:
    return ad.Zero(jax.typeof(primal).to_tangent_aval())


def with_zeros(
    primals: Sequence[Array], nonzero: Sequence[bool], tangents: Iterable[Array]
) -> list[Array | ad.Zero]:
    """A tangent for each primal: the given ones where `nonzero`, and zeros elsewhere."""
    return substitute(map(zero_tangent, primals), nonzero, tangents)


def reached_outputs(jaxpr: AnyJaxpr, sources: Sequence[bool]) -> list[bool]:
    """Which outputs of a linear jaxpr depend on the inputs `sources`. The others are zero."""
    bare = compat.bare(jaxpr)
    reached = {var for var, flag in zip(bare.invars, sources, strict=True) if flag}

    def is_reached(atom: core.Var | core.Literal) -> bool:
        return not isinstance(atom, core.Literal) and atom in reached

    for eqn in bare.eqns:
        if any(map(is_reached, eqn.invars)):
            reached.update(eqn.outvars)
    return [is_reached(atom) and has_tangent(atom.aval) for atom in bare.outvars]
