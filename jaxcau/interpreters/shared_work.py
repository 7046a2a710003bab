"""Finding work inside an equation that `vmap` does once for the batch, and chunks must not repeat.

Most shared work can be repeated for every chunk. But a `custom_vjp` must get the whole batch's
cotangent, since its rule need not be linear, and an `io_callback` is seen from outside.
"""

from collections.abc import Iterator
from typing import Any

from jax.extend import core

from jaxcau.interpreters.sites import Site
from jaxcau.jaxprs import compat, fingerprint
from jaxcau.jaxprs.mapping import Axis, dims_of, vmap_flat
from jaxcau.jaxprs.tracing import bind_equation, inner_jaxprs, trace

_ONCE_ONLY = ("custom_vjp_call", "io_callback")
# A prime that is no likely length of anything else, so the mapped values show by their shapes.
_MARKER = 100_003


def must_not_repeat(site: Site) -> bool:
    if not (any(site.mapped) and any(_once_only(site.eqn))):
        return False
    axis = Axis(site.label, _MARKER)

    def batched(*xs: Any) -> list[Any]:
        return vmap_flat(lambda *own: bind_equation(site.eqn, own), axis, xs, dims)[0]

    dims = dims_of(site.mapped)
    avals = [axis.add_to(value.aval) if value.mapped else value.aval for value in site.inputs]
    jaxpr, _ = trace(batched, avals, "batching")
    return any(_is_shared(inner) for eqn in jaxpr.eqns for inner in _once_only(eqn))


def _once_only(eqn: core.JaxprEqn) -> Iterator[core.JaxprEqn]:
    """Those inside `eqn`. A custom derivative overrides the ones in it."""
    # A mapped io_callback has become a loop over the examples.
    is_loop_over_batch = eqn.primitive.name == "scan" and eqn.params["length"] == _MARKER
    if compat.operation_name(eqn) in fingerprint.CUSTOM_DERIVATIVES or is_loop_over_batch:
        return
    for inner in (own for jaxpr in inner_jaxprs(eqn) for own in jaxpr.eqns):
        yield from [inner] if compat.operation_name(inner) in _ONCE_ONLY else _once_only(inner)


def _is_shared(eqn: core.JaxprEqn) -> bool:
    lengths = (n for atom in eqn.invars for n in getattr(atom.aval, "shape", ()))
    return not any(length and length % _MARKER == 0 for length in lengths)
