"""Operations that make a function too large: new axes, loops in loops, and neighbouring rows."""

import jax
import jax.numpy as jnp
from jax import lax

from .higher_order import _with_choices_made
from .operands import like, one_of, operation, vector_of


def made_inside(pick, length):
    """A vector that no argument has an axis for."""
    if pick(2):
        return jax.random.normal(jax.random.key(pick(3)), (length,))
    return jnp.sin(1.7 * jnp.arange(length))


def length_near(a, pick):
    """Mostly unrelated to any other, and now and then equal to one by chance."""
    return max(a.shape) + one_of(pick, 0, 1, -1, 3, max(a.shape)) or 1


@operation
def new_axis(a, b, pick):
    """It goes through a wide value, along an axis of its own."""
    other = made_inside(pick, length_near(a, pick)).astype(a.dtype)
    wide = jnp.tanh(a[..., None] * other + like(b, a.shape, pick)[..., None])
    match pick(4):
        case 0:
            return wide.mean(-1)
        case 1:
            return jax.nn.softmax(wide, pick(wide.ndim)) @ other
        case 2:
            return wide.mean(tuple(range(a.ndim)))
    return jnp.mean(wide - wide.mean(pick(wide.ndim), keepdims=True) * other, -1)


@operation
def attend(a, b, pick):
    """Across the longest axes of two values, which need not be related."""
    queries, keys = (
        jnp.sin(vector_of(x, pick)[:, None] * jnp.arange(1.0, 4.0, dtype=a.dtype)) for x in (a, b)
    )
    scores = queries @ keys.T
    if pick(2):
        scores = jnp.where(jnp.tri(*scores.shape, dtype=bool), scores, -1e9)
    return jax.nn.softmax(scores, one_of(pick, 1, 1, 0)) @ keys


def _move(a, b, pick):
    """One shift, stride, pad or window along the longest axis."""
    axis = a.shape.index(length := max(a.shape))
    along = lambda *bounds: lax.slice_in_dim(a, *bounds, axis=axis)
    padded = lambda *ends: [ends if i == axis else (0, 0) for i in range(a.ndim)]
    window = lambda n: [n if i == axis else 1 for i in range(a.ndim)]
    match pick(10) if length > 3 else 2:
        case 0:
            return along(1, None) * jnp.cos(along(0, -1))
        case 1:
            return along(pick(2), None, 2 + pick(2))
        case 2:
            mode = one_of(pick, "constant", "edge", "reflect", "wrap")
            return jnp.pad(a, padded(pick(3), pick(3)), mode)
        case 3:
            return a - jnp.roll(a, one_of(pick, 1, -1, 2, length // 2), axis) / 2
        case 4:
            return a * jnp.cos(jnp.flip(a, axis))
        case 5:
            first, combine = one_of(pick, (0.0, lax.add), (-jnp.inf, lax.max))
            sizes = window(2 + pick(2)), window(1 + pick(2))
            return lax.reduce_window(a, first, combine, *sizes, one_of(pick, "SAME", "VALID"))
        case 6:
            return jnp.repeat(a, 2, axis) if length < 40 else jnp.diff(a, 2, axis)
        case 7:
            inner = [slice(1, -1) if i == axis else slice(None) for i in range(a.ndim)]
            return a.at[tuple(inner)].add(along(2, None) - along(0, -2))
    rows = jnp.moveaxis(a, axis, -1)
    kernel = jnp.sin(b.mean() + jnp.arange(2.0 + pick(2))).astype(a.dtype)[None, None]
    steps = one_of(pick, (1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 2) if length > 5 else (3, 1, 1))
    stride, *dilations = ([n] for n in steps)
    flat = rows.reshape(-1, 1, length)
    y = lax.conv_general_dilated(flat, kernel, stride, [(pick(3), pick(3))], *dilations)
    return jnp.moveaxis(y.reshape(*rows.shape[:-1], -1), -1, axis)


@operation
def neighbours(a, b, pick):
    for _ in range(1 + pick(4)):
        a = _move(jnp.tanh(a), b, pick)
    return a


def _on_a_vector(v, b, pick):
    """A step of a loop, which keeps the shape of `v` and mostly has something wide inside."""
    match pick(4):
        case 0:
            return v + jnp.sin(v[:, None] - v).mean(pick(2))
        case 1:
            return jax.nn.softmax(v[:, None] * v) @ v + b.mean()
        case 2:
            return v + (jnp.roll(v, 1) - jnp.roll(v, -1)) * b.mean()
    wide = jnp.tanh(v[:, None] * made_inside(pick, 9).astype(v.dtype))
    return jnp.mean(wide - wide.mean(0) / 2, 1) + v


@operation
def loops(a, b, pick):
    """One loop or two, which read a large constant or a table, and stack what they compute."""
    v, step = vector_of(a, pick), _with_choices_made(_on_a_vector, pick, 5)
    matrix = jnp.cos(v[:, None] - v * b.mean()) / len(v)
    kind, stacks, length = pick(5), pick(3), one_of(pick, 2, 3, 5, 9, 17)
    table = jnp.sin(jnp.arange(length)[:, None] + v)

    def body(h, t):
        match kind:
            case 0:
                h = step(matrix @ h + h, b)
            case 1:
                h = step(h + table[t], b)
            case 2:
                h = lax.scan(lambda h, _: (step(h + h @ matrix, b), None), h, length=2)[0]
            case 3:
                h = lax.cond(t % 2 == 0, lambda h: matrix @ h, lambda h: step(h, b), h)
            case _:
                h = step(h, b)
        return h, (None, h, jnp.sum(h * h))[stacks]

    body = one_of(pick, body, body, jax.checkpoint(body))
    last, ys = lax.scan(body, v, jnp.arange(length), reverse=pick(4) == 0)
    return last if ys is None else one_of(pick, ys, last + ys.mean(0))


@operation
def recording(a, b, pick):
    """A loop that writes one row of its carry at each step."""
    v, step, length = vector_of(a, pick), _with_choices_made(_on_a_vector, pick, 5), 2 + pick(7)
    method, offset = one_of(pick, "set", "add"), pick(2)

    def body(t, carry):
        h = step(carry[0], b)
        return h, getattr(carry[1].at[t + offset], method)(h)

    return lax.fori_loop(0, length, body, (v, jnp.ones((length + pick(3), 1), v.dtype) * v))[1]


@operation
def solver(a, b, pick):
    v = vector_of(a, pick)
    matrix = jnp.exp(-((v[:, None] - v) ** 2)) / len(v) + (2 + jnp.tanh(b.mean())) * jnp.eye(len(v))
    return jax.scipy.sparse.linalg.cg(matrix, jnp.cos(v), tol=0, atol=1e-30, maxiter=3)[0]


@operation
def chain(a, b, pick):
    """It has no axis to cut all the way."""
    for _ in range(3 + pick(4)):
        a = jnp.tanh(jnp.fft.fftn(a.reshape(-1)).real.reshape(a.shape) / a.size + a) + b.mean()
    return a
