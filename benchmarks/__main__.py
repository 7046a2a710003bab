"""Run jaxcau beside its peers in one process, check that they agree, and print the ratios."""

import argparse
import importlib
import os
import platform
from importlib.metadata import version

import jax

SUITES = (
    "overview",
    "whole_batch",
    "no_axis",
    "loops",
    "neighbours",
    "finding_axes",
    "limits",
    "jit",
    "accumulation",
    "streaming",
    "training",
    "overheads",
    "chunked_maps",
    "chunked_resnet",
    "contrastive",
    "objects",
    "scaling",
    "planning",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"some of: {', '.join(SUITES)}; by default all")
    suites = parser.parse_args().suites or SUITES
    if unknown := set(suites) - set(SUITES):
        parser.error(f"no suite is named {', '.join(unknown)}; choose from {', '.join(SUITES)}")

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    packages = "jax", "flax", "equinox", "optax", "netket", "folx", "jaxoplanet"
    print(f"{jax.devices()[0].device_kind}; {platform.machine()}, {cores} CPU core(s)")
    print(", ".join(f"{package} {version(package)}" for package in packages))
    for suite in suites:
        module = importlib.import_module(f"benchmarks.{suite}")
        columns = getattr(module, "COLUMNS", ("Measure", "Result", "From"))
        print(f"\n### {module.TITLE}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
        for row in module.run():
            print(row, flush=True)
        jax.clear_caches()


main()
