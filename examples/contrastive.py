"""Train two towers to match the top half of a digit with its bottom half.

Each pair is told apart from all the others in a batch of 32,768. Under `vmap` the gradient needs
4 GiB, which grows with the square of the batch; in chunks it is the same gradient, in megabytes.
"""

import argparse
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from tqdm import trange

import jaxcau
from examples import digits
from jaxcau import nn

Towers = tuple[nn.Sequential, nn.Sequential]
TEMPERATURE = 0.1


def build_towers(key: jax.Array, width: int, features: int = 16) -> Towers:
    def tower(first: jax.Array, second: jax.Array) -> nn.Sequential:
        return nn.Sequential(
            nn.Linear(32, width, key=first), jax.nn.relu, nn.Linear(width, features, key=second)
        )

    keys = jax.random.split(key, 4)
    return tower(*keys[:2]), tower(*keys[2:])


def embed(towers: Towers, image: jax.Array) -> list[jax.Array]:
    """A unit vector for each half of one image."""
    vectors = [tower(half) for tower, half in zip(towers, image.reshape(2, 32), strict=True)]
    return [vector * lax.rsqrt(vector @ vector + 1e-6) for vector in vectors]


def pair_loss(towers: Towers, image: jax.Array) -> jax.Array:
    """The cross-entropy of finding this image's bottom half among those of the whole batch."""
    top, bottom = embed(towers, image)
    # Only the embeddings are kept for the whole batch. The scores exist a chunk of rows at a time.
    all_bottoms = lax.all_gather(bottom, "pairs")
    query = top / TEMPERATURE
    # With the query first, a chunk's scores are rows in memory, which reduce faster than columns.
    return jax.nn.logsumexp(jnp.inner(query, all_bottoms)) - query @ bottom


def loss_and_gradient(chunk_size: int | None) -> Callable[..., Any]:
    losses = jaxcau.vmap_chunked(pair_loss, (None, 0), axis_name="pairs", chunk_size=chunk_size)
    return jax.jit(jax.value_and_grad(lambda towers, images: losses(towers, images).mean()))


def noisy_batch(images: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    chosen = images[rng.integers(len(images), size=size)]
    return chosen + 0.2 * rng.standard_normal(chosen.shape, np.float32)


def top_ten_rate(towers: Towers, images: np.ndarray) -> float:
    """How often a top half has its own bottom half among its ten best matches."""
    tops, bottoms = jax.vmap(embed, (None, 0))(towers, images)
    scores = tops @ bottoms.T
    return float(jnp.mean(jnp.sum(scores > jnp.diag(scores)[:, None], 1) < 10))


def main(
    steps: int = 12, batch_size: int = 32_768, chunk_size: int = 128, width: int = 256
) -> float:
    """Train, and return the top-ten rate on held-out images."""
    train, test = digits.load_digits()
    towers, rng = build_towers(jax.random.key(0), width), np.random.default_rng(0)
    images = noisy_batch(train.images, batch_size, rng)
    step = loss_and_gradient(chunk_size)
    for name, function in ("vmap", loss_and_gradient(None)), ("in chunks", step):
        memory = function.lower(towers, images).compile().memory_analysis().temp_size_in_bytes
        print(f"Temporary memory {name}: {memory / 2**20:,.0f} MiB")

    before = top_ten_rate(towers, test.images)
    optimizer = optax.adam(1e-2)
    opt_state = optimizer.init(towers)
    progress = trange(steps, unit="step")
    for _ in progress:
        loss, grads = step(towers, noisy_batch(train.images, batch_size, rng))
        updates, opt_state = optimizer.update(grads, opt_state)
        towers = optax.apply_updates(towers, updates)
        progress.set_postfix(loss=f"{loss:.3f}")
    after = top_ten_rate(towers, test.images)
    print(
        f"Right half in the top ten of {len(test.images)}: {before:.0%} before, {after:.0%} after"
    )
    return after


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--batch-size", type=int, default=32_768)
    parser.add_argument("--chunk-size", type=int, default=128)
    main(**vars(parser.parse_args()))
