"""What Python adds to each call, and what the caches keep."""

import gc
import tracemalloc
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from flax import nnx

from benchmarks import models, peer_models
from benchmarks.measuring import MIB, Row, best_times, check_agree, compilations, normal, time_ratio
from jaxcau import nn

TITLE = "Overheads of a call"


def jitted_step() -> Iterator[Row]:
    """Each step takes a model and returns the updated one, as a training loop does."""
    model, xs = models.mlp([4] * 101), normal(2, 4)
    network = peer_models.mlp_like(model)

    def descend(model: Any, grads: Any) -> Any:
        return jax.tree.map(lambda p, g: p - 1e-3 * g, model, grads)

    def sgd(forward: Any, grad: Any = jax.value_and_grad) -> Any:
        def step(model: Any) -> Any:
            loss, grads = grad(lambda model: models.loss_of(forward(model)))(model)
            return loss, descend(model, grads)

        return step

    def on_dict(arrays: dict[str, jax.Array]) -> jax.Array:
        return network.forward(
            xs, lambda name, x: x @ arrays[name] + arrays[f"{name}b"], None, None
        )

    @nnx.jit
    def nnx_step(module: Any) -> Any:
        loss, grads = nnx.value_and_grad(lambda module: models.loss_of(module(xs)))(module)
        nnx.update(module, descend(nnx.state(module), grads))
        return loss, None

    arrays = dict(network.weights) | {f"{name}b": jnp.zeros(4) for name in network.weights}
    on_equinox = sgd(lambda m: jax.vmap(m, (0, None))(xs, None)[0], eqx.filter_value_and_grad)
    steps = {
        "jaxcau": (jax.jit(sgd(lambda model: jax.vmap(model)(xs))), model),
        "a dict": (jax.jit(sgd(on_dict)), arrays),
        "filter_jit": (eqx.filter_jit(on_equinox), peer_models.EquinoxNetwork(network)),
        "nnx.jit": (nnx_step, peer_models.NNXNetwork(network)),
    }

    def loop(step: Any, model: Any) -> Any:
        def call() -> jax.Array:
            nonlocal model
            loss, updated = step(model)
            model = model if updated is None else updated
            return loss

        return call

    calls = {name: loop(*step) for name, step in steps.items()}
    check_agree({name: (call(), call()) for name, call in calls.items()})
    times = best_times(calls, calls=50)
    for peer in "a dict", "filter_jit", "nnx.jit":
        measure = f"A jitted step of 100 layers, against {peer}"
        yield time_ratio(measure, times["jaxcau"], times[peer])


def eager_calls() -> Iterator[Row]:
    xs, linear, norm = normal(16, 8), models.mlp([8, 8])[0], nn.BatchNorm(8)
    theirs = peer_models.EquinoxNetwork(peer_models.mlp_like([linear])).weights["0"]
    their_norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(8, "batch", mode="batch")
    pairs = {
        "Linear": (lambda: jax.vmap(linear)(xs), lambda: jax.vmap(theirs)(xs)),
        "BatchNorm": (
            lambda: jax.vmap(norm.call_and_update, 0, (0, None))(xs)[0],
            lambda: jax.vmap(their_norm, (0, None), (0, None), "batch")(xs, state)[0],
        ),
    }
    count = 0
    for name, (ours, equinox) in pairs.items():
        check_agree({"jaxcau": ours(), "Equinox": equinox()})
        with compilations() as events:
            times = best_times({"jaxcau": ours, "Equinox": equinox}, calls=100)
        count += len(events)
        yield time_ratio(f"An eager {name} under vmap, against Equinox", *times.values())
    yield Row("Compilations in those repeated calls", count, unit="")


def cache_growth() -> Iterator[Row]:
    xs = normal(4, 8)

    def live_after(calls: int) -> tuple[int, int]:
        for _ in range(calls):
            jax.vmap(nn.BatchNorm(8).call_and_update, 0, (0, None))(xs)
        gc.collect()
        return tracemalloc.get_traced_memory()[0], len(jax.live_arrays())

    tracemalloc.start()
    before, after = live_after(100), live_after(10_000)
    tracemalloc.stop()
    source = f"{after[1] - before[1]} more live arrays"
    measure = "Python memory gained over 10,000 calls of new layers"
    yield Row(measure, (after[0] - before[0]) / MIB, source, "MiB")


def run() -> Iterator[Row]:
    yield from jitted_step()
    yield from eager_calls()
    yield from cache_growth()
