"""Names for what Python's types cannot say. Any part of jaxcau may import them."""

from typing import Any, TypeAlias

PyTree: TypeAlias = Any
"""Any nesting of containers that JAX knows."""

Leaf: TypeAlias = Any
"""A leaf of a pytree: usually an array, but also a number, a string or a function."""

PyTreeDef: TypeAlias = Any
"""A `jax.tree_util.PyTreeDef`, which mypy does not accept as a type."""

AxisSpec: TypeAlias = Any
"""A value of `in_axes` or `out_axes`: an integer, None, or a tree prefix made of those."""
