"""Checking what a hook returned, and finding which leaves it changed."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxcau.aliases import Leaf, PyTree
from jaxcau.jaxprs.lists import select, substitute
from jaxcau.layers import pytree
from jaxcau.layers.leaf_uses import Use, paths_of, uses_of
from jaxcau.primitives.guards import detach, keep_shared
from jaxcau.pytrees.statics import is_data, is_number, static_key

Changes = dict[int, Leaf]
"""New leaves of a layer, by their position in `jax.tree.leaves`."""


def unpack(layer: pytree.Node, hook: str, result: PyTree) -> tuple[PyTree, Changes]:
    """Check that a hook's `result` is `(output, layer)`. Return the output and the changes."""
    name = type(layer).__name__
    if not (isinstance(result, tuple) and len(result) == 2 and type(result[1]) is type(layer)):
        found = type(result).__name__
        if isinstance(result, tuple):
            found = f"({', '.join(type(part).__name__ for part in result)})"
        raise TypeError(
            f"{name}.{hook} must return (output, layer), with a {name} as the layer, but returned "
            f"{found}. Return `output, self` if nothing changes."
        )
    output, updated = result
    old_leaves, structure = jax.tree.flatten(layer)
    new_leaves, new_structure = jax.tree.flatten(updated)
    if new_structure != structure and (where := _difference(layer, updated, name)):
        raise ValueError(
            f"{name}.{hook} changed the structure of {where}. An update may change only the values "
            "of arrays: not static values, modes, or which fields are None."
        )
    pairs = enumerate(zip(old_leaves, new_leaves, strict=True))
    return output, {position: new for position, (old, new) in pairs if new is not old}


def _difference(old: PyTree, new: PyTree, path: str) -> str | None:
    """Return the path at which two trees first differ in structure, or None.

    A Python float that has become an array does not count as a difference.
    """
    if pytree.is_node(old) and type(new) is type(old):
        if (old._layout.training, old._layout.frozen) != (new._layout.training, new._layout.frozen):
            return f"{path} (its mode)"
        for old_field, new_field in zip(old._layout.fields, new._layout.fields, strict=True):
            if static_key(old_field.statics) != static_key(new_field.statics):
                return f"{path}.{old_field.name}"
        fields = zip(
            old._layout.children, pytree.flatten(old)[0], pytree.flatten(new)[0], strict=True
        )
        pairs = [(a, b, f"{path}.{field.name}") for field, a, b in fields]
    elif pytree.is_node(old) or pytree.is_node(new):
        return path
    else:
        old_parts, structure = jax.tree.flatten_with_path(old, is_leaf=pytree.is_node)
        new_parts, new_structure = jax.tree.flatten(new, is_leaf=pytree.is_node)
        if new_structure != structure:
            return path
        pairs = [
            (a, b, path + jax.tree_util.keystr(keys))
            for (keys, a), b in zip(old_parts, new_parts, strict=True)
            if pytree.is_node(a) or pytree.is_node(b)
        ]
    return next(filter(None, (_difference(*pair) for pair in pairs)), None)


def keep_types(layer: pytree.Node, hook: str, changes: Changes) -> Changes:
    """Check that each change keeps its leaf's shape and dtype, casting weakly typed values."""
    leaves = jax.tree.leaves(layer)
    kept = {}
    for position, new in changes.items():
        old = jax.typeof(leaves[position])
        found = jax.typeof(new) if is_data(new) or is_number(new) else None
        if found is not None and found.weak_type and not old.weak_type:
            new = lax.convert_element_type(new, jnp.result_type(old.dtype, new))
            found = jax.typeof(new)
        if found is None or (found.shape, found.dtype) != (old.shape, old.dtype):
            name = type(layer).__name__
            raise ValueError(
                f"{name}.{hook} changed {name}{paths_of(layer)[position]} from {old.str_short()} "
                f"to {found.str_short() if found else type(new).__name__}. An update must keep "
                "each field's shape and dtype: reshape or cast the new value, or build the layer "
                "with the right one."
            )
        kept[position] = new
    return kept


def guard(layer: pytree.Node, changes: Changes) -> Changes:
    """Stop the gradients of new state, and make a batch axis raise if it maps a shared leaf."""
    if not changes:
        return changes
    name, leaves, uses = type(layer).__name__, jax.tree.leaves(layer), uses_of(layer)
    paths = paths_of(layer)
    shared = [position for position in changes if uses[position] is not Use.CARRY]
    errors = [
        f"{name}{paths[position]} went in shared by the batch, but came out different for each "
        "example. Pool the new value (jaxcau.batch_mean, batch_sum, ...), or declare the field "
        "jaxcau.carry() if each example should have its own. If it is updated in a cond or "
        "while_loop whose predicate is per example, update it outside, with mask= or where=."
        for position in shared
    ]
    guarded = keep_shared([changes[i] for i in shared], [leaves[i] for i in shared], errors)
    changes = changes | dict(zip(shared, guarded, strict=True))
    positions = list(changes)
    detached = detach_state([changes[i] for i in positions], [uses[i] for i in positions])
    return dict(zip(positions, detached, strict=True))


def detach_state(leaves: Sequence[Leaf], uses: Sequence[Use]) -> list[Leaf]:
    """`leaves`, with no derivative through those that are state."""
    flags = [use is Use.STATE and is_data(leaf) for leaf, use in zip(leaves, uses, strict=True)]
    return substitute(leaves, flags, detach(select(leaves, flags)))


def apply(layer: pytree.Node, changes: Changes) -> PyTree:
    """`layer` with the changed leaves put in."""
    if not changes:
        return layer
    leaves, structure = jax.tree.flatten(layer)
    return structure.unflatten([changes.get(i, leaf) for i, leaf in enumerate(leaves)])
