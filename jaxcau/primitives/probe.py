"""`probe_p`: an equation that `explain` adds to each call's body, to record the vmaps around it.

On its batch axis a call is replaced by its body, so without a probe nothing would be left to
report.
"""

import functools
import itertools

import jax
from jax import Array
from jax.extend import core

from jaxcau.jaxprs.compat import Effects, Jaxpr
from jaxcau.jaxprs.mapping import Size
from jaxcau.jaxprs.tracing import run, trace
from jaxcau.primitives.axes import Label

probe_p = core.Primitive("probe")
"""Has no operands or outputs. `path` names the enclosing calls; `axes` holds `(label, size)`."""
probe_p.multiple_results = True

call_path = jax.make_user_context(None)
"""Under `explain`, the names of the calls that are being traced. Otherwise None."""


@functools.cache
def debug_effects() -> Effects:
    """The effects of a debug callback, which keep an equation alive and are allowed everywhere."""
    return frozenset(jax.make_jaxpr(lambda: jax.debug.callback(print))().effects)


probe_p.def_effectful_abstract_eval(lambda **_: ([], debug_effects()))

_serial_numbers = itertools.count()


def with_probe(body: Jaxpr, path: tuple[str, ...], pools: bool) -> Jaxpr:
    """`body` with a probe as its first equation."""
    axes: tuple[tuple[Label, Size], ...] = ()

    def probed(*operands: Array) -> list[Array]:
        probe_p.bind(path=path, pools=pools, serial=next(_serial_numbers), axes=axes)
        return run(body, *operands)

    return trace(probed, body.in_avals, path[-1])[0]
