"""Ordinary whole-batch JAX, with no jaxcau in it. Each loss takes parameters, rows and a key."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as linen
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

KEY = jax.random.key(0)


def dense(key: Array, before: int, after: int) -> Array:
    return jax.random.normal(key, (before, after)) / before**0.5


def dropout(key: Array, x: Array, rate: float = 0.1) -> Array:
    return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)


def normalise(x: Array, axis: int) -> Array:
    """As Flax's norms do it."""
    mean, squares = x.mean(axis, keepdims=True), (x * x).mean(axis, keepdims=True)
    return (x - mean) * lax.rsqrt(squares - mean * mean + 1e-5)


def mlp_params(sizes: Sequence[int] = (64, 512, 512, 512, 10)) -> list[Any]:
    pairs = enumerate(itertools.pairwise(sizes))
    return [(dense(jax.random.fold_in(KEY, i), a, b), jnp.zeros(b)) for i, (a, b) in pairs]


def mlp_loss(params: Any, rows: Any, key: Array, *, norm: bool = False, rate: float = 0) -> Array:
    x, labels = rows
    for number, (weight, bias) in enumerate(params[:-1]):
        x = jnp.tanh((normalise(x @ weight, 0) if norm else x @ weight) + bias)
        x = dropout(jax.random.fold_in(key, number), x, rate) if rate else x
    logits = x @ params[-1][0] + params[-1][1]
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def language_model_params(layers: int = 2, width: int = 64, words: int = 1024) -> dict[str, Any]:
    def layer(key: Array) -> dict[str, Array]:
        shapes = {"qkv": 3 * width, "mix": width, "up": 4 * width, "router": 4}
        keys = jax.random.split(key, 5)
        own = {name: dense(k, width, n) for k, (name, n) in zip(keys, shapes.items(), strict=False)}
        return own | {"down": dense(keys[4], 4 * width, width)}

    keys = jax.random.split(KEY, layers + 2)
    return {
        "words": jax.random.normal(keys[0], (words, width)),
        "head": dense(keys[1], width, words),
        "layers": jax.vmap(layer)(keys[2:]),
    }


def transformer_layer(x: Array, layer: Any, *, rate: float) -> tuple[Array, Array]:
    """The new activations, and the balance loss of a router among four experts."""
    p, key = layer
    first, second = jax.random.split(key)
    drop = functools.partial(dropout, rate=rate) if rate else lambda _, h: h
    q, k, v = (
        h.reshape(*x.shape[:2], 4, -1) for h in jnp.split(normalise(x, -1) @ p["qkv"], 3, -1)
    )
    attended = jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
    x = x + drop(first, attended @ p["mix"])
    tokens = normalise(x, -1).reshape(-1, x.shape[-1])
    gates = jax.nn.softmax(tokens @ p["router"])
    load = jax.nn.one_hot(gates.argmax(-1), 4).mean(0)
    update = gates.max(-1, keepdims=True) * (jax.nn.gelu(tokens @ p["up"]) @ p["down"])
    return x + drop(second, update.reshape(x.shape)), 4 * jnp.sum(load * gates.mean(0))


def language_model_loss(
    params: Any,
    rows: Any,
    key: Array,
    *,
    balance: bool = False,
    scan: bool = False,
    rate: float = 0.1,
) -> Array:
    tokens, mask = rows
    x, depth = params["words"][tokens[:, :-1]], len(params["layers"]["qkv"])
    layers = params["layers"], jax.random.split(key, depth)
    step = functools.partial(transformer_layer, rate=rate)
    if scan:
        x, balances = lax.scan(jax.checkpoint(step), x, layers)
    else:
        balances = []
        for number in range(depth):
            x, own = step(x, jax.tree.map(lambda leaf, i=number: leaf[i], layers))
            balances.append(own)
    logits = normalise(x, -1) @ params["head"]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
    return jnp.sum(losses * mask) / jnp.sum(mask) + (0.01 * sum(balances) if balance else 0)


def attention_loss(params: Any, x: Array, key: Array) -> Array:
    """For one sequence, whose positions are the rows."""
    q, k, v = (h.reshape(len(x), 4, -1) for h in jnp.split(x @ params, 3, -1))
    return jnp.mean(jax.nn.dot_product_attention(q, k, v, is_causal=True) ** 2)


def graph_loss(params: Any, edges: Any, key: Array) -> Array:
    (nodes, first, second), (senders, receivers) = params, edges
    messages = jnp.tanh(jnp.concatenate([nodes[senders], nodes[receivers]], 1) @ first) @ second
    return jnp.mean(jnp.tanh(jax.ops.segment_sum(messages, receivers, len(nodes))) ** 2)


def kernel_loss(scales: Array, rows: Any, key: Array) -> Array:
    points, vector = rows
    scaled = points * scales
    kernel = jnp.exp(-jnp.sum((scaled[:, None] - scaled[None]) ** 2, -1))
    return jnp.mean((kernel @ vector) ** 2)


class Block(linen.Module):
    width: int
    stride: int
    bottleneck: bool

    @linen.compact
    def __call__(self, x: Array) -> Array:
        def conv_norm(h: Array, width: int, size: int, stride: int = 1) -> Array:
            h = linen.Conv(width, (size, size), stride, use_bias=False)(h)
            return linen.BatchNorm(use_running_average=False)(h)

        if self.bottleneck:
            y = linen.relu(conv_norm(x, self.width, 1))
            y = conv_norm(linen.relu(conv_norm(y, self.width, 3, self.stride)), 4 * self.width, 1)
        else:
            y = conv_norm(linen.relu(conv_norm(x, self.width, 3, self.stride)), self.width, 3)
        return linen.relu(
            y + (x if x.shape == y.shape else conv_norm(x, y.shape[-1], 1, self.stride))
        )


class ResNet(linen.Module):
    """For 32 × 32 images. ResNet-50 has `blocks=(3, 4, 6, 3)` with `bottleneck`."""

    width: int = 64
    blocks: Sequence[int] = (2, 2, 2, 2)
    bottleneck: bool = False
    checkpoint: bool = False

    @linen.compact
    def __call__(self, x: Array) -> Array:
        x = linen.Conv(self.width, (3, 3), use_bias=False)(x)
        x = linen.relu(linen.BatchNorm(use_running_average=False)(x))
        block = linen.remat(Block) if self.checkpoint else Block
        for stage, count in enumerate(self.blocks):
            for number in range(count):
                stride = 2 if stage and not number else 1
                x = block(self.width << stage, stride, self.bottleneck, name=f"{stage}.{number}")(x)
        return linen.Dense(10)(x.mean((1, 2)))


def resnet_step(model: ResNet) -> Callable[..., Any]:
    def loss(params: Any, statistics: Any, rows: Any) -> Any:
        variables = {"params": params, "batch_stats": statistics}
        logits, updated = model.apply(variables, rows[0], mutable="batch_stats")
        return optax.softmax_cross_entropy_with_integer_labels(logits, rows[1]).mean(), updated

    def step(variables: Any, rows: Any, key: Array) -> Any:
        return jax.value_and_grad(loss, has_aux=True)(
            variables["params"], variables["batch_stats"], rows
        )

    return step
