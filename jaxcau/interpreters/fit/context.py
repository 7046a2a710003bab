"""What the two halves of the recursion, `fitting` and `one_cutting`, share."""

import dataclasses
import math
import sys
from collections.abc import Hashable
from typing import Protocol

from jaxcau.interpreters.cuts.options.propagation import Seeds
from jaxcau.interpreters.fit.comparing import Judge
from jaxcau.interpreters.graph.nodes import Graph
from jaxcau.interpreters.plan.plans import Plan
from jaxcau.interpreters.plan.speed import Machine
from jaxcau.primitives.chunked import Chunking


@dataclasses.dataclass
class Context:
    """It is the same at all the levels."""

    chunking: Chunking
    machine: Machine
    effort_left: float = math.inf
    """It is counted in nodes, and not in seconds, so that every host finds the same plan."""
    chunks: dict[Hashable, "Level"] = dataclasses.field(default_factory=dict)
    """By what a chunk computes. The layers of a network are then planned once."""

    def say(self, text: str) -> None:
        if self.chunking.progress:
            print(f"{self.chunking.name}, planning: {text}", file=sys.stderr, flush=True)


class Level(Protocol):
    """What the inner half needs of a `fitting.Fitter`: of the one around it, and those inside."""

    context: Context
    depth: int
    has_seams: bool

    @property
    def judge(self) -> Judge: ...
    @property
    def whole_bytes(self) -> float: ...
    @property
    def has_chunk_size(self) -> bool: ...
    def for_chunk(self, graph: Graph, has_seams: bool) -> "Level": ...
    def for_body(self, body: Graph, seeds: Seeds) -> "Level": ...
    def default(self) -> Plan: ...
    def fit(self, room: float) -> Plan | None: ...
    def search(self, room: float) -> Plan | None: ...
