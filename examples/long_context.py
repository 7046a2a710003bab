"""Fine-tune a language model on one long sequence, in a fraction of the memory.

The model is the public HuggingFaceTB/SmolLM2-135M-Instruct (269 MB), which is downloaded on the
first run. All is ordinary JAX: a scan over the layers, causal attention, the usual shifted loss,
and no checkpoint. One line, in `main`, makes it fit.
"""

import argparse
from collections.abc import Callable, Mapping
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jaxcau

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
# From the model's config.json.
HEAD_WIDTH, ROPE_BASE, EPSILON, MOST_TOKENS = 64, 100_000, 1e-5, 8192

Weights = dict[str, Any]


def norm(x: Array, scale: Array) -> Array:
    return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + EPSILON) * scale


def rotated(x: Array) -> Array:
    """Rotary positions, for `x` of shape (tokens, heads, HEAD_WIDTH)."""
    frequencies = ROPE_BASE ** -(jnp.arange(0, HEAD_WIDTH, 2) / HEAD_WIDTH)
    angles = jnp.arange(len(x))[:, None, None] * frequencies
    (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def layer(x: Array, w: Mapping[str, Array]) -> tuple[Array, None]:
    h = norm(x, w["input_layernorm"])
    q, k, v = ((h @ w[f"self_attn.{n}_proj"]).reshape(len(x), -1, HEAD_WIDTH) for n in "qkv")
    attended = jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
    x += attended.reshape(x.shape) @ w["self_attn.o_proj"]
    h = norm(x, w["post_attention_layernorm"])
    hidden = jax.nn.silu(h @ w["mlp.gate_proj"]) * (h @ w["mlp.up_proj"])
    return x + hidden @ w["mlp.down_proj"], None


def loss(weights: Weights, ids: Array) -> Array:
    x, _ = jax.lax.scan(layer, weights["embed"][ids], weights["layers"])
    logits = norm(x, weights["norm"]) @ weights["embed"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits[:-1], ids[1:]).mean()


def stacked(tensors: Mapping[str, np.ndarray]) -> Weights:
    """A Llama checkpoint in float32, with the layers along a leading axis."""

    def read(name: str) -> np.ndarray:
        return tensors[f"model.{name}.weight"].astype(np.float32)

    first = "model.layers.0."
    names = [key[len(first) : -len(".weight")] for key in tensors if key.startswith(first)]
    depth = sum(key.endswith("q_proj.weight") for key in tensors)
    layers = {
        name: np.stack([read(f"layers.{i}.{name}").T for i in range(depth)]) for name in names
    }
    return jax.device_put({"embed": read("embed_tokens"), "norm": read("norm"), "layers": layers})


def download() -> tuple[Weights, Callable[[str], list[int]]]:
    """The pretrained weights, and their tokenizer."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(REPO, "tokenizer.json")).compile()
    weights = stacked(load_file(hf_hub_download(REPO, "model.safetensors")))
    return weights, lambda text: tokenizer.encode(text).ids


def main(
    path: str | None = None, tokens: int = 2048, steps: int = 3, memory: str = "640MiB"
) -> list[float]:
    """Train on the start of a text, and return the loss before each step."""
    weights, tokenize = download()
    text = Path(path).read_text(encoding="utf-8") if path else topics["specialnames"]
    ids = jnp.array(tokenize(text)[:tokens])
    gradient = jax.value_and_grad(loss)

    fitted = jaxcau.chunked(gradient, "auto", memory_limit=memory)

    for name, function in ("whole", gradient), (f"under a limit of {memory}", fitted):
        compiled = jax.jit(function).lower(weights, ids).compile()
        size = compiled.memory_analysis().temp_size_in_bytes / 2**20
        print(f"Temporary memory for {len(ids):,} tokens, {name}: {size:,.0f} MiB", flush=True)
    optimizer = optax.adam(5e-5)

    @jax.jit
    def update(weights: Weights, state: Any, grads: Weights) -> tuple[Any, Any]:
        changes, state = optimizer.update(grads, state)
        return optax.apply_updates(weights, changes), state

    state, losses = optimizer.init(weights), []
    for number in range(steps):
        value, grads = compiled(weights, ids)
        weights, state = update(weights, state, grads)
        losses.append(float(value))
        print(f"step {number}: loss {losses[-1]:.3f}", flush=True)
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", help="a text; by default a part of Python's manual")
    lengths = range(2, MOST_TOKENS + 1)
    parser.add_argument("--tokens", type=int, default=2048, choices=lengths, metavar="N")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--memory", default="640MiB")
    main(**vars(parser.parse_args()))
