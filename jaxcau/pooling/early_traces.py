"""Trial traces of a function of whole batches, made before its batch is known."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from jax.extend import core

from jaxcau.jaxprs import compat, fingerprint
from jaxcau.jaxprs.compat import Jaxpr
from jaxcau.jaxprs.mapping import Axis
from jaxcau.jaxprs.tracing import Aval, FlatFunction, inner_jaxprs, is_tracer, trace
from jaxcau.primitives.call import layer_cau_p
from jaxcau.primitives.probe import probe_p
from jaxcau.primitives.tags import tag_p


class ClosureError(ValueError):
    """A function that runs after the current trace has ended holds one of its values."""


def trace_at_size(
    name: str, function: FlatFunction, avals: Sequence[Aval], batched: Sequence[bool], size: int
) -> tuple[Jaxpr, list[Any]]:
    """Trace `function` with a leading axis of `size` on the `batched` operands."""
    axis = Axis(None, size)
    pairs = zip(avals, batched, strict=True)
    jaxpr, captured = trace(function, [axis.add_to(a) if flag else a for a, flag in pairs], name)
    if any(map(is_tracer, captured)):
        raise ClosureError(
            f"{name} closes over a traced value. It runs once the batch is known, when that value "
            "is gone. Pass the value as an argument, or keep it in a field."
        )
    return jaxpr, captured


@dataclasses.dataclass(frozen=True)
class Trial:
    """A trace of `function`, made when it is called, to compare with when it runs."""

    jaxpr: Jaxpr
    is_repeatable: Callable[[], bool]

    @classmethod
    def of(
        cls,
        name: str,
        function: FlatFunction,
        avals: Sequence[Aval],
        batched: Sequence[bool],
        size: int,
    ) -> "Trial":
        def attempt() -> tuple[Jaxpr, Hashable]:
            jaxpr, captured = trace_at_size(name, function, avals, batched, size)
            return jaxpr, (fingerprint.of_constants(jaxpr, captured), _outline(jaxpr))

        jaxpr, first = attempt()
        return cls(jaxpr, lambda: attempt()[1] == first)


def _outline(jaxpr: Any) -> Hashable:
    """The operations in a trace and how they connect, less what differs between equal traces."""
    bare = compat.bare(jaxpr)
    numbers = {var: number for number, var in enumerate([*bare.constvars, *bare.invars])}

    def of_atoms(atoms: Sequence[Any]) -> Hashable:
        return tuple(None if isinstance(atom, core.Literal) else numbers[atom] for atom in atoms)

    steps = []
    for eqn in bare.eqns:
        if eqn.primitive is not probe_p:
            is_ours = eqn.primitive in (layer_cau_p, tag_p)
            params = () if is_ours else tuple(filter(_is_plain, eqn.params.values()))
            inner = tuple(map(_outline, inner_jaxprs(eqn)))
            steps.append((eqn.primitive, params, inner, of_atoms(eqn.invars)))
        for var in eqn.outvars:
            numbers[var] = len(numbers)
    return tuple(steps), of_atoms(bare.outvars)


def _is_plain(param: Any) -> bool:
    if isinstance(param, tuple):
        return all(map(_is_plain, param))
    return isinstance(param, int | float | str | np.dtype)
