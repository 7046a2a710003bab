"""Pooling points that are reductions: `pool_p`, and collectives such as `psum`.

Each group reduces its examples, and the groups' totals are then reduced again.
"""

from collections.abc import Hashable, Sequence

import numpy as np
from jax import Array, lax

from jaxcau.interpreters.kinds.builder import JointBuilder, Signature, describe_types
from jaxcau.interpreters.kinds.graph import Contribution, Pool, Symbol
from jaxcau.interpreters.kinds.indices import Indices
from jaxcau.interpreters.kinds.operations import Operation
from jaxcau.jaxprs import fingerprint, known
from jaxcau.jaxprs.tracing import Aval, bind_equation
from jaxcau.primitives.reducing import Axes, Reduction
from jaxcau.primitives.reductions import MAX, MIN, SUM

_REDUCING_COLLECTIVES = {"psum": SUM, "psum_invariant": SUM, "pmax": MAX, "pmin": MIN}


class Reductions:
    def __init__(self, builder: JointBuilder) -> None:
        self._builder = builder

    def pool(
        self, op: Operation, *, reduction: Reduction, axes: Axes, spans: tuple[Hashable, ...]
    ) -> list[Symbol]:
        return self._reduce(op, reduction, op.inputs, axes, op.out_avals, spans)

    def _reduce(
        self,
        op: Operation,
        reduction: Reduction,
        parts: list[Symbol],
        axes: Axes,
        avals: Sequence[Aval],
        spans: tuple[Hashable, ...] | None = None,
    ) -> list[Symbol]:
        name = type(reduction).__name__.lower()

        def make() -> Pool:
            task = Pool(name=name, inputs=[], reduction=reduction, contributions=[], spans=spans)
            task.produce(list(map(Symbol, avals)))
            return task

        description = f"a pooled {name} of {describe_types(avals)}"
        task = self._builder.point(Signature(description, (reduction, spans, op.owner)), make)
        task.inputs += parts
        task.contributions.append(Contribution(op.group, parts, axes))
        return task.outputs

    def collective(self, op: Operation, indices: Indices) -> list[Symbol] | None:
        """A collective over the user's axis name, which is how Flax and Equinox models pool.

        None for one that needs the whole batch.
        """
        name, params = known.rule_name(op.eqn), op.eqn.params
        is_alone = params.get("axis_name") in (op.label.user_name, (op.label.user_name,))
        if params.get("axis_index_groups") is None:
            if name in _REDUCING_COLLECTIVES:
                return self._all_reduce(op, _REDUCING_COLLECTIVES[name])
            if name == "axis_index" and is_alone:
                return [indices.position()]
            if name == "reduce_scatter" and is_alone:
                return self._reduce_scatter(op, indices.position())
        return None

    def _all_reduce(self, op: Operation, reduction: Reduction) -> list[Symbol]:
        eqn, (value,) = op.eqn, op.inputs
        parts, avals = [value], [value.aval]
        if reduction != SUM:
            parts.append(self._builder.constant(np.ones((1,) * value.aval.ndim, np.float32)))
            avals.append(value.aval.update(dtype=np.dtype(np.float32)))
        total = self._reduce(op, reduction, parts, (), avals)[:1]
        other_axes = tuple(axis for axis in eqn.params["axes"] if axis != op.label.user_name)
        if not other_axes:
            return total
        rest = eqn.replace(params=eqn.params | {"axes": other_axes})
        return self._builder.step(
            eqn.primitive.name,
            lambda x: bind_equation(rest, [x]),
            total,
            op.out_avals,
            identity=lambda: fingerprint.of_operation(rest),
        )

    def _reduce_scatter(self, op: Operation, position: Symbol) -> list[Symbol]:
        """A sum, of which each example keeps a slice. It is the transpose of `all_gather`."""
        dimension, (aval,) = op.eqn.params["scatter_dimension"], op.out_avals
        width = aval.shape[dimension] if op.eqn.params["tiled"] else 1

        def slice_for_example(total: Array, index: Array) -> list[Array]:
            return [
                lax.dynamic_slice_in_dim(total, index * width, width, dimension).reshape(aval.shape)
            ]

        total = self._reduce(op, SUM, op.inputs, (), [op.inputs[0].aval])
        return self._builder.step(
            "slice", slice_for_example, [*total, position], [aval], identity=object
        )
