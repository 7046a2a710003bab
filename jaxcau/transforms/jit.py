"""`jit`: `jax.jit`, and the function fits the device.

Each signature gets a `_Version`, which holds a `jax.jit` of its own: of the user's function if that
fits, and else of a plan. To find the version in Python would cost more than JAX's whole dispatch.
So while there is only one it is simply called, and it refuses to be traced for anything else.
"""

import contextlib
import contextvars
import dataclasses
import functools
import itertools
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.extend import core

from jaxcau.aliases import PyTree
from jaxcau.interpreters.fit.lowering import Call, has_symbolic_shapes
from jaxcau.interpreters.fit.real_program import fit_program
from jaxcau.jaxprs.caching import LruCache, tracing_context
from jaxcau.jaxprs.lists import substitute
from jaxcau.jaxprs.surroundings import Surroundings
from jaxcau.jaxprs.tracing import FlatFunction, is_tracer, types_of
from jaxcau.primitives.chunked import chunked_p
from jaxcau.transforms import device_memory
from jaxcau.transforms.arguments import also_a_decorator, check_callable
from jaxcau.transforms.chunked import for_any_axes, trace_batch
from jaxcau.transforms.in_place import call_warning_of_lost_arrays
from jaxcau.transforms.options import check_limit, check_options

_MOST_VERSIONS = 2048

_may_trace = contextvars.ContextVar("may_trace", default=False)

with jax.ensure_compile_time_eval():
    _NOT_TRACING = core.get_opaque_trace_state()


@also_a_decorator
def jit(
    f: Callable[..., PyTree],
    *,
    memory: int | float | str | None = None,
    progress: bool = False,
    **options: Any,
) -> "Jitted":
    """`jax.jit(f, **options)`, in the memory of the device.

    A function that fits is compiled as `jax.jit` compiles it. Any other is cut and recomputed as by
    `chunked(f, "auto")`, with the same answer. If no plan fits, the error says what would.

    >>> import jax.numpy as jnp, jaxcau
    >>> @jaxcau.jit(memory="1MiB", static_argnums=0)
    ... def medians(n):
    ...     return jnp.sort(jnp.arange(n)[:, None] * jnp.arange(n) % 7)[:, n // 2].sum()
    >>> int(medians(2000))
    5142

    Args:
        memory: The total on each device, as bytes or a string such as "20GB": arguments, results,
            constants and temporaries, less what is donated. By default it is nine tenths of what
            the device's allocator may use, and on a CPU half of the machine's memory.
        progress: Show the search for a plan, and a bar for each pass, on standard error.
        options: Those of `jax.jit`.
    """
    check_callable("jit", f)
    if "memory_limit" in options:
        raise TypeError(
            "jaxcau.jit takes memory=, which counts the arguments and results too. "
            "memory_limit= is an argument of jaxcau.chunked."
        )
    return Jitted(f, check_limit("memory", memory), progress, options)


class _OtherSignatureError(Exception):
    """A version was called with arguments for which it was not planned."""


@contextlib.contextmanager
def _tracing_allowed(is_so: bool = True) -> Iterator[None]:
    token = _may_trace.set(is_so)
    try:
        yield
    finally:
        _may_trace.reset(token)


class _Version(NamedTuple):
    jitted: Any
    report: str
    shardings: list[Any]
    """Of the leaves of the arguments. JAX would compile again for others, and not trace again."""


class Jitted:
    """What `jaxcau.jit` returns."""

    def __init__(
        self, f: Callable[..., PyTree], memory: int | None, progress: bool, options: dict[str, Any]
    ) -> None:
        functools.update_wrapper(self, f, updated=())
        self._f, self._memory, self._options = f, memory, options
        self._watched = functools.partial(call_warning_of_lost_arrays, f)
        self._chunking = check_options("jit", None, progress=progress)
        self._plain, self._nested = self._jit(f), self._jit(self._as_chunked)
        self._signature = self._jit(lambda *_, **__: _Signature(), has_results=False).eval_shape
        self.clear_cache()

    def __call__(self, *args: PyTree, **kwargs: PyTree) -> PyTree:
        if core.get_opaque_trace_state() != _NOT_TRACING:
            return self._nested(*args, **kwargs)
        if (only := self._only) and only.shardings == _shardings(args, kwargs):
            try:
                return only.jitted(*args, **kwargs)
            except _OtherSignatureError:
                pass
        if jax.config.values["jax_disable_jit"]:
            return self._f(*args, **kwargs)
        version = self._version(args, kwargs)
        with _tracing_allowed():
            return version.jitted(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def trace(self, *args: PyTree, **kwargs: PyTree) -> jax.stages.Traced:
        """As for `jax.jit`. It is the program that fits, so this plans and compiles."""
        version = self._version(args, kwargs)
        with _tracing_allowed():
            return version.jitted.trace(*args, **kwargs)

    def lower(self, *args: PyTree, **kwargs: PyTree) -> jax.stages.Lowered:
        """As for `jax.jit`. Its `compile()` gives the executable that was checked."""
        return self.trace(*args, **kwargs).lower()

    def eval_shape(self, *args: PyTree, **kwargs: PyTree) -> PyTree:
        """As for `jax.jit`. It plans nothing."""
        return self._plain.eval_shape(*args, **kwargs)

    def clear_cache(self) -> None:
        """Forget all plans and executables."""
        self._versions: LruCache[_Version] = LruCache(_MOST_VERSIONS)
        self._only: _Version | None = None
        self._is_new = True
        self._plain.clear_cache()
        self._nested.clear_cache()

    def _jit(self, function: Callable[..., PyTree], has_results: bool = True) -> Any:
        """With the user's options, and the name and the signature that those refer to."""
        wrapped = functools.wraps(self._f, updated=())(lambda *a, **k: function(*a, **k))
        static = {key: own for key, own in self._options.items() if key.startswith("static_")}
        return jax.jit(wrapped, **self._options if has_results else static)

    def _guarded(self, function: Callable[..., PyTree]) -> Any:
        def guarded(*args: PyTree, **kwargs: PyTree) -> PyTree:
            if not _may_trace.get():
                raise _OtherSignatureError
            with _tracing_allowed(False):
                return function(*args, **kwargs)

        return self._jit(guarded)

    def _version(self, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]) -> _Version:
        shardings = _shardings(args, kwargs)
        leaves = jax.tree.leaves((args, kwargs))
        placed = (
            own if getattr(x, "committed", True) else None
            for x, own in zip(leaves, shardings, strict=True)
        )
        key: Hashable = self._signature(*args, **kwargs), tracing_context(), *placed
        if not (version := self._versions.get(key)):
            version = self._versions.put(key, _Version(*self._plan(args, kwargs), shardings))
            self._only, self._is_new = version if self._is_new else None, False
        elif self._only:
            self._only = version._replace(shardings=shardings)
        return version

    def _plan(self, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]) -> tuple[Any, str]:
        whole = self._guarded(self._watched)
        with _tracing_allowed():
            traced = whole.trace(*args, **kwargs)
        if has_symbolic_shapes(traced.jaxpr):
            return self._nested, "jit: its shapes are symbolic, so it runs whole"
        placed = device_memory.placed_arguments(traced, (args, kwargs), self._options)
        device = device_memory.device_of(placed, self._options)
        memory = self._memory or device_memory.default_memory(device)
        chunking = dataclasses.replace(self._chunking, memory_limit=memory, is_total=True)
        chunking = for_any_axes(chunking, placed, None)
        function = core.jaxpr_as_fun(traced.jaxpr)
        body, captured, out_axes, rebuild = trace_batch(function, traced.jaxpr.in_avals, chunking)
        constants = device_memory.bytes_of_constants(traced.jaxpr)
        held = device_memory.bytes_passed(traced, placed) + constants
        device_memory.check_room(memory, held)
        chunking = dataclasses.replace(chunking, reserved=held)

        def lower(planned: FlatFunction | None) -> tuple[Any, jax.stages.Lowered]:
            def run_plan(*args: PyTree, **kwargs: PyTree) -> PyTree:
                assert planned
                results = rebuild(planned(*captured, *_traced_leaves(args, kwargs)))
                return traced.out_tree.unflatten(results)

            jitted = self._guarded(run_plan) if planned else whole
            with _tracing_allowed():
                return jitted, jitted.lower(*args, **kwargs)

        in_axes = (None,) * len(body.in_avals)
        around = Surroundings.of_arguments(placed, device)
        with around.entered():
            return fit_program(
                Call(body, in_axes, tuple(out_axes), chunking, around), lower, constants
            )

    def _as_chunked(self, *args: PyTree, **kwargs: PyTree) -> PyTree:
        """Inside another program, it has the room that its own arguments and results leave."""
        leaves, structure = jax.tree.flatten((args, kwargs))
        arrays, is_traced = _traced_leaves(args, kwargs), list(map(is_tracer, leaves))

        def function(*xs: Array) -> PyTree:
            new_args, new_kwargs = structure.unflatten(substitute(leaves, is_traced, xs))
            return self._watched(*new_args, **new_kwargs)

        memory = self._memory or device_memory.default_memory(jax.local_devices()[0])
        chunking = for_any_axes(
            dataclasses.replace(self._chunking, memory_limit=memory), arrays, None
        )
        body, captured, out_axes, rebuild = trace_batch(function, types_of(arrays), chunking)
        held = device_memory.least_bytes_of([*body.in_avals, *body.out_avals])
        device_memory.check_room(memory, held)
        chunking = dataclasses.replace(chunking, memory_limit=memory - held)
        params = {"call_jaxpr": body, "in_axes": (), "out_axes": out_axes, "chunking": chunking}
        return rebuild(chunked_p.bind(*captured, *arrays, **params))


def report_of(f: Jitted, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]) -> str:
    """The text of `explain`."""
    return f._version(args, kwargs).report


@jax.tree_util.register_static
class _Signature:
    """A trace makes a new one, so there is one for all the calls that JAX traces alike."""


def _shardings(args: tuple[PyTree, ...], kwargs: dict[str, PyTree]) -> list[Any]:
    leaves = jax.tree.leaves((args, kwargs))  # A comprehension would slow down every call.
    return list(map(getattr, leaves, itertools.repeat("sharding"), itertools.repeat(None)))


def _traced_leaves(args: tuple[PyTree, ...], kwargs: dict[str, PyTree]) -> Sequence[Array]:
    """Under `jax.jit`, the leaves of the arguments that are not static."""
    return list(filter(is_tracer, jax.tree.leaves((args, kwargs))))
