"""Holding objects of another library in a layer: arrays by name, the rest as one static value."""

import dataclasses
import pkgutil
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np


def is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic)


class Opaque:
    """Makes any value static. It is compared with `==`, and need not be hashable."""

    def __init__(self, value: Any, label: str) -> None:
        self.value, self.label = value, label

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

    structure: Any
    names: tuple[str | None, ...]
    """For each leaf, the name of the array, or None if it is not one."""
    others: tuple[tuple[type, Any], ...]
    """The other leaves, with their types, since 1 == 1.0 == True."""

    def fill(self, arrays: Mapping[str, Any]) -> Any:
        """A new tree, which the other library is free to change in place."""
        others = (value for _, value in self.others)
        leaves = [next(others) if name is None else arrays[name] for name in self.names]
        return self.structure.unflatten(leaves)

    def __reduce__(self) -> Any:
        # pickle cannot find a jitted function, such as the jax.nn.relu in an MLP, by itself.
        names = [_name_in_jax(value) for _, value in self.others]
        others = [name or pair for name, pair in zip(names, self.others, strict=True)]
        # Equinox's structures hold sentinels that do not survive pickle, though its modules do.
        tree = self.structure.unflatten(range(len(self.names)))
        return _restore_blueprint, (tree, self.names, others)


def _name_in_jax(value: Any) -> str | None:
    name = getattr(value, "__name__", "")
    for module in jax.nn, jax.numpy:
        if callable(value) and getattr(module, name, None) is value:
            return f"{module.__name__}:{name}"
    return None


def _restore_blueprint(tree: Any, names: Any, others: list[Any]) -> Blueprint:
    def restore(other: Any) -> tuple[type, Any]:
        value = pkgutil.resolve_name(other) if isinstance(other, str) else other[1]
        return type(value), value

    return Blueprint(jax.tree.structure(tree), names, tuple(map(restore, others)))


def leaf_names(tree: Any, suffix: str = "") -> list[str]:
    """A name of its own for each leaf, such as `layers.0.weight`, with `suffix` cut off."""
    paths = [path for path, _ in jax.tree.leaves_with_path(tree)]
    names = [
        jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(suffix)
        for path in paths
    ]
    return names if len(set(names)) == len(names) else list(map(jax.tree_util.keystr, paths))


def pack(tree: Any, suffix: str = "") -> tuple[dict[str, Any], Blueprint]:
    """The arrays of `tree` by name, and the rest."""
    leaves, structure = jax.tree.flatten(tree)
    pairs = list(zip(leaf_names(tree, suffix), leaves, strict=True))
    names = tuple(name if is_array(leaf) else None for name, leaf in pairs)
    others = tuple((type(leaf), leaf) for leaf in leaves if not is_array(leaf))
    arrays = {name: leaf for name, leaf in pairs if is_array(leaf)}
    return arrays, Blueprint(structure, names, others)
