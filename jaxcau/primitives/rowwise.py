"""`rowwise_p`: code that treats its rows independently, and that the cutter cannot see into.

    outputs = rowwise_p.bind(*operands, function=, out_avals=, out_effects=, is_quiet=)

means `function(*operands)`. It is Python and not a jaxpr, so that it can be traced for a chunk of
any size. Each rule wraps it in another. It stands for a callback, a foreign primitive or a solver's
loop under `vmap_chunked`, where `vmap` has promised that the rows are independent.

`unmapped_p` is that code before the `vmap`: it means the equation `eqn`, and its batching rule
binds `rowwise_p`.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core

from jaxcau.jaxprs.compat import Jaxpr
from jaxcau.jaxprs.rewriting import silence
from jaxcau.jaxprs.shardings import with_length
from jaxcau.jaxprs.tracing import Aval, FlatFunction, run, trace, types_of
from jaxcau.primitives.chunked import RowAxes


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RowFunction:
    name: str
    apply: FlatFunction
    in_axes: RowAxes
    """The axis of each operand's rows. None for one that they share."""
    out_axes: RowAxes
    """The axis of each result's rows. None for a sum over them."""
    sample_rows: int = 2
    """A number of rows at which it is cheap, and safe, to trace it."""
    is_resizable: bool = True
    """If not, it takes only the chunks of the call that made it."""
    has_jax_code: bool = True
    """False for one callback or foreign primitive, in which there is nothing to look at."""

    def __repr__(self) -> str:
        return self.name

    def rows_in(self, avals: Sequence[Aval]) -> int:
        pairs = zip(avals, self.in_axes, strict=True)
        return next(aval.shape[axis] for aval, axis in pairs if axis is not None)

    def sample(self, avals: Sequence[Aval]) -> tuple[Jaxpr, list[Any]]:
        """Its trace on a few rows of operands of these types."""
        return trace(self.apply, resized(avals, self.in_axes, self.sample_rows), self.name)


def resized(avals: Sequence[Aval], axes: RowAxes, rows: int) -> list[Aval]:
    return [
        aval if axis is None else with_length(aval, axis, rows)
        for aval, axis in zip(avals, axes, strict=True)
    ]


class _RowwisePrimitive(core.Primitive):
    multiple_results = True

    def bind(self, *operands: Any, **params: Any) -> Any:
        if "subfuns" in params:  # This is how `checkify` enters anything with a `call_jaxpr`.
            raise NotImplementedError(
                f"checkify cannot see into {params['function']} from outside a chunked map, so it "
                "would miss errors there. Put checkify inside the mapped function."
            )
        return super().bind(*operands, **params)


rowwise_p = _RowwisePrimitive("rowwise")
rowwise_p.def_effectful_abstract_eval(
    lambda *_, out_avals, out_effects, **__: (out_avals, out_effects)
)

unmapped_p = core.Primitive("unmapped")
unmapped_p.multiple_results = True
unmapped_p.def_effectful_abstract_eval(
    lambda *_, eqn: ([var.aval for var in eqn.value.outvars], eqn.value.effects)
)


def bind_rowwise(function: RowFunction, operands: Sequence[Any], sample: Jaxpr) -> list[Any]:
    """`sample` is the function's own. As `call_jaxpr` it shows what is inside."""
    pairs = [
        (x, axis) for x, axis in zip(operands, function.in_axes, strict=True) if axis is not None
    ]
    like, axis = jax.typeof(pairs[0][0]), pairs[0][1]
    out_avals = [
        aval if out_axis is None else with_length(aval, out_axis, like.shape[axis], like, axis)
        for aval, out_axis in zip(sample.out_avals, function.out_axes, strict=True)
    ]
    return rowwise_p.bind(
        *operands,
        function=function,
        out_avals=tuple(out_avals),
        out_effects=frozenset(sample.effects),
        is_quiet=False,
        **({"call_jaxpr": sample} if function.has_jax_code else {}),
    )


def call_rows(*operands: Any, function: RowFunction, is_quiet: bool, **_: Any) -> Sequence[Any]:
    """What `rowwise_p` computes."""
    if not is_quiet:
        return function.apply(*operands)
    jaxpr, captured = trace(function.apply, types_of(operands), function.name)
    return run(silence(jaxpr), *captured, *operands)
