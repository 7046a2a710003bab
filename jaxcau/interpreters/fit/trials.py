"""Compiles a plan by itself, to ask XLA for its temporary bytes."""

import collections
import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxcau.jaxprs.compat import Jaxpr
from jaxcau.jaxprs.effects import axis_names
from jaxcau.jaxprs.shardings import Mesh, varying_axes
from jaxcau.jaxprs.surroundings import Spec, Surroundings, is_for_a_cpu, nearest_of
from jaxcau.jaxprs.tracing import Aval, all_equations, run

# Buffers are assigned before machine code is optimised, so measuring memory can skip that. Not so
# on a GPU, where the real program would inherit the kernels that a trial's autotuning has chosen.
_QUICK: dict[str, Any] = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
}

_LIBRARY_CALL = re.compile(r"calls=%?([\w.-]+).*__ynn_fusion")
_COMPUTATION = re.compile(r"^%?([\w.-]+) \(.*?\{\n(.*?)^\}", re.M | re.S)
_INSTRUCTION = re.compile(r"(%[\w.-]+) = [a-z]+(\d*)\w*\[([\d,]*)\]\S* ([\w-]+)\((.*?)\)")
_TAKE_NO_MEMORY = "parameter", "constant", "broadcast", "bitcast", "reshape"
_TOTALS = "reduce", "reduce-window", "dot", "convolution"
_MOST_HIDDEN_AT_ONCE = 2
# What is hidden is only bounded, and may not come at the peak. So it may exceed a limit this much.
_LEEWAY = 1.25

_WORKSPACE = re.compile(r's8\[(\d+)\]\S*\) custom-call\(.*custom_call_target="__cublas')


class Count(NamedTuple):
    """The temporary bytes of a compiled program."""

    by_xla: float
    hidden: float = 0
    """At most this much more is allocated out of XLA's sight."""
    workspace: float = 0
    """Of those, what cuBLAS asks for. No cut makes it smaller."""

    @property
    def binding(self) -> float:
        """What a limit must allow for."""
        return max(self.by_xla, (self.by_xla + self.hidden) / _LEEWAY)


def count_bytes(
    lowered: jax.stages.Lowered,
    will_run: bool = False,
    counted: Callable[[Any], int] = lambda analysis: analysis.temp_size_in_bytes,
) -> Count | None:
    """None if the compiler gives no count."""
    try:
        compiled = lowered.compile(_QUICK if is_for_a_cpu() and not will_run else None)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" in str(error):
            return Count(math.inf)
        raise
    analysis, text = compiled.memory_analysis(), compiled.as_text() or ""
    workspace = max(map(int, _WORKSPACE.findall(text)), default=0)
    return analysis and Count(counted(analysis), _hidden_bytes(text), workspace)


def _hidden_bytes(text: str) -> int:
    """A bound on what one library fusion of a compiled program allocates for itself.

    On a CPU, XLA hands groups of operations to a library. That goes through a chain of them in
    tiles, but holds what must wait for a total: the scores of an attention count as nothing.
    """
    names = set(_LIBRARY_CALL.findall(text))
    bodies = (body for name, body in _COMPUTATION.findall(text) if name in names) if names else ()
    return max((sum(sorted(_waiting(body))[-_MOST_HIDDEN_AT_ONCE:]) for body in bodies), default=0)


def _waiting(fusion: str) -> list[int]:
    """The bytes of each value in a fusion that meets a total of itself."""
    sizes: dict[str, int] = {}
    # For each value: those that it comes from element by element, and through a total.
    direct: dict[str, set[str]] = collections.defaultdict(set)
    summed: dict[str, set[str]] = collections.defaultdict(set)
    waiting: set[str] = set()
    for name, bits, shape, operation, text in _INSTRUCTION.findall(fusion):
        operands = re.findall(r"%[\w.-]+", text)
        near, far = (set[str]().union(*(own[x] for x in operands)) for own in (direct, summed))
        waiting |= near & far
        direct[name], summed[name] = (
            ({name}, near | far) if operation in _TOTALS else (near | {name}, far)
        )
        if operation not in _TAKE_NO_MEMORY:
            count = math.prod(map(int, filter(None, shape.split(","))))
            sizes[name] = count * int(bits or 8) // 8
    return [sizes.get(name, 0) for name in waiting]


@dataclasses.dataclass
class Trials:
    """Lowers the plans of one call for the devices that it will run on."""

    body: Jaxpr
    mesh: Mesh
    around: Surroundings
    donated: tuple[int, ...] = ()
    """The operands whose buffers the results take."""

    @functools.cached_property
    def obstacle(self) -> str | None:
        """Why no trial can be compiled, if none can. Another platform's count would say little."""
        if self.around.platforms and not self.around.devices:
            return f"no trial can be compiled here for {' and '.join(self.around.platforms)}"
        is_manual = varying_axes(self.body.in_avals) or jax.sharding.get_abstract_mesh().manual_axes
        if is_manual or axis_names(self.body):
            return "this function cannot be compiled by itself (as inside shard_map or pmap)"
        return None

    def lower(
        self, jaxpr: Jaxpr, constants: Sequence[Array], placements: Sequence[Spec | None]
    ) -> jax.stages.Lowered:
        """`jaxpr` takes the `constants`, and then the operands of the call."""
        function = jax.jit(lambda *xs: run(jaxpr, *constants, *xs), donate_argnums=self.donated)
        with self._on_its_platform():
            return function.lower(*map(self._placed, self.body.in_avals, placements))

    def _on_its_platform(self) -> contextlib.AbstractContextManager[Any]:
        """A context in which a trial is compiled for the call's devices, present or not."""
        if not self.around.devices or self.around.devices[0].client is jax.devices()[0].client:
            return contextlib.nullcontext()
        return jax.default_device(nearest_of(self.around.devices))

    def _placed(self, aval: Aval, placement: Spec | None) -> Aval | jax.ShapeDtypeStruct:
        """The type of an operand for a trial compilation, spread over the Auto axes of `mesh`."""
        if not isinstance(aval, jax.core.ShapedArray):
            return aval
        mesh, spec = aval.sharding.mesh, aval.sharding.spec
        if placement and any(placement) and not any(spec):
            mesh, spec = self.mesh, jax.P(*(names or None for names in placement))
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
        devices = self._named_devices or (self.around.devices or jax.devices())[: mesh.size]
        grid = np.reshape(devices, mesh.axis_sizes)
        return jax.sharding.Mesh(grid, mesh.axis_names, axis_types=mesh.axis_types)

    @functools.cached_property
    def _named_devices(self) -> list[Any]:
        """The devices that the function itself names, in a constraint or a `shard_map`."""
        params = [param for eqn in all_equations(self.body) for param in eqn.params.values()]
        meshes = (
            x.mesh if isinstance(x, jax.NamedSharding) else x for x in jax.tree.leaves(params)
        )
        named = [x for x in (self.mesh, *meshes) if isinstance(x, jax.sharding.Mesh)]
        return next((list(mesh.devices.flat) for mesh in named if not mesh.empty), [])
