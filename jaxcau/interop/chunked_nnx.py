"""`chunked` for functions that change Flax NNX objects in place."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from jax.tree_util import KeyPath

import jaxcau
from jaxcau.aliases import Leaf, PyTree

_TAG = "jaxcau.nnx_chunked"


def nnx_chunked(
    f: Callable[..., PyTree] | None = None, in_axes: PyTree = 0, **options: Any
) -> Callable[..., PyTree]:
    """`jaxcau.chunked`, which also hands back what `f` changes in its NNX arguments, as `nnx.jit`
    does: parameters, statistics, random counters, the optimiser, and new attributes.

    It takes the arguments of `chunked`. Give None in `in_axes` for each NNX object.
    """
    if f is None:  # As a decorator.
        return functools.partial(nnx_chunked, in_axes=in_axes, **options)
    jaxcau.chunked(f, in_axes, **options)  # Bad options raise now.

    def pure(*pure_args: PyTree, **pure_kwargs: PyTree) -> PyTree:
        args, kwargs = _from_tree((pure_args, pure_kwargs), is_inner=True)
        # Other containers are copies, in which a change would be lost.
        objects = list(filter(_is_object, jax.tree.leaves((args, kwargs), is_leaf=_is_object)))
        before = _other_leaves((args, kwargs))
        result = f(*args, **kwargs)
        returned = jax.tree.leaves(result, is_leaf=lambda part: any(part is x for x in args))
        after = _other_leaves((args, kwargs))
        # A path starts with 0 for `args` or 1 for `kwargs`, and then names the argument.
        for path in before.keys() | after.keys():
            is_returned = path[0].idx == 0 and any(part is args[path[1].idx] for part in returned)
            if before.get(path) is not after.get(path) and not is_returned:
                place = ("args", "kwargs")[path[0].idx] + jax.tree_util.keystr(path[1:])
                raise ValueError(
                    f"The function changed {place} in place, which is not in an NNX object, so the "
                    "change would be lost. Return the changed argument, or change a copy of it."
                )
        return _to_tree((objects, result))

    @functools.wraps(f, updated=())
    def chunked_f(*args: PyTree, **kwargs: PyTree) -> PyTree:
        with nnx.update_context(_TAG):
            pure_args, pure_kwargs = _to_tree((args, kwargs))
            outputs = jaxcau.chunked(pure, in_axes, **options)(*pure_args, **pure_kwargs)
            return _from_tree(outputs, is_inner=False)[1]

    return chunked_f


def _to_tree(tree: PyTree) -> PyTree:
    """Each NNX object as its bare arrays. A split into variables would copy the `Ref` in one."""

    def split(context: Any, path: KeyPath, prefix: Any, node: Any) -> nnx.NodeStates:
        return nnx.NodeStates.from_split(*context.flatten(node, with_paths=False))

    return nnx.to_tree(tree, split_fn=split, ctxtag=_TAG)


def _from_tree(tree: PyTree, is_inner: bool) -> PyTree:
    def merge(context: Any, path: KeyPath, prefix: Any, states: nnx.NodeStates) -> Any:
        return context.unflatten(states.graphdef, *states.states)

    return nnx.from_tree(tree, merge_fn=merge, ctxtag=_TAG, is_inner=is_inner)


def _is_object(part: object) -> bool:
    return isinstance(part, nnx.Variable) or (
        nnx.graph.is_graph_node(part) and not isinstance(part, list | dict | tuple)
    )


def _other_leaves(tree: PyTree) -> dict[KeyPath, Leaf]:
    """The leaves by their paths, with each NNX object as one leaf."""
    return dict(jax.tree.leaves_with_path(tree, is_leaf=_is_object))
