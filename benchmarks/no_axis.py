"""`chunked(f, "auto")` of unchanged programs, beside the whole program and an expert's version."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax

import jaxcau
from benchmarks import programs
from benchmarks.measuring import MIB, Compiled, duration, race

TITLE = "With no axis named"
COLUMNS = "Program", "Whole", "Limit", "Ours", "Work", "By hand", "Its work", "Time / by hand"


class Case(NamedTuple):
    title: str
    build: Callable[..., programs.Program]
    limit: float
    has_version_by_hand: bool = True
    is_timed: bool = True
    has_products: bool = True
    """Whether it has matrix products or convolutions, in loops whose trips are known."""


def cases() -> Iterator[Case]:
    partial = functools.partial
    yield Case("`two_lengths`", programs.two_lengths, 128 * MIB)
    yield Case("`sampler`", programs.sampler, 32 * MIB, has_version_by_hand=False)
    yield Case("`pairs`", programs.pairs, 256 * MIB)
    yield Case("`attention`, 16,384 tokens", programs.attention, 17e6)
    yield Case("its gradient", partial(programs.attention, gradient=True), 64e6)
    long = partial(programs.attention, tokens=2**20)
    yield Case("`attention`, 2²⁰ tokens", long, 256e6, is_timed=False)


def measure(case: Case) -> str:
    f, shapes = case.build()
    args = programs.filled(shapes) if case.is_timed and case.has_version_by_hand else shapes
    whole = Compiled.of(f, *shapes)
    ours = Compiled.of(jaxcau.chunked(f, "auto", memory_limit=case.limit), *args)

    def figures(own: Compiled) -> list[str]:
        work = f"{own.products / whole.products:.2f}" if case.has_products else "–"
        return [f"{own.memory / MIB:,.1f}", work]

    cells = [
        case.title,
        f"{whole.memory / MIB:,.0f}",
        f"{round(case.limit / MIB, 1):,g}",
        *figures(ours),
    ]
    if not case.has_version_by_hand:
        return f"| {' | '.join(cells)} | | | |"
    by_hand, time = Compiled.of(case.build(by_hand=True)[0], *args), "not run"
    if case.is_timed:
        times = race({"by hand": by_hand, "ours": ours}, 2)
        time = f"{times['ours'] / times['by hand']:.2f} × {duration(times['by hand'])}"
    return f"| {' | '.join([*cells, *figures(by_hand), time])} |"


def run() -> Iterator[str]:
    for case in cases():
        yield measure(case)
        jax.clear_caches()
