"""Pooling inside `scan`, `cond` and `while_loop`.

The control flow stays outside and works on arrays for the whole batch. Its body becomes a program
of its own, which runs in stages at every step.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxcau.interpreters.kinds.builder import JointBuilder, UnlikeKindsError
from jaxcau.interpreters.kinds.graph import Arrays, Batch, JointProgram, RunProgram, Symbol
from jaxcau.interpreters.kinds.joint_tasks import GroupEntry, JointTask, add_to_joint_task
from jaxcau.interpreters.kinds.operations import Operation
from jaxcau.interpreters.kinds.rows import as_rows
from jaxcau.jaxprs import compat, known
from jaxcau.jaxprs.compat import Jaxpr
from jaxcau.jaxprs.compiling import run_compiled
from jaxcau.jaxprs.lists import split_at
from jaxcau.jaxprs.tracing import Aval

OpenProgram = Callable[..., JointProgram]
Apply = Callable[[Arrays, RunProgram], Arrays]


def has_shared_predicate(op: Operation, open_program: OpenProgram) -> bool:
    """Whether `op` is control flow that takes the same path for every example."""
    name, params = known.rule_name(op.eqn), op.eqn.params
    if name == "cond":
        return not op.mapped[0] and "branches_platforms" not in params
    if name != "while":
        return name == "scan"
    flags = [*op.mapped[: params["cond_nconsts"]], *op.mapped_outputs(on_part=False)]
    test = params["cond_jaxpr"]
    arguments = [
        Symbol(aval, op.group if flag else None, flag)
        for aval, flag in zip(test.in_avals, flags, strict=True)
    ]
    alone = Batch((op.group,), op.label.user_name)
    return not open_program(alone, [test], [arguments], op.label).outputs[0].mapped


def add(builder: JointBuilder, op: Operation, open_program: OpenProgram) -> list[Symbol]:
    """Add a group's control flow. Once the last group has come, build the joint bodies."""
    name, params = op.eqn.primitive.name, op.eqn.params
    details = (
        params.get("length"),
        params.get("reverse"),
        len(params.get("branches", ())),
        op.label,
    )
    steps = f" of {params['length']} steps" if name == "scan" else ""
    task = add_to_joint_task(
        builder, op, f"a {name}{steps}", op.mapped_outputs(on_part=False), details
    )
    if len(task.entries) == len(builder.batch.groups):
        bodies = _Bodies(task, builder.batch, open_program)
        task.apply = _compiled(task, {"scan": _scan, "cond": _cond, "while": _while}[name](bodies))
    return task.entries[-1].outputs


def _compiled(task: JointTask, apply: Apply) -> Apply:
    """Eager control flow is traced at every call, and would otherwise be compiled each time."""

    def apply_compiled(arrays: Arrays, run: RunProgram) -> Arrays:
        def flat(*xs: Array) -> list[Array]:
            results = apply(dict(zip(arrays, xs, strict=True)), run)
            return [results[value] for value in task.outputs]

        outputs = run_compiled(flat, list(arrays.values()), task.name)
        return dict(zip(task.outputs, outputs, strict=True))

    return apply_compiled


class _Bodies:
    """Opens the groups' bodies together, and relates their values to those outside."""

    def __init__(self, task: JointTask, batch: Batch, open_program: OpenProgram) -> None:
        self.task, self.batch, self._open_program = task, batch, open_program
        self.params = task.entries[0].op.eqn.params
        self._inner: dict[Hashable, Symbol] = {}
        self.passed: dict[Symbol, Symbol] = {}
        """From the body's constants to their values outside."""
        self.sliced: dict[Symbol, Symbol] = {}
        self.carried: dict[Symbol, tuple[Symbol, Symbol]] = {}
        """From the body's carries to their first and last values."""

    def argument(
        self, links: dict[Symbol, Any], key: Hashable, aval: Aval, like: Symbol, link: Any
    ) -> Symbol:
        """Return the body's input for `key`, and record in `links` what feeds it from outside.

        Groups that pass the same `key` get the same input, so shared values stay shared.
        """
        inner = self._inner.setdefault(
            (id(links), key), Symbol(aval, like.group if like.mapped else None, like.mapped)
        )
        if links.setdefault(inner, link) != link:
            raise UnlikeKindsError(f"a shared carry of {self.task.name} starts differently in each")
        return inner

    def constants(self, values: Sequence[Symbol]) -> list[Symbol]:
        return [self.argument(self.passed, v, v.aval, v, v) for v in values]

    def carries(self, firsts: Sequence[Symbol], lasts: Sequence[Symbol]) -> list[Symbol]:
        return [
            self.argument(self.carried, last, last.aval, last, (first, last))
            for first, last in zip(firsts, lasts, strict=True)
        ]

    def open(
        self, jaxpr_of: Callable[[Operation], Jaxpr], arguments: Sequence[Sequence[Symbol]]
    ) -> JointProgram:
        ops = [entry.op for entry in self.task.entries]
        program = self._open_program(self.batch, list(map(jaxpr_of, ops)), arguments, ops[0].label)
        self.task.programs.append(program)
        return program

    def sources(self, program: JointProgram) -> dict[Symbol, Symbol]:
        """From each output of the task to the output of the body that gives it."""
        outer = [value for entry in self.task.entries for value in entry.outputs]
        sources: dict[Symbol, Symbol] = {}
        for value, inner in zip(outer, program.outputs, strict=True):
            if sources.setdefault(value, inner) is not inner:
                raise UnlikeKindsError(f"a shared result of {self.task.name} differs between them")
        return sources

    def conform(self, x: Array, source: Symbol, target: Symbol) -> Array:
        """The array of `source`, with rows if `target` has them."""
        return as_rows(x, source, target.group) if target.group else x

    def first_carry(self, arrays: Arrays) -> list[Array]:
        return [self.conform(arrays[first], first, last) for first, last in self.carried.values()]

    def feed(self, arrays: Arrays, carry: Sequence[Array] = ()) -> Arrays:
        """Return the arrays for the body's constants and carries."""
        constants = {inner: arrays[outer] for inner, outer in self.passed.items()}
        return constants | dict(zip(self.carried, carry, strict=True))

    def read(
        self, results: Arrays, sources: dict[Symbol, Symbol], values: Sequence[Symbol]
    ) -> list[Array]:
        """Return the arrays for the task's outputs `values`, from the body's `results`."""
        return [self.conform(results[sources[value]], sources[value], value) for value in values]

    @property
    def last_values(self) -> list[Symbol]:
        return [last for _, last in self.carried.values()]


def _scan(bodies: _Bodies) -> Apply:
    def arguments(entry: GroupEntry) -> list[Symbol]:
        op, counts = entry.op, compat.scan_counts(entry.op.eqn)
        constants, firsts, xs = split_at(op.inputs, *counts)
        slices = zip(xs, op.eqn.params["jaxpr"].in_avals[sum(counts) :], strict=True)
        return [
            *bodies.constants(constants),
            *bodies.carries(firsts, entry.outputs[: len(firsts)]),
            *(bodies.argument(bodies.sliced, x, aval, x, x) for x, aval in slices),
        ]

    body = bodies.open(lambda op: op.eqn.params["jaxpr"], list(map(arguments, bodies.task.entries)))
    sources, lasts = bodies.sources(body), bodies.last_values
    stacked = [value for value in bodies.task.outputs if value not in lasts]

    def swap_rows_and_steps(x: Array, value: Symbol) -> Array:
        return jnp.swapaxes(x, 0, 1) if value.mapped else x

    def apply(arrays: Arrays, run: RunProgram) -> Arrays:
        def step(carry: list[Array], xs: list[Array]) -> tuple[list[Array], list[Array]]:
            results = run(
                body, bodies.feed(arrays, carry) | dict(zip(bodies.sliced, xs, strict=True))
            )
            return bodies.read(results, sources, lasts), bodies.read(results, sources, stacked)

        carry, ys = lax.scan(
            step,
            bodies.first_carry(arrays),
            [swap_rows_and_steps(arrays[value], value) for value in bodies.sliced.values()],
            **{key: bodies.params[key] for key in ("length", "reverse", "unroll")},
        )
        outputs = [*carry, *map(swap_rows_and_steps, ys, stacked)]
        return dict(zip([*lasts, *stacked], outputs, strict=True))

    return apply


def _cond(bodies: _Bodies) -> Apply:
    task = bodies.task
    index = _only_one([entry.op.inputs[0] for entry in task.entries], task)
    arguments = [bodies.constants(entry.op.inputs[1:]) for entry in task.entries]
    branches = [
        bodies.open(lambda op, i=i: op.eqn.params["branches"][i], arguments)  # type: ignore[misc]
        for i in range(len(bodies.params["branches"]))
    ]
    sources = {branch: bodies.sources(branch) for branch in branches}

    def apply(arrays: Arrays, run: RunProgram) -> Arrays:
        def take(branch: JointProgram) -> list[Array]:
            return bodies.read(run(branch, bodies.feed(arrays)), sources[branch], task.outputs)

        outputs = lax.switch(arrays[index], [functools.partial(take, b) for b in branches])
        return dict(zip(task.outputs, outputs, strict=True))

    return apply


def _while(bodies: _Bodies) -> Apply:
    test_arguments, body_arguments = [], []
    for op, outputs in bodies.task.entries:
        counts = op.eqn.params["cond_nconsts"], op.eqn.params["body_nconsts"]
        for_test, for_body, firsts = split_at(op.inputs, *counts)
        carries = bodies.carries(firsts, outputs)
        test_arguments.append([*bodies.constants(for_test), *carries])
        body_arguments.append([*bodies.constants(for_body), *carries])
    test = bodies.open(lambda op: op.eqn.params["cond_jaxpr"], test_arguments)
    body = bodies.open(lambda op: op.eqn.params["body_jaxpr"], body_arguments)
    predicate = _only_one(test.outputs, bodies.task)
    sources, lasts = bodies.sources(body), bodies.last_values

    def apply(arrays: Arrays, run: RunProgram) -> Arrays:
        outputs = lax.while_loop(
            lambda carry: run(test, bodies.feed(arrays, carry))[predicate],
            lambda carry: bodies.read(run(body, bodies.feed(arrays, carry)), sources, lasts),
            bodies.first_carry(arrays),
        )
        return dict(zip(lasts, outputs, strict=True))

    return apply


def _only_one(predicates: Sequence[Symbol], task: JointTask) -> Symbol:
    if len(set(predicates)) > 1:
        raise UnlikeKindsError(f"the predicate of {task.name} differs between them")
    return predicates[0]
