"""Binding `whole_p` to a function of whole batches, for `whole_batch` and the batched hook."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxcau.jaxprs.settings import Settings
from jaxcau.jaxprs.tracing import Aval, FlatFunction, types_of
from jaxcau.pooling.early_traces import Trial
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
    function: Callable[..., Sequence[Any]],
    operands: Sequence[Any],
    *,
    per_example_in: Sequence[bool],
    per_example_out: Sequence[bool],
    out_avals: Sequence[Aval],
    effects: Any,
    advice: str,
    trial: Trial | None,
    unbatched: FlatFunction | None = None,
) -> list[Any]:
    """Apply `function` to the whole batch, and hold it to the types promised for one example."""

    def checked(size: Any, batch: Sequence[Any]) -> Sequence[Any]:
        if trial is not None and not trial.is_repeatable():
            raise ValueError(
                f"{name} reads a variable that has changed since it was called. It runs once "
                "the batch is known, which under jit is later. Pass the value as an argument."
            )
        outputs = function(*batch)
        for aval, own, promised in zip(types_of(outputs), per_example_out, out_avals, strict=True):
            expected = (size, *promised.shape) if own else promised.shape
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


def _describe(dtype: Any, shape: Any) -> str:
    name = dtype if jax.dtypes.issubdtype(dtype, jax.dtypes.extended) else np.dtype(dtype).name
    return f"{name}{list(shape)}"
