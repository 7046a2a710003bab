"""Computes a large value inside the control flow that only reads it, where it can be cut.

    matrix = kernel(x)                          while ...:
    while ...: v = matrix @ v              ->       v = kernel(x) @ v

A causal mask in a scan over layers is another. The value is computed from the nearest ones that are
small, or that are arguments.
"""

import functools
from collections.abc import Sequence
from typing import Any

from jax import Array

from jaxcau.interpreters.cuts.ties.finding import Tie
from jaxcau.interpreters.graph.nodes import Graph, Node, Reader, Value
from jaxcau.interpreters.graph.slots import invariant_operands, slots_of
from jaxcau.interpreters.loops.copying import Rewritten, Ties, bytes_of, can_repeat, rewritten
from jaxcau.jaxprs.control_flow import BODIES, with_other_bodies


def compute_inside(graph: Graph, small: float) -> Rewritten | None:
    """For the values of more than `small` bytes."""
    ties, instead, notes = Ties(graph), {}, []
    order = {node: number for number, node in enumerate(graph.nodes)}
    for node in (node for node in graph.nodes if node.name in BODIES):
        if (sunk := _what_to_sink(node, small, ties, order)).outputs:
            instead[node] = functools.partial(_run, node, sunk)
            largest = max(sunk.outputs, key=lambda value: value.nbytes)
            notes.append(f"computes {largest} inside {node.title} at {node.user_line()}")
    return rewritten(graph, instead, notes)


def _what_to_sink(loop: Node, small: float, ties: Ties, order: dict[Node, int]) -> Graph:
    """The graph that is to move into `loop`. Its outputs are operands of the loop."""
    large = [
        x for i in invariant_operands(loop) if (x := loop.inputs[i]).nbytes > small and x.producer
    ]
    pinned: set[Value] = set()
    while True:
        own = (_behind([value], small, pinned, order) for value in dict.fromkeys(large))
        worth_it = [graph.outputs[0] for graph in own if _is_smaller_at_its_source(graph)]
        sunk = _behind(worth_it, small, pinned, order)
        copied = {x for node in sunk.nodes for x in (*node.outputs, *node.inner_values())}
        if not copied or not (
            forks := ties.broken_by(copied, functools.partial(_is_safe, loop, sunk, copied))
        ):
            return sunk
        pinned |= forks


def _is_smaller_at_its_source(graph: Graph) -> bool:
    temporary = [value for value in graph.inputs if value.producer]
    return 2 * bytes_of(temporary) <= bytes_of(graph.outputs)


def _behind(
    values: Sequence[Value], small: float, pinned: set[Value], order: dict[Node, int]
) -> Graph:
    """The graph that computes `values` from small ones, or from those that cannot be copied."""
    nodes: set[Node] = set()
    inputs: dict[Value, None] = {}
    stack = list(values)
    while stack:
        value = stack.pop()
        node = value.producer
        if node in nodes or value.constant is not None:
            continue
        if node and value.nbytes > small and can_repeat(node, pinned):
            nodes.add(node)
            stack += node.inputs
        else:
            inputs[value] = None
    sources = [value for value in inputs if value.producer not in nodes]
    return Graph(sources, sorted(nodes, key=order.__getitem__), list(values))


def _is_safe(loop: Node, sunk: Graph, copied: set[Value], tie: Tie) -> bool:
    """Whether the loop sees either nothing of the tie, or all of it within one of its steps."""
    readers = {node for node, position in tie.reads if node.inputs[position] in copied}
    if loop not in readers:
        return True
    leaving = {node.inputs[position] for node, position in tie.reads if node is loop} - copied
    slots = slots_of(loop)
    pairs = zip(loop.bodies[-1].inputs, slots.bodies[-1].inputs, strict=True)
    goes_round = any(x in tie.values for x, slot in pairs if slot not in invariant_operands(loop))
    inner = {own for node in sunk.nodes for body in node.bodies for own in body.all_nodes()}
    has_both_copies = readers - {loop, *sunk.nodes} - inner or tie.values.intersection(sunk.inputs)
    return not (leaving or goes_round or has_both_copies or tie.is_open)


def _run(loop: Node, sunk: Graph, read: Reader) -> list[Array]:
    places = {
        i: sunk.outputs.index(x)
        for i in invariant_operands(loop)
        if (x := loop.inputs[i]) in sunk.outputs
    }
    # In place of each such operand goes its number. What is invariant is only closed over.
    operands = [_Sunk(places[i]) if i in places else x for i, x in enumerate(read(loop.inputs))]

    def run_body(number: int, arguments: Sequence[Any]) -> list[Array]:
        made = sunk.run(*read(sunk.inputs))
        return loop.bodies[number].run(*(made[x] if isinstance(x, _Sunk) else x for x in arguments))

    return with_other_bodies(loop.eqn, run_body, operands)


class _Sunk(int):
    """Stands for the output with this number of the graph that was moved."""
