"""What each leaf of a tree of layers is: a parameter, state, a carry or an input."""

import enum

import jax

from jaxcau.aliases import Leaf, PyTree
from jaxcau.layers import pytree
from jaxcau.layers.fields import FieldKind


class Use(enum.Enum):
    TRAINED = enum.auto()
    FIXED = enum.auto()
    """A parameter of a frozen layer, or one that was given as a Python float."""
    STATE = enum.auto()
    CARRY = enum.auto()
    OUTSIDE = enum.auto()
    """Not in any layer."""


SHARED = frozenset({Use.TRAINED, Use.FIXED, Use.STATE})
"""The uses for which the whole batch has one value."""


def uses_of(tree: PyTree) -> list[Use]:
    """The use of each leaf of `tree`, in the order of `jax.tree.leaves`."""
    uses: list[Use] = []
    for part in jax.tree.leaves(tree, is_leaf=pytree.is_node):
        _collect(part, Use.OUTSIDE, uses)
    return uses


def _collect(part: pytree.Node | Leaf, use: Use, uses: list[Use]) -> None:
    """Append the uses of the leaves of `part`, a layer or a leaf in a field with this `use`."""
    if not pytree.is_node(part):
        uses.append(use)
        return
    children, layout = pytree.flatten(part)
    for field, child in zip(layout.children, children, strict=True):
        # All below a carry field is carry. All below a state field is state, unless it is carry.
        if use is Use.CARRY or field.kind is FieldKind.CARRY:
            field_use = Use.CARRY
        elif use is Use.STATE or field.kind is FieldKind.STATE:
            field_use = Use.STATE
        else:
            field_use = Use.FIXED if layout.frozen else Use.TRAINED
        for path, inner in jax.tree.leaves_with_path(child, is_leaf=pytree.is_node):
            is_float = field.floats and jax.tree_util.keystr(path) in field.floats
            _collect(inner, Use.FIXED if is_float and field_use is Use.TRAINED else field_use, uses)


def paths_of(tree: PyTree) -> list[str]:
    """The path of each leaf, such as `.layers[1].mean`."""
    return [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]


def advice_on_state(tree: PyTree, position: int) -> str:
    """Advice to add to the error that a leaf has become mapped. Empty unless the leaf is state."""
    if uses_of(tree)[position] is not Use.STATE:
        return ""
    parts = jax.tree.leaves(tree, is_leaf=pytree.is_node)
    owners = [type(part).__name__ for part in parts for _ in jax.tree.leaves(part)]
    return (
        f" It is state of {owners[position]}. If that is called in a cond or while_loop whose "
        "predicate is per example, call it outside, with mask= or where=. If it has its batch on "
        "an inner vmap, pass axis_name=jaxcau.BATCH to pool over this axis too."
    )
