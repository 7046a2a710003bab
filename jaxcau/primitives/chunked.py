"""`chunked_p`: a function of whole arrays, which is to be computed in chunks.

    outputs = chunked_p.bind(*operands, call_jaxpr=, in_axes=, out_axes=, chunking=)

means `call_jaxpr(*operands)`, whatever the other parameters are. Each rule transforms the body and
binds again, and only the lowering cuts. So a custom derivative or batching rule sees what it would
see without chunks, and the forward and backward halves of a gradient are planned together.

- `call_jaxpr`: the body, a jaxpr without constants, traced at the true shapes.
- `in_axes`, `out_axes`: for each operand and result, an axis that is known to hold rows, or None.
  The lowering starts from these, and finds the rest. Leading Nones may be left out.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import Array

from jaxcau.jaxprs.compat import Effects, Jaxpr
from jaxcau.jaxprs.tracing import Aval, trace, types_of
from jaxcau.primitives.call import CallPrimitive, effects_of_call
from jaxcau.primitives.probe import debug_effects
from jaxcau.primitives.shards import Shards

RowAxes = tuple[int | None, ...]
"""For each of some arrays, the axis that holds its rows, or None."""


class Derivative(NamedTuple):
    """The linear call that the JVP rule binds after a value's."""

    body: Jaxpr
    is_tangent: tuple[bool, ...]
    in_axes: Sequence[int | None]
    out_axes: Sequence[int | None]


@dataclasses.dataclass(frozen=True)
class Chunking:
    """What the user asked for. `jaxcau.chunked` describes the options."""

    name: str
    """The transformation that the user called, for messages."""
    rows: int
    """The length of the longest axis that the user named, or 0 if all are to be found."""
    chunk_size: int | None = None
    memory_limit: int | None = None
    recompute: bool | None = None
    shards: Shards = dataclasses.field(default_factory=Shards)
    progress: bool = False
    unseen_shards: Shards = dataclasses.field(default_factory=Shards)
    """Under a limit: devices that the arguments may be spread over, unknown to their types."""
    reserved: int = 0
    """The bytes of the limit that are not the plan's: those between a value and its derivative, or
    of a total the arguments and results."""
    is_total: bool = False
    """Whether the limit is that of `jaxcau.jit`: for all of a program, as it is really compiled."""
    derivative: Derivative | None = dataclasses.field(default=None, compare=False)
    """For a value that is being differentiated. If no plan fits the limit, the error can then give
    the least that is enough for its gradient too."""

    @property
    def is_one_chunk(self) -> bool:
        """Whether the body can simply run: it fits one chunk, with no limit and no progress bar."""
        fits = self.rows <= (self.chunk_size or self.rows) * self.shards.count
        return fits and self.memory_limit is None and not self.progress

    @property
    def sizes(self) -> tuple[int, ...]:
        """The rows of a full chunk on one device, and of the remainder if there is one."""
        local = self.rows // self.shards.count
        size = self.chunk_size or local
        return (size, local % size) if local % size else (size,)

    def __repr__(self) -> str:
        options = {key: getattr(self, key) for key in ("chunk_size", "memory_limit", "recompute")}
        given = (f"{key}={value}" for key, value in options.items() if value is not None)
        return f"({', '.join(given)})"


class _ChunkedPrimitive(CallPrimitive):
    body_name = "call_jaxpr"

    def bind(self, *operands: Any, **params: Any) -> list[Array]:
        """Bind, with `in_axes` and `out_axes` padded in front with None.

        `checkify` transforms the body of any primitive with a `call_jaxpr`, and passes the result
        as a function in `subfuns`. Its errors are extra operands and results, in front of the rest.
        """
        if "subfuns" in params:
            (function,) = params.pop("subfuns")
            body, constants = trace(function.call_wrapped, types_of(operands), "checkify")
            operands = *constants, *operands
            params |= {"call_jaxpr": body}
        params["in_axes"] = _padded(params["in_axes"], len(operands))
        params["out_axes"] = _padded(params["out_axes"], len(params["call_jaxpr"].out_avals))
        return super().bind(*operands, **params)


def _padded(axes: Sequence[int | None], length: int) -> RowAxes:
    return (None,) * (length - len(axes)) + tuple(axes)


chunked_p = _ChunkedPrimitive("chunked")


def effects_of_chunked(body: Jaxpr, chunking: Chunking, operands: Sequence[Any]) -> Effects:
    """The effects of the body, and those of the progress bar if there is one."""
    return effects_of_call(body, operands) | (debug_effects() if chunking.progress else set())


@chunked_p.def_effectful_abstract_eval
def _chunked_type(
    *avals: Aval, call_jaxpr: Jaxpr, chunking: Chunking, **_: Any
) -> tuple[Sequence[Aval], Effects]:
    return call_jaxpr.out_avals, effects_of_chunked(call_jaxpr, chunking, range(len(avals)))
