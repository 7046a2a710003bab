"""Traces a function of whole batches when it is called, before its batch is known.

The trace uses a made-up batch size. It gives the types of the outputs, and a record of what the
function did, because under jit the function runs much later.
"""

import dataclasses
from collections.abc import Callable, Hashable, Sequence

from jax import Array

from jaxcau.jaxprs import fingerprint
from jaxcau.jaxprs.compat import Jaxpr
from jaxcau.jaxprs.mapping import Axis
from jaxcau.jaxprs.tracing import Aval, FlatFunction, is_tracer, trace
from jaxcau.primitives.call import layer_cau_p
from jaxcau.primitives.probe import probe_p
from jaxcau.primitives.tags import tag_p


class ClosureError(ValueError):
    """A function that runs after the current trace has ended holds one of its values."""


def trace_at_size(
    name: str, function: FlatFunction, avals: Sequence[Aval], batched: Sequence[bool], size: int
) -> tuple[Jaxpr, list[Array]]:
    """Trace `function` with a leading axis of `size` on the `batched` operands."""
    axis = Axis(None, size)
    pairs = zip(avals, batched, strict=True)
    jaxpr, captured = trace(function, [axis.add_to(a) if flag else a for a, flag in pairs], name)
    if any(map(is_tracer, captured)):
        raise ClosureError(
            f"{name} closes over a traced value. It runs once the batch is known, when that value "
            "is gone. Pass the value as an argument, or keep it in a field."
        )
    return jaxpr, captured


@dataclasses.dataclass(frozen=True)
class EarlyTrace:
    """An early trace of a function, to compare with a second one made just before it runs.

    If they differ, a Python variable that the function reads has changed since the call.
    """

    jaxpr: Jaxpr
    is_repeatable: Callable[[], bool]
    """Traces the function again, and says whether that gives the same operations and constants."""

    @classmethod
    def of(
        cls,
        name: str,
        function: FlatFunction,
        avals: Sequence[Aval],
        batched: Sequence[bool],
        size: int,
    ) -> "EarlyTrace":
        def attempt() -> tuple[Jaxpr, Hashable]:
            jaxpr, captured = trace_at_size(name, function, avals, batched, size)
            # Probes, and the parameters of calls and tags, can differ between equal traces.
            outline = fingerprint.outline(
                jaxpr, skipped=[probe_p], without_params=[layer_cau_p, tag_p]
            )
            return jaxpr, (fingerprint.of_constants(jaxpr, captured), outline)

        jaxpr, first = attempt()
        return cls(jaxpr, lambda: attempt()[1] == first)
