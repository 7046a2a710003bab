"""Writes whose update is computed from their own target, as in `x.at[1:].set(2 * x[:-1])`.

XLA writes in place, and must not fuse such an update into the write. Before JAX 0.12.2 its CPU
backend does so if it sees the target through a reshape, and then reads entries that it has already
overwritten. Chunks bring reshapes of their own, so each such update is put into memory first.
"""

import collections
from collections.abc import Sequence

from jaxcau.interpreters.graph.costs import is_light
from jaxcau.interpreters.graph.nodes import Node, Value

# XLA is not expected to fuse more operations than this.
_MOST_FUSED = 256


def update_from_its_target(node: Node, inputs: Sequence[Value]) -> int | None:
    """The position of the update, if `node` writes one that may read the target's memory."""
    if node.name != "dynamic_update_slice" and not node.name.startswith("scatter"):
        return None
    position = 1 if node.name == "dynamic_update_slice" else 2
    target, update = inputs[0], inputs[position]
    if target.number() is not None or update.size <= 1:
        return None
    fused = _fused_into(update)
    # Light work may turn out to be the identity, so its operand may be the target too.
    is_shared = any(x.size == target.size and x in fused for x in _fused_into(target))
    return position if is_shared or len(fused) > _MOST_FUSED else None


def _fused_into(value: Value) -> set[Value]:
    """`value`, and what a kernel that computes it might compute or read."""
    found, nearest = {value}, collections.deque([value])
    while nearest and len(found) <= _MOST_FUSED:
        source = nearest.popleft().producer
        if source and is_light(source) and not source.params.get("is_stored"):
            nearest += (x for x in source.inputs if x not in found)
            found.update(source.inputs)
    return found
