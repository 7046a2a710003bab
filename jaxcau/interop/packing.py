"""Holding objects of another library in a layer: arrays by name, the rest as one static value."""

import dataclasses
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxcau.aliases import Leaf, PyTree, PyTreeDef

Module: TypeAlias = Any
"""A module of Equinox, Linen or NNX. Its class is the user's, and so are its attributes."""

_Pickled: TypeAlias = str | tuple[None, Leaf]
"""How a leaf that is not an array is pickled: a function's `module:name`, or `(None, leaf)`."""


def is_array(value: object) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic)


def is_number(value: object) -> bool:
    """Whether `value` is a Python number other than a bool."""
    return type(value) in (int, float, complex)


def numbers_as_arrays(tree: PyTree, *, weak: bool = True) -> PyTree:
    """Turn Python numbers into arrays. Flax trains and updates variables that hold them."""

    def convert(x: Leaf) -> Leaf:
        return jnp.asarray(x, None if weak else jnp.result_type(x)) if is_number(x) else x

    return jax.tree.map(convert, tree)


@dataclasses.dataclass(eq=False, repr=False)
class Opaque:
    """Makes any value static. It is compared with `==`, and need not be hashable.

    It is a dataclass because layers compare those field by field, and so tell a 2 from a 2.0.
    """

    value: Any
    label: str

    def __hash__(self) -> int:
        return hash(self.label)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Opaque):
            return False
        try:
            return self.value is other.value or bool(self.value == other.value)
        except ValueError:  # It holds arrays, and not the same ones.
            return False

    def __repr__(self) -> str:
        return self.label


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """A pytree without its arrays."""

    structure: PyTreeDef
    names: tuple[str | None, ...]
    """For each leaf, the name of the array, or None if it is not one."""
    others: tuple[tuple[type, Leaf], ...]
    """The other leaves, with their types, since 1 == 1.0 == True."""

    def fill(self, arrays: Mapping[str, Leaf]) -> PyTree:
        """Rebuild the tree around `arrays`. It is new, so the other library may mutate it."""
        others = (value for _, value in self.others)
        leaves = [next(others) if name is None else arrays[name] for name in self.names]
        return self.structure.unflatten(leaves)

    def __reduce__(self) -> tuple[Callable[..., "Blueprint"], tuple[object, ...]]:
        # The types are left out, since pickle refuses that of a function.
        others = [_global_name(value) or (None, value) for _, value in self.others]
        # Equinox's structures hold sentinels that do not survive pickle, though its modules do.
        tree = self.structure.unflatten(range(len(self.names)))
        return _restore_blueprint, (tree, self.names, others)


def _global_name(value: object) -> str | None:
    """The `module:name` of a function, if it has one.

    pickle cannot find a jitted function or a lambda by itself, and `eqx.nn.MLP` holds one of each.
    """
    name, home = getattr(value, "__name__", ""), inspect.getmodule(value)
    if name == "<lambda>" and home and home.__name__.startswith("equinox."):
        # Only a library's constant can be trusted to be the same function when it is loaded.
        name = next((key for key, member in vars(home).items() if member is value), name)
    for module in jax.nn, jax.numpy, jax.lax, home:
        if callable(value) and module and getattr(module, name, None) is value:
            return f"{module.__name__}:{name}"
    return None


def _restore_blueprint(
    tree: PyTree, names: tuple[str | None, ...], others: list[_Pickled]
) -> Blueprint:
    def restore(other: _Pickled) -> tuple[type, Leaf]:
        value = pkgutil.resolve_name(other) if isinstance(other, str) else other[1]
        return type(value), value

    return Blueprint(jax.tree.structure(tree), names, tuple(map(restore, others)))


def leaf_names(tree: PyTree, suffix: str = "") -> list[str]:
    """A distinct name for each leaf, such as `layers.0.weight`, with `suffix` cut off."""
    paths = [path for path, _ in jax.tree.leaves_with_path(tree)]
    names = [
        jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(suffix)
        for path in paths
    ]
    return names if len(set(names)) == len(names) else list(map(jax.tree_util.keystr, paths))


def pack(tree: PyTree, suffix: str = "") -> tuple[dict[str, Leaf], Blueprint]:
    """The arrays of `tree` by name, and a blueprint whose `fill` rebuilds it from them.

    `{"w": array, "act": "relu"}` gives `{"w": array}`, and the blueprint keeps `"relu"`.
    """
    leaves, structure = jax.tree.flatten(tree)
    pairs = list(zip(leaf_names(tree, suffix), leaves, strict=True))
    names = tuple(name if is_array(leaf) else None for name, leaf in pairs)
    others = tuple((type(leaf), leaf) for leaf in leaves if not is_array(leaf))
    arrays = {name: leaf for name, leaf in pairs if is_array(leaf)}
    return arrays, Blueprint(structure, names, others)
