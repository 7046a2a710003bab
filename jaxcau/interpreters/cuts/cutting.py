"""The entry point: propagates the cuts, handles control flow, chooses options, and builds steps."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

from jaxcau.interpreters.cuts import control_flow
from jaxcau.interpreters.cuts.building import build_program
from jaxcau.interpreters.cuts.choosing import choose
from jaxcau.interpreters.cuts.flattening import inline
from jaxcau.interpreters.cuts.graph import Graph, Node, Value
from jaxcau.interpreters.cuts.program import Program
from jaxcau.interpreters.cuts.propagation import Candidates
from jaxcau.interpreters.cuts.ties import find_ties
from jaxcau.primitives.chunked import Chunking, RowAxes


@dataclasses.dataclass(frozen=True)
class CutFunction:
    program: Program
    graph: Graph
    """What the program was built from."""
    scales: Mapping[int, Fraction]
    """The chunk size for each number of rows, relative to the user's. See `Candidates.scales`."""


def propagate(graph: Graph, in_axes: RowAxes, out_axes: RowAxes, chunking: Chunking) -> Candidates:
    """The cuts that follow from the rows of the inputs, and of the leading outputs."""
    pairs = [*zip(graph.inputs, in_axes, strict=True), *zip(graph.outputs, out_axes, strict=False)]
    seeds = [(value, axis) for value, axis in pairs if axis is not None]
    return Candidates(graph, seeds, chunking.rows, bool(chunking.shards.names))


def cut(
    graph: Graph,
    in_axes: RowAxes,
    out_axes: RowAxes,
    chunking: Chunking,
    *,
    is_on_device: bool = True,
    may_inline: bool = True,
) -> CutFunction:
    """Cuts `graph`, whose inputs and outputs hold the rows along `in_axes` and `out_axes`.

    `is_on_device` is false if the batch stays on the host. `may_inline` allows control flow to be
    split or unrolled, and inner chunked calls to be opened. That gives a new graph to start from.
    """
    while True:
        candidates = propagate(graph, in_axes, out_axes, chunking)
        rewrites = control_flow.find_options(graph, candidates)
        if not (rewrites and may_inline):
            break
        graph = inline(graph, rewrites)

    ties = find_ties(graph, candidates)

    def build(graph: Graph, batch: Sequence[Value]) -> Program:
        # Under a memory limit the chunk size is not known yet, so guess one.
        size = chunking.chunk_size or math.isqrt(chunking.rows)
        chosen = choose(graph, candidates, {})
        return build_program(graph, candidates, chosen, outside, batch, is_on_device, size, ties)

    def outside(node: Node) -> tuple[Callable[..., Any], list[Program]] | None:
        """For control flow that has rows but runs whole: gives its bodies their own programs."""
        if not (node.bodies and candidates.has_rows(node)):
            return None
        programs = [build(body, body.inputs) for body in node.bodies]
        return functools.partial(control_flow.outside, node, programs), programs

    batch = [value for value in graph.inputs if candidates.of(value)]
    return CutFunction(build(graph, batch), graph, candidates.scales)
