"""A jaxpr as a flat graph of whole arrays.

`Graph`, `Node` and `Value` correspond to a jaxpr, an equation and a variable. Unlike a variable, a
value points to the node that produces it, so an analysis can walk backward as easily as forward.
Calls have been inlined by `flattening`, and only control flow still has graphs inside it.
"""

import contextlib
import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.extend import core, source_info_util
from jax.typing import ArrayLike

from jaxcau.jaxprs import compat, fingerprint, known
from jaxcau.jaxprs.effects import has_side_effects
from jaxcau.jaxprs.tracing import Aval, bind_equation, is_tracer

_MOST_FRAMES = 32
_INSTALLED = re.compile(r"(site|dist)-packages|^<frozen|[/\\]lib[/\\]python\d")


def size_in_bytes(aval: Aval) -> int:
    """Zero for what takes no temporary memory: a Ref, a token, an array of `float0`."""
    is_array = isinstance(aval, jax.core.ShapedArray)
    return math.prod(aval.shape) * aval.dtype.itemsize if is_array else 0


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """A whole array: an input, a constant, or an output of a node. It is compared by identity."""

    aval: Aval
    producer: "Node | None" = None
    """None for an input or a constant."""
    constant: Any = None
    """The array or literal, if the value is a constant."""
    shape: tuple[int, ...] = dataclasses.field(init=False)
    nbytes: int = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self.shape, self.nbytes = getattr(self.aval, "shape", ()), size_in_bytes(self.aval)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        """Its type, such as `float32[1000, 32]`."""
        return f"{self.aval.dtype}{list(self.shape)}"

    def number(self) -> Any:
        """What every element is, if the value is a constant scalar, perhaps broadcast or cast."""
        if not self.producer:
            is_scalar = self.constant is not None and not (self.ndim or is_tracer(self.constant))
            return np.asarray(self.constant).astype(self.aval.dtype) if is_scalar else None
        if self.producer.name not in ("broadcast_in_dim", "convert_element_type"):
            return None
        number = self.producer.inputs[0].number()
        is_kept = number is not None and (number == 0 or np.can_cast(number.dtype, self.aval.dtype))
        return number if is_kept else None


Reader = Callable[[Iterable[Value]], list[Array]]
"""Gives the arrays of some values, while a graph is evaluated."""


class Opened(NamedTuple):
    """What a node remembers of the chunked call that it was in, to keep that call's cut."""

    call: "Node"
    in_axes: Sequence[int | None]
    out_axes: Sequence[int | None]
    """For each of its own operands and outputs, the axis that has the rows of that call."""


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """One equation. `eqn` gives the primitive, parameters and source; its variables are unused."""

    eqn: core.JaxprEqn
    inputs: list[Value]
    outputs: list[Value]
    callers: tuple[core.JaxprEqn, ...] = ()
    """The calls that were opened to reach it, outermost first."""
    bodies: Sequence["Graph"] = ()
    """For control flow: the body of a `scan`, the branches of a `cond`, and so on."""
    barrier: object = None
    """An `optimization_barrier` is split into one node for each operand, so that no operand has to
    wait for another's pass. The nodes of one barrier share this token."""
    sample: "Graph | None" = None
    """For `rowwise_p`: its function, traced for a few rows."""
    opened: "Opened | None" = None
    """If it comes from an inner chunked call that was opened."""
    name: str = dataclasses.field(init=False)
    """What rules know it by. It is empty if none may be applied to it: see `known`."""

    def __post_init__(self) -> None:
        self.name = known.rule_name(self.eqn)

    @property
    def title(self) -> str:
        """What messages call it."""
        return self.eqn.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return self.eqn.params

    @property
    def has_effects(self) -> bool:
        return has_side_effects(self.eqn.effects)

    @property
    def may_differ(self) -> bool:
        """Whether running it twice can give two results, or be noticed."""
        return self.has_effects or self.name in ("rng_uniform", "pure_callback")

    def bind(self, *operands: ArrayLike, **changes: Any) -> list[Array]:
        """Apply the primitive to `operands`, with `changes` to its parameters."""
        eqn = self.eqn.replace(params=self.params | changes) if changes else self.eqn
        return bind_equation(eqn, operands)

    def as_source(self) -> contextlib.AbstractContextManager[None]:
        """A context in which new equations get the user's lines of this one."""
        return source_info_util.user_context(self.eqn.source_info.traceback)

    def inner_values(self) -> Iterator[Value]:
        """The values that are computed inside its bodies, at any depth."""
        for body in self.bodies:
            for node in body.all_nodes():
                yield from node.outputs

    def user_line(self) -> str:
        """Where the user's code calls for this equation, as `file:line:column (function)`."""
        lines = self._lines()
        if not lines:  # It is in a ready layer, whose name is in the scope.
            call = source_info_util.summarize(source_info_util.current()) or "the chunked call"
            return f"{self.eqn.source_info.name_stack or 'jaxcau'}, under {call}"
        return ([line for line in lines if not _INSTALLED.search(line)] or lines)[-1]

    def library_line(self) -> str | None:
        """Where an installed library does so, below the user's line, if one does."""
        return next((line for line in self._lines()[-1:] if line != self.user_line()), None)

    def _lines(self) -> list[str]:
        """The lines that lead to this equation, the outermost first."""
        places = (eqn.source_info for eqn in (*self.callers, self.eqn))
        texts = (source_info_util.summarize(place, _MOST_FRAMES) for place in places)
        return [line for text in texts for line in text.splitlines()]


@dataclasses.dataclass(eq=False)
class Graph:
    """Nodes in topological order, with the values that go in and come out."""

    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]

    def all_nodes(self) -> Iterator[Node]:
        """The nodes at every depth."""
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.all_nodes()

    def all_values(self) -> Iterator[Value]:
        """The inputs and the computed values, at every depth."""
        yield from self.inputs
        for node in self.nodes:
            yield from node.outputs
            for body in node.bodies:
                yield from body.all_values()

    def needed(self) -> "Graph":
        """The part of it that lies between its inputs and its outputs or effects."""
        needed, given, nodes = set(self.outputs), set(self.inputs), []
        for node in reversed(self.nodes):
            if node.has_effects or any(x in needed and x not in given for x in node.outputs):
                needed.update(node.inputs)
                nodes.append(node)
        return Graph(self.inputs, nodes[::-1], self.outputs)

    def without_unused_inputs(self) -> "Graph":
        used = {*self.outputs, *(value for node in self.nodes for value in node.inputs)}
        return Graph([value for value in self.inputs if value in used], self.nodes, self.outputs)

    def run(
        self, *arguments: Any, instead: Mapping[Node, Callable[[Reader], Any]] | None = None
    ) -> list[Array]:
        """Evaluate it on whole arrays, with a function `instead` of some nodes."""
        arrays = dict(zip(self.inputs, arguments, strict=True))

        def read(values: Iterable[Value]) -> list[Array]:
            return [arrays.get(value, value.constant) for value in values]

        # Adjacent nodes of one barrier are bound as one equation again.
        for _, group in itertools.groupby(self.nodes, lambda node: node.barrier or node):
            nodes = list(group)
            if instead and nodes[0] in instead:
                with nodes[0].as_source():
                    results = instead[nodes[0]](read)
            else:
                results = nodes[0].bind(*read(x for node in nodes for x in node.inputs))
            arrays.update(zip((x for node in nodes for x in node.outputs), results, strict=True))
        return read(self.outputs)

    def reached_from(self, sources: Iterable[Value]) -> set[Value]:
        """`sources`, and the values that are computed from them."""
        reached = set(sources)
        for node in self.nodes:
            if not reached.isdisjoint(node.inputs):
                reached.update(node.outputs)
        return reached

    def readers(self) -> dict[Value, list[tuple[Node, int]]]:
        """For each value that a node reads: those nodes, and its position among their inputs."""
        found: dict[Value, list[tuple[Node, int]]] = {}
        for node in self.nodes:
            for position, value in enumerate(node.inputs):
                found.setdefault(value, []).append((node, position))
        return found

    def fingerprint(self) -> Hashable:
        """Equal for graphs that compute the same thing."""
        numbers = {value: number for number, value in enumerate(self.inputs)}

        def describe(value: Value) -> Hashable:
            return numbers[value] if value in numbers else _describe_constant(value)

        steps = []
        for node in self.nodes:
            steps.append((_describe_operation(node), tuple(map(describe, node.inputs))))
            for value in node.outputs:
                numbers[value] = len(numbers)
        types = tuple(value.aval for value in self.inputs)
        return types, tuple(steps), tuple(map(describe, self.outputs))

    def first_copies(self) -> dict[Value, Value]:
        """Maps each computed value to the first one with the same operation and the same operands.

        This finds common subexpressions, and sees through barriers. What the backward half of a
        `jax.checkpoint` recomputes is thus mapped to the value in its forward half.
        """
        copies = Copies()
        for node in self.nodes:
            if node.barrier is None:
                copies.add(node)
            else:
                copies.first[node.outputs[0]] = copies.first.get(node.inputs[0], node.inputs[0])
        return copies.first


class Copies:
    """Finds the nodes that repeat an earlier one: the same operation on the same operands."""

    def __init__(self) -> None:
        self.first: dict[Value, Value] = {}
        self._seen: dict[Hashable, list[Value]] = {}

    def add(self, node: Node) -> list[Value]:
        """Takes in the next node, and returns the first copy of each of its outputs."""
        originals = node.outputs
        # Other control flow may be opened later, and its copies be wanted along different axes.
        is_plain = not node.bodies or node.name == "while"
        inner = (own for body in node.bodies for own in body.all_nodes())
        if is_plain and not any(x.may_differ or x.sample or x.barrier for x in (node, *inner)):
            key = _describe_operation(node), *map(self._identify, node.inputs)
            originals = self._seen.setdefault(key, node.outputs)
        self.first.update(zip(node.outputs, originals, strict=True))
        return originals

    def _identify(self, value: Value) -> Hashable:
        return self.first.get(value, value) if value.constant is None else _describe_constant(value)


def _describe_constant(value: Value) -> Hashable:
    return value.aval, fingerprint.of_array(value.constant)


def _describe_operation(node: Node) -> Hashable:
    if node.sample:
        function = node.params["function"]
        return (
            node.sample.fingerprint(),
            function.in_axes,
            function.out_axes,
            node.params["is_quiet"],
        )
    if not node.bodies:
        return fingerprint.of_operation(node.eqn)
    params = {key: p for key, p in node.params.items() if not compat.holds_jaxprs(p)}
    bodies = tuple(body.fingerprint() for body in node.bodies)
    return fingerprint.of_operation(node.eqn.replace(params=params)), bodies
