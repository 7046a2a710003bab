"""`chunked_p`: a function of whole arrays, which is to be computed in chunks.

    outputs = chunked_p.bind(*operands, body=, in_axes=, out_axes=, chunking=)

means `body(*operands)`, whatever the other parameters are. Each rule transforms the body and binds
again, and only the lowering cuts. So a custom derivative or batching rule sees what it would see
without chunks, and the forward and backward halves of a gradient are planned together.

- `body`: a jaxpr without constants, traced at the true shapes.
- `in_axes`, `out_axes`: for each operand and result, an axis that is known to hold rows, or None.
  The lowering starts from these, and finds the rest.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jaxcau.jaxprs.compat import Jaxpr
from jaxcau.jaxprs.tracing import Aval
from jaxcau.primitives.call import CallPrimitive, effects_of_call
from jaxcau.primitives.probe import debug_effects
from jaxcau.primitives.shards import Shards

RowAxes = tuple[int | None, ...]


@dataclasses.dataclass(frozen=True)
class Chunking:
    """What the user asked for. `jaxcau.chunked` describes the options."""

    name: str
    rows: int
    chunk_size: int | None = None
    memory_limit: int | None = None
    recompute: bool | None = None
    shards: Shards = dataclasses.field(default_factory=Shards)
    progress: bool = False
    reserved: int = 0
    """The bytes of the limit that are taken by what a value hands on to its derivative."""

    def __repr__(self) -> str:
        options = {key: getattr(self, key) for key in ("chunk_size", "memory_limit", "recompute")}
        given = (f"{key}={value}" for key, value in options.items() if value is not None)
        return f"({', '.join(given)})"


chunked_p = CallPrimitive("chunked")


def effects_of_chunked(body: Jaxpr, chunking: Chunking, operands: Sequence[Any]) -> set[Any]:
    return effects_of_call(body, operands) | (debug_effects() if chunking.progress else set())


@chunked_p.def_effectful_abstract_eval
def _chunked_type(*avals: Aval, body: Jaxpr, chunking: Chunking, **_: Any) -> Any:
    return body.out_avals, effects_of_chunked(body, chunking, range(len(avals)))
