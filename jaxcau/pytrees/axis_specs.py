"""Reading `in_axes` and `out_axes`."""

import operator
import reprlib
import textwrap

import jax

from jaxcau.aliases import AxisSpec, PyTree


def flat_axes(spec: AxisSpec, tree: PyTree, name: str) -> list[int | None]:
    """Return the axis of each leaf of `tree`, given `spec`, a prefix of it. `name` is for errors.

    >>> flat_axes((0, None), ([1.0, 2.0], 3.0), "in_axes")
    [0, 0, None]
    """
    if isinstance(spec, list) and isinstance(tree, tuple):
        spec = tuple(spec)
    entries, structure = jax.tree.flatten(spec, is_leaf=lambda entry: entry is None)
    for entry in entries:
        if entry is not None and (isinstance(entry, bool) or not hasattr(entry, "__index__")):
            raise TypeError(f"{name} must hold only integers and None, but has {entry!r}.")
    # jax.tree.broadcast would rebuild the user's nodes around integers, which some classes refuse.
    try:
        subtrees = structure.flatten_up_to(tree)
    except ValueError:
        if type(spec) is type(tree) is tuple and len(spec) != len(tree):
            reason = f"it has {len(spec)} entries, for {len(tree)} values"
        else:
            found = textwrap.shorten(str(jax.tree.structure(tree)), 120, placeholder=" ...")
            reason = f"{reprlib.repr(spec)} does not fit {found}"
        raise ValueError(
            f"{name} must be an integer, None, or a prefix of the tree that it describes, but "
            f"{reason}."
        ) from None
    return [
        None if entry is None else operator.index(entry)
        for entry, subtree in zip(entries, subtrees, strict=True)
        for _ in range(jax.tree.structure(subtree).num_leaves)
    ]
