"""The pooling points that can be accumulated piece by piece: reductions, named or not."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from jax import lax

from jaxcau.interpreters.kinds.builder import Builder, Signature, describe_types
from jaxcau.interpreters.kinds.graph import Contribution, Pool, Value
from jaxcau.interpreters.kinds.indices import Indices
from jaxcau.interpreters.kinds.sites import Site
from jaxcau.jaxprs import fingerprint
from jaxcau.jaxprs.tracing import Aval, bind_equation
from jaxcau.primitives.reducing import Axes, Reduction
from jaxcau.primitives.reductions import MAX, MIN, SUM

_REDUCING_COLLECTIVES = {"psum": SUM, "psum_invariant": SUM, "pmax": MAX, "pmin": MIN}


class Reductions:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder

    def pool(
        self, site: Site, *, reduction: Reduction, axes: Axes, spans: tuple[Hashable, ...]
    ) -> list[Value]:
        return self._reduce(site, reduction, site.inputs, axes, site.out_avals, spans)

    def _reduce(
        self,
        site: Site,
        reduction: Reduction,
        parts: list[Value],
        axes: Axes,
        avals: Sequence[Aval],
        spans: tuple[Hashable, ...] | None = None,
    ) -> list[Value]:
        name = type(reduction).__name__.lower()

        def make() -> Pool:
            node = Pool(name=name, inputs=[], reduction=reduction, contributions=[], spans=spans)
            node.produce(list(map(Value, avals)))
            return node

        description = f"a pooled {name} of {describe_types(avals)}"
        node = self._builder.point(Signature(description, (reduction, spans, site.owner)), make)
        node.inputs += parts
        node.contributions.append(Contribution(site.group, parts, axes))
        return node.outputs

    def collective(self, site: Site, indices: Indices) -> list[Value] | None:
        """A collective over the user's axis name, which is how Flax and Equinox models pool.

        None for one that needs the whole batch.
        """
        name, params = site.eqn.primitive.name, site.eqn.params
        is_alone = params.get("axis_name") in (site.label.user_name, (site.label.user_name,))
        if params.get("axis_index_groups") is None:
            if name in _REDUCING_COLLECTIVES:
                return self._all_reduce(site, _REDUCING_COLLECTIVES[name])
            if name == "axis_index" and is_alone:
                return [indices.position()]
            if name == "reduce_scatter" and is_alone:
                return self._reduce_scatter(site, indices.position())
        return None

    def _all_reduce(self, site: Site, reduction: Reduction) -> list[Value]:
        eqn, (value,) = site.eqn, site.inputs
        parts, avals = [value], [value.aval]
        if reduction != SUM:
            parts.append(self._builder.constant(np.ones((1,) * value.aval.ndim, np.float32)))
            avals.append(value.aval.update(dtype=np.dtype(np.float32)))
        total = self._reduce(site, reduction, parts, (), avals)[:1]
        other_axes = tuple(axis for axis in eqn.params["axes"] if axis != site.label.user_name)
        if not other_axes:
            return total
        rest = eqn.replace(params=eqn.params | {"axes": other_axes})
        return self._builder.step(
            eqn.primitive.name,
            lambda x: bind_equation(rest, [x]),
            total,
            site.out_avals,
            identity=lambda: fingerprint.of_operation(rest),
        )

    def _reduce_scatter(self, site: Site, position: Value) -> list[Value]:
        """A sum, of which each example keeps a slice. It is the transpose of `all_gather`."""
        dimension, (aval,) = site.eqn.params["scatter_dimension"], site.out_avals
        width = aval.shape[dimension] if site.eqn.params["tiled"] else 1

        def own_slice(total: Any, index: Any) -> list[Any]:
            return [
                lax.dynamic_slice_in_dim(total, index * width, width, dimension).reshape(aval.shape)
            ]

        total = self._reduce(site, SUM, site.inputs, (), [site.inputs[0].aval])
        return self._builder.step("slice", own_slice, [*total, position], [aval], identity=object)
