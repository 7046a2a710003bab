"""Bounded, thread-safe caches that respect JAX's configuration."""

import collections
import functools
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

import jax

from jaxcau.jaxprs.compat import AnyJaxpr

T = TypeVar("T")


@jax.tree_util.register_static
class _Context:
    pass


# jit traces again whenever a flag, the mesh or the named axes change, so this returns one
# object for each context. JAX has no public way to ask for the context itself.
tracing_context: Callable[[], Hashable] = jax.jit(lambda: _Context()).eval_shape


class LruCache(Generic[T]):
    """A mapping that forgets its least recently used entry when it is full.

    None stands for a missing entry, so it cannot be stored as a value.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: collections.OrderedDict[Hashable, T] = collections.OrderedDict()
        self._lock = threading.RLock()

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            value = self._entries.get(key)
            if value is not None:
                self._entries.move_to_end(key)
            return value

    def put(self, key: Hashable, value: T) -> T:
        with self._lock:
            self._entries[key] = value
            if len(self._entries) > self._capacity:
                self._entries.popitem(last=False)
            return value

    def get_or_make(self, key: Hashable, make: Callable[[], T]) -> T:
        value = self.get(key)
        return self.put(key, make()) if value is None else value


def cached_per_jaxpr(function: Callable[..., T]) -> Callable[..., T]:
    """Cache `function(jaxpr, *hashables)` for as long as the jaxpr lives.

    The result must not refer to the jaxpr, or neither is ever freed.
    """
    caches: weakref.WeakKeyDictionary[AnyJaxpr, LruCache[T]] = weakref.WeakKeyDictionary()

    @functools.wraps(function)
    def cached(jaxpr: AnyJaxpr, *args: Hashable) -> T:
        cache = caches.get(jaxpr) or caches.setdefault(jaxpr, LruCache(32))
        key = (tracing_context(), *args)
        value = cache.get(key)
        return cache.put(key, function(jaxpr, *args)) if value is None else value

    return cached
