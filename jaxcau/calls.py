"""Turning a Python function of pytrees into one equation of `layer_cau_p`."""

import dataclasses
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

import jaxcau.rules  # noqa: F401  (registers them)
from jaxcau.jaxprs.caching import LruCache, tracing_context
from jaxcau.jaxprs.compat import Jaxpr
from jaxcau.jaxprs.lists import select
from jaxcau.jaxprs.tracing import Aval, is_tracer, trace, types_of
from jaxcau.primitives.axes import strictness
from jaxcau.primitives.call import layer_cau_p, run_through_jit
from jaxcau.primitives.finding_pools import contents_of
from jaxcau.primitives.probe import call_path, with_probe
from jaxcau.primitives.tags import BRANCH_WITNESS, NEVER_MAPPED, Tags, tag
from jaxcau.primitives.unchanged_outputs import Origins, origins_of
from jaxcau.pytrees.skeleton import Skeleton
from jaxcau.pytrees.structures import weakly_held


@dataclasses.dataclass(frozen=True)
class Tagging:
    """For each leaf of a call's arguments, whether it goes into each tag."""

    inputs: Sequence[bool]
    layer: Sequence[bool]


def all_inputs(args: Any) -> Tagging:
    """The tagging of a call that has no parameters."""
    count = len(jax.tree.leaves(args))
    return Tagging(inputs=[True] * count, layer=[False] * count)


@dataclasses.dataclass(frozen=True)
class _Traced:
    body: Jaxpr
    captured: list[Any]
    """The arrays that the function closed over. As under jit, later calls go on seeing them."""
    result: Skeleton
    tagging: Tagging
    origins: Origins


class _Slot:
    """Holds a trace, and all that it refers to, until a function in its key is gone."""

    def __init__(self, traced: _Traced, key: Hashable) -> None:
        self.traced: _Traced | None = traced
        self._watchers = [weakref.ref(owner, self._empty) for owner in weakly_held(key)]

    def _empty(self, _: Any) -> None:
        self.traced = None


_TOO_DEEP = (
    "Layers are nested too deeply for Python's stack, or a hook calls itself. Put the layers side "
    "by side in one Sequential, or raise sys.setrecursionlimit."
)
_traces: LruCache[_Slot] = LruCache(2048)


def call(name: str, function: Callable[..., Any], *details: Any, **options: Any) -> Any:
    """The result of `call_with_origins` alone."""
    return call_with_origins(name, function, *details, **options)[0]


def call_with_origins(
    name: str,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    tagging: Callable[[tuple[Any, ...]], Tagging],
    *,
    identity: Hashable | None,
    is_innermost: Callable[[], bool] = lambda: True,
) -> tuple[Any, Origins]:
    """`function(*args)`, as a call that finds its batch through the leaves that `tagging` picks.

    Also returns, for each array in the result, which leaf of `args` it merely hands on, if any.

    Calls with an equal `identity`, structure and types share one trace; None shares nothing. The
    trace of an innermost call is also batched, differentiated and compiled only once.
    """
    operands, skeleton = Skeleton.of(args)
    avals = types_of(operands)
    key = _cache_key(identity, skeleton, avals)
    slot = _traces.get(key)
    traced = slot.traced if slot else None
    if traced is None:
        body, captured, result = _trace(name, function, skeleton, avals)
        tags = tagging(args)
        tags = Tagging(select(tags.inputs, skeleton.is_data), select(tags.layer, skeleton.is_data))
        leaves = [None] * len(captured) + select(range(len(skeleton.leaves)), skeleton.is_data)
        origins = [None if position is None else leaves[position] for position in origins_of(body)]
        traced = _Traced(body, captured, result, tags, origins)
        if key is not None and not any(map(is_tracer, captured)):
            _traces.put(key, _Slot(traced, key))
            if is_innermost():
                run_through_jit(body, name)
    return traced.result.fill(_bind(name, traced, operands)), traced.origins


def _trace(
    name: str, function: Callable[..., Any], skeleton: Skeleton, avals: Sequence[Aval]
) -> tuple[Jaxpr, list[Any], Skeleton]:
    results = []
    path = None if call_path.value is None else (*call_path.value, name)

    def flat_function(*data: Any) -> list[Any]:
        with jax.named_scope(name), call_path(path):
            outputs, result = Skeleton.of(function(*skeleton.fill(data)))
        results.append(result)
        return outputs

    try:
        body, captured = trace(flat_function, avals, name)
    except RecursionError as error:
        if _TOO_DEEP not in getattr(error, "__notes__", ()):
            error.add_note(_TOO_DEEP)
        raise
    if path is not None:
        body = with_probe(body, path, contents_of(body).pools)
    return body, captured, results[0]


def _bind(name: str, traced: _Traced, operands: list[Any]) -> list[Any]:
    pools = contents_of(traced.body).pools
    tags = Tags(
        inputs=tag(select(operands, traced.tagging.inputs)),
        layer=tag(select(operands, traced.tagging.layer)),
        branch=BRANCH_WITNESS if pools else NEVER_MAPPED,
    )
    strict = pools and strictness.value
    return layer_cau_p.bind(
        *tags,
        *traced.captured,
        *operands,
        body=traced.body,
        name=name,
        declined=False,
        strict=strict,
    )


def _cache_key(identity: Hashable | None, skeleton: Skeleton, avals: Hashable) -> Hashable | None:
    is_jit_disabled = jax.config.jax_disable_jit  # type: ignore[attr-defined]
    if identity is None or call_path.value is not None or is_jit_disabled:
        return None
    try:
        key = tracing_context(), identity, skeleton.key(), avals
        hash(key)
    except TypeError:  # An unhashable argument may change before the next call.
        return None
    return key
