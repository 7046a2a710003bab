"""Which code is opaque, and when it is safe to give it one chunk at a time.

`vmap` promises that each example is computed by itself. A few things break that promise on purpose:
pooling, `rbg` keys, and batching rules that reduce, such as Equinox's `unvmap_any`. Code with those
is left to the cutter, which is exact. There is one exception. Equinox's loops run until all
examples are done and mask those that are, so the others' presence changes nothing.
"""

import collections
from collections.abc import Iterable, Iterator

import jax
from jax.extend import core

from jaxcau.interpreters.graph.flattening import flatten
from jaxcau.interpreters.graph.nodes import Graph, Node, Value
from jaxcau.interpreters.graph.slots import links_of
from jaxcau.interpreters.ways.families import foreign, random_bits
from jaxcau.interpreters.ways.way import RULES
from jaxcau.jaxprs import compat, known, traits
from jaxcau.jaxprs.compat import Jaxpr
from jaxcau.jaxprs.effects import axis_names
from jaxcau.jaxprs.mapping import Axis, mapped_outputs
from jaxcau.jaxprs.tracing import as_function, equations_in, trace
from jaxcau.primitives.axes import INDEPENDENT
from jaxcau.primitives.finding_pools import contents_of_equation

# These need no entry in the table of rules: the cutter inlines them, or treats them specially.
_SEEN_THROUGH = (
    traits.PLAIN_CALLS
    | traits.IMPLEMENTED
    | traits.names(
        """axis_index check chunked composite cond custom_jvp_call custom_lin custom_linear_solve
    custom_vjp_call empty2 linear_call platform_index remat2 remat_opt rng_bit_generator rng_uniform
    while"""
    )
)
_CALLBACKS = ("pure_callback", "io_callback", "debug_callback", "debug_print")
_EQUINOX_MASK = "select_if_vmap"
# In a masked loop, these skip work that no example needs, or state that a counter is shared.
_EQUINOX_GATES = ("unvmap_any", "unvmap_all", "nonbatchable")


def is_opaque(eqn: core.JaxprEqn) -> bool:
    """Whether the cutter knows nothing of how this equation's primitive treats its rows."""
    name = known.rule_name(eqn)
    if name in ("rowwise", *foreign.EQUINOX_REDUCTIONS) or _is_kernel(eqn):
        return True
    is_known = (
        name in _SEEN_THROUGH
        or name.startswith(compat.HIJAX)
        or eqn.primitive in foreign.RULES
        or name in RULES
    )
    return not (is_known or axis_names(eqn))


def _is_kernel(eqn: core.JaxprEqn) -> bool:
    """Its own ways cover less than a chunked map's promise does."""
    return known.name_of(eqn) in traits.KERNELS and eqn.primitive not in foreign.RULES


def has_opaque_code(eqn: core.JaxprEqn) -> bool:
    """Whether `eqn`, or an equation at any depth inside it, is opaque."""
    return any(map(is_opaque, equations_in(eqn)))


def reduces_under_vmap(eqn: core.JaxprEqn) -> bool:
    """Whether `eqn` is a primitive whose batching rule gives one result for the whole batch."""
    if not (is_opaque(eqn) and eqn.invars and eqn.outvars):
        return False
    if known.name_of(eqn) in (*_CALLBACKS, "rowwise") or compat.uses_refs(eqn.effects):
        return False
    avals = [atom.aval for atom in eqn.invars]
    try:
        mapped = mapped_outputs(as_function(eqn), Axis(INDEPENDENT, 2), avals, [True] * len(avals))
        return not any(mapped)
    except Exception:  # It has no batching rule, or refuses to be mapped.
        return False


def has_reducing_rule(eqn: core.JaxprEqn) -> bool:
    """Whether `eqn`, or an equation at any depth inside it, reduces under `vmap`."""
    return any(map(reduces_under_vmap, equations_in(eqn)))


def has_masked_loop(eqn: core.JaxprEqn) -> bool:
    """Whether `eqn` contains one of Equinox's loops that mask the examples that are done."""
    return any(known.name_of(inner) == _EQUINOX_MASK for inner in equations_in(eqn))


def may_be_rowwise(eqn: core.JaxprEqn) -> bool:
    """Whether running `eqn` under `vmap` a chunk at a time gives the same as all at once."""
    if axis_names(eqn) or compat.uses_refs(eqn.effects) or contents_of_equation(eqn).pools:
        return False
    if any(map(_needs_the_batch, equations_in(eqn))):
        return False
    return not has_reducing_rule(eqn) or only_steers_masked_loops(eqn)


def _needs_the_batch(eqn: core.JaxprEqn) -> bool:
    """Whether `eqn` under `vmap` depends on the whole batch, or on an example's place in it."""
    avals = (atom.aval for atom in eqn.invars if isinstance(atom.aval, jax.core.ShapedArray))
    keys = (aval for aval in avals if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key))
    shares_draws = not all(map(random_bits.has_independent_keys, keys))
    return shares_draws or known.name_of(eqn) in ("index", "rng_bit_generator", "check")


def only_steers_masked_loops(code: core.JaxprEqn | Jaxpr) -> bool:
    """Whether the primitives in `code` that reduce under `vmap` leave its results unchanged.

    What they give may decide how much work a masked loop does, or whether an error is raised. This
    follows all other dependencies from them, and checks that none leads to an output.
    """
    if isinstance(code, core.JaxprEqn):
        code, _ = trace(as_function(code), [atom.aval for atom in code.invars], "trust")
    graph = flatten(code)
    flows = collections.defaultdict(list)
    for source, target in _flows(graph, is_masked=False):
        flows[source].append(target)
    # Invariant: each value that is reached, or on the stack, can depend on the other examples.
    reached: set[Value] = set()
    stack = list(flows[None])
    while stack:
        if (value := stack.pop()) not in reached:
            reached.add(value)
            stack += flows[value]
    return reached.isdisjoint(graph.outputs)


def _flows(graph: Graph, is_masked: bool) -> Iterator[tuple[Value | None, Value]]:
    """Pairs `(a, b)` such that `b` can depend on `a`. None stands for the other examples.

    `is_masked` says that `graph` is inside a masked loop.
    """
    for node in graph.nodes:
        if not (is_masked and node.name in _EQUINOX_GATES) and reduces_under_vmap(node.eqn):
            yield from ((None, b) for b in node.outputs)
        if node.name in _CALLBACKS:  # `error_if` tells its callback only which message to raise.
            continue
        if not node.bodies:
            yield from ((a, b) for a in node.inputs for b in node.outputs)
            continue
        for outer, inner, _ in links_of(node):
            yield from ((outer, inner), (inner, outer))
        # A predicate reaches all the results, unless the loop masks them or the `cond` raises.
        is_safe = is_masked or has_masked_loop(node.eqn)
        if node.name == "while" and not is_safe:
            yield from ((node.bodies[0].outputs[0], b) for b in node.outputs)
        if node.name == "cond" and not (is_safe or _has_any(node, _CALLBACKS)):
            yield from ((node.inputs[0], b) for b in node.outputs)
        for body in node.bodies:
            yield from _flows(body, is_safe)


def _has_any(node: Node, names: Iterable[str]) -> bool:
    """Whether the bodies of `node` contain a primitive with one of these names."""
    return any(inner.name in names for body in node.bodies for inner in body.all_nodes())
