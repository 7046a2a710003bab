"""Train an ordinary Flax NNX network on the digits, whole and in chunks, and compare the losses.

The network has BatchNorm and Dropout, and knows nothing of jaxcau. Gradient accumulation would give
it other statistics and other masks. `nnx_chunked` gives it the same.
"""

import argparse
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

from examples.digits import Digits, load_digits, shuffled_batches
from jaxcau.interop import nnx_chunked


class Network(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.first = nnx.Conv(1, width, (3, 3), use_bias=False, rngs=rngs)
        self.first_norm = nnx.BatchNorm(width, rngs=rngs)
        self.second = nnx.Conv(width, 2 * width, (3, 3), use_bias=False, rngs=rngs)
        self.second_norm = nnx.BatchNorm(2 * width, rngs=rngs)
        self.dropout = nnx.Dropout(0.3, rngs=rngs)
        self.head = nnx.Linear(4 * 4 * 2 * width, 10, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = nnx.relu(self.first_norm(self.first(images)))
        x = nnx.max_pool(nnx.relu(self.second_norm(self.second(x))), (2, 2), (2, 2))
        return self.head(self.dropout(x.reshape(len(x), -1)))


def train_step(model: Network, optimizer: nnx.Optimizer, batch: Digits) -> jax.Array:
    def loss_of(model: Network) -> jax.Array:
        logits = model(batch.images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels).mean()

    loss, grads = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, grads)
    return loss


def train(step: Callable[..., Any], epochs: int, batch_size: int, width: int) -> list[float]:
    """The loss at each step."""
    model, rng = Network(width, nnx.Rngs(0)), np.random.default_rng(0)
    optimizer = nnx.Optimizer(model, optax.sgd(0.02, momentum=0.9), wrt=nnx.Param)
    digits, _ = load_digits()
    batches = [own for _ in range(epochs) for own in shuffled_batches(digits, batch_size, rng)]
    return [float(step(model, optimizer, batch)) for batch in batches]


def main(
    epochs: int = 4, batch_size: int = 256, chunk_size: int = 32, width: int = 16
) -> tuple[list[float], list[float]]:
    """The losses without chunks, and with them."""
    chunked_step = nnx_chunked(train_step, in_axes=(None, None, 0), chunk_size=chunk_size)
    whole, chunked = (
        train(nnx.jit(f), epochs, batch_size, width) for f in (train_step, chunked_step)
    )
    print("step     whole   chunked")
    for number, pair in enumerate(zip(whole, chunked, strict=True)):
        print(f"{number:4} {pair[0]:9.5f} {pair[1]:9.5f}")
    return whole, chunked


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--chunk-size", type=int, default=32)
    main(**vars(parser.parse_args()))
