"""Operations from each family of primitive."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .operands import (
    coarse,
    indices_from,
    like,
    one_of,
    operation,
    small_integers,
    spread,
    vector_of,
)

KEY = 11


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
            factor = one_of(pick, *(n for n in range(1, 100) if a.shape[axis] % n == 0))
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
            return jnp.stack([a, one_of(pick, spread(b, a, pick), jnp.ones_like(a))], axis)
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
    whole_numbers = small_integers(a)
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


@operation
def factorise(a, b, pick):
    """A small matrix for each entry of one axis."""
    v = vector_of(a, pick)
    columns = jnp.sin(v[:, None, None] + jnp.arange(4.0).reshape(2, 2) ** 2)
    matrices = columns @ columns.mT + jnp.diag(jnp.array([1.0, 5.0]))
    match pick(4):
        case 0:
            return jnp.linalg.cholesky(matrices)
        case 1:
            return jnp.linalg.eigvalsh(matrices)
        case 2:
            return jnp.linalg.slogdet(matrices)[1]
    return lax.linalg.triangular_solve(matrices, columns + b.mean(), left_side=bool(pick(2)))


@operation
def iterative_solve(a, b, pick):
    """The operator mixes the entries along one axis."""
    axis = pick(a.ndim)
    scale = 2 + jnp.tanh(like(b, a.shape, pick))
    operator = lambda v: 3 * v + scale.mean() * v.mean(axis, keepdims=True)

    def inverse(_, v):
        return (v - scale.mean() / (3 + scale.mean()) * v.mean(axis, keepdims=True)) / 3

    return lax.custom_linear_solve(operator, a * scale, inverse, symmetric=True)


@operation
def narrow_product(a, b, pick):
    dtype, axis = one_of(pick, jnp.bfloat16, jnp.float16, np.int16, np.int8), pick(a.ndim)
    lhs = (small_integers(a) % 2).astype(dtype)
    rhs = (small_integers(spread(b, a, pick)) % 3 - 1).astype(dtype)
    batch = [i for i in range(a.ndim) if i != axis]
    result_type = one_of(pick, None, np.int32 if lhs.dtype.kind == "i" else np.float32)
    product = lax.dot_general(lhs, rhs, (([axis], [axis]), (batch, batch)), None, result_type)
    return a + jnp.expand_dims(product, axis).astype(a.dtype) / 3


@operation
def integers(a, b, pick):
    axis, numbers = pick(a.ndim), (small_integers(a) + 3).astype(np.uint8)
    match pick(6):
        case 0:
            result = lax.cumsum(numbers * 40, axis)
        case 1:
            result = jnp.prod(2 * numbers + 1, axis, np.uint8, keepdims=True)
        case 2:
            result = jnp.bitwise_xor.reduce(numbers, axis, keepdims=True)
        case 3:
            result = jnp.bincount(numbers.ravel(), length=4)[numbers]
        case 4:
            result = jnp.searchsorted(jnp.sort(vector_of(b, pick)), a + 0.013)
        case _:
            pairs = jnp.stack([numbers, numbers // 2], -1)
            result = lax.bitcast_convert_type(pairs, np.uint16)
    return a + jnp.sin(result.astype(a.dtype))


@operation
def non_finite(a, b, pick):
    """NaN and infinity must spread as far as in the function, and no further."""
    axis, filling = pick(a.ndim), one_of(pick, jnp.nan, jnp.inf, -jnp.inf)
    padded = jnp.where(like(b, a.shape, pick) > 0.9, filling, lax.stop_gradient(a))
    function = one_of(pick, jnp.max, jnp.min, jnp.sum, jnp.argmax, jnp.argmin, jnp.nanmax, None)
    if function is None:
        total = one_of(pick, lax.cumsum, lax.cummin, jnp.sort)(padded, axis)
    else:
        total = function(padded, axis, keepdims=True).astype(a.dtype)
    return a * jnp.nan_to_num(total, nan=0.3, posinf=0.6, neginf=-0.9)


@operation
def variadic(a, b, pick):
    axis, other = pick(a.ndim), spread(b, a, pick)
    if pick(2):
        return lax.sort((coarse(a), other), axis, num_keys=1)[1]
    combine = lambda x, y: (jnp.maximum(x[0], y[0]), x[1] + y[1])
    start = jnp.array(-jnp.inf, a.dtype), jnp.array(0, a.dtype)
    largest, total = lax.reduce(lax.stop_gradient((a, other)), start, combine, [axis])
    return a * jnp.expand_dims(jnp.sin(largest + total), axis)


@operation
def max_pool(a, b, pick):
    axis = pick(a.ndim)
    sizes = [min(2, n) if i == axis else 1 for i, n in enumerate(a.shape)]
    strides = one_of(pick, sizes, [1] * a.ndim)
    return lax.reduce_window(one_of(pick, a, coarse(a)), -jnp.inf, lax.max, sizes, strides, "VALID")


@operation
def ragged(a, b, pick):
    rows = a.reshape(-1, a.shape[-1])
    first = indices_from(b.mean(), 99) % (len(rows) + 1)
    sizes = jnp.stack([first, 0, len(rows) - first]).astype(np.int32)
    experts = jnp.sin(jnp.arange(6.0).reshape(3, 1, 2) + rows[0, :, None])
    return lax.ragged_dot(rows, experts, sizes)


@operation
def index(a, b, pick):
    """NumPy's indexing, with integers and with captured arrays."""
    a = jnp.moveaxis(a, pick(a.ndim), 0)
    rows, at = np.arange(len(a)), pick(len(a))
    match pick(7):
        case 0:
            return a * a[at]
        case 1:
            return a.at[at].set(b.mean())
        case 2:
            return a.at[at :: 1 + pick(2)].multiply(3.0)
        case 3:
            return a[rows[::-1] - pick(2)]
        case 4:
            return jnp.zeros_like(a).at[(rows + at) % len(a)].set(a, unique_indices=True)
        case 5:
            return (a.T * np.cos(rows)).T
    table = a.reshape(len(a), -1)
    labels = indices_from(jnp.broadcast_to(like(b, rows.shape, pick), rows.shape), table.shape[1])
    return one_of(pick, table[rows, labels], table.T[labels, rows], table.at[rows, labels].add(1))


@operation
def more_random(a, b, pick):
    key = jax.random.key(KEY, impl=one_of(pick, *["threefry2x32"] * 5, "rbg"))
    match pick(4):
        case 0:
            return a + jax.random.randint(key, a.shape, -3, 4)
        case 1:
            dtype = one_of(pick, np.uint8, np.uint16, np.uint32)
            return a * (jax.random.bits(key, a.shape[::-1], dtype).T % 3)
        case 2:
            keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(a.shape[-1]))
            return a + jax.vmap(jax.random.uniform)(keys)
    return a + jax.random.uniform(key, (a.size,)).reshape(a.shape)
