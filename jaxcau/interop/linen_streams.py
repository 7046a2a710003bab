"""A key for each random stream of a Linen module.

Linen draws from "params" for a stream that it was not given. That is not enough: `linen.scan` and
`linen.vmap` split streams by name, and `has_rng` asks by name. A module does not list its streams,
so they are found by tracing it abstractly, again and again until it asks for no new one.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import flax
import jax

_lock = threading.RLock()
# Part of JAX's cache keys. With a new value, `linen.jit` runs its Python code again.
_trace_id = jax.make_user_context(None)


def keys_for(streams: frozenset[str], rng: jax.Array) -> dict[str, jax.Array]:
    """Derive a key for each stream from `rng`.

    The key of "dropout" is `rng` itself. "params" is always there, for Linen to fall back on.
    """
    names = sorted(streams - {"dropout"}, key=lambda name: (name != "params", name))
    numbers = {"params": 1} | {name: number for number, name in enumerate(names, start=1)}
    return {"dropout": rng} | {name: jax.random.fold_in(rng, i) for name, i in numbers.items()}


def find_streams(apply: Callable[[dict[str, jax.Array]], object], rng: jax.Array) -> frozenset[str]:
    """The names of the streams that `apply(rngs)` asks for."""
    known: frozenset[str] = frozenset()

    def attempt() -> None:
        # A stream that is missing now is given in the next round.
        with contextlib.suppress(flax.errors.InvalidRngError):
            apply(keys_for(known, rng))

    while True:
        with _trace_id(object()), _recording() as asked:
            jax.eval_shape(attempt)
        if asked <= known | {"dropout", "params"}:
            return known | asked
        # With its own stream, the module may no longer fall back on "params".
        known |= asked - {"params"}


@contextlib.contextmanager
def _recording() -> Iterator[set[str]]:
    """Collect the names that this thread asks a scope for. `make_rng` calls `has_rng` first.

    `linen.intercept_methods` sees neither, and Linen has no other hook.
    """
    asked: set[str] = set()
    scope: Any = flax.core.Scope
    thread = threading.get_ident()

    def has_rng(self: flax.core.Scope, name: str) -> bool:
        if threading.get_ident() == thread:
            asked.add(name)
        return original(self, name)

    with _lock:
        original, scope.has_rng = scope.has_rng, has_rng
        try:
            yield asked
        finally:
            scope.has_rng = original
