"""Operations on two real arrays of any shapes. None of them knows where the batch is.

Each takes `(a, b, pick)` and gives a real array. `pick(n)` is its next choice among `n`.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

OPERATIONS = {}
KEY = 11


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


@operation
def elementwise(a, b, pick):
    return one_of(pick, jnp.tanh, jnp.sin, jax.nn.gelu, jax.nn.softplus, coarse, jnp.negative)(a)


@operation
def binary(a, b, pick):
    options = jnp.add, jnp.multiply, jnp.subtract, jnp.logaddexp, lambda x, y: x / (2 + y * y)
    return one_of(pick, *options, lambda x, y: jnp.where(y > 0.1, x, 1.0))(
        a, like(b, a.shape, pick)
    )


@operation
def outer(a, b, pick):
    return jnp.sin(a[..., None] - vector_of(b, pick))


@operation
def contract(a, b, pick):
    pairs = [(i, j) for i, m in enumerate(a.shape) for j, n in enumerate(b.shape) if m == n]
    if not pairs:
        return outer(a, b, pick)
    i, j = one_of(pick, *pairs)
    batch = [(k, m) for k, m in pairs if k != i and m != j][: pick(2)]
    numbers = ((i,), (j,)), (tuple(k for k, _ in batch), tuple(m for _, m in batch))
    return jnp.tanh(lax.dot_general(a, b, numbers) / a.shape[i])


@operation
def reduce(a, b, pick):
    options = jnp.sum, jnp.mean, jnp.max, jnp.min, jnp.var, jax.nn.logsumexp
    function = one_of(pick, *options, lambda x, *rest, **k: jnp.prod(jnp.cos(x), *rest, **k))
    axis = one_of(pick, pick(a.ndim), pick(a.ndim), None)
    total = function(a, axis, keepdims=True)
    return one_of(pick, total, a - total, a * total)


@operation
def softmax(a, b, pick):
    return one_of(pick, jax.nn.softmax, jax.nn.log_softmax)(a, pick(a.ndim))


@operation
def padded_mean(a, b, pick):
    is_real = like(b, a.shape, pick) > -0.2
    padded = jnp.where(is_real, a, jnp.nan)
    count = jnp.maximum(jnp.broadcast_to(is_real, a.shape).sum(axis := pick(a.ndim)), 1)
    return a - jnp.expand_dims(jnp.nansum(padded, axis) / count, axis)


@operation
def select(a, b, pick):
    axis, a = pick(a.ndim), one_of(pick, a, coarse(a))
    match pick(4):
        case 0:
            return a * one_of(pick, jnp.argmax, jnp.argmin)(a, axis, keepdims=True)
        case 1:
            values, indices = lax.top_k(a, 1 + pick(a.shape[axis]), axis=axis)
            return values + indices / 7
        case 2:
            return jnp.sort(a, axis) + jnp.argsort(a, axis) / 7
    return a * (a == a.max(axis, keepdims=True))


@operation
def cumulative(a, b, pick):
    function = one_of(pick, lax.cumsum, lax.cumsum, lax.cummax, lax.cumlogsumexp, lax.cumprod)
    return function(jnp.tanh(a), pick(a.ndim), reverse=bool(pick(2)))


@operation
def reshape(a, b, pick):
    axis = pick(a.ndim)
    match pick(5):
        case 0 | 1:
            return jnp.swapaxes(a, axis, pick(a.ndim))
        case 2:
            return lax.collapse(a, axis, min(axis + 2, a.ndim))
        case 3:
            factor = one_of(
                pick, *(n for n in range(1, a.shape[axis] + 1) if a.shape[axis] % n == 0)
            )
            return a.reshape(*a.shape[:axis], factor, -1, *a.shape[axis + 1 :])
    return a.reshape(a.shape[::-1])


@operation
def rearrange(a, b, pick):
    axis = pick(a.ndim)
    length = a.shape[axis]
    match pick(9):
        case 0:
            return jnp.flip(a, axis)
        case 1:
            return jnp.roll(a, 1 + pick(3), axis)
        case 2:
            start = pick(length)
            return lax.slice_in_dim(a, start, start + 1 + pick(length - start), 1 + pick(2), axis)
        case 3:
            return jnp.concatenate([a, spread(b, a, pick)], axis)
        case 4:
            return jnp.stack([a, spread(b, a, pick)], axis)
        case 5:
            config = [(0, 0, 0)] * a.ndim
            config[axis] = pick(3) - (length > 1), pick(3), pick(2)
            return lax.pad(a, b.mean(), config)
        case 6:
            return one_of(pick, jnp.repeat(a, 2, axis), jnp.tile(a, 2))
        case 7:
            first, second = jnp.split(a, [length // 2], axis)
            return jnp.concatenate([jnp.sin(second), first], axis)
    return jnp.triu(a, pick(3) - 1) if a.ndim > 1 and pick(2) else jnp.diag(vector_of(a, pick))


@operation
def dynamic(a, b, pick):
    axis = pick(a.ndim)
    start, size = indices_from(b.sum(), a.shape[axis]), 1 + pick(a.shape[axis])
    piece = lax.dynamic_slice_in_dim(a, start, size, axis)
    return lax.dynamic_update_slice_in_dim(a, 2 * piece, start + 1, axis) if pick(2) else piece


@operation
def gather(a, b, pick):
    axis = pick(a.ndim)
    options = one_of(pick, {"mode": "clip"}, {"mode": "fill", "fill_value": 0.5})
    if pick(2):
        return jnp.take(a, indices_from(vector_of(b, pick), a.shape[axis]), axis, **options)
    return jnp.take_along_axis(
        a, indices_from(like(b, a.shape, pick), a.shape[axis]), axis, **options
    )


@operation
def scatter(a, b, pick):
    a = jnp.moveaxis(a, pick(a.ndim), 0)
    length = one_of(pick, 3, len(a))
    at = indices_from(jnp.broadcast_to(like(b, a.shape[:1], pick), a.shape[:1]), length)
    table = jnp.cos(a) if length == len(a) else jnp.full((3, *a.shape[1:]), b.mean())
    method = one_of(pick, "add", "add", "subtract", "max", "min")
    return getattr(table.at[at], method)(a, mode=one_of(pick, "drop", "clip"))


@operation
def positions(a, b, pick):
    axis = pick(a.ndim)
    iota = lax.broadcasted_iota(int, a.shape, axis)
    moved = jnp.moveaxis(a, axis, 0)
    return one_of(pick, a * iota / a.shape[axis], moved[jnp.arange(len(moved)) - pick(3)])


@operation
def random(a, b, pick):
    key = jax.random.key(KEY + pick(3))
    match pick(5):
        case 0:
            return a * jax.random.bernoulli(key, 0.6, a.shape)
        case 1:
            return a + jax.random.normal(key, a.shape[pick(a.ndim) :])
        case 2:
            return a * jnp.expand_dims(jax.random.categorical(key, a, axis := pick(a.ndim)), axis)
        case 3:
            return jax.vmap(lambda key, row: row + jax.random.uniform(key, row.shape))(
                jax.random.split(key, len(a)), a
            )
    return jax.random.permutation(key, a, pick(a.ndim))


@operation
def window(a, b, pick):
    axis = pick(a.ndim)
    width = 1 + pick(min(3, a.shape[axis]))
    sizes = [width if i == axis else 1 for i in range(a.ndim)]
    strides, padding = one_of(pick, sizes, [1] * a.ndim), one_of(pick, "VALID", "SAME")
    return lax.reduce_window(a, 0.0, lax.add, sizes, strides, padding)


@operation
def convolve(a, b, pick):
    images = jnp.moveaxis(a, pick(a.ndim), 0)
    images = images.reshape(len(images), -1, images.shape[-1] if a.ndim > 1 else 1)
    images = images.transpose(one_of(pick, (0, 1, 2), (1, 0, 2), (2, 1, 0)))
    features, taps = images.shape[1], 1 + pick(2)
    groups = one_of(pick, 1, features)
    kernel = jnp.resize(b, (groups, features // groups, taps))
    return lax.conv_general_dilated(images, kernel, (1,), "SAME", feature_group_count=groups)


@operation
def other_types(a, b, pick):
    axis = pick(a.ndim)
    whole_numbers = jnp.floor(3 * jnp.sin(a + 0.3))
    match pick(5):
        case 0:
            return jnp.fft.fft(a + 1j * like(b, a.shape, pick), axis=axis).imag
        case 1:
            return (jnp.exp(1j * a).mean(axis, keepdims=True) * (a + 2j)).real
        case 2:
            return (
                a
                + (50 * whole_numbers.astype(np.int32))
                .astype(np.int8)
                .sum(axis, np.int8, keepdims=True)
                / 99
            )
        case 3:
            return a * (a > 0.1).any(axis, keepdims=True) + (a > -1.1).all(axis, keepdims=True)
    return a + whole_numbers.astype(jnp.bfloat16).sum(axis, keepdims=True).astype(a.dtype)


@operation
def solve(a, b, pick):
    rows = a.reshape(-1, a.shape[-1]) if pick(2) else a.reshape(len(a), -1).T
    matrix = jnp.tanh(rows).T @ jnp.tanh(rows) + jnp.eye(rows.shape[1])
    return jnp.linalg.solve(matrix, rows.T).T


@jax.custom_vjp
def _squash_cotangent(x):
    return x


_squash_cotangent.defvjp(lambda x: (x, None), lambda _, g: (jnp.tanh(3 * g) + 0.1 * g.mean(),))


@jax.custom_jvp
def _mix_tangent(x):
    return jnp.sin(x)


_mix_tangent.defjvp(lambda xs, ts: (_mix_tangent(*xs), xs[0] * (ts[0] - ts[0].mean(0))))


@operation
def custom_vjp(a, b, pick):
    return _squash_cotangent(a)


@operation
def custom_jvp(a, b, pick):
    return _mix_tangent(a)


def _same_shape(pick):
    """A step for control flow, with its choices made now."""
    function, choices = (
        one_of(pick, binary, softmax, padded_mean, positions_in_place, cumulative),
        [pick(1000) for _ in range(20)],
    )

    def step(a, b):
        remaining = iter(choices)
        return jnp.tanh(function(a, b, lambda n: next(remaining) % n))

    return step


def positions_in_place(a, b, pick):
    return a + lax.broadcasted_iota(a.dtype, a.shape, pick(a.ndim)) / 9


@operation
def scan(a, b, pick):
    step, axis, reverse = _same_shape(pick), pick(a.ndim), bool(pick(2))
    if pick(2):
        along = jnp.moveaxis(a, axis, 0)[..., None]

        def over_entries(h, x):
            return step(h / 2 + x, b), h * x

        last, ys = lax.scan(over_entries, jnp.zeros_like(along[0]), along, reverse=reverse)
        return one_of(pick, last, ys[..., 0], (ys + last)[..., 0])

    decay = one_of(pick, 1, 0.5)

    def layer(carry, scale):
        h, total = carry
        return (step(h * scale, b), total * decay + h.mean()), h.sum(axis)

    layer = one_of(pick, layer, jax.checkpoint(layer))
    (h, total), sums = lax.scan(layer, (a, 1.0), b.mean() + jnp.arange(2.0), reverse=reverse)
    return one_of(pick, h, h * total, sums, h + sums.mean())


@operation
def cond(a, b, pick):
    first, second = _same_shape(pick), _same_shape(pick)
    if pick(2):
        return lax.cond(b.mean() > 0.05, first, second, a, b)
    return jax.vmap(lambda row: lax.cond(row.sum() > 0.05, first, second, row[None], b)[0])(a)


@operation
def while_loop(a, b, pick):
    step, b = _same_shape(pick), lax.stop_gradient(b)

    def loop(h):
        limit = 2 + jnp.sin(5 * h.mean() + 0.2)
        return lax.while_loop(lambda c: c[0] < limit, lambda c: (c[0] + 1, step(c[1], b)), (0, h))[
            1
        ]

    h = lax.stop_gradient(a)
    return a * (loop(h) if pick(2) else jax.vmap(loop)(h[:, None])[:, 0])


@operation
def call(a, b, pick):
    return one_of(pick, jax.jit, jax.checkpoint)(_same_shape(pick))(a, b)


@operation
def collective(a, b, pick):
    function = one_of(
        pick, lax.pmean, lax.psum, lambda x, name: lax.pmax(lax.stop_gradient(x), name)
    )
    return jax.vmap(
        lambda x: x * function(x, "i") + lax.axis_index("i"), pick(a.ndim), axis_name="i"
    )(a)


def is_small(shape):
    return len(shape) <= 4 and 0 < math.prod(shape) <= 1500
