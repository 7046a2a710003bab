"""`rowwise_p`: code that treats its rows independently, and that the cutter cannot see into.

    outputs = rowwise_p.bind(*operands, function=, out_avals=, out_effects=, is_quiet=)

means `function.apply(*operands)`. That is Python and not a jaxpr, so that it can be traced for a
chunk of any size. It stands for a callback, a foreign primitive or a solver's loop under
`vmap_chunked`, where `vmap` has promised that the rows are independent. With `is_quiet`, its debug
prints and callbacks are left out, because it is being computed a second time.

`unmapped_p` is that code before the `vmap`: it means the equation `eqn`, and its batching rule
binds `rowwise_p`.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.extend import core

from jaxcau.jaxprs.compat import Jaxpr
from jaxcau.jaxprs.rewriting import silence
from jaxcau.jaxprs.shardings import with_length
from jaxcau.jaxprs.tracing import Aval, FlatFunction, run, trace, types_of
from jaxcau.primitives.chunked import RowAxes


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RowFunction:
    """A function of flat arrays that can be applied to any slice of their rows."""

    name: str
    apply: FlatFunction
    in_axes: RowAxes
    """The axis of each operand's rows, or None for an operand that all rows share."""
    out_axes: RowAxes
    """The axis of each result's rows, or None for a result that is a sum over the rows."""
    sample_rows: int = 2
    """A number of rows at which it is cheap, and safe, to trace it."""
    is_resizable: bool = True
    """If False, it accepts only the chunk sizes of the call that made it."""
    has_jax_code: bool = True
    """False for one callback or foreign primitive, in which there is nothing to look at."""

    def __repr__(self) -> str:
        return self.name

    def rows_in(self, avals: Sequence[Aval]) -> int:
        """The number of rows in operands of these types."""
        pairs = zip(avals, self.in_axes, strict=True)
        return next(aval.shape[axis] for aval, axis in pairs if axis is not None)

    def sample(self, avals: Sequence[Aval]) -> tuple[Jaxpr, list[Array]]:
        """Trace it on `sample_rows` rows of such operands, to `(jaxpr, captured)`."""
        return trace(self.apply, resized(avals, self.in_axes, self.sample_rows), self.name)


def resized(avals: Sequence[Aval], axes: RowAxes, rows: int) -> list[Aval]:
    """`avals`, with `rows` as the length of each one's axis in `axes`."""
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


def bind_rowwise(function: RowFunction, operands: Sequence[Array], sample: Jaxpr) -> list[Array]:
    """Bind `rowwise_p`, with result types made from `sample`, the jaxpr of `function.sample`.

    If the function has JAX code, the sample also becomes the parameter `call_jaxpr`, so that
    whatever searches a jaxpr can see what is inside.
    """
    pairs = [
        (x, axis) for x, axis in zip(operands, function.in_axes, strict=True) if axis is not None
    ]
    # The results take the length and the sharding of their rows from the first operand with rows.
    first, axis = pairs[0]
    like = jax.typeof(first)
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


def call_rows(*operands: Array, function: RowFunction, is_quiet: bool, **_: Any) -> Sequence[Array]:
    """What `rowwise_p` computes."""
    if not is_quiet:
        return function.apply(*operands)
    jaxpr, captured = trace(function.apply, types_of(operands), function.name)
    return run(silence(jaxpr), *captured, *operands)
