"""Fine-tune a sentence encoder with a contrastive loss, on a batch that would not fit whole.

The model is the public sentence-transformers/all-MiniLM-L6-v2, which is downloaded on the first
run. It learns to match a date in words with the same date in figures. All is ordinary whole-batch
JAX, with dropout, attention masks and an N × N matrix of scores. One line, in `main`, cuts it into
chunks.
"""

import argparse
import datetime
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxcau

REPO = "sentence-transformers/all-MiniLM-L6-v2"
HEADS, DROPOUT, TEMPERATURE = 12, 0.1, 0.05

Weights = Mapping[str, jax.Array]


class Texts(NamedTuple):
    tokens: Any
    mask: Any


def encode(weights: Weights, texts: Texts, key: jax.Array) -> jax.Array:
    """BERT, then the mean over each text's real tokens, at unit length."""

    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(name: str, x: jax.Array) -> jax.Array:
        x = (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-12)
        return x * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    def dropout(x: jax.Array) -> jax.Array:
        return jnp.where(jax.random.bernoulli(next(keys), 1 - DROPOUT, x.shape), x, 0) / (
            1 - DROPOUT
        )

    depth = sum(name.endswith("query.weight") for name in weights)
    keys = iter(jax.random.split(key, 1 + 3 * depth))
    x = weights["embeddings.word_embeddings.weight"][texts.tokens]
    x += weights["embeddings.position_embeddings.weight"][: x.shape[1]]
    x = dropout(norm("embeddings", x + weights["embeddings.token_type_embeddings.weight"][0]))
    for layer in (f"encoder.layer.{number}" for number in range(depth)):
        q, k, v = (
            dense(f"{layer}.attention.self.{name}", x).reshape(*x.shape[:2], HEADS, -1)
            for name in ("query", "key", "value")
        )
        scores = jnp.einsum("nqhd,nkhd->nhqk", q, k) / q.shape[-1] ** 0.5
        attention = dropout(jax.nn.softmax(jnp.where(texts.mask[:, None, None], scores, -1e9)))
        attended = jnp.einsum("nhqk,nkhd->nqhd", attention, v).reshape(x.shape)
        name = f"{layer}.attention.output"
        x = norm(name, x + dropout(dense(f"{name}.dense", attended)))
        hidden = jax.nn.gelu(dense(f"{layer}.intermediate.dense", x), approximate=False)
        x = norm(f"{layer}.output", x + dropout(dense(f"{layer}.output.dense", hidden)))
    pooled = jnp.mean(x, 1, where=texts.mask[..., None])
    return pooled / jnp.linalg.norm(pooled, axis=1, keepdims=True)


def info_nce(weights: Weights, pairs: tuple[Texts, Texts], key: jax.Array) -> jax.Array:
    """Each text must pick its partner from the whole batch, in both directions."""
    first, second = map(encode, [weights] * 2, pairs, jax.random.split(key))
    scores, partners = first @ second.T / TEMPERATURE, jnp.arange(len(first))
    loss = optax.softmax_cross_entropy_with_integer_labels
    return (loss(scores, partners).mean() + loss(scores.T, partners).mean()) / 2


def training_step(optimizer: optax.GradientTransformation) -> Callable[..., Any]:
    def step(weights: Weights, state: Any, pairs: tuple[Texts, Texts], key: jax.Array) -> Any:
        loss, grads = jax.value_and_grad(info_nce)(weights, pairs, key)
        updates, state = optimizer.update(grads, state, weights)
        return optax.apply_updates(weights, updates), state, loss

    return step


def weight_shapes(
    depth: int = 6, width: int = 384, words: int = 30_522
) -> dict[str, tuple[int, ...]]:
    """The weights that `encode` reads, by their names in the checkpoint."""
    tables = {"word": words, "position": 512, "token_type": 2}
    shapes = {
        f"embeddings.{name}_embeddings.weight": (rows, width) for name, rows in tables.items()
    }
    matrices = {f"attention.self.{name}": (width, width) for name in ("query", "key", "value")}
    matrices |= {"attention.output.dense": (width, width), "output.dense": (width, 4 * width)}
    matrices |= {"intermediate.dense": (4 * width, width)}
    norms = ["embeddings"]
    for layer in (f"encoder.layer.{number}" for number in range(depth)):
        norms += [f"{layer}.attention.output", f"{layer}.output"]
        for name, shape in matrices.items():
            shapes |= {f"{layer}.{name}.weight": shape, f"{layer}.{name}.bias": shape[:1]}
    return shapes | {
        f"{n}.LayerNorm.{part}": (width,) for n in norms for part in ("weight", "bias")
    }


def download() -> tuple[Weights, Callable[[Sequence[str]], Texts]]:
    """The pretrained weights, and their tokenizer."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import Padding, Tokenizer, Truncation

    tensors = load_file(hf_hub_download(REPO, "model.safetensors"))
    tokenizer = Tokenizer.from_file(hf_hub_download(REPO, "tokenizer.json")).compile()
    twelve_tokens = {"padding": Padding(length=12), "truncation": Truncation(max_length=12)}

    def tokenize(texts: Sequence[str]) -> Texts:
        encoded = tokenizer.encode_batch(list(texts), **twelve_tokens)
        tokens, mask = [text.ids for text in encoded], [text.attention_mask for text in encoded]
        return Texts(np.array(tokens, np.int32), np.array(mask, bool))

    return {name: jnp.asarray(tensors[name]) for name in weight_shapes()}, tokenize


def dates(count: int, rng: np.random.Generator) -> tuple[list[str], list[str]]:
    """Different days of ten years, in words and in figures."""
    first = datetime.date(2000, 1, 1)
    days = [first + datetime.timedelta(int(n)) for n in rng.choice(3653, count, replace=False)]
    return [f"{day:%B} {day.day}, {day.year}" for day in days], [f"{day:%d/%m/%y}" for day in days]


def main(steps: int = 8, batch_size: int = 256, chunk_size: int = 16) -> list[float]:
    """Train, and return the loss before each step."""
    weights, tokenize = download()
    optimizer, rng, key = optax.adamw(1e-4), np.random.default_rng(0), jax.random.key(0)
    state, step = optimizer.init(weights), training_step(optimizer)
    batches = [tuple(map(tokenize, dates(batch_size, rng))) for _ in range(steps)]

    chunked_step = jaxcau.chunked(step, in_axes=(None, None, 0, None), chunk_size=chunk_size)

    for name, function in ("whole", step), (f"in chunks of {chunk_size}", chunked_step):
        compiled = jax.jit(function).lower(weights, state, batches[0], key).compile()
        size = compiled.memory_analysis().temp_size_in_bytes / 2**20
        print(f"Temporary memory for {batch_size} pairs, {name}: {size:,.0f} MiB", flush=True)
    losses = []
    for number, pairs in enumerate(batches):
        weights, state, loss = compiled(weights, state, pairs, jax.random.fold_in(key, number))
        losses.append(float(loss))
        print(f"step {number}: loss {losses[-1]:.3f}", flush=True)
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--batch-size", type=int, default=256, choices=range(2, 3654), metavar="N")
    parser.add_argument("--chunk-size", type=int, default=16)
    main(**vars(parser.parse_args()))
