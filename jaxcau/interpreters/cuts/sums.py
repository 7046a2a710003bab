"""Applies linear equations to the parts of a sum, without waiting for its total.

If `f` is linear, then `f(sum(parts)) == sum(f(part) for part in parts)`. So the body of a loop that
only adds up or stacks a weight's gradient can run on one chunk, without the others.

That must hold in the dtype, for every value, up to the rounding of a sum in another order. Much
that is linear on paper is not. A cast to float16 rounds the total, and not each part. A part of
`a.sum() - b.sum()` in uint32 may wrap around where the total does not, which a cast to a float
would keep. Parts of 0 and 1, divided by zero, add up to NaN and not to infinity.

In `total + b` the operand `b` is no part, and must be counted only once. It is turned into one: the
first chunk gets `b`, and the others get zero.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxcau.interpreters.graph.nodes import Node
from jaxcau.interpreters.ways.chunks import Chunk, as_part
from jaxcau.jaxprs import traits
from jaxcau.jaxprs.lists import select
from jaxcau.primitives.reductions import SUM, accumulator_dtype

_MOVES = traits.VIEWS - {"once"} | traits.REARRANGING
_SUMS = frozenset({"add", "add_any", "neg", "reduce_sum", "sub"})


def linear_operands(node: Node, is_part: Sequence[bool]) -> list[bool] | None:
    """Marks the operands in which `node` is jointly linear, given which ones are parts.

    `add` is linear in both operands together, and `mul` in either one alone. Returns None if a
    part is among the other operands, since the node must then wait for the total.
    """
    name, count = node.name, len(is_part)
    linear = [False] * count
    if name in _MOVES or _only_adds(node):
        linear = [True] * count
    elif name == "select_n":
        linear[1:] = [True] * (count - 1)
    elif name == "dynamic_update_slice":
        linear[:2] = True, True
    elif name == "dynamic_slice":
        linear[0] = True
    elif name == "convert_element_type":
        linear[0] = _is_exact_cast(node.inputs[0].aval.dtype, node.outputs[0].aval.dtype)
    elif name in ("mul", "div", "dot_general") and sum(is_part) == 1 and _scales(node, is_part):
        linear = list(is_part)
    return linear if all(select(linear, is_part)) else None


def _only_adds(node: Node) -> bool:
    """Whether it makes a longer sum of its operands. One of 8-bit floats rounds too much."""
    if not (node.name in _SUMS or (node.name == "pool" and node.params["reduction"] == SUM)):
        return False
    dtypes = (value.aval.dtype for value in node.outputs)
    return all(jnp.issubdtype(dtype, jnp.integer) or dtype.itemsize > 1 for dtype in dtypes)


def has_range_of_its_parts(dtype: DTypeLike) -> bool:
    """Whether a total of this type overflows only if the parts, in their wider type, do so too.

    One in bfloat16 is then read without being rounded first. XLA does the same to a product.
    """
    is_wide = jnp.issubdtype(dtype, jnp.inexact) and accumulator_dtype(dtype) == dtype
    return is_wide or dtype == jnp.bfloat16


def _is_exact_cast(old: DTypeLike, new: DTypeLike) -> bool:
    is_wider = jnp.issubdtype(new, jnp.inexact) and jnp.dtype(new).itemsize >= 4
    if old == new or not (is_wider and has_range_of_its_parts(old)):
        return old == new
    return jnp.finfo(new).bits >= jnp.finfo(old).bits


def _scales(node: Node, is_part: Sequence[bool]) -> bool:
    """Whether a product or quotient of one part and another operand distributes over the sum."""
    dtype = node.outputs[0].aval.dtype
    if any(value.aval.dtype != dtype for value in node.inputs):
        return False
    if jnp.issubdtype(dtype, jnp.integer):  # Products wrap around just as sums do.
        return node.name != "div"
    # Only a factor that is known, and that shrinks a part, is sure to make no infinity.
    other = node.inputs[is_part.index(False)].number()
    if other is None or not has_range_of_its_parts(dtype):
        return False
    if node.name == "div":
        return is_part[0] and 1 <= abs(other) < math.inf
    return node.name == "mul" and abs(other) <= 1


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
