"""Collecting the nodes of every group into one program.

The groups are added one after another. The k-th pooling point of each is the same node, and equal
shared computations are the same node, so a shared value is provably the same for all groups.
"""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax

from jaxcau.interpreters.kinds.graph import Batch, Group, Node, Program, Step, Value
from jaxcau.jaxprs import fingerprint
from jaxcau.jaxprs.tracing import Aval, FlatFunction

N = TypeVar("N", bound=Node)


class UnlikeKindsError(ValueError):
    def __init__(self, difference: str) -> None:
        super().__init__(
            f"The kinds of object cannot pool together: {difference}. Each kind must reach the "
            "same pooling calls, of the same shared layers, in the same order and with results of "
            "the same shape. Pool in the code that they have in common, or pass "
            "axis_name=jaxcau.INDEPENDENT to keep the objects apart."
        )


@dataclasses.dataclass(frozen=True)
class Signature:
    """What must agree between the groups at a pooling point."""

    description: str
    details: Hashable = None


def describe_types(avals: Sequence[Aval]) -> str:
    return ", ".join(f"{aval.dtype}{list(aval.shape)}" for aval in avals)


class Builder:
    """Collects nodes for `self.group`, which the caller sets to each group in turn."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.group: Group = batch.groups[0]
        self.finishers: list[Callable[[], None]] = []
        """Callbacks that run after the last group, for nodes that depend on all the groups."""
        self._points: list[tuple[Node, Signature]] = []
        self._segments: dict[Group, list[list[Node]]] = {group: [[]] for group in batch.groups}
        self._shared: dict[Hashable, Step] = {}
        self._times_seen: collections.Counter[Hashable] = collections.Counter()

    def add(self, node: Node) -> None:
        self._segments[self.group][-1].append(node)

    def step(
        self,
        name: str,
        apply: FlatFunction,
        inputs: Sequence[Value],
        avals: Sequence[Aval],
        *,
        identity: Callable[[], Hashable],
        mapped: Sequence[bool] | None = None,
        has_rule: bool = False,
        **options: Any,
    ) -> list[Value]:
        """Add a step. Shared steps with equal inputs and an equal `identity()` are added once."""
        group = self.group if any(value.group for value in inputs) or any(mapped or ()) else None
        key = None
        if group is None and len(self.batch.groups) > 1:
            key = identity(), *inputs
            # Within a group, equal steps stay apart if they have effects (two prints) or a custom
            # derivative (each use gets its cotangent). So the key counts the repeats.
            if options.get("has_effects") or has_rule:
                self._times_seen[self.group, key] += 1
                key = self._times_seen[self.group, key], key
        step = self._shared.get(key)
        if step is None:
            step = Step(name=name, inputs=list(inputs), group=group, apply=apply, **options)
            flags = [any(v.mapped for v in inputs)] * len(avals) if mapped is None else mapped
            step.produce([Value(a, group, flag) for a, flag in zip(avals, flags, strict=True)])
            if key is not None:
                self._shared[key] = step
        self.add(step)
        return step.outputs

    def constant(self, value: Any, aval: Aval = None) -> Value:
        def identity() -> Hashable:
            is_device_array = isinstance(value, jax.Array)
            return fingerprint.Identity(value) if is_device_array else fingerprint.of_array(value)

        aval = jax.typeof(value) if aval is None else aval
        return self.step("constant", lambda: [value], [], [aval], identity=identity)[0]

    def point(self, signature: Signature, make: Callable[[], N]) -> N:
        """Return the node of this group's next pooling point.

        The first group creates it with `make`. Each later group must arrive with an equal
        `signature`, and gets the same node.
        """
        segments = self._segments[self.group]
        ordinal = len(segments) - 1
        if self.group is self.batch.groups[0]:
            self._points.append((make(), signature))
        if ordinal >= len(self._points):
            raise UnlikeKindsError(f"one reaches {signature.description}, and another does not")
        node, expected = self._points[ordinal]
        if signature != expected:
            same_text = signature.description == expected.description
            other = "that of another layer or function" if same_text else expected.description
            raise UnlikeKindsError(f"one reaches {signature.description} where another has {other}")
        segments.append([])
        return node  # type: ignore[return-value]

    def finish(self, inputs: list[Value], outputs: list[Value]) -> Program:
        """The program for `outputs`, without the nodes that they do not need."""
        for segments in self._segments.values():
            if len(segments) <= len(self._points):
                missing = self._points[len(segments) - 1][1].description
                raise UnlikeKindsError(f"one reaches {missing}, and another does not")
        for finisher in self.finishers:
            finisher()
        ordered: dict[Node, None] = {}
        for ordinal in range(len(self._points) + 1):
            for segments in self._segments.values():
                ordered.update(dict.fromkeys(segments[ordinal]))
            ordered.update({node: None for node, _ in self._points[ordinal : ordinal + 1]})
        needed, nodes = set(outputs), []
        for node in reversed(ordered):
            if node.has_effects or not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
                nodes.append(node)
        return Program(self.batch, inputs, nodes[::-1], outputs)
