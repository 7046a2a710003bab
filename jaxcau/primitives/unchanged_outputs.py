"""Finding the outputs of a jaxpr that are its inputs, handed on unchanged.

A layer that goes through `jit`, `checkpoint`, `cond` or `scan` in a hook comes back as all new
tracers. Only the jaxpr shows which of its leaves have really changed.
"""

from jax.extend import core

from jaxcau.jaxprs import compat
from jaxcau.jaxprs.compat import AnyJaxpr
from jaxcau.jaxprs.tracing import inner_jaxprs
from jaxcau.primitives.call import layer_cau_p
from jaxcau.primitives.guards import detach_p, keep_shared_p

Origins = list[int | None]
"""For each output, the position of the input that it equals, or None."""


def origins_of(jaxpr: AnyJaxpr) -> Origins:
    """For each output, which input it is a copy of: `lambda a, b: (b, a + b)` gives `[1, None]`."""
    bare = compat.bare(jaxpr)
    known = {var: position for position, var in enumerate(bare.invars)}

    def origin(atom: core.Var | core.Literal) -> int | None:
        return None if isinstance(atom, core.Literal) else known.get(atom)

    for eqn in bare.eqns:
        for var, position in zip(eqn.outvars, _origins_in(eqn), strict=True):
            if position is not None and (found := origin(eqn.invars[position])) is not None:
                known[var] = found
    return list(map(origin, bare.outvars))


def _origins_in(eqn: core.JaxprEqn) -> Origins:
    """For each result of `eqn`, the position of the operand that it equals, or None."""
    name, count = compat.operation_name(eqn), len(eqn.outvars)
    if eqn.primitive in (detach_p, keep_shared_p):
        return list(range(count))
    if eqn.primitive is layer_cau_p or name in (compat.JIT, compat.CHECKPOINT, compat.COND):
        bodies = list(inner_jaxprs(eqn))
        skipped = len(eqn.invars) - len(compat.bare(bodies[0]).invars)  # Tags, or the predicate.
        # All branches of a cond must hand on the same input.
        return [
            skipped + first if first is not None and set(others) <= {first} else None
            for first, *others in zip(*map(origins_of, bodies), strict=True)
        ]
    if name == compat.SCAN:
        # A carry must stay in its place, and a stacked output must be a scanned input.
        consts, carries = compat.scan_counts(eqn)
        scanned = range(consts + carries, len(eqn.invars))
        return [
            origin if origin in ([consts + i] if i < carries else scanned) else None
            for i, origin in enumerate(origins_of(eqn.params["jaxpr"]))
        ]
    return [None] * count
