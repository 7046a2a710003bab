"""`chunked` of unchanged whole-batch code: the value and gradient, against the same without it."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxcau
from benchmarks import whole_batch_models as models
from benchmarks.measuring import MIB, Compiled, duration, normal, race
from examples import finetune

TITLE = "Whole-batch functions"
COLUMNS = "Function", "Whole", "Chunked", "At ten times N", "Work", "Time"


class Case(NamedTuple):
    title: str
    loss: Callable[..., Any]
    params: Any
    rows: Callable[[int], Any]
    count: int
    chunk_size: int
    is_timed: bool = True


def integers(high: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, high, shape, np.int32)


def labelled(count: int) -> Any:
    return normal(count, 64), integers(10, count)


def sequences(count: int) -> Any:
    return integers(1024, count, 49), np.arange(48) < 12 + integers(36, count, 1)


def text_pairs(count: int) -> Any:
    return (finetune.Texts(integers(30_522, count, 32), np.ones((count, 32), bool)),) * 2


def minilm_weights() -> Any:
    return {
        name: jax.ShapeDtypeStruct(s, np.float32) for name, s in finetune.weight_shapes().items()
    }


def cases() -> Iterator[Case]:
    mlp, partial = models.mlp_params(), functools.partial
    yield Case("MLP", models.mlp_loss, mlp, labelled, 8197, 128)
    with_norms = partial(models.mlp_loss, norm=True, rate=0.1)
    yield Case("with three BatchNorms and dropout", with_norms, mlp, labelled, 8197, 128)
    for title, options in {
        "Language model with a masked mean": {},
        "with a balance loss": {"balance": True},
        "with a `scan` over checkpointed layers": {"scan": True},
        "with both": {"scan": True, "balance": True},
    }.items():
        loss = partial(models.language_model_loss, **options)
        yield Case(title, loss, models.language_model_params(), sequences, 256, 8)
    yield Case("MiniLM, InfoNCE", finetune.info_nce, minilm_weights(), text_pairs, 1024, 16, False)
    weights = models.dense(models.KEY, 64, 192)
    yield Case(
        "Attention, by positions", models.attention_loss, weights, lambda n: normal(n, 64), 2048, 64
    )
    graph = normal(1000, 32), models.dense(models.KEY, 64, 64), models.dense(models.KEY, 64, 32)
    edges = lambda n: tuple(integers(1000, 2, n))  # noqa: E731
    yield Case("Edges summed into nodes", models.graph_loss, graph, edges, 100_000, 1024)
    points = lambda n: (normal(n, 3), normal(n))  # noqa: E731
    yield Case("Kernel matrix times a vector", models.kernel_loss, normal(3), points, 4096, 64)


def measure(case: Case) -> str:
    step = jax.value_and_grad(case.loss)
    chunked = jaxcau.chunked(step, (None, 0, None), chunk_size=case.chunk_size)
    args = case.params, jax.device_put(case.rows(case.count)), models.KEY
    whole, cut = Compiled.of(step, *args), Compiled.of(chunked, *args)
    larger = Compiled.of(chunked, case.params, case.rows(10 * case.count), models.KEY)
    time = "not run"
    if case.is_timed:
        times = race({"whole": whole, "chunked": cut}, 3)
        time = f"{times['chunked'] / times['whole']:.2f} × {duration(times['whole'])}"
    sizes = (f"{own.memory / MIB:,.1f}" for own in (whole, cut, larger))
    title = f"{case.title}; N = {case.count:,}, chunk {case.chunk_size}"
    return "| " + " | ".join([title, *sizes, f"{cut.products / whole.products:.2f}", time]) + " |"


def run() -> Iterator[Any]:
    yield from map(measure, cases())
