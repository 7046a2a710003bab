"""`chunked` beside what one would write by hand, for models with no batch statistics."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

import jaxcau
from benchmarks import whole_batch_models as models
from benchmarks.measuring import MIB, Compiled, Row, duration, normal, race
from benchmarks.whole_batch import integers, labelled

TITLE = "Beside gradient accumulation"


def in_chunks(tree: Any, size: int) -> Any:
    return jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), tree)


def by_hand(step: Callable[..., Any], size: int, params: Any, rows: Any, key: jax.Array) -> Any:
    def add(total: Any, chunk: Any) -> Any:
        return jax.tree.map(jnp.add, total, step(params, chunk, key)), None

    zeros = jnp.float32(0), jax.tree.map(jnp.zeros_like, params)
    total, _ = lax.scan(add, zeros, in_chunks(rows, size))
    return jax.tree.map(lambda x: x * (size / len(rows[0])), total)


def compare(title: str, functions: dict[str, Callable[..., Any]], *args: Any) -> Iterator[Row]:
    compiled = {name: Compiled.of(f, *jax.device_put(args)) for name, f in functions.items()}
    times, ours = race(compiled, 11), compiled["jaxcau"]
    for name, peer in list(compiled.items())[1:]:
        source = f"{duration(times['jaxcau'])} / {duration(times[name])}; "
        source += f"{ours.memory / MIB:,.1f} / {peer.memory / MIB:,.1f} MiB; "
        source += f"work {ours.products / peer.products:.2f}"
        yield Row(f"{title}, against {name}", times["jaxcau"] / times[name], source)


def accumulated(title: str, loss: Callable[..., Any], size: int, *args: Any) -> Iterator[Row]:
    step = jax.value_and_grad(loss)
    mean = optax.microbatching.AccumulationType.MEAN
    functions = {
        "jaxcau": jaxcau.chunked(step, (None, 0, None), chunk_size=size),
        "a loop by hand": functools.partial(by_hand, step, size),
        "`optax.microbatch`": optax.microbatching.microbatch(step, 1, size, mean),
        "no chunks": step,
    }
    yield from compare(f"{title}, chunk {size}", functions, *args, models.KEY)
    functions["jaxcau"] = jaxcau.chunked(step, (None, 0, None), memory_limit="48MiB")
    del functions["`optax.microbatch`"], functions["no chunks"]
    yield from compare(f"{title}, a limit of 48 MiB", functions, *args, models.KEY)


def words_loss(head: jax.Array, rows: Any) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(rows[0] @ head, rows[1]).mean()


def mapped_words_loss(head: jax.Array, rows: Any) -> jax.Array:
    return lax.map(jax.checkpoint(functools.partial(words_loss, head)), in_chunks(rows, 256)).mean()


def run() -> Iterator[Row]:
    yield from accumulated("MLP", models.mlp_loss, 128, models.mlp_params(), labelled(16_384))
    # Accumulation is right only if the sequences have equal lengths, and there is no dropout.
    loss, rows = (
        functools.partial(models.language_model_loss, rate=0),
        (integers(1024, 512, 49), jnp.ones((512, 48))),
    )
    yield from accumulated("Language model", loss, 8, models.language_model_params(), rows)
    step = jax.value_and_grad(words_loss)
    functions = {
        "jaxcau": jaxcau.chunked(step, (None, 0), chunk_size=256),
        "`lax.map` with `checkpoint`": jax.value_and_grad(mapped_words_loss),
        "no chunks": step,
    }
    rows = normal(2048, 128), integers(50_000, 2048)
    yield from compare("Cross-entropy over 50,000 words", functions, normal(128, 50_000) / 11, rows)
