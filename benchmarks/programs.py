"""Ordinary programs that no cut along a batch makes small enough. There is no jaxcau in them.

Each function returns a function and the shapes of its arguments. With `by_hand` it returns what an
expert would write in its place, which gives the same numbers in less memory.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Program = tuple[Callable[..., Any], tuple[Any, ...]]


def shape(*sizes: int, dtype: Any = jnp.float32) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(sizes, dtype)


def filled(shapes: Any, scale: float = 0.2) -> Any:
    """Repeatable random arguments of these shapes. Integers are below 7."""
    rng = np.random.default_rng(0)

    def draw(like: jax.ShapeDtypeStruct) -> Array:
        if jnp.issubdtype(like.dtype, jnp.integer):
            return jnp.asarray(rng.integers(0, 7, like.shape), like.dtype)
        return jnp.asarray(scale * rng.standard_normal(like.shape), like.dtype)

    return jax.tree.map(draw, shapes)


def in_blocks(f: Callable[..., Array], size: int, *xs: Array) -> Array:
    """`f` on `size` rows at a time. The gradient computes each block again."""
    blocks = [x.reshape(-1, size, *x.shape[1:]) for x in xs]
    results = lax.map(jax.checkpoint(lambda block: f(*block)), blocks)
    return results.reshape(-1, *results.shape[2:])


def summed_over(f: Callable[[Array], Any], xs: Array) -> Any:
    """The sum of `f` of each of `xs`, in a loop."""
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(f, xs[0]))
    return lax.scan(lambda total, x: (jax.tree.map(jnp.add, total, f(x)), None), zeros, xs)[0]


def two_lengths(
    by_hand: bool = False, source: int = 16384, target: int = 12288, width: int = 256
) -> Program:
    """Attention within each of two sequences, and then from one to the other."""

    def attend(queries: Array, keys: Array, w: Array) -> Array:
        def rows(q: Array) -> Array:
            return q + jax.nn.softmax(q @ w @ keys.T / 16) @ keys

        return in_blocks(rows, 256, queries) if by_hand else rows(queries)

    def loss(p: list[Array], xs: Array, ys: Array) -> Array:
        return jnp.mean(attend(attend(ys, ys, p[0]), attend(xs, xs, p[1]), p[2]) ** 2)

    shapes = [shape(width, width)] * 3, shape(source, width), shape(target, width)
    return jax.value_and_grad(loss), shapes


def sampler(draws: int = 100_000, assets: int = 2000) -> Program:
    """No argument has the long axis. To split the key by hand would give other draws."""

    def risk(w: Array, seed: Array) -> Array:
        noise = jax.random.normal(jax.random.key(seed), (draws, assets))
        return jnp.mean(jax.nn.softplus(jnp.tanh(w * noise) @ w))

    return jax.value_and_grad(risk), (shape(assets), shape(dtype=jnp.int32))


def pairs(by_hand: bool = False, n: int = 512, width: int = 32, heads: int = 4) -> Program:
    """Attention within each row of an n × n array, and then within each column."""

    def attend(z: Array, w: dict[str, Array]) -> Array:
        bias = jnp.moveaxis(z @ w["bias"], -1, 0)

        def rows(z: Array) -> Array:
            q, k, v = ((z @ w[name]).reshape(-1, n, heads, width // heads) for name in "qkv")
            weights = jax.nn.softmax(jnp.einsum("iqhd,ikhd->ihqk", q, k) + bias)
            return z + jnp.einsum("ihqk,ikhd->iqhd", weights, v).reshape(z.shape)

        return in_blocks(rows, 4, z) if by_hand else rows(z)

    def loss(p: list[dict[str, Array]], z: Array) -> Array:
        return jnp.mean(attend(attend(z, p[0]).swapaxes(0, 1), p[1]) ** 2)

    w = {name: shape(width, width) for name in "qkv"} | {"bias": shape(width, heads)}
    return jax.value_and_grad(loss), ([w, w], shape(n, n, width))


def attention(by_hand: bool = False, tokens: int = 16384, gradient: bool = False) -> Program:
    """One head of width 64."""

    def attend(queries: Array, keys: Array, values: Array) -> Array:
        def rows(q: Array) -> Array:
            return jax.nn.softmax(q @ keys.T / 8) @ values

        return in_blocks(rows, 64, queries) if by_hand else rows(queries)

    def loss(*operands: Array) -> Array:
        return jnp.sum(attend(*operands) ** 2)

    return jax.grad(loss, (0, 1, 2)) if gradient else attend, (shape(tokens, 64),) * 3


def two_level_scan(step: Callable[..., Any], carry: Any, length: int) -> Any:
    """A checkpoint about every √length steps, and one on each step."""
    inner = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)

    @jax.checkpoint
    def block(carry: Any, _: None) -> tuple[Any, None]:
        return lax.scan(jax.checkpoint(step), carry, length=inner)[0], None

    return lax.scan(block, carry, length=length // inner)[0]


def diffuse(u: Array, _: None = None) -> tuple[Array, None]:
    around = sum(jnp.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1))
    return u + 0.1 * (around - 4 * u) + 0.01 * jnp.sin(u), None


def rollout(by_hand: bool = False, n: int = 256, steps: int = 10_000) -> Program:
    """The gradient of a long simulation in its first state."""

    def loss(u: Array) -> Array:
        last = (
            two_level_scan(diffuse, u, steps) if by_hand else lax.scan(diffuse, u, length=steps)[0]
        )
        return jnp.sum(last**2)

    return jax.value_and_grad(loss), (shape(n, n),)


def bodies(by_hand: bool = False, n: int = 4000, steps: int = 100) -> Program:
    """The gradient of a simulation with a force between each pair."""

    def step(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        x, v = state

        def force(rows: Array) -> Array:
            d = rows[:, None] - x
            return -(d / ((d * d).sum(-1, keepdims=True) + 0.1) ** 1.5).sum(1)

        v = v + 1e-3 * (in_blocks(force, 50, x) if by_hand else force(x))
        return (x + 1e-3 * v, v), None

    def loss(x: Array, v: Array) -> Array:
        return jnp.mean(lax.scan(step, (x, v), length=steps)[0][0] ** 2)

    return jax.value_and_grad(loss), (shape(n, 3), shape(n, 3))


def gaussian_process(by_hand: bool = False, n: int = 30_000) -> Program:
    """Conjugate gradients, with a kernel matrix that is built before the solver's loop."""

    def fit(scale: Array, x: Array, y: Array) -> Array:
        def kernel(rows: Array) -> Array:
            return jnp.exp(-((rows[:, None] - x) ** 2).sum(-1) / scale**2)

        def in_rows(v: Array) -> Array:
            return v + in_blocks(lambda rows: kernel(rows) @ v, 100, x)

        matrix = None if by_hand else kernel(x)
        times = in_rows if matrix is None else lambda v: v + matrix @ v
        return y @ jax.scipy.sparse.linalg.cg(times, y, maxiter=50)[0]

    return jax.value_and_grad(fit), (shape(), shape(n, 4), shape(n))


def hidden_markov(by_hand: bool = False, steps: int = 1_000_000, states: int = 64) -> Program:
    """A filter whose scan runs over the numbers of the steps, and looks each row up."""

    def likelihood(transitions: Array, means: Array, ys: Array) -> Array:
        def run(p: Array, ys: Array) -> tuple[Array, Array]:
            table = jnp.exp(-((ys[:, None] - means) ** 2))

            def step(p: Array, t: Array) -> tuple[Array, Array]:
                p = p @ jax.nn.softmax(transitions) * table[t]
                return p / p.sum(), jnp.log(p.sum())

            p, terms = lax.scan(step, p, jnp.arange(len(ys)))
            return p, terms.sum()

        first = jnp.full(states, 1 / states)
        if by_hand:
            return lax.scan(jax.checkpoint(run), first, ys.reshape(-1, 1000))[1].sum()
        return run(first, ys)[1]

    shapes = shape(states, states), shape(states), shape(steps)
    return jax.value_and_grad(likelihood, (0, 1)), shapes


def spectral_chain(
    by_hand: bool = False, n: int = 512, width: int = 32, layers: int = 36
) -> Program:
    """An unrolled network on one field. Its FFTs and products leave no axis to cut all the way."""

    def run(u: Array, ws: list[Array]) -> Array:
        for w in ws:
            filtered = jnp.fft.ifft2(jnp.fft.fft2(u, axes=(0, 1)) * w[0], axes=(0, 1))
            u = u + jnp.tanh(filtered.real @ w)
        return u

    def loss(ws: list[Array], u: Array) -> Array:
        for first in range(0, layers, 6):
            u = (jax.checkpoint(run) if by_hand else run)(u, ws[first : first + 6])
        return jnp.mean(u**2)

    return jax.value_and_grad(loss), ([shape(width, width)] * layers, shape(n, n, width))


def stencil(n: int = 8192) -> Program:
    """Three unrolled steps on one large periodic grid."""

    def loss(u: Array) -> Array:
        for _ in range(3):
            u = diffuse(u)[0]
        return jnp.sum(u**2)

    return jax.value_and_grad(loss), (shape(n, n),)


def u_net(
    by_hand: bool = False, n: int = 4096, width: int = 32, rows: int = 256, overlap: int = 32
) -> Program:
    """One large image, with max pooling, upsampling and skip connections. By hand it has strips."""

    def layer(x: Array, kernel: Array) -> Array:
        order = "NHWC", "HWIO", "NHWC"
        return jax.nn.relu(lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, order))

    def error_of_each_row(p: dict[str, Any], image: Array) -> Array:
        x, skipped, window = layer(image, p["first"]), [], (1, 2, 2, 1)
        for kernel in p["down"]:
            skipped.append(x)
            x = layer(lax.reduce_window(x, -np.inf, lax.max, window, window, "VALID"), kernel)
        for kernel, skip in zip(p["up"], skipped[::-1], strict=True):
            x = layer(jnp.concatenate([x.repeat(2, 1).repeat(2, 2), skip], -1), kernel)
        return jnp.mean((x @ p["last"] - image) ** 2, (0, 2, 3))

    def loss_of_strip(p: dict[str, Any], image: Array, first: Array) -> Array:
        height = rows + 2 * overlap
        top = jnp.clip(first - overlap, 0, n - height)
        errors = error_of_each_row(p, lax.dynamic_slice_in_dim(image, top, height, 1))
        return lax.dynamic_slice_in_dim(errors, first - top, rows).sum() / n

    def in_strips(p: dict[str, Any], image: Array) -> Any:
        strip = functools.partial(jax.value_and_grad(loss_of_strip), p, image)
        return summed_over(strip, jnp.arange(0, n, rows))

    p = {
        "first": shape(3, 3, 3, width),
        "down": [shape(3, 3, width, width)] * 3,
        "up": [shape(3, 3, 2 * width, width)] * 3,
        "last": shape(width, 3),
    }
    whole = jax.value_and_grad(lambda p, image: error_of_each_row(p, image).mean())
    return in_strips if by_hand else whole, (p, shape(1, n, n, 3))


def decoder(
    by_hand: bool = False,
    batch: int = 1,
    tokens: int = 16384,
    width: int = 512,
    heads: int = 8,
    hidden: int = 2048,
    layers: int = 24,
    words: int = 32000,
    scan: bool = True,
    block: int = 256,
    kv_heads: int | None = None,
    dtype: Any = jnp.float32,
    attention: Literal["xla", "cudnn"] = "xla",
) -> Program:
    """A causal language model with the usual shifted loss, and no checkpoint."""
    size = width // heads

    def norm(x: Array) -> Array:
        return x * lax.rsqrt(jnp.mean(x.astype("f") ** 2, -1, keepdims=True) + 1e-6).astype(dtype)

    def layer(x: Array, w: dict[str, Array]) -> tuple[Array, None]:
        q, k, v = ((norm(x) @ w[name]).reshape(*x.shape[:-1], -1, size) for name in "qkv")

        def mlp(x: Array) -> Array:
            return (jax.nn.silu(norm(x) @ w["gate"]) * (norm(x) @ w["up"])) @ w["down"]

        def attend(q: Array, positions: Array) -> Array:
            mask = positions[:, None] >= jnp.arange(tokens)
            return jax.nn.dot_product_attention(q, k, v, mask=mask)

        if by_hand:
            x += in_blocks(attend, block, q, jnp.arange(tokens)).reshape(x.shape) @ w["o"]
            return x + in_blocks(mlp, block, x), None
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=attention)
        x += mixed.reshape(x.shape) @ w["o"]
        return x + mlp(x), None

    def encode(p: dict[str, Any], ids: Array) -> Array:
        x, step = p["embed"][ids], jax.checkpoint(layer) if by_hand else layer
        if scan:
            return norm(lax.scan(step, x, p["layers"])[0])
        return norm(functools.reduce(lambda x, w: step(x, w)[0], p["layers"], x))

    def surprise(logits: Array, ids: Array) -> Array:
        return -jnp.take_along_axis(jax.nn.log_softmax(logits.astype("f")), ids[..., None], -1)[
            ..., 0
        ]

    def loss(p: dict[str, Any], ids: Array) -> Array:
        return surprise((encode(p, ids) @ p["head"])[:, :-1], ids[:, 1:]).mean()

    def share_of_one(p: dict[str, Any], ids: Array) -> Array:
        rows = encode(p, ids), jnp.roll(ids, -1)
        each = in_blocks(lambda x, labels: surprise(x @ p["head"], labels), block, *rows)
        return each[:-1].mean() / batch

    def one_at_a_time(p: dict[str, Any], ids: Array) -> Any:
        one = functools.partial(jax.value_and_grad(share_of_one), p)
        return summed_over(one, ids) if batch > 1 else one(ids[0])

    sizes = dict.fromkeys("qo", (width, width)) | dict.fromkeys(
        "kv", (width, size * (kv_heads or heads))
    )
    sizes |= {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    w = {name: shape(*[layers] * scan, *own, dtype=dtype) for name, own in sizes.items()}
    p = {
        "embed": shape(words, width, dtype=dtype),
        "head": shape(width, words, dtype=dtype),
        "layers": w if scan else [w] * layers,
    }
    shapes = p, shape(batch, tokens, dtype=jnp.int32)
    return one_at_a_time if by_hand else jax.value_and_grad(loss), shapes


def decoder_8b(by_hand: bool = False, tokens: int = 131072, **options: Any) -> Program:
    """The same, with the sizes of Llama 3 8B."""
    sizes = {
        "width": 4096,
        "heads": 32,
        "kv_heads": 8,
        "hidden": 14336,
        "layers": 32,
        "words": 128256,
    }
    return decoder(by_hand, tokens=tokens, block=128, dtype=jnp.bfloat16, **sizes | options)
