"""Ordinary programs that no cut along a batch makes small enough. There is no jaxcau in them.

Each function returns a function and the shapes of its arguments. With `by_hand` it returns what an
expert would write in its place, which gives the same numbers in less memory.
"""

from collections.abc import Callable
from typing import Any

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
