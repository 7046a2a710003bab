"""Work that `vmap` does once for the batch, inside an equation that also works on each example.

Most of it can be repeated for every kind. But a `custom_vjp` must get the whole batch's
cotangent, since its rule need not be linear; an `io_callback` is seen from outside; and a result
that the kinds share must be known to be the same for all.
"""

import functools
from collections.abc import Iterator

from jax import Array
from jax.extend import core
from jax.interpreters import partial_eval as pe

from jaxcau.interpreters.kinds.builder import JointBuilder
from jaxcau.interpreters.kinds.equivalence import meaning_of
from jaxcau.interpreters.kinds.graph import Symbol
from jaxcau.interpreters.kinds.operations import Operation
from jaxcau.jaxprs import compat, fingerprint, known
from jaxcau.jaxprs.compat import Jaxpr
from jaxcau.jaxprs.lists import select, substitute
from jaxcau.jaxprs.mapping import Axis, dims_of, vmap_flat
from jaxcau.jaxprs.tracing import as_function, inner_jaxprs, run, trace
from jaxcau.primitives.finding_pools import contents_of_equation

_ONCE_ONLY = ("custom_vjp_call", "io_callback")
# The batch size for a test trace. It is an unlikely prime, so shapes show which values are mapped.
_PROBE_SIZE = 100_003


def must_not_repeat(op: Operation) -> bool:
    """Whether `op` holds a `custom_vjp` or an `io_callback` that vmap would leave unmapped."""
    if not (any(op.mapped) and any(_once_only(op.eqn))):
        return False
    jaxpr, _ = _trace_under_vmap(op)
    return any(_is_shared(inner) for eqn in jaxpr.eqns for inner in _once_only(eqn))


def with_common_outputs(
    builder: JointBuilder, op: Operation, outputs: list[Symbol]
) -> list[Symbol]:
    """`outputs`, with those that only shared values reach computed apart, once for all kinds."""
    if op.eqn.effects or contents_of_equation(op.eqn).pools:
        return outputs
    # Under the vmap, calls have dissolved, and their tags no longer read the mapped inputs.
    jaxpr, captured = _trace_under_vmap(op)
    is_common = [not value.mapped for value in outputs]
    pruned, used = pe.dce_jaxpr(compat.bare(jaxpr), is_common)
    inputs = select(op.inputs, used[len(captured) :])
    if any(used[: len(captured)]) or any(value.group for value in inputs):
        return outputs
    apply = functools.partial(run, pruned)
    common = builder.step(
        op.eqn.primitive.name,
        apply,
        inputs,
        select(op.out_avals, is_common),
        identity=lambda: meaning_of(apply, [value.aval for value in inputs]),
        label=op.label,
    )
    return substitute(outputs, is_common, common)


def _trace_under_vmap(op: Operation) -> tuple[Jaxpr, list[Array]]:
    axis, dims = Axis(op.label, _PROBE_SIZE), dims_of(op.mapped)
    avals = [axis.add_to(value.aval) if value.mapped else value.aval for value in op.inputs]
    return trace(lambda *xs: vmap_flat(as_function(op.eqn), axis, xs, dims)[0], avals, "batching")


def _once_only(eqn: core.JaxprEqn) -> Iterator[core.JaxprEqn]:
    """Yield the equations inside `eqn` that must not be repeated for each kind.

    It does not look inside a custom derivative, whose rule overrides those within it.
    """
    # A mapped io_callback has become a loop over the examples.
    is_loop_over_batch = known.name_of(eqn) == "scan" and eqn.params["length"] == _PROBE_SIZE
    if compat.operation_name(eqn) in fingerprint.CUSTOM_DERIVATIVES or is_loop_over_batch:
        return
    for inner in (child for jaxpr in inner_jaxprs(eqn) for child in jaxpr.eqns):
        yield from [inner] if compat.operation_name(inner) in _ONCE_ONLY else _once_only(inner)


def _is_shared(eqn: core.JaxprEqn) -> bool:
    """Whether no operand of a batched equation has an axis that came from the batch."""
    lengths = (n for atom in eqn.invars for n in getattr(atom.aval, "shape", ()))
    return not any(length and length % _PROBE_SIZE == 0 for length in lengths)
