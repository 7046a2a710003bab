"""Turns a jaxpr into a `Graph`: inlines every call, and drops what the outputs do not need.

Cutting happens at lowering, when no transformation is left to apply. So a function with a custom
derivative is just that function, and a high-level primitive, of JAX or of jaxcau, is just its
implementation. Only control flow and `rowwise_p` keep graphs inside them.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from jaxcau.aliases import PyTree, PyTreeDef
from jaxcau.interpreters.graph import shortcuts
from jaxcau.interpreters.graph.nodes import Copies, Graph, Node, Value
from jaxcau.interpreters.graph.writes import update_from_its_target
from jaxcau.jaxprs import compat, known, traits
from jaxcau.jaxprs.compat import Jaxpr
from jaxcau.jaxprs.control_flow import BODIES
from jaxcau.jaxprs.lists import select, split_at, substitute
from jaxcau.jaxprs.other_meshes import bind_on_active_mesh, is_on_another_mesh
from jaxcau.jaxprs.surroundings import known_platform
from jaxcau.jaxprs.tracing import FlatFunction, equations_in, pruned, trace
from jaxcau.primitives.chunked import chunked_p
from jaxcau.primitives.once import once_p
from jaxcau.primitives.rowwise import rowwise_p

Callers = tuple[core.JaxprEqn, ...]

Rewrites = Mapping[Node, FlatFunction | Graph | None]
"""Nodes to replace by a function of their operands, or by a graph. None unrolls a scan."""

_BODIES = BODIES | {chunked_p.name: lambda params: [params["call_jaxpr"]]}


def flatten(
    jaxpr: Jaxpr | core.Jaxpr,
    values: dict[core.Var, Value] | None = None,
    *,
    is_final: bool = False,
) -> Graph:
    """The graph of `jaxpr`. The value of each of its variables is put into `values`.

    `is_final` says that no more vmaps can come, so a call that has no batch will never find one.
    """
    builder = _GraphBuilder(is_final)
    inputs = [Value(var.aval) for var in compat.bare(jaxpr).invars]
    return builder.finish(inputs, builder.add_jaxpr(jaxpr, inputs, (), values))


def graph_of_function(
    function: Callable[..., PyTree], types: Sequence[PyTree]
) -> tuple[Graph, list[Array], PyTreeDef]:
    """Traces a function of pytrees of these `types`, to `(graph, captured, result's structure)`.

    The graph takes the `captured` arrays first, and then the leaves of the arguments.
    """
    avals, structure = jax.tree.flatten(types)
    found = []

    def flat_function(*leaves: Array) -> list[Array]:
        results, out_structure = jax.tree.flatten(function(*structure.unflatten(leaves)))
        found.append(out_structure)
        return results

    jaxpr, captured = trace(flat_function, avals, "chunk")
    return flatten(pruned(jaxpr), is_final=True), captured, found[0]


def graph_in_place_of(graph: Graph, function: FlatFunction) -> Graph:
    """The graph of a `function` that takes the inputs of `graph`."""
    builder, inputs = _GraphBuilder(is_final=True), [Value(value.aval) for value in graph.inputs]
    return builder.finish(inputs, builder.add_function(function, inputs, ()))


def inline(graph: Graph, chosen: Rewrites, moved: dict[Value, Value]) -> Graph:
    """`graph`, with the `chosen` nodes replaced, at any depth.

    For each old value that still has a counterpart, one is put into `moved`.
    """
    builder, inputs = _GraphBuilder(), [Value(value.aval) for value in graph.inputs]
    builder.moved = moved
    return builder.finish(inputs, builder.add_graph(graph, inputs, chosen))


class _GraphBuilder:
    """Appends nodes to one graph. Each `add_` method returns the values of what it added."""

    def __init__(self, is_final: bool = False) -> None:
        self.is_final = is_final
        self.nodes: list[Node] = []
        self.moved: dict[Value, Value] = {}
        self._copies = Copies()
        self._from_constants: set[Value] = set()

    def finish(self, inputs: list[Value], outputs: list[Value]) -> Graph:
        return Graph(inputs, self.nodes, outputs).needed()

    def add_node(self, template: Node, inputs: Sequence[Value], **changes: Any) -> list[Value]:
        inputs = list(inputs)
        if at := update_from_its_target(template, inputs):
            (inputs[at],) = self.add_function(_stored, [inputs[at]], template.callers)
        node = dataclasses.replace(template, inputs=inputs, **changes)
        node.outputs = [Value(value.aval, node) for value in template.outputs]
        originals = self._copies.add(node)
        # What is written twice is one value, as XLA makes it, and as `ties` must see it. But each
        # array of zeros or positions stays apart, since each may be cut in its own way.
        if all(x.constant is not None or x in self._from_constants for x in inputs):
            self._from_constants.update(node.outputs)
        elif originals is not node.outputs:
            return originals
        self.nodes.append(node)
        return node.outputs

    # From jaxprs

    def add_jaxpr(
        self,
        jaxpr: Jaxpr | core.Jaxpr,
        arguments: Sequence[Value],
        callers: Callers,
        values: dict[core.Var, Value] | None = None,
    ) -> list[Value]:
        bare, values = compat.bare(jaxpr), {} if values is None else values
        for var, constant in zip(bare.constvars, getattr(jaxpr, "consts", ()), strict=True):
            values[var] = Value(var.aval, constant=constant)
        values.update(zip(bare.invars, arguments, strict=True))

        def read(atom: core.Var | core.Literal) -> Value:
            if isinstance(atom, core.Literal):
                return Value(atom.aval, constant=atom.val)
            return values[atom]

        for eqn in bare.eqns:
            results = self._add_equation(eqn, list(map(read, eqn.invars)), callers)
            values.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, bare.outvars))

    def add_function(
        self, function: FlatFunction, arguments: Sequence[Value], callers: Callers
    ) -> list[Value]:
        jaxpr, captured = trace(function, [value.aval for value in arguments], "expansion")
        constants = [Value(a, constant=x) for a, x in zip(jaxpr.in_avals, captured, strict=False)]
        return self.add_jaxpr(pruned(jaxpr), [*constants, *arguments], callers)

    def _add_equation(
        self, eqn: core.JaxprEqn, inputs: list[Value], callers: Callers
    ) -> list[Value]:
        if callers:
            names = callers[-1].source_info.name_stack + eqn.source_info.name_stack
            # The trace of a library's function is cached, with the lines of its first use.
            place = next(filter(compat.is_library_call, callers), eqn).source_info
            eqn = eqn.replace(source_info=place.replace(name_stack=names))
        name, inside = known.rule_name(eqn), (*callers, eqn)
        if name not in traits.IMPLEMENTED and is_on_another_mesh(eqn):
            return self.add_function(functools.partial(bind_on_active_mesh, eqn), inputs, inside)
        if name == "optimization_barrier":
            return self._add_barrier(eqn, inputs, callers)
        if name == "remat2":
            guarded = compat.operands_behind_barrier(eqn)
            behind = self._add_barrier(eqn, select(inputs, guarded), callers)
            return self.add_jaxpr(eqn.params["jaxpr"], substitute(inputs, guarded, behind), inside)
        if callee := compat.callee_of(eqn, known_platform()):
            return self.add_jaxpr(callee[0], select(inputs, callee[1]), inside)
        if name == "layer_cau" and not self.is_final:
            eqn = eqn.replace(params=eqn.params | {"met_ambiguous_axis": False})
        if name in traits.IMPLEMENTED or name.startswith(compat.HIJAX):
            return self.add_function(functools.partial(_implementation, eqn), inputs, inside)
        node = Node(eqn, [], [Value(var.aval) for var in eqn.outvars], callers)
        if name in _BODIES and not _has_fixed_chunk_size(eqn):
            node.bodies = [self._graph_of(body, [], inside) for body in _BODIES[name](eqn.params)]
        if eqn.primitive is rowwise_p:
            sample, constants = eqn.params["function"].sample([x.aval for x in inputs])
            node.sample = self._graph_of(sample, constants, inside)
        if simpler := shortcuts.find(node, inputs):
            return self.add_function(*simpler, inside)
        return self.add_node(node, inputs)

    def _graph_of(self, jaxpr: Jaxpr, constants: Sequence[Array], callers: Callers) -> Graph:
        """The graph of a body, whose leading inputs are fixed to `constants`."""
        builder, values = _GraphBuilder(self.is_final), list(map(Value, jaxpr.in_avals))
        for value, constant in zip(values, constants, strict=False):
            value.constant = constant
        return builder.finish(values[len(constants) :], builder.add_jaxpr(jaxpr, values, callers))

    def _add_barrier(
        self, eqn: core.JaxprEqn, inputs: list[Value], callers: Callers
    ) -> list[Value]:
        """Adds a node for each operand that is an array in memory. See `Node.barrier`."""
        group = object()
        eqn = eqn.replace(primitive=lax.optimization_barrier_p, params={}, effects=set())
        return [
            self.add_node(Node(eqn, [], [value], callers, barrier=group), [value])[0]
            if value.nbytes and value.constant is None
            else value
            for value in inputs
        ]

    # From graphs

    def add_graph(self, graph: Graph, arguments: Sequence[Value], chosen: Rewrites) -> list[Value]:
        """Copies the nodes of `graph`, and inlines those in `chosen`."""
        values = dict(zip(graph.inputs, arguments, strict=True))
        groups: dict[object, object] = {None: None}
        for node in graph.nodes:
            inputs = [values.get(value, value) for value in node.inputs]
            if node not in chosen:
                bodies = [inline(body, chosen, self.moved) for body in node.bodies]
                barrier = groups.setdefault(node.barrier, object())
                results = self.add_node(node, inputs, bodies=bodies, barrier=barrier)
            elif isinstance(new := chosen[node], Graph):
                results = self.add_graph(new, inputs, chosen)
            elif new:
                results = self.add_function(new, inputs, node.callers)
            else:
                results = self._unroll(node, inputs, chosen)
            values.update(zip(node.outputs, results, strict=True))
        self.moved |= values
        return [values.get(value, value) for value in graph.outputs]

    def _unroll(self, scan: Node, inputs: list[Value], chosen: Rewrites) -> list[Value]:
        inside = (*scan.callers, scan.eqn)
        constants, carry, xs = split_at(inputs, *compat.scan_counts(scan.eqn))
        slices = [self._unstack(x, inside) for x in xs]
        order = range(scan.params["length"])
        ys = {}
        for step in reversed(order) if scan.params["reverse"] else order:
            arguments = [*constants, *carry, *(unstacked[step] for unstacked in slices)]
            results = self.add_graph(scan.bodies[0], arguments, chosen)
            carry, ys[step] = split_at(results, len(carry))
        columns = zip(*(ys[step] for step in order), strict=True)
        return carry + [self.add_function(_stack, column, inside)[0] for column in columns]

    def _unstack(self, x: Value, callers: Callers) -> list[Value]:
        # The residuals of an unrolled scan go straight to its unrolled transpose.
        if x.producer and x.producer.name == "stack" and x.producer.params["axis"] == 0:
            return x.producer.inputs
        return self.add_function(jnp.unstack, [x], callers)


def _stored(x: Array) -> list[Array]:
    return [once_p.bind(x, is_stored=True)]


def _has_fixed_chunk_size(eqn: core.JaxprEqn) -> bool:
    """Whether this is a chunked call with code in it that was traced for its own chunks alone."""
    inner = equations_in(eqn) if eqn.primitive is chunked_p else ()
    return any(
        other.primitive is rowwise_p and not other.params["function"].is_resizable
        for other in inner
    )


def _stack(*xs: Array) -> list[Array]:
    return [jnp.stack(xs)]


def _implementation(eqn: core.JaxprEqn, *operands: Array) -> Sequence[Array]:
    with eqn.ctx.manager:
        result = eqn.primitive.to_lojax(*operands, **eqn.params)
    return result if eqn.primitive.multiple_results else [result]
