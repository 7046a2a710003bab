"""Runs a function eagerly, reusing the executable of any earlier function with an equal trace.

`jax.jit` caches by the identity of the function, so it would compile every new closure again.
"""

from collections.abc import Callable, Sequence

import jax
from jax import Array

from jaxcau.jaxprs import fingerprint
from jaxcau.jaxprs.caching import LruCache
from jaxcau.jaxprs.replaying import with_constants_hoisted
from jaxcau.jaxprs.tracing import FlatFunction, is_tracer, run, trace, types_of

_programs: LruCache[Callable[..., list[Array]]] = LruCache(128)


def run_compiled(function: FlatFunction, args: Sequence[Array], name: str) -> list[Array]:
    """Compute `function(*args)`: compiled if all values are concrete, and traced as usual
    if not."""
    if any(map(is_tracer, args)):
        return list(function(*args))
    jaxpr, captured = trace(function, types_of(args), name)
    if any(map(is_tracer, captured)):
        return run(jaxpr, *captured, *args)
    jaxpr, hoisted = with_constants_hoisted(jaxpr)
    key = fingerprint.of_jaxpr(jaxpr)
    program = _programs.get_or_make(key, lambda: jax.jit(lambda *xs: run(jaxpr, *xs)))
    return program(*hoisted, *captured, *args)
