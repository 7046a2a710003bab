"""`probe_p`: a mark that `explain` puts in each call, which collects the axes that it meets.

A call dissolves on its batch axis, so without the mark nothing would be left to report on.
"""

import functools
import itertools
from typing import Any

import jax
from jax.extend import core

from jaxcau.jaxprs.compat import Jaxpr
from jaxcau.jaxprs.tracing import run, trace
from jaxcau.primitives.axes import Label

probe_p = core.Primitive("probe")
"""Has no operands or outputs. `path` names the enclosing calls; `axes` holds `(label, size)`."""
probe_p.multiple_results = True

call_path = jax.make_user_context(None)
"""Under `explain`, the names of the calls that are being traced. Otherwise None."""


@functools.cache
def debug_effects() -> frozenset[Any]:
    """The effects of a debug callback, which keep an equation alive and are allowed everywhere."""
    return frozenset(jax.make_jaxpr(lambda: jax.debug.callback(print))().effects)


probe_p.def_effectful_abstract_eval(lambda **_: ([], debug_effects()))

_serial_numbers = itertools.count()


def with_probe(body: Jaxpr, path: tuple[str, ...], pools: bool) -> Jaxpr:
    axes: tuple[tuple[Label, Any], ...] = ()

    def marked(*operands: Any) -> list[Any]:
        probe_p.bind(path=path, pools=pools, serial=next(_serial_numbers), axes=axes)
        return run(body, *operands)

    return trace(marked, body.in_avals, path[-1])[0]
