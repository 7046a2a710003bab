"""Reading `in_axes` and `out_axes`."""

import operator
from typing import Any

import jax


def flat_axes(spec: Any, tree: Any, name: str) -> list[int | None]:
    """The axis of each leaf of `tree`, from `spec`, a prefix of it. `name` is for errors."""
    if isinstance(spec, list) and isinstance(tree, tuple):
        spec = tuple(spec)
    entries, structure = jax.tree.flatten(spec, is_leaf=lambda entry: entry is None)
    for entry in entries:
        if entry is not None and (isinstance(entry, bool) or not hasattr(entry, "__index__")):
            raise TypeError(f"{name} must hold only integers and None, but has {entry!r}.")
    try:
        subtrees = structure.flatten_up_to(tree)
    except ValueError:
        raise ValueError(
            f"{name} must be an integer, None, or a prefix of the tree that it describes, but "
            f"{spec!r} does not fit {jax.tree.structure(tree)}."
        ) from None
    return [
        None if entry is None else operator.index(entry)
        for entry, subtree in zip(entries, subtrees, strict=True)
        for _ in range(jax.tree.structure(subtree).num_leaves)
    ]
