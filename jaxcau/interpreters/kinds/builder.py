"""Collecting the tasks of every group into one program.

The groups are added one after another. The k-th pooling point of each is the same task, and equal
shared computations are the same task, so a shared value is provably the same for all groups.
"""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax

from jaxcau.interpreters.kinds.graph import Batch, Group, GroupStep, JointProgram, Symbol, Task
from jaxcau.jaxprs import fingerprint
from jaxcau.jaxprs.tracing import Aval, FlatFunction

N = TypeVar("N", bound=Task)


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


class JointBuilder:
    """Collects tasks for `self.group`, which the caller sets to each group in turn."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.group: Group = batch.groups[0]
        self._points: list[tuple[Task, Signature]] = []
        self._segments: dict[Group, list[list[Task]]] = {group: [[]] for group in batch.groups}
        self._shared: dict[Hashable, GroupStep] = {}
        self._times_seen: collections.Counter[Hashable] = collections.Counter()

    def add(self, task: Task) -> None:
        self._segments[self.group][-1].append(task)

    def step(
        self,
        name: str,
        apply: FlatFunction,
        inputs: Sequence[Symbol],
        avals: Sequence[Aval],
        *,
        identity: Callable[[], Hashable],
        mapped: Sequence[bool] | None = None,
        has_rule: bool = False,
        **options: Any,
    ) -> list[Symbol]:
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
            step = GroupStep(name=name, inputs=list(inputs), group=group, apply=apply, **options)
            flags = [any(v.mapped for v in inputs)] * len(avals) if mapped is None else mapped
            step.produce([Symbol(a, group, flag) for a, flag in zip(avals, flags, strict=True)])
            if key is not None:
                self._shared[key] = step
        self.add(step)
        return step.outputs

    def constant(self, value: Any, aval: Aval = None) -> Symbol:
        def identity() -> Hashable:
            is_device_array = isinstance(value, jax.Array)
            return fingerprint.Identity(value) if is_device_array else fingerprint.of_array(value)

        aval = jax.typeof(value) if aval is None else aval
        return self.step("constant", lambda: [value], [], [aval], identity=identity)[0]

    def point(self, signature: Signature, make: Callable[[], N]) -> N:
        """Return the task of this group's next pooling point.

        The first group creates it with `make`. Each later group must arrive with an equal
        `signature`, and gets the same task.
        """
        segments = self._segments[self.group]
        ordinal = len(segments) - 1
        if self.group is self.batch.groups[0]:
            self._points.append((make(), signature))
        if ordinal >= len(self._points):
            raise UnlikeKindsError(f"one reaches {signature.description}, and another does not")
        task, expected = self._points[ordinal]
        if signature != expected:
            same_text = signature.description == expected.description
            other = "that of another layer or function" if same_text else expected.description
            raise UnlikeKindsError(f"one reaches {signature.description} where another has {other}")
        segments.append([])
        return task  # type: ignore[return-value]

    def finish(self, inputs: list[Symbol], outputs: list[Symbol]) -> JointProgram:
        """The program for `outputs`, without the tasks that they do not need."""
        for segments in self._segments.values():
            if len(segments) <= len(self._points):
                missing = self._points[len(segments) - 1][1].description
                raise UnlikeKindsError(f"one reaches {missing}, and another does not")
        ordered: dict[Task, None] = {}
        for ordinal in range(len(self._points) + 1):
            for segments in self._segments.values():
                ordered.update(dict.fromkeys(segments[ordinal]))
            ordered.update({task: None for task, _ in self._points[ordinal : ordinal + 1]})
        needed, tasks = set(outputs), []
        for task in reversed(ordered):
            if task.has_effects or not needed.isdisjoint(task.outputs):
                needed.update(task.inputs)
                tasks.append(task)
        return JointProgram(self.batch, inputs, tasks[::-1], outputs)
