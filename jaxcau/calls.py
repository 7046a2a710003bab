"""Turns a call of a Python function of pytrees into one equation of `layer_cau_p`.

    call("f", f, (x,), all_inputs, identity=f)

computes `f(x)`. It flattens the arguments, traces `f` for one example (or finds the trace in a
cache), makes the tags from which the batching rule will find the batch, and binds the primitive.
Layers and pooling functions are both called in this way.
"""

import dataclasses
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax import Array

import jaxcau.rules  # noqa: F401  (registers them)
from jaxcau.aliases import PyTree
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
    """For each leaf of a call's arguments, whether it counts as an input or as part of the layer.

    A vmap is taken for the batch if it maps some input and no part of the layer.
    """

    inputs: Sequence[bool]
    layer: Sequence[bool]


def all_inputs(args: PyTree) -> Tagging:
    """The tagging in which every leaf is an input, for a call that has no parameters."""
    count = len(jax.tree.leaves(args))
    return Tagging(inputs=[True] * count, layer=[False] * count)


@dataclasses.dataclass(frozen=True)
class _Traced:
    """What is kept from tracing a function, to bind the call again without running it."""

    body: Jaxpr
    captured: list[Array]
    """The arrays that the function closed over. As under jit, later calls go on seeing them."""
    result: Skeleton
    tagging: Tagging
    origins: Origins


class _Slot:
    """A cache entry that drops its trace once a function that its key holds weakly is freed.

    The trace may refer to large arrays, which should not outlive the model that they belong to.
    """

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


def call(name: str, function: Callable[..., PyTree], *details: Any, **options: Any) -> PyTree:
    """`call_with_origins`, returning only the function's result."""
    return call_with_origins(name, function, *details, **options)[0]


def call_with_origins(
    name: str,
    function: Callable[..., PyTree],
    args: tuple[PyTree, ...],
    tagging: Callable[[tuple[PyTree, ...]], Tagging],
    *,
    identity: Hashable | None,
    is_innermost: Callable[[], bool] = lambda: True,
) -> tuple[PyTree, Origins]:
    """Compute `function(*args)` as one equation, whose tags `tagging(args)` describes.

    Returns the result and its origins: for each array in the result, the position of the leaf of
    `args` that it is an unchanged copy of, or None.

    Calls share one trace if their `identity`, structure and types are equal. With `identity=None`
    nothing is cached. If `is_innermost()`, the cached body runs through a jit, so that it is also
    batched, differentiated and compiled only once.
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
        # For each input of the body, its position among the leaves of `args`.
        leaves = [None] * len(captured) + select(range(len(skeleton.leaves)), skeleton.is_data)
        origins = [None if position is None else leaves[position] for position in origins_of(body)]
        traced = _Traced(body, captured, result, tags, origins)
        if key is not None and not any(map(is_tracer, captured)):
            _traces.put(key, _Slot(traced, key))
            if is_innermost():
                run_through_jit(body, name)
    return traced.result.fill(_bind(name, traced, operands)), traced.origins


def _trace(
    name: str, function: Callable[..., PyTree], skeleton: Skeleton, avals: Sequence[Aval]
) -> tuple[Jaxpr, list[Array], Skeleton]:
    results = []
    path = None if call_path.value is None else (*call_path.value, name)

    def flat_function(*data: Array) -> list[Array]:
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


def _bind(name: str, traced: _Traced, operands: list[Array]) -> list[Array]:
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
        met_ambiguous_axis=False,
        strict=strict,
    )


def _cache_key(identity: Hashable | None, skeleton: Skeleton, avals: Hashable) -> Hashable | None:
    """The key of this call's trace, or None if the function must be traced on every call."""
    is_jit_disabled = jax.config.jax_disable_jit  # type: ignore[attr-defined]
    if identity is None or call_path.value is not None or is_jit_disabled:
        return None
    try:
        key = tracing_context(), identity, skeleton.key(), avals
        hash(key)
    except TypeError:  # An unhashable argument may change before the next call.
        return None
    return key
