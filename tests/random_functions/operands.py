"""What every operation uses to choose, and to fit its second operand to its first.

An operation takes `(a, b, pick)`, where `a` and `b` are real arrays of any shapes, and gives a real
array. `pick(n)` is its next choice among `n`. None of them knows where the batch is.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax

OPERATIONS = {}


def operation(function):
    OPERATIONS[function.__name__] = function
    return function


def one_of(pick, *options):
    return options[pick(len(options))]


def like(b, shape, pick):
    """`b`, brought to a shape that broadcasts to `shape`. Axes of equal length are paired."""
    paired = {}
    for axis in np.roll(range(b.ndim), pick(3)).tolist():
        free = [i for i, n in enumerate(shape) if n == b.shape[axis] and i not in paired.values()]
        if free:
            paired[axis] = one_of(pick, *free)
    b = b.mean([axis for axis in range(b.ndim) if axis not in paired])
    places = [paired[axis] for axis in sorted(paired)]
    return jnp.expand_dims(
        b.transpose(np.argsort(places).tolist()), [i for i in range(len(shape)) if i not in places]
    )


def spread(b, a, pick):
    return jnp.broadcast_to(like(b, a.shape, pick), a.shape)


def indices_from(b, length):
    """Some are negative, some repeated and some out of range."""
    return jnp.floor(jnp.sin(3 * b + 0.4) * (length + 2)).astype(int)


def vector_of(b, pick):
    axis = pick(b.ndim)
    return b.mean([i for i in range(b.ndim) if i != axis])


def coarse(a):
    """With many ties, and the derivative of `a`."""
    return jnp.floor(2 * lax.stop_gradient(a) + 0.3) / 2 + (a - lax.stop_gradient(a))


def small_integers(a):
    """Sums of these are exact in 16 bits, in any order."""
    return jnp.floor(3 * jnp.sin(a + 0.3))
