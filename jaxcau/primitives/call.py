"""`layer_cau_p`: a call of a layer, written for one example, that has not yet met its batch.

    outputs = layer_cau_p.bind(*tags, *operands, body=, name=, met_ambiguous_axis=, strict=)

means `body(*operands)`. The primitive exists for its batching rule, which decides from the tags
whether an axis is the batch. On that axis the call dissolves into the operations of its body.

- `body`: a jaxpr without constants.
- `name`: the layer's class, or the pooling function, for errors.
- `met_ambiguous_axis`: a vmap with neither `BATCH` nor `INDEPENDENT` as its name mapped both the
  inputs and the layer, so the call did not take it for the batch. If the call pools and no later
  vmap is its batch, the user probably meant that one, so running the call raises an error.
- `strict`: it pools, and was made inside `jaxcau.strict()`.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend import core

from jaxcau.jaxprs import compat
from jaxcau.jaxprs.compat import AnyJaxpr, Effects, Jaxpr
from jaxcau.jaxprs.repeats import binder_for
from jaxcau.jaxprs.tracing import Aval, source_of
from jaxcau.primitives.tags import NUM_TAGS, tag_p


class CallPrimitive(core.Primitive):
    """A primitive that computes the jaxpr in its parameter `body_name`."""

    multiple_results = True
    body_name = "body"

    def is_high(self, *avals: Aval, **params: Any) -> bool:
        # There is no public way to register a rule that discharges Refs. A call that uses them
        # declares itself high-level, so that JAX inlines its body before such a rule is needed.
        return compat.uses_refs(params[self.body_name].effects) or super().is_high(*avals, **params)


layer_cau_p = CallPrimitive("layer_cau")


def effects_of_call(body: Jaxpr, operands: Sequence[object]) -> Effects:
    """The effects of a call: those of `body`, with each input Ref replaced by its operand.

    `operands` holds the operands' variables, or their positions for abstract evaluation.
    """
    moved = dict(zip(compat.bare(body).invars, operands, strict=True))
    return {compat.with_input_replaced(effect, moved) for effect in body.effects}


@layer_cau_p.def_effectful_abstract_eval
def _call_type(*avals: Aval, body: Jaxpr, **_: Any) -> tuple[Sequence[Aval], Effects]:
    # The body's types are returned as they are, to keep their sharding and varying axes.
    return body.out_avals, effects_of_call(body, range(NUM_TAGS, len(avals)))


_jitted: weakref.WeakKeyDictionary[Jaxpr, Callable[..., list[Array]]] = weakref.WeakKeyDictionary()


def run_through_jit(body: Jaxpr, name: str) -> None:
    """Run `body` through an inlined jit from now on, for a body that will be used again.

    JAX then batches, differentiates and (for eager calls) compiles it once for all its uses.
    """
    weak_body = weakref.ref(body)

    def function(*operands: Array) -> list[Array]:
        return _run_equations(weak_body(), operands)

    function.__name__ = name
    _jitted[body] = jax.jit(function, inline=True)


def runs_through_jit(body: Jaxpr) -> bool:
    return body in _jitted


def run_body(body: Jaxpr, operands: Sequence[Array]) -> list[Array]:
    """Evaluate a call's body, inlining the calls that are nested in it.

    A nested call follows the outer call's decision for every axis outside the body, so it has
    nothing left to decide. Inlining keeps the cost of each rule linear in the depth of nesting.
    """
    jitted = _jitted.get(body)
    return jitted(*operands) if jitted else _run_equations(body, operands)


def _can_inline(eqn: core.JaxprEqn) -> bool:
    """Whether `eqn` is a call that may be inlined, because it cannot raise an error later."""
    return eqn.primitive is layer_cau_p and not (
        eqn.params["met_ambiguous_axis"] or eqn.params["strict"]
    )


def _run_equations(body: AnyJaxpr, operands: Sequence[Array]) -> list[Array]:
    """Evaluate `body`, inlining calls, skipping unused tags, and freeing values after last use."""
    jaxpr = compat.bare(body)
    values = dict(zip(jaxpr.invars, operands, strict=True))

    def read(atoms: Sequence[core.Var | core.Literal]) -> list[Array]:
        return [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in atoms]

    bind = binder_for(jaxpr)

    def apply(eqn: core.JaxprEqn, inputs: Sequence[Array]) -> list[Array]:
        if not _can_inline(eqn):
            return bind(eqn, inputs)
        with source_of(eqn), eqn.ctx.manager:
            return run_body(eqn.params["body"], inputs)

    # An inlined call does not read its tags.
    reads = [eqn.invars[NUM_TAGS:] if _can_inline(eqn) else eqn.invars for eqn in jaxpr.eqns]
    last_read = {
        atom: step
        for step, atoms in enumerate([*reads, jaxpr.outvars])
        for atom in atoms
        if not isinstance(atom, core.Literal)
    }
    for step, (eqn, atoms) in enumerate(zip(jaxpr.eqns, reads, strict=True)):
        is_unused_tag = eqn.primitive is tag_p and eqn.outvars[0] not in last_read
        if not is_unused_tag:
            values.update(zip(eqn.outvars, apply(eqn, read(atoms)), strict=True))
        # An eager call should not hold every activation until it returns.
        for atom in atoms:
            if not isinstance(atom, core.Literal) and last_read[atom] == step:
                values.pop(atom, None)
    return read(jaxpr.outvars)
