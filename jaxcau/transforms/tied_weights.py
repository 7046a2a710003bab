"""Noticing when a copy of the arguments unties the weights that Flax NNX objects share.

Reading such weights gives the same either way. But `nnx.grad` would see two, with half of the
gradient each.
"""

import itertools
from collections.abc import Callable, Hashable, Iterator

import jax

from jaxcau.aliases import Leaf, PyTree
from jaxcau.jaxprs import fingerprint
from jaxcau.jaxprs.tracing import is_tracer, trace


def check_tied_weights(f: Callable[..., PyTree], given: PyTree, copy: PyTree) -> None:
    """Raise if `f` computes something else on `copy` than on `given`. Both are `(args, kwargs)`."""
    shared = _repeated_objects(given)
    if not shared:
        return

    def outline(make_arguments: Callable[[], PyTree]) -> Hashable:
        def traced_results() -> list[Leaf]:
            args, kwargs = make_arguments()  # NNX lets an object change only in its own trace.
            return list(filter(is_tracer, jax.tree.leaves(f(*args, **kwargs))))

        jaxpr, _ = trace(traced_results, [], "tied weights")
        return fingerprint.outline(jaxpr, skipped=(), without_params=())

    leaves, structure = jax.tree.flatten(copy)
    tied = outline(lambda: _with_leaves(given, iter(leaves), {}))
    if tied != outline(lambda: structure.unflatten(leaves)):
        raise ValueError(
            f"The arguments hold one {type(shared[0]).__name__} in two places, as tied weights do. "
            "The function works on a copy, in which they are two, and would then compute something "
            "else. Use jaxcau.interop.nnx_chunked, which keeps them tied."
        )


def _is_nnx_object(node: object) -> bool:
    return any(cls.__module__.startswith("flax.nnx") for cls in type(node).__mro__)


def _repeated_objects(tree: PyTree) -> list[object]:
    seen: dict[int, object] = {}
    repeated = []

    def note(node: object) -> bool:
        if _is_nnx_object(node):
            repeated.extend([node] * (id(node) in seen))
            seen[id(node)] = node
        return False

    jax.tree.leaves(tree, is_leaf=note)
    return repeated


def _with_leaves(tree: PyTree, leaves: Iterator[Leaf], copies: dict[int, PyTree]) -> PyTree:
    """`tree` with other leaves, in which an NNX object that occurs twice is still one."""
    asked = itertools.count()  # The first node that `is_leaf` is asked about is the root.
    children, structure = jax.tree.flatten(tree, is_leaf=lambda _: next(asked) > 0)
    if structure.num_nodes == structure.num_leaves:
        return next(leaves)
    copy = structure.unflatten([_with_leaves(child, leaves, copies) for child in children])
    return copies.setdefault(id(tree), copy) if _is_nnx_object(tree) else copy
