"""Functions over any pytree that holds layers."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp

from jaxcau.aliases import AxisSpec, Leaf, PyTree
from jaxcau.layers import pytree
from jaxcau.layers.leaf_uses import Use, uses_of
from jaxcau.pytrees.statics import is_array

T = TypeVar("T")


def set_mode(tree: T, *, training: bool | None = None, frozen: bool | None = None) -> T:
    """`tree` with the given flags set in every layer."""

    def visit(part: PyTree) -> PyTree:
        if not pytree.is_node(part):
            return part
        children, old = pytree.flatten(part)
        new = old.with_mode(
            old.training if training is None else training, old.frozen if frozen is None else frozen
        )
        return new.unflatten(type(part), jax.tree.map(visit, children, is_leaf=pytree.is_node))

    return jax.tree.map(visit, tree, is_leaf=pytree.is_node)


def set_training(tree: T, flag: bool) -> T:
    """A copy of `tree` with every layer in training mode, or in evaluation mode."""
    if not isinstance(flag, bool):
        raise TypeError(
            f"set_training takes a Python bool, not {type(flag).__name__}: the mode is part of a "
            "layer's structure. Under jit, make the flag a static argument."
        )
    return set_mode(tree, training=flag)


def _without_modes(tree: T) -> T:
    return set_mode(tree, training=True, frozen=False)


def _is_none(value: object) -> bool:
    return value is None


def split(tree: T) -> tuple[T, T]:
    """`(params, rest)`: the trainable inexact arrays of `tree`, and all else.

    Each has None where the other has a value. The modes stay with `rest`, so the structure of
    `params`, and of an optimiser's state, is the same in training and in evaluation.
    """
    leaves, structure = jax.tree.flatten(tree)
    params, rest = [], []
    for leaf, use in zip(leaves, uses_of(tree), strict=True):
        is_inexact = is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)
        is_trained = is_inexact and use in (Use.TRAINED, Use.OUTSIDE)
        params.append(leaf if is_trained else None)
        rest.append(None if is_trained else leaf)
    return _without_modes(structure.unflatten(params)), structure.unflatten(rest)


def merge(params: T, rest: T) -> T:
    """The inverse of `split`: `rest`, with each value that `params` has put in its place."""
    structure = jax.tree.structure(rest, is_leaf=_is_none)
    pairs = _zip_leaves("merge", rest, params, is_leaf=_is_none)
    return structure.unflatten([other if param is None else param for other, param in pairs])


def axes(layer: PyTree) -> AxisSpec:
    """The tree for `in_axes` and `out_axes`: 0 on the carry fields and None elsewhere."""
    specs = [0 if use is Use.CARRY else None for use in uses_of(layer)]
    return jax.tree.structure(layer).unflatten(specs)


def map_carry(f: Callable[..., Leaf], layer: T, *others: PyTree) -> T:
    """`jax.tree.map` over the carry fields alone. All other leaves are those of `layer`."""
    rows = zip(_zip_leaves("map_carry", layer, *others), uses_of(layer), strict=True)
    leaves = [f(*row) if use is Use.CARRY else row[0] for row, use in rows]
    return jax.tree.structure(layer).unflatten(leaves)


def _zip_leaves(
    caller: str, *trees: PyTree, is_leaf: Callable[[PyTree], bool] | None = None
) -> list[tuple[Leaf, ...]]:
    """The matching leaves of trees that may differ in their modes and in nothing else."""
    flat = [jax.tree.flatten(_without_modes(tree), is_leaf=is_leaf) for tree in trees]
    for _, structure in flat[1:]:
        if structure != flat[0][1]:
            raise ValueError(
                f"The arguments of {caller} must come from the same model, but their structures "
                f"differ:\n  {flat[0][1]}\n  {structure}"
            )
    return list(zip(*(leaves for leaves, _ in flat), strict=True))
