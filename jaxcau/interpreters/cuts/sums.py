"""Applies linear equations to the parts of a sum, without waiting for its total.

If `f` is linear, then `f(sum(parts)) == sum(f(part) for part in parts)`. So the body of a loop that
only scales, adds up or stacks a weight's gradient can run on one chunk, without the others.

In `total + b` the operand `b` is no part, and must be counted only once. It is turned into one: the
first chunk gets `b`, and the others get zero.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jaxcau.interpreters.cuts.chunks import Chunk
from jaxcau.interpreters.cuts.graph import Node
from jaxcau.interpreters.cuts.program import as_part
from jaxcau.jaxprs.lists import select
from jaxcau.primitives.reductions import SUM, accumulator_dtype

_LINEAR_IN_ALL = frozenset(
    """add add_any broadcast_in_dim concatenate copy name neg optimization_barrier pad pvary
    reduce_sum reshape reshard rev sharding_constraint slice split squeeze stack stop_gradient sub
    tile transpose unstack""".split()  # noqa: SIM905
)


def linear_operands(node: Node, is_part: Sequence[bool]) -> list[bool] | None:
    """Marks the operands in which `node` is jointly linear, given which ones are parts.

    `add` is linear in both operands together, and `mul` in either one alone. Returns None if a
    part is among the other operands, since the node must then wait for the total.
    """
    name, count = node.name, len(is_part)
    old = node.inputs[0].aval.dtype
    new = node.outputs[0].aval.dtype if node.outputs else old
    linear = [False] * count
    if name in _LINEAR_IN_ALL or (name == "pool" and node.params["reduction"] == SUM):
        linear = [True] * count
    elif name in ("mul", "dot_general") and sum(is_part) == 1:
        linear = list(is_part)
    elif name == "select_n":
        linear[1:] = [True] * (count - 1)
    elif name == "dynamic_update_slice":
        linear[:2] = True, True
    elif name == "div":
        linear[0] = jnp.issubdtype(new, jnp.inexact)
    elif name == "convert_element_type":
        # A narrow integer may have wrapped around, which a float does not repeat.
        is_exact = jnp.issubdtype(old, jnp.inexact) or old.itemsize >= 4
        linear[0] = old == new or (is_exact and jnp.issubdtype(new, jnp.inexact))
    elif name == "dynamic_slice":
        linear[0] = True
    return linear if all(select(linear, is_part)) else None


def on_parts(
    node: Node, linear: Sequence[bool], is_part: Sequence[bool], chunk: Chunk, *operands: Array
) -> list[Array]:
    """Applies `node` to one chunk's parts. Parts of 16-bit sums are kept in 32 bits."""
    widened = [
        as_part(x, chunk)
        if is_linear and not part
        else jnp.asarray(x, accumulator_dtype(value.aval.dtype))
        for x, value, is_linear, part in zip(operands, node.inputs, linear, is_part, strict=True)
    ]
    dtype = accumulator_dtype(node.outputs[0].aval.dtype)
    keys = node.params.keys() & {"new_dtype", "preferred_element_type", "out_dtype"}
    return chunk.bind(node, *widened, **{k: dtype for k in keys if node.params[k] is not None})
