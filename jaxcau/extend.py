"""The names needed to add a way of pooling, or to teach `chunked` how to cut a primitive.

- A new reduction over the batch: subclass `Reduction`, and call `pool` in a `pooling_function`.
- A new pooling primitive: `register_pooling_primitive`, `implement` and `register_batching`, whose
  rule gets an `Axis` and asks `is_batch_axis`.
- A way to cut a primitive into chunks: `register_cuts`, with a rule that returns `Way`s.

docs/inside-layers.md and docs/inside-chunked.md have a worked example of each.
"""

import functools
from collections.abc import Callable
from typing import Any

from jaxcau import calls
from jaxcau.interpreters.ways.chunks import Piece
from jaxcau.interpreters.ways.families.foreign import register_cuts
from jaxcau.interpreters.ways.way import Along, Carry, Near, Way
from jaxcau.jaxprs.mapping import Axis, register_batching
from jaxcau.primitives.axes import PartialBatchError, is_batch_axis
from jaxcau.primitives.finding_pools import register_pooling_primitive
from jaxcau.primitives.pool import pool, pool_p
from jaxcau.primitives.reducing import Reduction
from jaxcau.rules.lowering import implement

__all__ = [
    "Along",
    "Axis",
    "Carry",
    "Near",
    "PartialBatchError",
    "Piece",
    "Reduction",
    "Way",
    "implement",
    "is_batch_axis",
    "pool",
    "pool_p",
    "pooling_function",
    "register_batching",
    "register_cuts",
    "register_pooling_primitive",
]


def pooling_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make `function` find its batch from its array arguments, as `batch_sum` does.

    A pooling primitive does not decide which vmap is the batch. It follows the decision of the call
    around it, and this decorator supplies that call. So bind such primitives inside one of these.
    """
    name = getattr(function, "__name__", type(function).__name__)

    def run(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return function(*args, **kwargs)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return calls.call(name, run, (args, kwargs), calls.all_inputs, identity=function)

    return call
