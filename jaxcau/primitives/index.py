"""`index_p`: where an example stands in its batch.

    first, counted = index_p.bind(*key, count=)

`count` examples have been gathered by inner batch axes. `first` is the row-major position of the
first of them, and `counted` says whether any further batch axis was met. With a key as its
operand, it skips the axes on which that key is mapped.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxcau.jaxprs.shardings import on_active_mesh

index_p = core.Primitive("index")
index_p.multiple_results = True


@index_p.def_abstract_eval
def _index_type(*key: Any, count: Any) -> list[Any]:
    return [on_active_mesh(jax.core.ShapedArray((), np.dtype(t))) for t in (np.int32, bool)]


def example_index(*skipped: jax.Array) -> jax.Array:
    """The position on the batch axes, apart from those on which `skipped` is mapped."""
    return index_p.bind(*skipped, count=1)[0]


def key_for_example(key: jax.Array) -> jax.Array:
    """`fold_in(key, i)` for example `i` of those that share `key`; `key` itself if none do."""
    index, is_shared = index_p.bind(key, count=1)
    return jnp.where(is_shared, jax.random.fold_in(key, index), key)
