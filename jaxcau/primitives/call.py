"""`layer_cau_p`: a call of a layer, written for one example, that has not yet met its batch.

    outputs = layer_cau_p.bind(*tags, *operands, body=, name=, declined=, strict=)

means `body(*operands)`. The primitive exists for its batching rule, which decides from the tags
whether an axis is the batch. On that axis the call dissolves into the operations of its body.

- `body`: a jaxpr without constants.
- `name`: the layer's class, or the pooling function, for errors.
- `declined`: the call has passed over an unnamed axis on which its inputs were mapped.
- `strict`: it pools, and was made inside `jaxcau.strict()`.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from jaxcau.jaxprs import compat
from jaxcau.jaxprs.compat import Jaxpr
from jaxcau.jaxprs.repeats import binder_for
from jaxcau.jaxprs.tracing import Aval, source_of
from jaxcau.primitives.tags import NUM_TAGS, tag_p


class CallPrimitive(core.Primitive):
    """A primitive that means its body."""

    multiple_results = True
    body_name = "body"

    def is_high(self, *avals: Aval, **params: Any) -> bool:
        # Refs have no public discharge rule, but JAX expands a high-level primitive first.
        return compat.uses_refs(params[self.body_name].effects) or super().is_high(*avals, **params)


layer_cau_p = CallPrimitive("layer_cau")


def effects_of_call(body: Jaxpr, operands: Sequence[Any]) -> set[Any]:
    """The body's effects, with those on its inputs moved to the matching `operands`."""
    moved = dict(zip(compat.bare(body).invars, operands, strict=True))
    return {e.replace(moved[e.input]) if hasattr(e, "input") else e for e in body.effects}


@layer_cau_p.def_effectful_abstract_eval
def _call_type(*avals: Aval, body: Jaxpr, **_: Any) -> tuple[Sequence[Aval], set[Any]]:
    # The body's own types, untouched: they hold the sharding and the varying axes.
    return body.out_avals, effects_of_call(body, range(NUM_TAGS, len(avals)))


_jitted: weakref.WeakKeyDictionary[Jaxpr, Callable[..., list[Any]]] = weakref.WeakKeyDictionary()


def run_through_jit(body: Jaxpr, name: str) -> None:
    """Run `body` through an inlined jit from now on, for a body that will be used again.

    JAX then batches, differentiates and (for eager calls) compiles it once for all its uses.
    """
    weak_body = weakref.ref(body)

    def function(*operands: Any) -> list[Any]:
        return _run_equations(weak_body(), operands)

    function.__name__ = name
    _jitted[body] = jax.jit(function, inline=True)


def runs_through_jit(body: Jaxpr) -> bool:
    return body in _jitted


def run_body(body: Jaxpr, operands: Sequence[Any]) -> list[Any]:
    """Evaluate a call's body, with the calls nested in it opened.

    They inherit the answer for every axis outside the body, so they have nothing left to decide.
    Opening them keeps the cost of each rule linear in the depth of nesting.
    """
    jitted = _jitted.get(body)
    return jitted(*operands) if jitted else _run_equations(body, operands)


def _can_open(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive is layer_cau_p and not (eqn.params["declined"] or eqn.params["strict"])


def _run_equations(body: Any, operands: Sequence[Any]) -> list[Any]:
    jaxpr = compat.bare(body)
    values = dict(zip(jaxpr.invars, operands, strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in atoms]

    bind = binder_for(jaxpr)
    reads = [eqn.invars[NUM_TAGS:] if _can_open(eqn) else eqn.invars for eqn in jaxpr.eqns]
    last_read = {
        atom: step
        for step, atoms in enumerate([*reads, jaxpr.outvars])
        for atom in atoms
        if not isinstance(atom, core.Literal)
    }
    for step, (eqn, atoms) in enumerate(zip(jaxpr.eqns, reads, strict=True)):
        if eqn.primitive is tag_p and eqn.outvars[0] not in last_read:
            results = [None]
        elif _can_open(eqn):
            with source_of(eqn), eqn.ctx.manager:
                results = run_body(eqn.params["body"], read(atoms))
        else:
            results = bind(eqn, read(atoms))
        values.update(zip(eqn.outvars, results, strict=True))
        # An eager call should not hold every activation until it returns.
        for atom in atoms:
            if not isinstance(atom, core.Literal) and last_read[atom] == step:
                values.pop(atom, None)
    return read(jaxpr.outvars)
