"""Ordinary programs that no cut along a batch makes small enough. There is no jaxcau in them.

Each function returns a function and the shapes of its arguments. With `by_hand` it returns what an
expert would write in its place, which gives the same numbers in less memory.
"""

import math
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
