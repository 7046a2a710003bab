"""Each example's position in the whole batch, whichever group it is in."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcau.interpreters.kinds.builder import JointBuilder, UnlikeKindsError
from jaxcau.interpreters.kinds.graph import Arrays, Group, Symbol, Whole
from jaxcau.interpreters.kinds.operations import Operation
from jaxcau.primitives.index import index_p


@dataclasses.dataclass
class _Request:
    """One `index_p` in a group's code. Its answer may depend on the other groups' counts."""

    count: int
    offsets: np.ndarray | None = None
    total: int = 0


class Indices:
    """Numbers the examples across the groups.

    If inner vmaps give example i `count[i]` elements, its first has the number `offset[i] =
    count[0] + ... + count[i - 1]`. The counts may differ by group, so the offsets are filled in
    after the last group has been added.
    """

    def __init__(self, builder: JointBuilder) -> None:
        self._builder = builder
        self._requests: dict[Group, list[_Request]] = {group: [] for group in builder.batch.groups}

    def position(self) -> Symbol:
        group = self._builder.group
        return self._per_example(lambda: _positions(group))

    def index(self, op: Operation) -> list[Symbol]:
        """`index_p` on its batch axis. It is bound again, so that an outer one counts too."""
        builder, group = self._builder, op.group
        request = _Request(op.eqn.params["count"])
        self._requests[group].append(request)

        def offsets() -> Any:
            return _positions(group) * request.count if request.offsets is None else request.offsets

        def start_of_batch(*key: Any) -> list[Any]:
            return index_p.bind(*key, **op.eqn.params | {"count": request.total})[:1]

        avals = op.out_avals[:1]
        (start,) = builder.step("index", start_of_batch, op.inputs, avals, identity=object)
        terms = [start, self._per_example(offsets)]
        (first,) = builder.step("add", lambda a, b: [a + b], terms, avals, identity=object)
        return [first, builder.constant(np.True_)]

    def _per_example(self, make: Callable[[], Any]) -> Symbol:
        value = Symbol(jax.core.ShapedArray((), np.dtype(np.int32)), self._builder.group, True)

        def apply(*_: Any) -> Arrays:
            return {value: jnp.asarray(make())}

        task = Whole(name="position", inputs=[], apply=apply)
        self._builder.add(task)
        return task.produce([value])[0]

    def fill_in_offsets(self) -> None:
        batch = self._builder.batch
        all_requests = [request for of_group in self._requests.values() for request in of_group]
        for request in all_requests:
            request.total = request.count * batch.size
        if len(batch.groups) == 1 or len({request.count for request in all_requests}) <= 1:
            return
        # Inner vmaps have gathered a different number of examples in each kind, such as tokens.
        if len({len(of_group) for of_group in self._requests.values()}) > 1:
            raise UnlikeKindsError("they number their inner examples in different places")
        for requests in zip(*self._requests.values(), strict=True):
            counts = np.zeros(batch.size, np.int32)
            for group, request in zip(batch.groups, requests, strict=True):
                counts[group.positions] = request.count
            offsets = np.cumsum(counts, dtype=np.int32) - counts
            for group, request in zip(batch.groups, requests, strict=True):
                request.offsets, request.total = offsets[group.positions], int(counts.sum())


def _positions(group: Group) -> Any:
    if group.positions is None:
        return jnp.arange(group.size, dtype=np.int32)
    return group.positions.astype(np.int32)
