"""Uses of each family of primitives, with awkward inputs, and how many ways each should have."""

from typing import Any, NamedTuple

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxcau

RNG = np.random.default_rng(0)
KEY = jax.random.key(3)
KEYS = jax.random.split(KEY, 6)


def floats(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def integers(low, high, *shape):
    return RNG.integers(low, high, shape).astype(np.int32)


X, CUBE, LONG = floats(6, 4), floats(4, 6, 3), floats(12, 2)
TIES = integers(0, 3, 12, 4).astype(np.float32)
WITH_NAN = np.where(integers(0, 6, 12, 4) == 0, np.nan, TIES).astype(np.float32)
MATRICES = floats(6, 3, 3) + 3 * np.eye(3, dtype=np.float32)
POSITIVE = MATRICES @ MATRICES.swapaxes(1, 2)
WILD = np.int32([5, -1, 0, 9, 2, 2, -8, 3])
"""Negative, repeated and out of range, for an axis of 6."""


class Case(NamedTuple):
    name: str
    count: int
    function: Any
    args: tuple
    title: str
    is_exact: bool
    tolerance: float
    x64: bool


CASES = []


def case(name, count, function, *args, title="", exact=False, tolerance=1e-4, x64=False):
    CASES.append(
        Case(name, count, function, args, f"{name} {title}".strip(), exact, tolerance, x64)
    )


def exact(*args, **options):
    case(*args, exact=True, **options)


# Elementwise
exact("add", 2, lambda x, y: x + y, X, floats(1, 4))
exact("select_n", 2, lambda p, x: lax.select(p, x, -x), True, X)
exact("clamp", 2, lambda x: lax.clamp(-0.5, x, x**2), X)
exact("convert_element_type", 2, lambda x: x.astype(jnp.bfloat16), X)
exact("bitcast_convert_type", 2, lambda x: lax.bitcast_convert_type(x, np.uint8), X)
exact("device_put", 2, lambda x: jax.device_put(x, jax.memory.Space.Device), X)
exact("optimization_barrier", 2, lax.optimization_barrier, X)
exact("once", 2, jax.vmap(jaxcau.batch_max, out_axes=None), X)

# Shapes
exact("broadcast_in_dim", 3, lambda x: lax.broadcast_in_dim(x, (6, 5, 4), (0, 2)), X[:, :1])
exact("iota", 2, lambda: lax.broadcasted_iota(np.float32, (12, 5), 0))
exact("transpose", 3, lambda x: x.transpose(2, 0, 1), CUBE)
exact("squeeze", 2, lambda x: x.squeeze(1), X[:, None])
exact("reshape", 3, lambda x: x.reshape(24, 3), CUBE, title="merging")
exact("reshape", 3, lambda x: x.reshape(2, 12, 3), CUBE.reshape(24, 3), title="splitting")
exact("reshape", 2, lambda x: x.reshape(4, 6), X, title="across axes")
exact("reshape", 3, lambda x: lax.reshape(x, (18, 4), (2, 1, 0)), CUBE, title="transposing")
exact("stack", 2, lambda x: jnp.stack([x, -x], 1), X)
exact("unstack", 2, lambda x: jnp.unstack(x, axis=1), CUBE)
exact("tile", 2, lambda x: jnp.tile(x, (2, 3)), X)
exact("concatenate", 3, lambda x, y: jnp.concatenate([x, y, x]), X, floats(12, 4))
exact("split", 2, lambda x: jnp.split(x, 3), LONG)

# Slices
exact("slice", 4, lambda x: x[4:], LONG, title="of blocks")
exact("slice", 4, lambda x: lax.slice(x, (1, 1), (12, 4), (3, 2)), TIES, title="strided")
exact("pad", 3, lambda x: lax.pad(x, 7.0, [(6, 12, 0), (0, 0, 0)]), X, title="by blocks")
exact("pad", 2, lambda x: lax.pad(x, 7.0, [(-1, 2, 1), (3, -2, 0)]), X, title="inside")
exact("rev", 3, lambda x: x[::-1, :, ::-1], CUBE)
for start in 2, 100:
    take = lambda x, i: lax.dynamic_slice(x, (i, i), (4, 4))
    exact("dynamic_slice", 3, take, TIES, np.uint8(start), title=str(start))
    put = lambda x, y, i: lax.dynamic_update_slice(x, y, (i, i))
    exact("dynamic_update_slice", 2, put, TIES, X, start, title=str(start))
exact("slice", 2, lambda keys: keys[1:4], KEYS, title="of keys")

# Reductions
case("reduce_sum", 3, lambda x: x.sum((0, 2)), CUBE)
exact(
    "reduce_sum", 2, lambda x: lax.reduce_sum(x, (0,)), np.full((12, 2), 100, np.int8), title="int8"
)
case("reduce_prod", 2, lambda x: x.prod(0), X)
exact("reduce_max", 2, lambda x: x.max(0), WITH_NAN)
exact("reduce_min", 2, lambda x: x.min(0), integers(1, 9, 6, 4))
exact("reduce_and", 2, lambda x: x.all(0), X > -1)
exact("reduce_or", 2, lambda x: lax.reduce_or(x, (0,)), integers(0, 99, 6, 4))
exact("reduce_xor", 2, lambda x: lax.reduce_xor(x, (0,)), integers(0, 99, 6, 4))
exact("argmax", 2, lambda x: x.argmax(0), WITH_NAN)
exact("argmin", 2, lambda x: x.argmin(0), TIES)
exact("argmax", 2, lambda x: x.argmax(0), TIES > 1, title="of bools")
case("reduce", 2, lambda x: lax.reduce(x, 0.0, lambda a, b: a + b + a * b, (0,)), X / 3)
case("psum", 2, jax.vmap(lambda x: lax.psum(x, "i"), out_axes=None, axis_name="i"), X)
exact("pmax", 2, jax.vmap(lambda x: lax.pmax(x, "i"), out_axes=None, axis_name="i"), X)
case(
    "pool", 3, jax.vmap(lambda x: jaxcau.batch_moments(x, 0), out_axes=None), CUBE, title="moments"
)
exact("pool", 2, jax.vmap(jaxcau.batch_max, out_axes=None), TIES, title="maximum")
exact("unvmap_max", 2, eqxi.unvmap_max, integers(0, 99, 6, 4))

# Products
case("dot_general", 4, lambda a, b: jnp.einsum("bik,kjb->bij", a, b), CUBE, floats(3, 5, 4))
HALF = np.ones((600, 2), jnp.bfloat16)
exact("dot_general", 3, lambda a: a.T @ a, HALF, title="bfloat16")
SCALES = 2.0 ** integers(-2, 3, 6, 2)


def scaled_product(a, b):
    a, b = (x.astype(jnp.float8_e4m3fn) for x in (a, b))
    scales = {"lhs_scale": SCALES, "rhs_scale": SCALES[:4].T}
    scales = {key: x.astype(jnp.float8_e8m0fnu) for key, x in scales.items()}
    return lax.scaled_dot(a, b, **scales, preferred_element_type=np.float32)


case("scaled_dot", 2, scaled_product, floats(6, 64), floats(64, 4))
GROUPS = np.int32([3, 0, 7])
case("ragged_dot_general", 1, lax.ragged_dot, TIES, floats(3, 4, 2), GROUPS)
ragged_gradient = jax.grad(lambda w, x, n: jnp.sum(jnp.sin(lax.ragged_dot(x, w, n))))
case("ragged_dot_general", 1, ragged_gradient, floats(3, 4, 2), TIES, GROUPS, title="transposed")


def convolution(title, count, lhs, rhs, strides=(1,), padding="SAME", **options):
    def function(x, w):
        numbers = "NWC", "WIO", "CNW"
        return lax.conv_general_dilated(
            x, w, strides, padding, dimension_numbers=numbers, **options
        )

    case("conv_general_dilated", count, function, floats(*lhs), floats(*rhs), title=title)


convolution("strided", 4, (4, 7, 2), (3, 2, 6), (2,), rhs_dilation=(2,))
convolution("transposed", 4, (4, 3, 2), (3, 2, 2), padding=[(2, 1)], lhs_dilation=(2,))
convolution("feature groups", 5, (2, 5, 8), (3, 2, 12), feature_group_count=4)
convolution("batch groups", 5, (8, 5, 2), (3, 2, 12), batch_group_count=4)
convolution("pointwise", 4, (2, 6, 2), (1, 2, 3))
convolution("one window", 4, (2, 6, 2), (6, 2, 3), padding="VALID")


# Windows
def pooled(x, first=-np.inf, combine=lax.max):
    return lax.reduce_window(x, first, combine, (1, 2, 2), (1, 2, 1), "VALID")


IMAGES = floats(6, 8, 3)
exact("reduce_window_max", 3, pooled, IMAGES)
padded = lambda x: lax.reduce_window(x, -np.inf, lax.max, (2, 1), (2, 1), [(1, 1), (0, 0)])
exact("reduce_window_max", 2, padded, X, title="padded")
case("reduce_window_sum", 3, lambda x: pooled(x, 0.0, lax.add), IMAGES)
case("reduce_window", 3, lambda x: pooled(x, 1.0, lax.mul), IMAGES)
case("select_and_scatter_add", 3, jax.grad(lambda x: jnp.sum(pooled(x) ** 2)), IMAGES)
exact("select_and_gather_add", 3, lambda x: jax.jvp(pooled, (x,), (2 * x,))[1], IMAGES, x64=True)

# Gathers and scatters
for mode in "fill", "clip":
    exact("gather", 3, lambda x, i, mode=mode: x.at[i].get(mode=mode), X, WILD, title=mode)
exact(
    "gather", 3, lambda x, i: jnp.take_along_axis(x, i, 1), X, integers(-4, 6, 6, 2), title="along"
)
exact("gather", 4, lambda x, i: x[jnp.arange(6), i], X, integers(-4, 6, 6), title="own rows")
exact("gather", 5, jnp.diagonal, floats(6, 6), title="diagonal")
exact("gather", 3, lambda x, i: x[i], X, np.uint8([5, 200, 0, 1]), title="uint8")
windows = jax.vmap(lambda x, i: lax.dynamic_slice(x, (i, 0), (2, 4)), (None, 0))
exact("gather", 2, windows, X, WILD, title="windows")
for mode in "drop", "clip":
    for name in "add", "subtract", "multiply", "min", "max":

        def update(x, i, new, name=name, mode=mode):
            return getattr(x.at[i], name)(new, mode=mode)

        case(f"scatter-{name[:3]}", 3, update, X, WILD, floats(8, 4), title=mode)
    assign = lambda x, i, new, mode=mode: x.at[i].set(new, mode=mode)
    exact("scatter", 3, assign, X, WILD, floats(8, 4), title=mode)
exact("scatter", 4, lambda x, i: x.at[jnp.arange(6), i].set(9.0), X, WILD[:6], title="own rows")
each = jax.vmap(lambda x, i: x.at[i].add(1.0))
exact("scatter-add", 3, each, X, integers(-4, 6, 6, 2), title="batched")
exact("scatter", 3, lambda x, i: x.at[i].apply(jnp.negative), X, WILD, title="apply")
exact("scatter-max", 3, lambda x, i: x.at[i].max(True), X > 1, WILD, title="of bools")

# Sequences
exact("sort", 1, lambda x: jnp.argsort(x, 0), WITH_NAN)
exact("approx_top_k", 1, lambda x: lax.approx_max_k(x, 2), X)
for k in 2, 7:
    exact("top_k", 2, lambda x, k=k: lax.top_k(x, k, axis=0), TIES, title=str(k))
exact(
    "top_k", 2, lambda x: lax.top_k(x, 9), np.where(WITH_NAN == 0, -np.inf, WITH_NAN).T, title="NaN"
)
for name in "cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp":
    for reverse in False, True:
        function = lambda x, name=name, reverse=reverse: getattr(lax, name)(x, 0, reverse)
        case(name, 2, function, X, title="in reverse" * reverse)
exact("cumsum", 2, lax.cumsum, np.where(TIES == 2, np.inf, TIES), title="of infinities")
exact("cummax", 2, lax.cummax, integers(-9, 0, 6, 4), title="of integers")
for reverse in False, True:
    recur = lambda x, r=reverse: lax.scan(lambda h, x: (jnp.tanh(h + x), h), x[0], x, reverse=r)
    case("scan", 1, recur, X, title="in reverse" * reverse)
exact("scan", 1, lambda x: lax.map(jnp.sort, x), X, title="with no carry")

# Random numbers
for dtype in np.uint8, np.uint16, np.uint32, np.uint64:
    draw = lambda key, dtype=dtype: jax.random.bits(key, (3, 12), dtype)
    exact("random_bits", 2, draw, KEY, title=dtype.__name__, x64=dtype == np.uint64)
exact(
    "random_bits", 2, jax.vmap(lambda key: jax.random.bits(key, (4,))), KEYS, title="of many keys"
)
exact("random_split", 2, lambda key: jax.random.split(key, (6, 2)), KEY)
exact("random_fold_in", 1, jax.vmap(jax.random.fold_in, (None, 0)), KEY, np.arange(6))
exact("random_seed", 1, jax.vmap(jax.random.key), np.arange(6))
exact("random_wrap", 1, jax.random.wrap_key_data, jax.random.key_data(KEYS))
case("random_gamma", 1, jax.vmap(jax.random.gamma), KEYS, np.abs(X))
RBG = jax.random.split(jax.random.key(0, impl="rbg"), 6)
exact("random_bits", 0, jax.vmap(lambda key: jax.random.bits(key, (4,))), RBG, title="of rbg keys")

# Linear algebra
case("cholesky", 1, lax.linalg.cholesky, POSITIVE)
case("lu", 1, lax.linalg.lu, MATRICES)
case("qr", 1, lax.linalg.qr, MATRICES)
case("svd", 1, lax.linalg.svd, MATRICES)
case("eigh", 1, lax.linalg.eigh, POSITIVE)
case("eig", 1, lax.linalg.eig, POSITIVE)
case("schur", 1, lax.linalg.schur, POSITIVE)
case("hessenberg", 1, lax.linalg.hessenberg, MATRICES)
case("tridiagonal", 1, lax.linalg.tridiagonal, POSITIVE)
case("householder_product", 1, lax.linalg.householder_product, MATRICES, floats(6, 2))
permute = lambda pivots: lax.linalg.lu_pivots_to_permutation(pivots, 3)
exact("lu_pivots_to_permutation", 1, permute, integers(0, 3, 6, 3))
for left in True, False:
    solve = lambda a, b, left=left: lax.linalg.triangular_solve(a, b, left_side=left)
    case("triangular_solve", 2, solve, MATRICES, floats(6, 3, 3), title="left" * left)
case("tridiagonal_solve", 2, lax.linalg.tridiagonal_solve, X / 9, X + 9, X / 9, floats(6, 4, 2))
case("fft", 1, jnp.fft.rfft2, CUBE)

WITHOUT_A_RULE = {
    "it is opened, or cut by what is in its body": """
        call closed_call eval_jaxpr jit remat2 custom_jvp_call custom_vjp_call custom_linear_solve
        composite cond while
    """,
    "it makes no array that has rows": """
        after_all axis_index create_token dce_sink empty2 platform_index zeros_like
    """,
    "its random numbers cannot be drawn in parts": "rng_bit_generator rng_uniform",
    "it exchanges parts of an array between devices": """
        all_to_all ragged_all_to_all reduce_scatter psend precv
    """,
    "it works on a Ref": "get swap addupdate new_ref freeze empty_ref free_ref accum_grad_in_ref",
    "it is gone before a program is lowered": "custom_lin",
}
