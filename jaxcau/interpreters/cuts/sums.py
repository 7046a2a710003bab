"""Which equations can be applied to each part of a sum, in place of its total.

A linear function of a sum is the sum of that function of the parts. So a loop that only adds up, or
stacks, a weight's gradient or an auxiliary loss does not have to wait for the other chunks.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jaxcau.interpreters.cuts.chunks import Chunk
from jaxcau.interpreters.cuts.graph import Node
from jaxcau.interpreters.cuts.program import as_part
from jaxcau.primitives.reductions import SUM, accumulator_dtype

_LINEAR_IN_ALL = frozenset(
    """add add_any broadcast_in_dim concatenate copy name neg optimization_barrier pad pvary
    reduce_sum reshape reshard rev sharding_constraint slice split squeeze stack stop_gradient sub
    tile transpose unstack""".split()  # noqa: SIM905
)


def linear_operands(node: Node, is_part: Sequence[bool]) -> list[bool] | None:
    """The operands that `node` is jointly linear in, if those include all that are parts."""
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
    return linear if all(a or not b for a, b in zip(linear, is_part, strict=True)) else None


def on_parts(
    node: Node, linear: Sequence[bool], is_part: Sequence[bool], chunk: Chunk, *operands: Array
) -> list[Array]:
    """Apply `node` to one chunk's parts. Like all parts, these are wider than 16 bits."""
    widened = [
        as_part(x, chunk)
        if own and not part
        else jnp.asarray(x, accumulator_dtype(value.aval.dtype))
        for x, value, own, part in zip(operands, node.inputs, linear, is_part, strict=True)
    ]
    dtype = accumulator_dtype(node.outputs[0].aval.dtype)
    keys = node.params.keys() & {"new_dtype", "preferred_element_type", "out_dtype"}
    return chunk.bind(node, *widened, **{k: dtype for k in keys if node.params[k] is not None})
