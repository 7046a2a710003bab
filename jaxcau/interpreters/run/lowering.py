"""What `chunked_p` computes: flatten its body, cut it, plan it, and run the plan.

The three entry points are at the end: the lowering, the eager implementation, and the text for
`jaxcau.explain`. Each makes a `_Call`, which does those steps.
"""

import contextlib
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxcau.interpreters.cuts.cutting import CutFunction, cut
from jaxcau.interpreters.cuts.flattening import flatten
from jaxcau.interpreters.plan import limit, report
from jaxcau.interpreters.plan.planner import Plan, Planner
from jaxcau.interpreters.plan.schedule import Sizes
from jaxcau.interpreters.plan.storage import Storage
from jaxcau.interpreters.run.convolutions import with_fast_convolutions
from jaxcau.interpreters.run.runner import run_schedule
from jaxcau.jaxprs.caching import LruCache, tracing_context
from jaxcau.jaxprs.compat import Jaxpr
from jaxcau.jaxprs.effects import axis_names
from jaxcau.jaxprs.replaying import with_constants_hoisted
from jaxcau.jaxprs.settings import for_rewriting
from jaxcau.jaxprs.shardings import Mesh, as_type, varying_axes
from jaxcau.jaxprs.tracing import Aval, all_equations, pruned, run, trace
from jaxcau.primitives.chunked import Chunking, RowAxes

# Buffers are assigned before machine code is optimised, so measuring memory can skip that.
_QUICK: dict[str, Any] = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
}

# The outcome of each search under a memory limit: what to store and the chunk size, or () if the
# function fits without chunks.
_choices: LruCache[tuple[Storage, int] | tuple[()]] = LruCache(64)
_executables: LruCache[Callable[..., list[Array]]] = LruCache(128)


@dataclasses.dataclass
class _Call:
    """The parameters of `chunked_p`, and what follows from them."""

    call_jaxpr: Jaxpr
    in_axes: RowAxes
    out_axes: RowAxes
    chunking: Chunking
    platforms: tuple[str, ...] = ()
    """What the call is being lowered for, such as `("cuda",)`. Empty for the default device."""

    def __post_init__(self) -> None:
        self.body, self.graph = self.call_jaxpr, flatten(self.call_jaxpr, is_final=True)
        self._traces: dict[Hashable, tuple[Jaxpr, list[Array]]] = {}

    @functools.cached_property
    def key(self) -> Hashable:
        """Equal for two calls that compute the same thing, even if they were traced apart."""
        options = dataclasses.replace(self.chunking, gradient=None)
        return tracing_context(), self.graph.fingerprint(), self.in_axes, self.out_axes, options

    @functools.cached_property
    def function(self) -> CutFunction:
        return cut(self.graph, self.in_axes, self.out_axes, self.chunking)

    def plan(self) -> Plan | None:
        """The plan for this call, or None if the body is to run without chunks."""
        chunking = self.chunking
        if has_symbolic_shapes(self.body):
            warnings.warn(
                f"{chunking.name} cannot plan for symbolic shapes, so it runs on the whole batch. "
                "Export with fixed shapes.",
                report.WholeBatchWarning,
                stacklevel=2,
            )
            return None
        if chunking.memory_limit is None:
            if chunking.is_one_chunk:
                return None
            return self._plan(None, chunking.chunk_size or 1)
        if not self._can_compile_here:
            warnings.warn(
                "memory_limit is applied to an estimate, because no trial can be compiled here for "
                f"{' and '.join(self.platforms)}. Pass chunk_size to be sure.",
                stacklevel=2,
            )
        key = self.key, self.platforms
        if (choice := _choices.get(key)) is not None:
            return self._plan(*choice) if choice else None
        is_cpu = (self.platforms or (jax.default_backend(),)) == ("cpu",)
        try:
            plan = limit.fit(self.function, chunking, self._measure, is_cpu)
        except limit.NoPlanFitsError as error:
            # Name a limit that is enough for the gradient too, so that the user raises it once.
            errors = [error, *self._errors_of_the_gradient()]
            raise max(errors, key=lambda each: each.needed) from None
        _choices.put(key, (plan.storage, plan.sizes.chunk_size) if plan else ())
        return plan

    def _errors_of_the_gradient(self) -> list[limit.NoPlanFitsError]:
        """The error of this call's gradient, if it has one and no plan fits that either."""
        try:
            if self.chunking.gradient:
                _Call(**self.chunking.gradient(), platforms=self.platforms).plan()
        except limit.NoPlanFitsError as error:
            return [error]
        except (ValueError, TypeError, NotImplementedError):  # It has only a forward derivative.
            pass
        return []

    def _plan(self, storage: Storage | None, size: int) -> Plan:
        """The plan with this `storage`, or with the default one, in chunks of `size`."""
        shards = self.chunking.shards
        planner = Planner(self.function.program, self.chunking.recompute, shards.count)
        sizes = Sizes(size, self.function.scales, shards)
        return Plan(planner, storage or planner.default(), sizes)

    def trace(self, plan: Plan | None) -> tuple[Jaxpr, list[Array]]:
        """The plan in plain JAX, and the constants that are its leading inputs."""

        def run_plan(*operands: Array) -> list[Array]:
            if plan is None:  # Unlike the body, the graph keeps no derivative rule alive.
                return self.graph.run(*operands)
            outputs = run_schedule(plan.schedule, plan.sizes, self.chunking.progress, operands)
            return list(map(as_type, outputs, self.body.out_avals))

        key = plan and (plan.storage, plan.sizes.chunk_size)
        if key not in self._traces:
            jaxpr, constants = trace(run_plan, self.body.in_avals, self.chunking.name)
            if plan:
                jaxpr = with_fast_convolutions(pruned(jaxpr))
            self._traces[key] = jaxpr, constants
        return self._traces[key]

    def planned(self) -> Callable[..., list[Array]]:
        """The plan as a function of the operands. Warns of large arrays that stay whole."""
        report.warn_of_unknown_parameters(self.chunking.name, self.graph)
        plan = self.plan()
        if plan and self.chunking.memory_limit is None:
            report.warn_of_whole_arrays(
                self.chunking.name, plan.schedule, report.whole_arrays(plan.schedule)
            )
        jaxpr, constants = self.trace(plan)
        return functools.partial(run, jaxpr, *constants)

    @property
    def _can_compile_here(self) -> bool:
        """Whether this machine has the call's one platform. Another's count would say little."""
        if len(self.platforms) > 1:
            return False
        try:
            return all(jax.local_devices(backend=platform) for platform in self.platforms)
        except RuntimeError:
            return False

    def _on_its_platform(self) -> contextlib.AbstractContextManager[Any]:
        """A context in which a trial is compiled for the call's platform."""
        if self.platforms:
            device = jax.local_devices(backend=self.platforms[0])[0]
            if device.platform != jax.default_backend():
                return jax.default_device(device)
        return contextlib.nullcontext()

    def _measure(self, plan: Plan | None) -> float | None:
        """Compile `plan` by itself, and return XLA's count of its temporary bytes, or None."""
        if not self._can_compile_here:
            return None
        jaxpr, constants = self.trace(plan)
        avals = self.body.in_avals
        is_manual = varying_axes(avals) or jax.sharding.get_abstract_mesh().manual_axes
        if is_manual or axis_names(jaxpr):
            warnings.warn(
                "memory_limit is applied to an estimate, because this function cannot be compiled "
                "by itself (as inside shard_map or pmap). Pass chunk_size to be sure.",
                stacklevel=2,
            )
            return None
        function = jax.jit(lambda *operands: run(jaxpr, *constants, *operands))
        with self._on_its_platform():
            lowered = function.lower(*map(self._placed, avals, self.in_axes))
        try:
            analysis = lowered.compile(_QUICK).memory_analysis()
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" in str(error):
                return math.inf
            raise
        return analysis and analysis.temp_size_in_bytes

    def _placed(self, aval: Aval, axis: int | None) -> Aval | jax.ShapeDtypeStruct:
        """The type of an operand for a trial compilation, with its rows spread over the devices."""
        shards = self.chunking.shards
        if not isinstance(aval, jax.core.ShapedArray):
            return aval
        mesh, spec = aval.sharding.mesh, aval.sharding.spec
        if axis is not None and shards.names and not shards.are_explicit:
            mesh, spec = shards.mesh, jax.P(*[None] * axis, shards.names)
        elif mesh.empty or not jax.sharding.get_abstract_mesh().empty:
            return aval
        sharding = jax.NamedSharding(self._with_devices(mesh), spec)
        return jax.ShapeDtypeStruct(
            aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type
        )

    def _with_devices(self, mesh: Mesh) -> Mesh:
        """A type names a mesh but not its devices. Without `jax.set_mesh`, a trial needs some."""
        if isinstance(mesh, jax.sharding.Mesh) or not jax.sharding.get_abstract_mesh().empty:
            return mesh
        devices = self._named_devices or jax.devices(*self.platforms)[: mesh.size]
        grid = np.reshape(devices, mesh.axis_sizes)
        return jax.sharding.Mesh(grid, mesh.axis_names, axis_types=mesh.axis_types)

    @functools.cached_property
    def _named_devices(self) -> list[Any]:
        """The devices that the function itself names, in a constraint or a `shard_map`."""
        params = [param for eqn in all_equations(self.body) for param in eqn.params.values()]
        meshes = (
            x.mesh if isinstance(x, jax.NamedSharding) else x for x in jax.tree.leaves(params)
        )
        named = [
            x for x in (self.chunking.shards.mesh, *meshes) if isinstance(x, jax.sharding.Mesh)
        ]
        return next((list(mesh.devices.flat) for mesh in named if not mesh.empty), [])


def has_symbolic_shapes(jaxpr: Jaxpr) -> bool:
    """Whether any array in `jaxpr` has a symbolic dimension, as under `jax.export`."""
    avals = [*jaxpr.in_avals, *(var.aval for eqn in all_equations(jaxpr) for var in eqn.outvars)]
    return any(jax.export.is_symbolic_dim(n) for aval in avals for n in getattr(aval, "shape", ()))


def lower_chunked(
    *operands: Array, platforms: tuple[str, ...] = (), **params: Any
) -> Sequence[Array]:
    """The lowering of `chunked_p`, written as a JAX function."""
    with for_rewriting(params["call_jaxpr"]):
        return _Call(**params, platforms=platforms).planned()(*operands)


def run_chunked_eagerly(*operands: Array, **params: Any) -> Sequence[Array]:
    """The implementation of `chunked_p` outside `jit`.

    Each eager call comes with a new jaxpr, so executables are cached by what the jaxpr computes.
    """
    with for_rewriting(params["call_jaxpr"]):
        body, hoisted = with_constants_hoisted(params["call_jaxpr"])
        in_axes = (*[None] * len(hoisted), *params["in_axes"])
        call = _Call(body, in_axes, params["out_axes"], params["chunking"])
        executable = _executables.get_or_make(call.key, lambda: jax.jit(call.planned()))
    with jax.debug_key_reuse(False):  # Each chunk draws its own numbers from the same key.
        return executable(*hoisted, *operands)


def describe_chunked(**params: Any) -> str:
    """The text that `jaxcau.explain` gives for an equation with these parameters."""
    with for_rewriting(params["call_jaxpr"]):
        call = _Call(**params)
        return report.describe(call.graph, call.plan(), call.chunking)
