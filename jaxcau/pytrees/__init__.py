"""Tools for any pytree. They know nothing of layers or batches.

JAX traces arrays, and everything else must be static. `statics` tells the two apart, and `skeleton`
separates them: `Skeleton.of({"w": array, "act": jnp.tanh})` gives `[array]` and the rest. Read
those two first. `structures` makes cache keys, and `axis_specs` reads `in_axes` and `out_axes`.
"""

from typing import Any, TypeAlias

PyTree: TypeAlias = Any
"""Any nesting of containers that JAX knows. Python's types cannot say more."""

Leaf: TypeAlias = Any
"""A leaf of a pytree: usually an array, but also a number, a string or a function."""

PyTreeDef: TypeAlias = Any
"""A `jax.tree_util.PyTreeDef`, which mypy does not accept as a type."""

AxisSpec: TypeAlias = Any
"""A value of `in_axes` or `out_axes`: an integer, None, or a tree prefix made of those."""
