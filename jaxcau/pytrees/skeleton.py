"""Taking the arrays out of a pytree, and putting others back."""

import dataclasses
from collections.abc import Hashable, Sequence

import jax

from jaxcau.aliases import Leaf, PyTree, PyTreeDef
from jaxcau.jaxprs.lists import reject, select, substitute
from jaxcau.pytrees.statics import is_data, static_key
from jaxcau.pytrees.structures import structure_key


@dataclasses.dataclass(frozen=True)
class Skeleton:
    """A pytree without its data: the structure, and the static leaves."""

    structure: PyTreeDef
    is_data: tuple[bool, ...]
    leaves: tuple[Leaf, ...]
    """All the leaves, with None in place of each one that is data."""

    @classmethod
    def of(cls, tree: PyTree) -> tuple[list[Leaf], "Skeleton"]:
        """Return the leaves of `tree` that are data, and the skeleton that is left."""
        leaves, structure = jax.tree.flatten(tree)
        return cls.from_leaves(structure, leaves, list(map(is_data, leaves)))

    @classmethod
    def from_leaves(
        cls, structure: PyTreeDef, leaves: Sequence[Leaf], flags: Sequence[bool]
    ) -> tuple[list[Leaf], "Skeleton"]:
        """Like `of`, for a tree that is already flat. `flags` says which leaves are data."""
        holes = tuple(substitute(leaves, flags, [None] * len(leaves)))
        return select(leaves, flags), cls(structure, tuple(flags), holes)

    def fill(self, data: Sequence[Leaf]) -> PyTree:
        """Return the tree, with `data` in place of the leaves that were taken out."""
        return self.structure.unflatten(substitute(self.leaves, self.is_data, data))

    def key(self) -> Hashable:
        """Return a cache key, which does not keep the functions in the tree alive."""
        statics = tuple(map(static_key, reject(self.leaves, self.is_data)))
        return structure_key(self.structure), self.is_data, statics
