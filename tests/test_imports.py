"""Imports point one way, and reach only public names."""

import ast
import graphlib
import sys
from pathlib import Path

import pytest

import jaxcau

ROOT = Path(__file__).parents[1]
SOURCES = sorted((ROOT / "jaxcau").rglob("*.py"))

LAYERS = [
    "aliases",
    "jaxprs",
    "pytrees",
    "primitives",
    "interpreters.graph",
    "interpreters.ways",
    "interpreters.cuts",
    "interpreters.plan",
    "interpreters.loops",
    "interpreters.run",
    "interpreters.stream",
    "interpreters.fit.trials",
    "interpreters.fit.reports",
    "interpreters.fit",
    "interpreters.opaque",
    "rules",
    "interpreters.kinds",
    "calls",
    "pooling",
    "layers",
    "transforms",
    "top level",
]
MAY_IMPORT = {part: set(LAYERS[:number]) for number, part in enumerate(LAYERS)}
MAY_IMPORT |= {part: {"public", "aliases"} for part in ("nn", "testing", "interop")}


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_name(path): path for path in SOURCES}


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module}.{alias.name}" for alias in node.names)


def own_imports(path):
    names = (name for name in imported_names(path) if name.split(".")[0] == "jaxcau")
    return {name if name in MODULES else name.rpartition(".")[0] for name in names}


def part_of(module):
    parts = [part for part in MAY_IMPORT if f"{module}.".startswith(f"jaxcau.{part}.")]
    return "public" if module == "jaxcau" else parts[0] if parts else "top level"


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_a_part_imports_only_from_below(part):
    paths = [path for module, path in MODULES.items() if part_of(module) == part]
    used = {part_of(module) for path in paths for module in own_imports(path)}
    assert paths and used <= {part, *MAY_IMPORT[part]}


def test_no_modules_import_each_other():
    # The package's own list of exports stands both above and below `nn`.
    graph = {module: own_imports(path) - {"jaxcau"} for module, path in MODULES.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(MODULES)


def test_what_comes_from_the_package_itself_is_exported():
    names = {name for path in SOURCES for name in imported_names(path) if name not in MODULES}
    direct = {name.removeprefix("jaxcau.") for name in names if name.rpartition(".")[0] == "jaxcau"}
    assert direct and direct <= set(jaxcau.__all__)


def test_only_jax_and_numpy_are_needed():
    paths = [path for module, path in MODULES.items() if part_of(module) != "interop"]
    packages = {name.split(".")[0] for path in paths for name in imported_names(path)}
    assert packages - sys.stdlib_module_names == {"jax", "jaxcau", "numpy"}


@pytest.mark.parametrize("folder", ["jaxcau", "examples", "benchmarks", "tests"])
def test_nothing_reaches_into_the_private_part_of_jax(folder):
    paths = set((ROOT / folder).rglob("*.py")) - {Path(__file__)}
    assert paths and not [path for path in paths if "._src" in path.read_text(encoding="utf-8")]
