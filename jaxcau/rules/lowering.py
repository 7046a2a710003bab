"""What each primitive computes once no transformation is left, so that no more vmaps can come.

One function serves as both the eager implementation and the lowering.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core
from jax.typing import ArrayLike

from jaxcau.jaxprs import compat
from jaxcau.jaxprs.compat import Effects, Jaxpr
from jaxcau.jaxprs.mapping import Size
from jaxcau.jaxprs.shardings import cast_like
from jaxcau.jaxprs.tracing import Aval
from jaxcau.primitives.call import layer_cau_p, run_body
from jaxcau.primitives.guards import detach_p, keep_shared_p
from jaxcau.primitives.index import index_p
from jaxcau.primitives.pool import pool_p
from jaxcau.primitives.probe import probe_p
from jaxcau.primitives.reducing import Axes, Names, Reduction, reduce_locally
from jaxcau.primitives.tags import NUM_TAGS, tag_p
from jaxcau.primitives.whole import Operator, whole_p
from jaxcau.rules import missing_batch


def run_call(
    *values: Array, body: Jaxpr, name: str, met_ambiguous_axis: bool, strict: bool
) -> list[Array]:
    missing_batch.check_has_batch(name, body, met_ambiguous_axis)
    return run_body(body, values[NUM_TAGS:])


def run_tag(*values: Array, shape: tuple[Size, ...]) -> ArrayLike:
    is_symbolic = not all(isinstance(size, int) for size in shape)
    return (jnp if is_symbolic else np).zeros(shape, bool)


def run_pool(*parts: Array, reduction: Reduction, axes: Axes, spans: Names) -> list[Array]:
    return reduce_locally(reduction, parts, axes)


def run_index(*key: Array, count: Size, devices: int) -> list[Array]:
    return [jnp.int32(0), jnp.asarray(False)]


def run_whole(
    *operands: Array, operator: Operator, out_avals: Sequence[Aval], out_effects: Effects
) -> list[Array]:
    return list(map(cast_like, operator(*operands), out_avals))


def run_detach(*values: Array) -> Sequence[Array]:
    return values


def run_keep_shared(*values: Array, errors: Sequence[str]) -> Sequence[Array]:
    return values[: len(errors)]


def implement(primitive: core.Primitive, implementation: Callable[..., Any]) -> None:
    """Use one function, written with JAX operations, to run `primitive` eagerly and under jit."""
    primitive.def_impl(implementation)
    compat.register_lowering(primitive, implementation)


implement(layer_cau_p, run_call)
implement(tag_p, run_tag)
implement(pool_p, run_pool)
implement(index_p, run_index)
implement(whole_p, run_whole)
implement(probe_p, lambda **_: [])
implement(detach_p, run_detach)
implement(keep_shared_p, run_keep_shared)
