"""Turning the groups' jaxprs into one program.

To *open* a call is to inline its body. An equation that treats each example by itself becomes a
`GroupStep`. A reduction over the batch becomes a `Pool`. Anything else that reads other examples
becomes a `Whole` task, which gets the arrays of the whole batch.
"""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
from jax.extend import core, source_info_util

from jaxcau.interpreters.kinds import control_flow, unmapped_work, whole_points
from jaxcau.interpreters.kinds.builder import JointBuilder
from jaxcau.interpreters.kinds.equivalence import meaning_of
from jaxcau.interpreters.kinds.graph import Batch, JointProgram, Symbol
from jaxcau.interpreters.kinds.indices import Indices
from jaxcau.interpreters.kinds.operations import Operation
from jaxcau.interpreters.kinds.reducing_points import Reductions
from jaxcau.interpreters.opaque import trust
from jaxcau.jaxprs import compat, fingerprint, known, traits
from jaxcau.jaxprs.compat import Jaxpr
from jaxcau.jaxprs.effects import axis_names, has_side_effects
from jaxcau.jaxprs.lists import split_at
from jaxcau.jaxprs.tracing import as_function, has_custom_derivative, inner_jaxprs
from jaxcau.primitives.axes import BATCH, Label, PartialBatchError, label_of
from jaxcau.primitives.call import layer_cau_p
from jaxcau.primitives.finding_pools import contents_of, contents_of_equation
from jaxcau.primitives.guards import detach_p, keep_shared_p
from jaxcau.primitives.index import index_p
from jaxcau.primitives.pool import pool_p
from jaxcau.primitives.tags import NUM_TAGS, Tags, tag_p
from jaxcau.primitives.whole import whole_p
from jaxcau.rules import missing_batch
from jaxcau.rules.batching import answer_for_axis, check_shared


@dataclasses.dataclass(frozen=True)
class _Scope:
    """What an equation inherits from the calls around it."""

    label: Label
    owner: Hashable = None
    """The shared leaves of the nearest layer that has any."""
    names: Any = dataclasses.field(default_factory=source_info_util.new_name_stack)


def open_program(
    batch: Batch,
    jaxprs: Sequence[Jaxpr],
    arguments: Sequence[Sequence[Symbol]],
    label: Label | None = None,
) -> JointProgram:
    """The program that runs each group's jaxpr on its arguments, and returns all their outputs."""
    opener = _Opener(
        JointBuilder(batch), len(batch.groups) > 1 and any(map(_sees_all_rows, jaxprs))
    )
    scope = _Scope(label or dataclasses.replace(label_of(batch.axis_name), whole_size=batch.size))
    outputs = []
    for group, jaxpr, values in zip(batch.groups, jaxprs, arguments, strict=True):
        opener.builder.group = group
        outputs += opener.jaxpr(jaxpr, values, scope)
    inputs = list(dict.fromkeys(value for values in arguments for value in values))
    program = opener.builder.finish(inputs, outputs)
    opener.indices.fill_in_offsets()
    return program


class _Opener:
    """An interpreter that evaluates jaxprs on `Symbol`s, and adds tasks to the builder."""

    def __init__(self, builder: JointBuilder, joins_reducing_rules: bool) -> None:
        self.builder, self.joins_reducing_rules = builder, joins_reducing_rules
        self.indices = Indices(builder)
        self.reductions = Reductions(builder)
        self._mapped_outputs_cache: dict[Hashable, list[bool] | None] = {}

    def jaxpr(self, jaxpr: Jaxpr, arguments: Sequence[Symbol], scope: _Scope) -> list[Symbol]:
        bare = compat.bare(jaxpr)
        constants = map(self.builder.constant, getattr(jaxpr, "consts", ()))
        values = dict(zip([*bare.constvars, *bare.invars], [*constants, *arguments], strict=True))

        def read(atom: Any) -> Symbol:
            is_literal = isinstance(atom, core.Literal)
            return self.builder.constant(atom.val, atom.aval) if is_literal else values[atom]

        for eqn in bare.eqns:
            results = self.equation(eqn, list(map(read, eqn.invars)), scope)
            values.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, bare.outvars))

    def equation(self, eqn: core.JaxprEqn, inputs: list[Symbol], scope: _Scope) -> list[Symbol]:
        """Add the tasks for one equation, and return the values of its results."""
        avals = [value.aval for value in inputs] + [var.aval for var in eqn.outvars]
        if not all(isinstance(aval, jax.core.ShapedArray) for aval in avals):
            raise NotImplementedError(
                f"{eqn.primitive} works on a Ref or another value that is not an array. Maps over "
                "kinds of object reorder the computation, which is safe only for arrays. Pass "
                "arrays in and out, or use jax.vmap."
            )
        primitive, label = eqn.primitive, scope.label
        names = scope.names + eqn.source_info.name_stack
        named = eqn.replace(source_info=eqn.source_info.replace(name_stack=names))
        op = Operation(named, inputs, label, self.builder.group, scope.owner)
        inside = dataclasses.replace(scope, names=names)

        if known.rule_name(eqn) in traits.PLAIN_CALLS:
            return self.jaxpr(next(inner_jaxprs(eqn)), inputs, inside)
        if primitive is layer_cau_p and (opened := self._call(op, inside)) is not None:
            return opened
        if primitive is detach_p:  # One step per operand, so that none waits for the others.
            return [self._detach(value) for value in inputs]
        if label.role is BATCH and (pooled := self._on_batch_axis(op)) is not None:
            return pooled
        if label.user_name in axis_names(eqn) and not any(inner_jaxprs(eqn)):
            reduced = self.reductions.collective(op, self.indices)
            return reduced or whole_points.add(self.builder, op)

        if self.joins_reducing_rules and any(op.mapped) and _sees_all_rows(eqn):
            return whole_points.add(self.builder, op)
        return self._plain_equation(op, self._mapped_outputs(op, eqn), inside)

    def _plain_equation(
        self, op: Operation, mapped: list[bool] | None, inside: _Scope
    ) -> list[Symbol]:
        """Add a step, unless a jaxpr inside the equation needs the whole batch.

        `mapped` says which outputs are mapped, and is None if the equation pools.
        """
        eqn, name = op.eqn, compat.operation_name(op.eqn)
        is_checkpoint, pools = name == "remat2", mapped is None
        # A checkpoint is opened if something in it is shared, so that it runs once for all kinds.
        if mapped is not None and not (
            is_checkpoint and (len(set(mapped)) > 1 or unmapped_work.must_not_repeat(op))
        ):
            return self._step(op, mapped)
        if is_checkpoint:
            return self.jaxpr(next(inner_jaxprs(eqn)), op.inputs, inside)
        if control_flow.has_shared_predicate(op, open_program):
            return control_flow.add(self.builder, op, open_program)
        if pools and name in ("cond", "while") and op.label.user_name not in axis_names(eqn):
            raise ValueError(missing_batch.per_example_branch("The mapped function"))
        return whole_points.add(self.builder, op)

    def _call(self, op: Operation, inside: _Scope) -> list[Symbol] | None:
        """Open a call whose batch this is. Any other stays a call, for an outer vmap to find."""
        params, (tags, operands) = op.eqn.params, split_at(op.inputs, NUM_TAGS)
        body = params["body"]
        label, _ = answer_for_axis(op.label, Tags(*(tag.mapped for tag in tags)), params)
        contents = contents_of(body)
        if label.role is not BATCH and contents.reads_labels:
            return None
        if contents.pools_in_branch:
            body = missing_batch.guard_predicates(body, params["name"], label, label.whole_size)
        leaves = _tagged(Tags(*tags).layer)
        is_shared_layer = leaves and not any(leaf.group for leaf in leaves)
        owner = leaves if is_shared_layer else inside.owner
        return self.jaxpr(body, operands, _Scope(label, owner, inside.names))

    def _on_batch_axis(self, op: Operation) -> list[Symbol] | None:
        """What jaxcau's own primitives do on their batch axis."""
        primitive, params = op.eqn.primitive, op.eqn.params
        if primitive is pool_p and op.label.user_name not in params["spans"]:
            return self.reductions.pool(op, **params)
        if primitive is index_p and not any(op.mapped):
            return self.indices.index(op)
        if primitive is whole_p:
            return whole_points.add(self.builder, op)
        if primitive is keep_shared_p:
            check_shared(op.mapped, params["errors"])
            return op.inputs[: len(params["errors"])]
        return None

    def _mapped_outputs(self, op: Operation, eqn: core.JaxprEqn) -> list[bool] | None:
        """Which outputs vmap would map, or None if the equation needs other examples."""
        if op.label.user_name in axis_names(eqn):
            return None
        if not (eqn.primitive.multiple_results or _reads_label(eqn)):
            return [any(op.mapped)]
        key = fingerprint.Identity(eqn), op.label, op.mapped
        if key not in self._mapped_outputs_cache:
            try:
                self._mapped_outputs_cache[key] = op.mapped_outputs(on_part=True)
            except PartialBatchError:
                self._mapped_outputs_cache[key] = None
        return self._mapped_outputs_cache[key]

    def _step(self, op: Operation, mapped: list[bool]) -> list[Symbol]:
        eqn = op.eqn
        outputs = self.builder.step(
            eqn.primitive.name,
            as_function(eqn),
            op.inputs,
            op.out_avals,
            identity=functools.partial(_identity, op),
            mapped=mapped,
            has_rule=has_custom_derivative(eqn),
            has_effects=has_side_effects(eqn.effects),
            label=op.label if _reads_label(eqn) else None,
        )
        if len(self.builder.batch.groups) > 1 and any(op.mapped) and not all(mapped):
            return unmapped_work.with_common_outputs(self.builder, op, outputs)
        return outputs

    def _detach(self, value: Symbol) -> Symbol:
        identity = functools.partial(str, detach_p)
        outputs = self.builder.step(
            "detach", detach_p.bind, [value], [value.aval], identity=identity
        )
        return outputs[0]


def _sees_all_rows(code: Any) -> bool:
    """Whether a batching rule in `code` reduces, in a way that can change a result."""
    eqns = [code] if isinstance(code, core.JaxprEqn) else code.eqns
    return any(map(trust.has_reducing_rule, eqns)) and not trust.only_steers_masked_loops(code)


def _tagged(value: Symbol) -> tuple[Symbol, ...]:
    """The values that a tag was made from, through any copies of it."""
    if value.producer is None or value.producer.name != tag_p.name:
        return ()
    inputs = tuple(value.producer.inputs)
    return _tagged(inputs[0]) if value.aval.shape != (0,) else inputs


def _identity(op: Operation) -> Hashable:
    """Return a key that is equal for equations that compute the same function."""
    if not has_custom_derivative(op.eqn):
        return fingerprint.of_operation(op.eqn)
    return meaning_of(as_function(op.eqn), [value.aval for value in op.inputs])


def _reads_label(eqn: core.JaxprEqn) -> bool:
    """Whether pooling could hide in `eqn`: in a jaxpr, a derivative rule or a hijax operation."""
    return compat.is_hijax(eqn) or any(inner_jaxprs(eqn)) or contents_of_equation(eqn).reads_labels
