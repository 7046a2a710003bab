"""Train a convolutional network on scikit-learn's handwritten digits.

The network is written for one image. `jax.vmap` supplies the batch, over which BatchNorm pools
and Dropout draws a mask for each image.
"""

import argparse
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn import datasets, model_selection
from tqdm import trange

import jaxcau
from jaxcau import nn


class Digits(NamedTuple):
    images: np.ndarray
    """Of shape (count, 8, 8, 1), from 0 to 1."""
    labels: np.ndarray


def load_digits() -> tuple[Digits, Digits]:
    """1,437 images to train on, and 360 held out."""
    digits = datasets.load_digits()
    images, labels = digits.images[..., None].astype(np.float32) / 16, digits.target
    train, test = model_selection.train_test_split(
        np.arange(len(labels)), test_size=0.2, stratify=labels, random_state=0
    )
    return Digits(images[train], labels[train]), Digits(images[test], labels[test])


def build_model(key: jax.Array, width: int = 32) -> nn.Sequential:
    """A map from one image to its ten logits."""
    keys = jax.random.split(key, 3)
    return nn.Sequential(
        nn.Conv(1, width, 3, use_bias=False, key=keys[0]),
        nn.BatchNorm(width),
        jax.nn.relu,
        nn.Conv(width, 2 * width, 3, use_bias=False, key=keys[1]),
        nn.BatchNorm(2 * width),
        jax.nn.relu,
        nn.MaxPool(2),
        jnp.ravel,
        nn.Dropout(0.3),
        nn.Linear(4 * 4 * 2 * width, 10, key=keys[2]),
    )


def batch_loss(
    params: nn.Sequential, rest: nn.Sequential, batch: Digits, key: jax.Array
) -> tuple[jax.Array, nn.Sequential]:
    """The mean cross-entropy, and the model with its new running statistics."""
    model = jaxcau.merge(params, rest)
    classify = jax.vmap(lambda image: model.call_and_update(image, rng=key), out_axes=(0, None))
    logits, model = classify(batch.images)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels).mean(), model


@jax.jit(static_argnames="optimizer")
def train_step(
    model: nn.Sequential,
    opt_state: Any,
    batch: Digits,
    key: jax.Array,
    optimizer: optax.GradientTransformation,
) -> tuple[nn.Sequential, Any, jax.Array]:
    """The model and the optimiser's state after one step, and the loss before it."""
    params, rest = jaxcau.split(model)
    (loss, model), grads = jax.value_and_grad(batch_loss, has_aux=True)(params, rest, batch, key)
    updates, opt_state = optimizer.update(grads, opt_state, params)
    return jaxcau.merge(optax.apply_updates(params, updates), model), opt_state, loss


@jax.jit
def accuracy(model: nn.Sequential, digits: Digits) -> jax.Array:
    """The share of `digits` that the model gets right in evaluation mode."""
    logits = jax.vmap(model.eval())(digits.images)
    return jnp.mean(logits.argmax(-1) == digits.labels)


def shuffled_batches(digits: Digits, batch_size: int, rng: np.random.Generator) -> list[Digits]:
    """One epoch. The remainder is left out, so that the step is compiled for one shape."""
    count = len(digits.labels) // batch_size
    rows = rng.permutation(len(digits.labels))[: count * batch_size].reshape(count, batch_size)
    return [Digits(digits.images[row], digits.labels[row]) for row in rows]


def main(epochs: int = 20, batch_size: int = 64, width: int = 32, seed: int = 0) -> float:
    """Train, and return the accuracy on the held-out images."""
    train, test = load_digits()
    model_key, key = jax.random.split(jax.random.key(seed))
    model = build_model(model_key, width)
    steps = epochs * (len(train.labels) // batch_size)
    optimizer = optax.adamw(optax.cosine_decay_schedule(3e-3, steps))
    opt_state = optimizer.init(jaxcau.split(model)[0])

    rng = np.random.default_rng(seed)
    progress = trange(epochs, unit="epoch")
    for _ in progress:
        losses = []
        for batch in shuffled_batches(train, batch_size, rng):
            key, step_key = jax.random.split(key)
            model, opt_state, loss = train_step(model, opt_state, batch, step_key, optimizer)
            losses.append(loss)
        progress.set_postfix(loss=f"{np.mean(losses):.4f}")

    result = float(accuracy(model, test))
    print(f"Accuracy on {len(test.labels)} held-out images: {result:.1%}")
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
