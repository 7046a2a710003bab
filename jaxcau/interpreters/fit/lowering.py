"""What `chunked_p` computes: flatten its body, find a plan for it, and run the plan.

The three entry points are at the end: the lowering, the eager implementation, and the text for
`jaxcau.explain`. Each makes a `Call`, which does those steps.
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcau.interpreters.cuts.cutting import Cutter
from jaxcau.interpreters.cuts.options.propagation import named_seeds
from jaxcau.interpreters.cuts.options.spreading import Spread
from jaxcau.interpreters.fit import limit
from jaxcau.interpreters.fit.context import Context
from jaxcau.interpreters.fit.donation import replaced_operands
from jaxcau.interpreters.fit.fitting import Fitter
from jaxcau.interpreters.fit.reports import explaining, whole_arrays
from jaxcau.interpreters.fit.reports.refusing import NoPlanFitsError
from jaxcau.interpreters.fit.trials import Count, Trials, count_bytes
from jaxcau.interpreters.graph.flattening import flatten
from jaxcau.interpreters.plan import speed
from jaxcau.interpreters.plan.plans import Plan
from jaxcau.interpreters.run.convolutions import with_fast_convolutions
from jaxcau.interpreters.run.runner import run_plan
from jaxcau.jaxprs.caching import LruCache, tracing_context
from jaxcau.jaxprs.compat import Jaxpr
from jaxcau.jaxprs.lists import reject, select
from jaxcau.jaxprs.replaying import with_constants_hoisted
from jaxcau.jaxprs.settings import for_rewriting
from jaxcau.jaxprs.shardings import Mesh, as_type
from jaxcau.jaxprs.surroundings import Shape, Spec, Surroundings
from jaxcau.jaxprs.tracing import all_equations, pruned, run, trace
from jaxcau.jaxprs.transposing import transpose_body
from jaxcau.primitives.chunked import Chunking, RowAxes
from jaxcau.primitives.shards import Shards

# Beyond this, `explain` gives the bytes of the model, unless a limit has needed a trial anyway.
_MOST_STEPS_COMPILED_TO_EXPLAIN = 600

_ON_DONATION = (
    "The arguments are donated, so the results cannot lend their space to temporaries, such as the "
    "gradient. That still saves memory in all. To limit the total, use jaxcau.jit."
)

_UNKNOWN = Surroundings()

_choices: LruCache[tuple[limit.Choice, Count | None]] = LruCache(64)
"""The outcome of each search under a memory limit, and the compiler's count for it."""
_executables: LruCache[Callable[..., list[Array]]] = LruCache(128)


@dataclasses.dataclass
class Call:
    """The parameters of `chunked_p`, and what follows from them."""

    call_jaxpr: Jaxpr
    in_axes: RowAxes
    out_axes: RowAxes
    chunking: Chunking
    around: Surroundings = dataclasses.field(default_factory=Surroundings)

    def __post_init__(self) -> None:
        self.body, self.graph = self.call_jaxpr, flatten(self.call_jaxpr, is_final=True)
        self._traces: dict[Hashable, tuple[Jaxpr, list[Array]]] = {}
        self._counts: dict[Hashable, Count | None] = {}
        replaced = replaced_operands(self.graph, self.around.donated)
        self._trials = Trials(self.body, self._mesh, self.around, replaced)

    @functools.cached_property
    def _mesh(self) -> Mesh:
        arrays = (x.aval for x in self.graph.inputs if x.nbytes)
        meshes = self.chunking.shards.mesh, self.chunking.unseen_shards.mesh
        return next(
            (m for m in (*meshes, *(x.sharding.mesh for x in arrays)) if m and not m.empty), None
        )

    @functools.cached_property
    def _specs(self) -> dict[Shape, Spec]:
        """How the program's arguments are spread over the Auto axes of the mesh."""
        names = set(self._mesh.auto_axes) if self._mesh else set()
        return {
            shape: spec for shape, spec in sorted(self.around.spread) if names >= set().union(*spec)
        }

    @functools.cached_property
    def key(self) -> Hashable:
        """Equal for two calls that compute the same thing, even if they were traced apart."""
        options = dataclasses.replace(self.chunking, derivative=None)
        return tracing_context(), self.graph.fingerprint(), self.in_axes, self.out_axes, options

    @functools.cached_property
    def fitter(self) -> Fitter:
        chunking = self.chunking
        seeds = named_seeds(self.graph, self.in_axes, self.out_axes, chunking)
        by_shape = {
            shape: [Shards(names, self._mesh) if names else Shards() for names in spec]
            for shape, spec in self._specs.items()
        }
        is_open = not (seeds.named or chunking.is_total)
        spread = Spread(by_shape, chunking.shards if is_open else Shards())
        return Fitter(Cutter(self.graph, seeds, spread), Context(chunking, speed.machine()))

    def plan(self) -> Plan | None:
        """The plan for this call, or None if the body is to run without chunks."""
        chunking = self.chunking
        if has_symbolic_shapes(self.body):
            warnings.warn(
                f"{chunking.name} cannot plan for symbolic shapes, so it runs on the whole batch. "
                "Export with fixed shapes.",
                whole_arrays.WholeBatchWarning,
                stacklevel=2,
            )
            return None
        if chunking.memory_limit is None:
            return None if chunking.is_one_chunk else self.fitter.default()
        if self._trials.obstacle:
            warnings.warn(
                f"memory_limit is applied to an estimate, because {self._trials.obstacle}. Pass "
                "chunk_size to be sure.",
                stacklevel=2,
            )
        key = self.key, dataclasses.replace(self.around, donated=frozenset()), self._trials.donated
        if found := _choices.get(key):
            plan = limit.recall_plan(self.fitter, found[0])
            self._counts[plan and plan.key] = found[1]
            return plan
        try:
            choice, plan = limit.choose_plan(self.fitter, self.measure)
        except NoPlanFitsError as error:
            if self._trials.donated:
                error.add_note(_ON_DONATION)
            # Name a limit that is enough for the gradient too, so that the user raises it once.
            errors = [error, *self._errors_of_the_gradient()]
            raise max(errors, key=lambda each: each.needed or 0) from None
        _choices.put(key, (choice, self.measure(plan)))
        return plan

    def _errors_of_the_gradient(self) -> list[NoPlanFitsError]:
        """The error of this call's gradient, if it has one and no plan fits that either."""
        try:
            if self.chunking.derivative:
                self._gradient_call(*self.chunking.derivative).plan()
        except NoPlanFitsError as error:
            return [error]
        except (ValueError, TypeError, NotImplementedError):  # It has only a forward derivative.
            pass
        return []

    def _gradient_call(
        self,
        linear: Jaxpr,
        is_tangent: tuple[bool, ...],
        in_axes: Sequence[int | None],
        out_axes: Sequence[int | None],
    ) -> "Call":
        """What the transpose rule will bind."""
        avals = *reject(linear.in_avals, is_tangent), *linear.out_avals
        options, nonzero = (
            dataclasses.replace(self.chunking, derivative=None),
            (True,) * len(out_axes),
        )
        body, constants = transpose_body(
            linear, options.name, avals, is_tangent, nonzero, lambda own, xs: run(own, *xs)
        )
        axes = *[None] * len(constants), *reject(in_axes, is_tangent), *out_axes
        return Call(body, axes, tuple(select(in_axes, is_tangent)), options, self.around)

    def trace(self, plan: Plan | None) -> tuple[Jaxpr, list[Array]]:
        """The plan in plain JAX, and the constants that are its leading inputs."""

        def function(*operands: Array) -> list[Array]:
            if plan is None:  # Unlike the body, the graph keeps no derivative rule alive.
                return self.graph.run(*operands)
            outputs = run_plan(plan, operands, self.chunking.progress and self.around.can_run)
            if any(rows.together.names for own in plan.all_plans() for rows in own.sizes):
                outputs = list(map(self._like_its_weight, outputs))
            return list(map(as_type, outputs, self.body.out_avals))

        key = plan and plan.key
        if key not in self._traces:
            jaxpr, constants = trace(function, self.body.in_avals, self.chunking.name)
            if plan:
                jaxpr = with_fast_convolutions(pruned(jaxpr))
            self._traces[key] = jaxpr, constants
        return self._traces[key]

    def _like_its_weight(self, x: Array) -> Array:
        """Without this hint, XLA would add up all of a weight's gradient on every device."""
        if not (spec := self._specs.get(jnp.shape(x))):
            return x
        entries = (names or None for names in spec)
        return lax.with_sharding_constraint(x, jax.NamedSharding(self._mesh, jax.P(*entries)))

    def planned(self) -> Callable[..., list[Array]]:
        """The plan as a function of the operands. Warns of large arrays that stay whole."""
        whole_arrays.warn_of_unknown_parameters(self.chunking.name, self.graph)
        plan = self.plan()
        if plan and self.chunking.memory_limit is None:
            whole_arrays.warn_of_whole_arrays(self.chunking.name, plan, whole_arrays.in_plan(plan))
        jaxpr, constants = self.trace(plan)
        return functools.partial(run, jaxpr, *constants)

    def measure(self, plan: Plan | None) -> Count | None:
        """Compile `plan` by itself, and return XLA's count of its temporary bytes, or None."""
        key = plan and plan.key
        if key not in self._counts and not self._trials.obstacle:
            lowered = self._trials.lower(*self.trace(plan), self._placements(plan))
            self._counts[key] = count_bytes(lowered)
        return self._counts.get(key)

    def describe(self) -> str:
        plan, count = self.plan(), None
        passes = (
            [pass_ for own in plan.all_plans() for pass_ in own.schedule.passes] if plan else []
        )
        is_quick = sum(len(pass_.steps) for pass_ in passes) <= _MOST_STEPS_COMPILED_TO_EXPLAIN
        if plan and (is_quick or self.chunking.memory_limit):
            count = self.measure(plan)
        return explaining.describe(self.graph, plan, self.chunking, count)

    def _placements(self, plan: Plan | None) -> list[Spec | None]:
        """How each operand is spread in a trial.

        Where that cannot be seen, the worst is assumed: what is sliced must first be gathered.
        """
        shards, unseen = self.chunking.shards, self.chunking.unseen_shards
        placements = [self._specs.get(value.shape) for value in self.graph.inputs]

        def place(number: int, axis: int, own: Shards) -> None:
            if own.names and not own.are_explicit and not placements[number]:
                placements[number] = *[()] * axis, own.names

        passes, inputs = (plan.schedule.passes, plan.schedule.program.inputs) if plan else ([], [])
        cuts = dict(pair for pass_ in passes for pair in pass_.sliced)
        for number, axis in enumerate(self.in_axes):
            if axis is not None:
                place(number, axis, shards)
        for number, var in enumerate(inputs):
            if cut := cuts.get(var):
                place(number, cut.axis, cut.rows.together if cut.is_by_device else cut.rows.shards)
                if var.value.shape[cut.axis] % unseen.count == 0:
                    place(number, cut.axis, unseen)
        return placements


def has_symbolic_shapes(jaxpr: Jaxpr) -> bool:
    """Whether any array in `jaxpr` has a symbolic dimension, as under `jax.export`."""
    avals = [*jaxpr.in_avals, *(var.aval for eqn in all_equations(jaxpr) for var in eqn.outvars)]
    return any(jax.export.is_symbolic_dim(n) for aval in avals for n in getattr(aval, "shape", ()))


def lower_chunked(
    *operands: Array, around: Surroundings = _UNKNOWN, **params: Any
) -> Sequence[Array]:
    """The lowering of `chunked_p`, written as a JAX function."""
    with for_rewriting(params["call_jaxpr"]), around.entered():
        return Call(**params, around=around).planned()(*operands)


def run_chunked_eagerly(*operands: Array, **params: Any) -> Sequence[Array]:
    """The implementation of `chunked_p` outside `jit`.

    Each eager call comes with a new jaxpr, so executables are cached by what the jaxpr computes.
    """
    around = Surroundings.of_arguments(operands)
    with for_rewriting(params["call_jaxpr"]), around.entered():
        body, hoisted = with_constants_hoisted(params["call_jaxpr"])
        in_axes = (*[None] * len(hoisted), *params["in_axes"])
        call = Call(body, in_axes, params["out_axes"], params["chunking"], around)
        executable = _executables.get_or_make((call.key, around), lambda: jax.jit(call.planned()))
    with jax.debug_key_reuse(False):  # Each chunk draws its own numbers from the same key.
        return executable(*hoisted, *operands)


def describe_chunked(around: Surroundings, **params: Any) -> str:
    """The text that `jaxcau.explain` gives for an equation with these parameters."""
    with for_rewriting(params["call_jaxpr"]), around.entered():
        return Call(**params, around=around).describe()
