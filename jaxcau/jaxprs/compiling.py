"""Running freshly traced code eagerly without compiling it afresh."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxcau.jaxprs import fingerprint
from jaxcau.jaxprs.caching import LruCache
from jaxcau.jaxprs.tracing import FlatFunction, is_tracer, run, trace, types_of

_programs: LruCache[Callable[..., list[Any]]] = LruCache(128)


def run_compiled(function: FlatFunction, args: Sequence[Any], name: str) -> list[Any]:
    """`function(*args)`. On concrete values, it reuses the executable of an equal trace."""
    if any(map(is_tracer, args)):
        return list(function(*args))
    jaxpr, captured = trace(function, types_of(args), name)
    if any(map(is_tracer, captured)):
        return run(jaxpr, *captured, *args)
    key = fingerprint.of_jaxpr(jaxpr)
    return _programs.get_or_make(key, lambda: jax.jit(lambda *xs: run(jaxpr, *xs)))(
        *captured, *args
    )
