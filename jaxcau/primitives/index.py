"""`index_p`: the position of an example in its batch.

    first, counted = index_p.bind(*key, count=, devices=)

With no batch it gives `(0, False)`. Each batch axis multiplies `count` by its size and binds again,
so one equation stands for the `count` examples of the batch axes that it has met so far. `first` is
the row-major position of the first of those, and `counted` says whether there is any further batch
axis. `devices` is the number of such batches that the caller will number together, so that their
total can be checked against the range of int32.

The operand is optional, and is usually a random key. Axes on which it is mapped are skipped,
because the examples along them have different keys already.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from jaxcau.jaxprs.mapping import Size
from jaxcau.jaxprs.shardings import on_active_mesh
from jaxcau.jaxprs.tracing import Aval

index_p = core.Primitive("index")
index_p.multiple_results = True


@index_p.def_abstract_eval
def _index_type(*key: Array, count: Size, devices: int) -> list[Aval]:
    return [on_active_mesh(jax.core.ShapedArray((), np.dtype(t))) for t in (np.int32, bool)]


def example_index(*skipped: Array, devices: int = 1) -> Array:
    """The position on the batch axes, apart from those on which `skipped` is mapped."""
    return index_p.bind(*skipped, count=1, devices=devices)[0]


def key_for_example(key: Array) -> Array:
    """`fold_in(key, i)` for example `i` of those that share `key`; `key` itself if none do."""
    index, is_shared = index_p.bind(key, count=1, devices=1)
    return jnp.where(is_shared, jax.random.fold_in(key, index), key)
