"""A two-tower contrastive step, beside gradient caching written by hand."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.measuring import Compiled, Row, memory_ratio, normal, race, time_ratio
from benchmarks.models import KEY
from examples import contrastive

TITLE = "Contrastive step"
CHUNK, WIDTH = 128, 1024


def gradient_caching(towers: Any, images: jax.Array) -> Any:
    """Embed in chunks, differentiate the loss in the embeddings, then pull back chunk by chunk."""
    count = len(images)

    def chunks(tree: Any) -> Any:
        return jax.tree.map(lambda x: x.reshape(-1, CHUNK, *x.shape[1:]), tree)

    def embed(towers: Any, images: jax.Array) -> list[jax.Array]:
        vectors = []
        for (first, _, last), x in zip(
            towers, images.reshape(-1, 2, 32).swapaxes(0, 1), strict=True
        ):
            y = jax.nn.relu(x @ first.weight + first.bias) @ last.weight + last.bias
            vectors.append(y * lax.rsqrt(jnp.sum(y * y, 1, keepdims=True) + 1e-6))
        return vectors

    embeddings = lax.map(lambda chunk: embed(towers, chunk), chunks(images))
    all_bottoms = embeddings[1].reshape(count, -1)

    def rows_loss(tops: jax.Array, bottoms: jax.Array, all_bottoms: jax.Array) -> jax.Array:
        queries = tops / contrastive.TEMPERATURE
        totals = jax.nn.logsumexp(jnp.inner(queries, all_bottoms), 1)
        return (totals.sum() - jnp.sum(queries * bottoms)) / count

    def score(total: jax.Array, rows: Any) -> Any:
        loss, grads = jax.value_and_grad(rows_loss, (0, 1, 2))(*rows, all_bottoms)
        return total + grads[2], (loss, *grads[:2])

    shared, (losses, d_tops, d_bottoms) = lax.scan(score, jnp.zeros_like(all_bottoms), embeddings)

    def pull_back(total: Any, rows: Any) -> Any:
        chunk, cotangents = rows
        (grads,) = jax.vjp(lambda towers: embed(towers, chunk), towers)[1](cotangents)
        return jax.tree.map(jnp.add, total, grads), None

    rows = chunks(images), [d_tops, d_bottoms + chunks(shared)]
    return losses.sum(), lax.scan(pull_back, jax.tree.map(jnp.zeros_like, towers), rows)[0]


def run() -> Iterator[Row]:
    towers, step = contrastive.build_towers(KEY, WIDTH), contrastive.loss_and_gradient(CHUNK)
    for count, name, peer, time_target, memory_target in (
        (32_768, "gradient caching", gradient_caching, 1.05, 1.2),
        (8192, "vmap", contrastive.loss_and_gradient(None), None, None),
    ):
        ours, theirs = (Compiled.of(f, towers, normal(count, 8, 8, 1)) for f in (step, peer))
        times = race({"jaxcau": ours, name: theirs}, 3)
        yield time_ratio(f"Batch {count:,}: time against {name}", *times.values(), time_target)
        yield memory_ratio("Its memory", ours.memory, theirs.memory, memory_target)
