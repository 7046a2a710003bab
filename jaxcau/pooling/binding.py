"""Binding `whole_p` to a function of whole batches, for `whole_batch` and the batched hook."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import Array
from jax.extend import core
from jax.typing import DTypeLike

from jaxcau.jaxprs.compat import Effects
from jaxcau.jaxprs.mapping import Size
from jaxcau.jaxprs.settings import Settings
from jaxcau.jaxprs.tracing import Aval, FlatFunction, types_of
from jaxcau.pooling.early_traces import EarlyTrace
from jaxcau.primitives.operators import BatchFunction
from jaxcau.primitives.whole import whole_p


def output_type_of_one(name: str, aval: Aval, size: int, is_per_example: bool) -> Aval:
    """One example's type, from that of an output for a batch of `size`."""
    if not is_per_example:
        return aval
    if aval.shape[:1] != (size,):
        raise ValueError(
            f"{name} returned shape {aval.shape} for a batch of {size}, but a per-example output "
            "has the batch size as its leading axis. With whole_batch, mark a shared output by "
            "out_axes=None."
        )
    return core.mapped_aval(size, 0, aval)


def bind_batch_function(
    name: str,
    function: Callable[..., Sequence[Array]],
    operands: Sequence[Array],
    *,
    per_example_in: Sequence[bool],
    per_example_out: Sequence[bool],
    out_avals: Sequence[Aval],
    effects: Effects,
    advice: str,
    early_trace: EarlyTrace | None,
    unbatched: FlatFunction | None = None,
) -> list[Array]:
    """Bind `whole_p`, so that `function` is applied to the whole batch once that is known.

    `out_avals` are the output types for one example. When the function runs, its outputs are
    checked against them, and `advice` ends the error message. `early_trace` is a trace of it from
    the time of the call, if there is one, which shows whether it has changed in the meantime.
    """

    def checked(size: Size, batch: Sequence[Array]) -> Sequence[Array]:
        if early_trace is not None and not early_trace.is_repeatable():
            raise ValueError(
                f"{name} reads a variable that has changed since it was called. It runs once "
                "the batch is known, which under jit is later. Pass the value as an argument."
            )
        outputs = function(*batch)
        for aval, per_example, promised in zip(
            types_of(outputs), per_example_out, out_avals, strict=True
        ):
            expected = (size, *promised.shape) if per_example else promised.shape
            if aval.shape != expected or aval.dtype != promised.dtype:
                raise ValueError(
                    f"{name} returned {_describe(aval.dtype, aval.shape)} for a batch size of "
                    f"{size}, where {_describe(promised.dtype, expected)} was expected. {advice}"
                )
        return outputs

    operator = BatchFunction(
        name, checked, tuple(per_example_in), tuple(per_example_out), Settings.now(), unbatched
    )
    return whole_p.bind(
        *operands, operator=operator, out_avals=tuple(out_avals), out_effects=frozenset(effects)
    )


def _describe(dtype: DTypeLike, shape: Sequence[Size]) -> str:
    name = dtype if jax.dtypes.issubdtype(dtype, jax.dtypes.extended) else np.dtype(dtype).name
    return f"{name}{list(shape)}"
