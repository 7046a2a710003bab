"""Random bits, the same for a chunk as for the whole array.

With JAX's default generator, the bits of an element are the threefry hash of its row-major
position, as a 64-bit number. So a chunk can draw its own part of one big draw. Other generators
must draw the whole array at once.
"""

import functools
import math
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.random import threefry2x32_p

from jaxcau.interpreters.graph.nodes import Node
from jaxcau.interpreters.ways.chunks import Piece
from jaxcau.interpreters.ways.families.elementwise import elementwise
from jaxcau.interpreters.ways.way import Way, replaced, rule_for, same_axis
from jaxcau.jaxprs.tracing import Aval

_THREEFRY = "threefry2x32"
_INDEPENDENT = _THREEFRY, "threefry4x32", "philox2x32", "philox4x32"


def has_independent_keys(keys: Aval) -> bool:
    """Whether each key draws by itself. An array of `rbg` keys draws all from its first key."""
    return keys.dtype in map(jax.random.key_dtype, _INDEPENDENT)


@rule_for("random_seed", "random_fold_in")
def for_each_key(node: Node) -> Iterable[Way]:
    return elementwise(node) if has_independent_keys(node.outputs[0].aval) else ()


@rule_for("random_gamma", "random_poisson")
def rejection_sampler(node: Node) -> Iterable[Way]:
    """Only the axes of the keys can be cut, since a key's draws depend on one another."""
    keys = node.inputs[0]
    return same_axis(node, range(keys.ndim)) if has_independent_keys(keys.aval) else ()


@rule_for("random_bits", "random_split", "raw_bits")
def draw(node: Node) -> Iterable[Way]:
    """The result has the axes of the keys, and then those of `shape`."""
    (keys,), shape = node.inputs, node.params["shape"]
    width, streams = node.params.get("bit_width"), len(node.outputs)

    def apply(axis: int, piece: Piece, keys: Array) -> list[Array]:
        first, second = _hash_positions(keys, shape, axis, piece)
        if node.name == "random_split":
            data = jnp.stack([first, second], -1)
            return [jax.random.wrap_key_data(data, impl=jax.random.key_impl(keys))]
        dtype = node.outputs[0].aval.dtype
        if streams == 2:
            return [first.astype(dtype), second.astype(dtype)]
        if width == 64:
            return [first.astype(dtype) << 32 | second.astype(dtype)]
        return [(first ^ second).astype(dtype)]

    if has_independent_keys(keys.aval):
        yield from same_axis(node, range(keys.ndim))
    # The axes of `shape` can be cut if an element needs no more than the two words of one hash.
    is_threefry = keys.aval.dtype == jax.random.key_dtype(_THREEFRY)
    is_positional = is_threefry and jax.threefry_partitionable.value
    if is_positional and streams * (2 if width == 64 else 1) <= 2:
        for axis in range(len(shape)):
            yield Way([None], [keys.ndim + axis] * streams, functools.partial(apply, axis))


def _hash_positions(keys: Array, shape: Sequence[int], axis: int, piece: Piece) -> list[Array]:
    """The two threefry words for each element of one piece of a draw of `shape`.

    Horner's rule gives the row-major position, `position = position * length + index` for each
    axis, as the 32-bit halves `high` and `low`.
    """
    piece_shape = (*keys.shape, *replaced(shape, axis, piece.size))
    high = low = jnp.zeros(piece_shape, np.uint32)
    for i, length in enumerate(shape):
        index = piece.positions if i == axis else jnp.arange(length, dtype=_index_type(length))
        index = lax.broadcast_in_dim(index, piece_shape, (keys.ndim + i,))
        if math.prod(shape) <= 2**32:
            low = low * np.uint32(length % 2**32) + index.astype(np.uint32)
        else:
            high, low = _multiply_and_add(high, low, length, index)
    words = [
        lax.broadcast_in_dim(word, piece_shape, range(keys.ndim))
        for word in jnp.unstack(jax.random.key_data(keys), axis=-1)
    ]
    # On a mesh only `low` has the devices' axis, and the CPU's threefry does not broadcast.
    return threefry2x32_p.bind(*(x | low & 0 for x in (*words, high)), low)


def _index_type(length: int) -> type[np.unsignedinteger]:
    return np.uint32 if length <= 2**32 else np.uint64


def _multiply_and_add(high: Array, low: Array, factor: int, term: Array) -> tuple[Array, Array]:
    """`(high, low) * factor + term` in 64 bits, which JAX lacks unless x64 is enabled."""
    if factor >= 2**32:  # Only with x64 can an axis be this long.
        wide = high.astype(np.uint64) << 32 | low.astype(np.uint64)
        wide = wide * np.uint64(factor) + term.astype(np.uint64)
        return (wide >> 32).astype(np.uint32), wide.astype(np.uint32)
    multiplier, term = np.uint32(factor), term.astype(np.uint32)
    new_low = low * multiplier + term
    return high * multiplier + lax.mulhi(low, multiplier) + (new_low < term), new_low
