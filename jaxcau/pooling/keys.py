"""A random key for each example."""

from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxcau import calls
from jaxcau.aliases import PyTree
from jaxcau.pooling.statistics import batch_index
from jaxcau.primitives.index import key_for_example
from jaxcau.pytrees.statics import is_array, is_key


def check_key(key: Any, name: str) -> None:
    is_legacy = is_array(key) and key.dtype == np.uint32 and key.ndim == 1
    if not (is_legacy or (is_key(key) and key.ndim == 0)):
        found = jax.typeof(key).str_short() if is_array(key) else type(key).__name__
        raise TypeError(
            f"{name} must be one key, such as jax.random.key(0), but is {found}. To give each "
            "example a key of your choice, map over the keys with vmap."
        )


def example_key(key: Array, x: PyTree, *, axis_name: Hashable | None = None) -> Array:
    """The key of the example that `x` belongs to: what a layer makes of its `rng=`.

    If the batch shares `key`, example `i` gets `jax.random.fold_in(key, i)`. A key that is mapped
    along with `x`, or that has no batch, is returned as it is.

    With `axis_name`, inside `shard_map` or `pmap`, the example's index across those devices is
    always folded in, so the keys are those that one device would give.
    """
    check_key(key, "The key of example_key")
    if axis_name is not None:
        return jax.random.fold_in(key, batch_index(x, axis_name=axis_name))
    return calls.call("example_key", _fold, (key, jax.tree.leaves(x)), _tagging, identity=_fold)


def _fold(key: Array, _: PyTree) -> Array:
    return key_for_example(key)


def _tagging(args: tuple[PyTree, ...]) -> calls.Tagging:
    """Only `x` finds the batch. A key that is mapped does not make an axis the batch."""
    count = len(args[1])
    return calls.Tagging(inputs=[False] + [True] * count, layer=[False] * (count + 1))
