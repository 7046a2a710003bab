"""A two-tower contrastive step, beside gradient caching written by hand."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jaxcau
from benchmarks.measuring import Compiled, Row, memory_ratio, normal, race, time_ratio
from benchmarks.models import KEY
from examples import contrastive

TITLE = "Contrastive step"
CHUNK, WIDTH = 128, 1024


def chunks(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.reshape(-1, CHUNK, *x.shape[1:]), tree)


def embed(towers: Any, images: jax.Array) -> list[jax.Array]:
    vectors = []
    for (first, _, last), x in zip(towers, images.reshape(-1, 2, 32).swapaxes(0, 1), strict=True):
        y = jax.nn.relu(x @ first.weight + first.bias) @ last.weight + last.bias
        vectors.append(y * lax.rsqrt(jnp.sum(y * y, 1, keepdims=True) + 1e-6))
    return vectors


def rows_loss(tops: jax.Array, bottoms: jax.Array, all_bottoms: jax.Array) -> jax.Array:
    queries = tops / contrastive.TEMPERATURE
    totals = jax.nn.logsumexp(jnp.inner(queries, all_bottoms), 1)
    return (totals.sum() - jnp.sum(queries * bottoms)) / len(all_bottoms)


def batch_loss(embeddings: list[jax.Array]) -> jax.Array:
    """The loss of all the embeddings. Its scores, 4 GiB in one piece, exist some rows at a time."""
    one_chunk = jax.checkpoint(lambda rows: rows_loss(*rows, embeddings[1]))
    return lax.map(one_chunk, chunks(embeddings)).sum()


def batch_loss_with_gradient(embeddings: list[jax.Array]) -> Any:
    """The same in one sweep, which only one who knows that the loss is a sum can write."""

    def score(total: jax.Array, rows: Any) -> Any:
        loss, grads = jax.value_and_grad(rows_loss, (0, 1, 2))(*rows, embeddings[1])
        return total + grads[2], (loss, *grads[:2])

    shared, (losses, *own) = lax.scan(score, jnp.zeros_like(embeddings[1]), chunks(embeddings))
    return losses.sum(), [own[0].reshape(shared.shape), own[1].reshape(shared.shape) + shared]


def gradient_caching(loss_with_gradient: Any, towers: Any, images: jax.Array) -> Any:
    """Embed in chunks, differentiate the loss in the embeddings, then pull back chunk by chunk."""
    embeddings = lax.map(lambda chunk: embed(towers, chunk), chunks(images))
    loss, cotangents = loss_with_gradient([x.reshape(len(images), -1) for x in embeddings])

    def pull_back(total: Any, rows: Any) -> Any:
        (grads,) = jax.vjp(lambda towers: embed(towers, rows[0]), towers)[1](rows[1])
        return jax.tree.map(jnp.add, total, grads), None

    zeros = jax.tree.map(jnp.zeros_like, towers)
    return loss, lax.scan(pull_back, zeros, chunks((images, cotangents)))[0]


@jax.value_and_grad
def with_whole_batch(towers: Any, images: jax.Array) -> jax.Array:
    pooled = jaxcau.whole_batch(batch_loss, out_axes=None, out_shape=jax.ShapeDtypeStruct((), "f"))
    return jaxcau.vmap_chunked(
        lambda image: pooled(contrastive.embed(towers, image)), out_axes=None, chunk_size=CHUNK
    )(images)


def whole_batch_loss(towers: Any, images: jax.Array) -> jax.Array:
    """As one would write it if the scores fitted in memory."""
    tops, bottoms = embed(towers, images)
    return rows_loss(tops, bottoms, bottoms)


def run() -> Iterator[Row]:
    towers = contrastive.build_towers(KEY, WIDTH)
    unchanged = jaxcau.chunked(jax.value_and_grad(whole_batch_loss), (None, 0), chunk_size=CHUNK)
    with_all_gather = contrastive.loss_and_gradient(CHUNK)
    by_hand = functools.partial(gradient_caching, jax.value_and_grad(batch_loss))
    in_one_sweep = functools.partial(gradient_caching, batch_loss_with_gradient)
    for count, measure, *steps in (
        (32_768, "`chunked`, against a loss fused by hand", unchanged, in_one_sweep),
        (32_768, "`whole_batch`, against gradient caching", with_whole_batch, by_hand),
        (32_768, "`all_gather`, against gradient caching", with_all_gather, by_hand),
        (8192, "`all_gather`, against vmap", with_all_gather, contrastive.loss_and_gradient(None)),
    ):
        ours, theirs = (Compiled.of(step, towers, normal(count, 8, 8, 1)) for step in steps)
        times = race({"jaxcau": ours, "peer": theirs}, 3)
        yield time_ratio(f"Batch {count:,}: {measure}", *times.values())
        yield memory_ratio("Its memory", ours.memory, theirs.memory)
