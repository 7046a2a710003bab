"""Figures from XLA's compiler for H100s that are only described: `scripts/run accelerator`."""

import argparse
import functools
import math
import re
import time
from collections.abc import Iterator
from typing import Any

import jax

import jaxcau
from benchmarks import overview, programs
from benchmarks.counting import count_products
from benchmarks.described import GIB, mesh_of_eight, placed, total_bytes
from benchmarks.measuring import Compiled
from jaxcau.interpreters.graph.costs import work_of_graph
from jaxcau.interpreters.graph.flattening import flatten
from jaxcau.jaxprs import traits


def row(*cells: Any) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def table(*columns: str) -> str:
    return f"{row(*columns)}\n|{'---|' * len(columns)}"


def each_program() -> Iterator[str]:
    yield table(*overview.COLUMNS)
    yield from overview.run(placed)


def launches_and_bytes(text: str) -> tuple[int, int]:
    """The kernels of a program without loops, and the bytes of their operands and results."""
    sizes, count, moved = {}, 0, 0
    lines = re.findall(r"(%\S+) = (.*?) ([a-z-]+)\((.*?)\)", text.split("\nENTRY")[1])
    for name, types, operation, operands in lines:
        arrays = re.findall(r"[a-z](\d*)\[([\d,]*)\]", types)
        sizes[name] = sum(
            int(bits or 8) // 8 * math.prod(map(int, filter(None, shape.split(","))))
            for bits, shape in arrays
        )
        if operation in ("fusion", "custom-call"):
            count += 1
            moved += sizes[name] + sum(sizes.get(x, 0) for x in re.findall(r"%[\w.-]+", operands))
    return count, moved


def kernels() -> Iterator[str]:
    """What the model of speed assumes about fusion, beside what the compiler does."""
    yield table("Program", "Steps for each kernel", "Bytes moved for each unit of light work")
    for title, build in (
        ("`two_lengths`", programs.two_lengths),
        ("`pairs`", programs.pairs),
        ("`stencil`", programs.stencil),
        (
            "`decoder`, unrolled",
            functools.partial(programs.decoder, tokens=2048, layers=4, scan=False),
        ),
        ("ResNet-18", overview.resnet),
    ):
        f, shapes = build()
        graph = flatten(jax.make_jaxpr(f)(*shapes), is_final=True)
        count, moved = launches_and_bytes(Compiled.of(f, *placed(shapes)).executable.as_text())
        steps, work = (
            sum(node.name not in traits.VIEWS for node in graph.nodes),
            work_of_graph(graph),
        )
        yield row(title, f"{steps / count:.1f}", f"{moved / (work.total - work.products):.2f}")


def sharded_over_eight(shapes: Any) -> tuple[Any, dict[str, Any]]:
    """Each weight along its last axis but one, and its gradient likewise."""
    mesh, (weights, ids) = mesh_of_eight(), shapes
    whole = jax.NamedSharding(mesh, jax.P())
    each = jax.tree.map(
        lambda x: jax.NamedSharding(mesh, jax.P(*[None] * (x.ndim - 2), "data")), weights
    )
    return (jax.tree.map(placed, weights, each), placed(ids, whole)), {
        "out_shardings": (whole, each)
    }


def long_context(tokens: int, devices: int, by_hand: bool = False) -> str:
    f, shapes = programs.decoder_8b(tokens=tokens)
    args, options = sharded_over_eight(shapes) if devices > 1 else (placed(shapes), {})
    least, start = count_products(jax.jit(f).lower(*shapes)), time.perf_counter()
    if by_hand:
        step = jax.jit(programs.decoder_8b(True, tokens)[0], **options)
    else:
        step = jaxcau.jit(f, memory="76GiB", **options)
    cells = f"{tokens:,}", devices, "by hand" if by_hand else "`jaxcau.jit`"
    try:
        lowered = step.lower(*args)
    except ValueError as error:
        return row(*cells, f"refused: needs {error.needed / GIB:.1f}", "", "")
    total, work = total_bytes(lowered.compile()), count_products(lowered) / least
    return row(*cells, f"{total / GIB:.1f}", f"{work:.2f}", f"{time.perf_counter() - start:.0f}")


def long_contexts() -> Iterator[str]:
    yield table("Tokens", "Devices", "Version", "GiB", "Work", "Seconds to plan and compile")
    for tokens in 131_072, 262_144:
        yield long_context(tokens, 1, by_hand=True)
        yield long_context(tokens, 1)
    for tokens, devices in LONGEST:
        yield long_context(tokens, devices)


# On each side of the longest that fits: tokens and devices.
LONGEST = (294_912, 1), (1_048_576, 8), (1_310_720, 8)
SUITES = {"programs": each_program, "kernels": kernels, "long_contexts": long_contexts}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/run accelerator benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", choices=SUITES, help="by default all")
    for name in parser.parse_args().suites or SUITES:
        print(f"\n### {name}, compiled by JAX {jax.__version__} and not run\n")
        for line in SUITES[name]():
            print(line, flush=True)
