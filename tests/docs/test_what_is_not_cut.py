"""docs/not-cut.md names each primitive that has an axis along which it is not cut."""

import re
from pathlib import Path

import jax
import pytest
from function_cases import WHOLE, with_gradient
from helpers import shaped
from interpreters.ways.primitive_cases import CASES, WITHOUT_A_RULE

import jaxcau
from jaxcau.interpreters.graph.flattening import flatten
from jaxcau.interpreters.ways.families import ways_of
from jaxcau.interpreters.ways.way import RULES
from jaxcau.jaxprs import traits

PAGE = (Path(__file__).parents[2] / "docs" / "not-cut.md").read_text(encoding="utf-8")
TABLE = PAGE.split("## Primitives\n")[1].split("\n## ")[0]
LISTED = set(re.findall(r"`([\w-]+)`", " ".join(re.findall(r"^\| (.*?) \|", TABLE, re.M))))
# For these reasons a primitive without a rule holds nothing whole.
HARMLESS = "it is opened", "it makes no array", "it is gone"


def lacks_an_axis(case):
    with jax.enable_x64(case.x64):
        graph = flatten(jax.make_jaxpr(case.function)(*case.args))
        node = next(node for node in reversed(graph.nodes) if node.name == case.name)
        ways = list(ways_of(node))
    largest = max(value.size for value in node.inputs + node.outputs)
    return any(
        all(getattr(way.operands[position], "axis", way.operands[position]) != axis for way in ways)
        for position, value in enumerate(node.inputs)
        for axis, length in enumerate(value.shape)
        if length > 1 and value.size == largest
    )


def test_the_primitives_are_those_that_lack_a_way():
    rules = {RULES[case.name] for case in CASES if lacks_an_axis(case)}
    lacking = {name for name, rule in RULES.items() if rule in rules} | traits.KERNELS
    # These share a rule with one that lacks a way, or are cut through their bodies.
    lacking -= {"bitcast_convert_type", "random_unwrap", "scan"}
    without = (names for why, names in WITHOUT_A_RULE.items() if not why.startswith(HARMLESS))
    assert lacking | set(" ".join(without).split()) == LISTED


# For a value that meets a selection, the warning names whatever has computed it.
@pytest.mark.parametrize("name", [name for name in WHOLE if name != "segment maxima"])
def test_what_a_warning_names_is_on_the_page(name):
    step = jaxcau.chunked(with_gradient(WHOLE[name], 0), (None, 0), chunk_size=5)
    with pytest.warns(jaxcau.WholeBatchWarning) as caught:
        jax.jit(step).lower(shaped(4, 4), shaped(4096, 4))
    named = set(re.findall(r", for ([\w-]+) at ", str(caught[0].message)))
    assert any(f"`{primitive}`" in PAGE for primitive in named)
