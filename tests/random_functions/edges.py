"""Operations in which a small error gives another number: at the edge of a dtype or a domain."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import batching, mlir

from tests.drifting import drifting

from .operands import one_of, operation, small_integers, spread

F8 = jnp.float8_e4m3fn
INTEGERS = np.uint8, np.int8, np.uint16, np.int16, np.uint32, np.int32


def _in_control_flow(function, pick, *operands):
    match pick(5):
        case 0:
            other = lambda *xs: jnp.zeros_like(function(*xs))
            return lax.cond(jax.random.uniform(jax.random.key(0)) < 2, function, other, *operands)
        case 1:
            return lax.map(lambda xs: function(*xs), [jnp.stack([x, x]) for x in operands])[1]
        case 2:
            first = jnp.zeros_like(function(*operands))
            return lax.scan(lambda c, _: (c + function(*operands), None), first, length=2)[0]
        case 3:
            body = lambda c: (c[0] + 1, function(*operands))
            return lax.while_loop(lambda c: c[0] < 1, body, (0, jnp.zeros_like(body((0,))[1])))[1]
    return jax.jit(function)(*operands)


def _tamed(x, dtype):
    """Each number, infinity and NaN gives a small value of its own."""
    x = jnp.nan_to_num(x.astype(np.float32), nan=0.3, posinf=0.6, neginf=-0.9)
    return (jnp.sign(x) * jnp.log1p(jnp.abs(x)) / 9 + jnp.abs(x) % 7 / 7).astype(dtype)


@operation
def integer_totals(a, b, pick):
    """Sums that wrap around, or whose parts would."""
    dtype, axis, kind = one_of(pick, *INTEGERS), one_of(pick, None, pick(a.ndim)), pick(5)
    scale = one_of(pick, 1, 40, np.iinfo(dtype).max // 5)
    numbers = (small_integers(lax.stop_gradient(x)) + 3 for x in (a, spread(b, a, pick)))
    first, second = (x.astype(dtype) * np.array(scale, dtype) for x in numbers)
    wide = one_of(pick, dtype, np.uint32 if dtype(0).dtype.kind == "u" else np.int32)

    def work(x, y):
        s, t = (jnp.sum(z, axis, wide, keepdims=True) for z in (x, y))
        return (s - t, s // 3, (s * 5).astype(np.int8), s.astype(np.int16) + 1, -s)[kind].astype(
            "f"
        )

    return a + _tamed(_in_control_flow(work, pick, first, second), a.dtype)


@operation
def float_totals(a, b, pick):
    """The sums are exact in any order. What follows them rounds, overflows or divides by zero."""
    axis, kind = one_of(pick, None, pick(a.ndim)), pick(6)
    dtype, narrow = (
        one_of(pick, np.float32, np.float16),
        one_of(pick, np.float16, F8, jnp.float8_e5m2),
    )
    numbers = small_integers(lax.stop_gradient(a)).astype(np.float32)
    numbers = (numbers * one_of(pick, 1, 37, 1031 if dtype == np.float32 else 512)).astype(dtype)

    def work(x, zero):
        total = jnp.sum(x, axis, np.float32, keepdims=True)
        count = jnp.sum(x > 1, axis, np.float32, keepdims=True)
        options = (
            lambda: total.astype(narrow),
            lambda: count / zero,
            lambda: count * jnp.inf,
            lambda: total * 2.0**120 * 2.0**-120,
            lambda: jnp.sum(x, axis, keepdims=True),
            lambda: (total - count).astype(np.int8),
        )
        return options[kind]().astype(np.float32)

    zero = (lax.stop_gradient(b).sum() > 1e30).astype(np.float32)
    return a + _tamed(_in_control_flow(work, pick, numbers, zero), a.dtype)


@operation
def narrow_extremes(a, b, pick):
    """Some of these dtypes have no infinity to start from."""
    dtype = one_of(pick, F8, jnp.float8_e5m2, jnp.bfloat16, np.int8, np.bool_)
    numbers = small_integers(jnp.moveaxis(lax.stop_gradient(a), pick(a.ndim), 0)).astype(dtype)
    at = jnp.arange(len(numbers)) % 2
    table = jnp.zeros((3, *numbers.shape[1:]), dtype)
    result = getattr(table.at[at], one_of(pick, "max", "min"))(numbers)
    return _tamed(one_of(pick, result, numbers.max(0)[None]), a.dtype) + b.mean()


@operation
def selection_at_an_edge(a, b, pick):
    """Something selected from a rounded value meets it again. One wrong bit changes the result."""
    rows = lax.stop_gradient(jnp.moveaxis(a, a.shape.index(max(a.shape)), 0))
    rows = rows.reshape(len(rows), -1)[:, :3]
    # XLA's own rounding differs only between optimised loops of some size.
    is_real = pick(2) and not jax.config.values["jax_disable_most_optimizations"]
    repeats, width = (-(-300 // len(rows)), 64) if is_real else (1, 4)
    noise = lambda *shape: jax.random.normal(jax.random.key(len(shape)), shape, a.dtype)
    h = (rows[:, None] + noise(len(rows), repeats, 1)).reshape(-1, rows.shape[1])
    h = h @ noise(rows.shape[1], width) + noise(width)
    v = (h - h.mean(0)) / jnp.sqrt(h.var(0) + 0.1) * noise(width) + lax.stop_gradient(b).mean()
    v = v if is_real else drifting(v)
    ids = jnp.arange(len(v)) % min(3, len(v))
    lowest = one_of(
        pick,
        lambda: jax.ops.segment_min(v, ids, 3)[ids],
        lambda: jnp.nanmin(v, 0),
        lambda: lax.stop_gradient(v.min(0)),
        lambda: -(-v).max(0),
        lambda: jnp.take_along_axis(v, v.argmin(0)[None], 0),
        lambda: -lax.top_k(-v, 1, axis=0)[0],
        lambda: lax.cummin(v, 0),
        lambda: lax.scan(lambda m, row: (jnp.minimum(m, row), None), v[0], v)[0],
    )()
    failures = one_of(
        pick,
        lambda: jnp.isnan(jnp.sqrt(v - lowest)).any(0),
        lambda: (v / 0.5 <= lowest / 0.5).sum(0) == 0,
        lambda: (v / 0.5 >= v.max(0) / 0.5).sum(0) == 0,
        lambda: jnp.isfinite(jnp.log(v - lowest)).all(0),
        lambda: ~(v == lowest).any(0),
        lambda: jnp.isnan((v - lowest) ** 0.3).any(0),
    )()
    return a + failures.sum()


@operation
def winner_among_nans(a, b, pick):
    """The first NaN wins, wherever the largest number is."""
    axis, numbers = pick(a.ndim), small_integers(lax.stop_gradient(a))
    numbers = jnp.where(numbers == pick(3) - 1, jnp.nan, numbers)
    return a + jnp.sin(one_of(pick, jnp.argmax, jnp.argmin)(numbers, axis, keepdims=True) + 0.5)


@operation
def setting(a, b, pick):
    """One of JAX's settings, entered inside the function."""
    context = one_of(
        pick,
        jax.threefry_partitionable(False),
        jax.threefry_partitionable(False),
        jax.enable_x64(not jax.config.jax_enable_x64),
        jax.default_matmul_precision("highest"),
        jax.numpy_rank_promotion("raise"),
        jax.default_prng_impl("rbg"),
        contextlib.nullcontext(),
    )
    dtype, axis = a.dtype, pick(a.ndim)
    narrow = small_integers(a).astype(np.float32)
    with context:
        noise = jax.random.uniform(jax.random.key(5), a.shape, np.float32)
        counts = lax.cumsum((narrow * 99).astype(int), axis) % 5
        result = (noise + counts.astype(np.float32)).astype(np.float32)
    return a * result.astype(dtype)


def _namesake(name):
    """Another library's primitive. It mixes its rows, whatever its name suggests."""
    centred = lambda x: x - x.mean(0)
    primitive = core.Primitive(name)
    primitive.def_abstract_eval(lambda x: x)
    primitive.def_impl(centred)
    mlir.register_lowering(primitive, mlir.lower_fun(centred, multiple_results=False))
    batching.primitive_batchers[primitive] = lambda xs, dims: (jax.vmap(centred, dims)(*xs), 0)
    return primitive


NAMESAKES = [_namesake(name) for name in ("polynomial", "stage", "neg", "index", "reduce_sum")]


@operation
def namesake(a, b, pick):
    return a * one_of(pick, *NAMESAKES).bind(lax.stop_gradient(a))
