"""Memory and work of each program: whole, by hand, and under `chunked(f, "auto")`. None is run.

With `JAXCAU_PLOT=docs/overview.png` set, it draws the manual's plot.
"""

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np

import jaxcau
from benchmarks import models, programs
from benchmarks.measuring import MIB, Compiled
from jaxcau.interpreters.fit import limit

TITLE = "With no axis named, compiled and not run"
COLUMNS = "Program", "Limit", "Whole", "Ours", "Work", "By hand", "Its work", "Model / count"


class Case(NamedTuple):
    title: str
    build: Callable[..., programs.Program]
    limit: int
    """In MiB."""
    has_version_by_hand: bool = True
    has_products: bool = True


class Figures(NamedTuple):
    mib: float
    work: float | None

    def cells(self) -> list[str]:
        return [f"{self.mib:,.1f}", f"{self.work:.2f}" if self.work else "–"]


def resnet() -> programs.Program:
    return models.training_step(), (jax.eval_shape(models.resnet), programs.shape(4096, 32, 32, 3))


_UNROLLED = functools.partial(programs.decoder, batch=8, tokens=8192, layers=4, scan=False)
CASES = [
    Case("two_lengths", programs.two_lengths, 128),
    Case("sampler", programs.sampler, 32, has_version_by_hand=False),
    Case("pairs", programs.pairs, 256),
    Case("rollout", programs.rollout, 64, has_products=False),
    Case("bodies", programs.bodies, 24, has_products=False),
    Case("gaussian_process", programs.gaussian_process, 16, has_products=False),
    Case("hidden_markov", programs.hidden_markov, 8),
    Case("spectral_chain", programs.spectral_chain, 1100),
    Case("stencil", programs.stencil, 128, has_version_by_hand=False, has_products=False),
    Case("u_net", programs.u_net, 1536),
    Case("decoder", programs.decoder, 1536),
    Case("decoder, unrolled", _UNROLLED, 928),
    Case("ResNet-18", resnet, 7168, has_version_by_hand=False),
]


def measure(case: Case, place: Callable[[Any], Any]) -> tuple[dict[str, Figures], float]:
    """The figures of each version, and the bytes that the model of memory gave for ours."""
    f, shapes = case.build()
    versions = {"whole": f, "ours": jaxcau.chunked(f, "auto", memory_limit=case.limit * MIB)}
    versions |= {"by hand": case.build(by_hand=True)[0]} if case.has_version_by_hand else {}
    plans, choose = [], limit.choose_plan

    def recording(*args: Any) -> Any:
        plans.append(choose(*args))
        return plans[-1]

    with mock.patch.object(limit, "choose_plan", recording):
        compiled = {name: Compiled.of(own, *place(shapes)) for name, own in versions.items()}
    least = case.has_products and compiled["whole"].products
    figures = {
        name: Figures(own.memory / MIB, own.products / least if least else None)
        for name, own in compiled.items()
    }
    return figures, plans[-1][1].nbytes / MIB


def plot(results: dict[str, dict[str, Figures]], path: str) -> None:
    import matplotlib.pyplot as plt

    figure, (memory, work) = plt.subplots(1, 2, figsize=(9, 5), sharey=True, layout="constrained")
    colours = {"whole": "0.7", "by hand": "tab:orange", "ours": "tab:blue"}
    for offset, (name, colour) in enumerate(colours.items(), -1):
        found = [own.get(name, Figures(np.nan, None)) for own in results.values()]
        places = np.arange(len(found)) + 0.27 * offset
        label = "jaxcau" if name == "ours" else name
        memory.barh(places, [own.mib for own in found], 0.27, color=colour, label=label)
        work.barh(places, [own.work or np.nan for own in found], 0.27, color=colour)
    memory.set(xscale="log", xlabel="temporary memory, MiB", xlim=0.5)
    memory.set_yticks(range(len(results)), list(results))
    memory.invert_yaxis()
    work.set(xlabel="matrix products and convolutions / whole")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=100)


def run(place: Callable[[Any], Any] = lambda shapes: shapes) -> Iterator[str]:
    results = {}
    for case in CASES:
        own, by_the_model = measure(case, place)
        results[case.title] = own
        by_hand = own["by hand"].cells() if "by hand" in own else ["", ""]
        cells = f"{case.limit:,}", f"{own['whole'].mib:,.0f}", *own["ours"].cells(), *by_hand
        yield f"| {case.title} | {' | '.join(cells)} | {by_the_model / own['ours'].mib:.2f} |"
        jax.clear_caches()
    if path := os.environ.get("JAXCAU_PLOT"):
        plot(results, path)
