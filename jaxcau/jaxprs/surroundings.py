"""What a lowering rule can learn about the program around its equation.

JAX tells a rule nothing of donation, nor of shardings on a mesh with Auto axes. But it has already
marked the arguments of the module. A rule cannot see which of those its operands are, so they are
known by their shapes. A coincidence can cost memory or time, and never changes a result.
"""

import contextlib
import contextvars
import dataclasses
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
from jax.interpreters import mlir

Device: TypeAlias = Any
"""JAX does not give its devices a type."""

Shape = tuple[int, ...]
Spec = tuple[tuple[Any, ...], ...]
"""For each axis of an array, the mesh axes that it is spread over."""

_platforms = contextvars.ContextVar[tuple[str, ...]]("platforms", default=())


@dataclasses.dataclass(frozen=True)
class Surroundings:
    """By default nothing is known, and the program is taken to be for the default device."""

    platforms: tuple[str, ...] = ()
    """Such as `("cuda",)`. Under `jax.export` there may be several."""
    devices: tuple[Device, ...] = ()
    """Those that can be compiled for. They may be only described, and not present."""
    donated: frozenset[Shape] = frozenset()
    spread: frozenset[tuple[Shape, Spec]] = frozenset()
    """The arguments that lie on several devices."""

    @classmethod
    def of_rule(cls, context: mlir.LoweringRuleContext) -> "Surroundings":
        module = context.module_context
        platforms, client = tuple(context.platforms or module.platforms), module.backend
        arguments = list(_marked_arguments(module.symbol_table))
        donors = "tf.aliasing_output", "jax.buffer_donor"
        specs = ((shape, _spec_in(marks)) for shape, marks in arguments)
        return cls(
            platforms,
            tuple(client.devices()) if client and (_platform_of(client),) == platforms else (),
            frozenset(shape for shape, marks in arguments if any(x in marks for x in donors)),
            frozenset((shape, spec) for shape, spec in specs if any(spec)),
        )

    @classmethod
    def of_arguments(cls, arguments: Sequence[Any], device: Device = None) -> "Surroundings":
        """For a program with these arrays or shapes as its arguments. It runs where they lie."""
        arguments = [
            x
            for x in arguments
            if not isinstance(x, jax.core.Tracer) and getattr(x, "sharding", None)
        ]
        placed = (x.sharding for x in arguments if getattr(x, "committed", True))
        device = device or device_among(placed) or default_device()
        named = (x for x in arguments if isinstance(x.sharding, jax.NamedSharding))
        specs = ((x.shape, _spec_of(x)) for x in named)
        spread = frozenset((shape, spec) for shape, spec in specs if any(spec))
        return cls((_platform_of(device.client),), tuple(device.client.devices()), spread=spread)

    @property
    def can_run(self) -> bool:
        return not self.devices or is_present(nearest_of(self.devices))

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """A context in which `known_platform` and `is_for_a_cpu` tell of these."""
        token = _platforms.set(self.platforms)
        try:
            yield
        finally:
            _platforms.reset(token)


def nearest_of(devices: Iterable[Device]) -> Device:
    """The first of them that this process drives, or else the first."""
    return min(devices, key=lambda own: (own.process_index != own.client.process_index(), own.id))


def device_among(shardings: Iterable[Any]) -> Device | None:
    """One of the devices of the first sharding that names any."""
    for sharding in shardings:
        is_abstract = isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh)
        if isinstance(sharding, jax.sharding.Sharding) and not is_abstract:
            return nearest_of(sharding.device_set)
    return None


def default_device() -> Device:
    """Where JAX runs a program whose arguments may lie anywhere."""
    with contextlib.suppress(ValueError):  # Inside a trace JAX does not tell the mesh.
        if not (mesh := jax.sharding.get_mesh()).empty:
            return nearest_of(mesh.devices.flat)
    chosen = jax.config.values["jax_default_device"]
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


def is_present(device: Device) -> bool:
    """Whether this process can run something on it."""
    is_described = device.client.runtime_type.startswith("compile_only")
    return not is_described and device.process_index == device.client.process_index()


def known_platform() -> str | None:
    """The one platform that the code being traced is sure to run on, if there is one."""
    platforms = _platforms.get()
    return platforms[0] if len(platforms) == 1 else None


def is_for_a_cpu() -> bool:
    """It may be a guess, so use it only for speed and memory."""
    return (_platforms.get() or (jax.default_backend(),)) == ("cpu",)


def _platform_of(client: Any) -> str:
    if client.platform != "gpu":
        return client.platform
    return "rocm" if "rocm" in client.platform_version.lower() else "cuda"


def _marked_arguments(symbols: Any) -> Iterator[tuple[Shape, Any]]:
    if "main" in symbols and "arg_attrs" in (main := symbols["main"]).attributes:
        for type_, marks in zip(main.type.inputs, main.arg_attrs, strict=True):
            yield tuple(getattr(type_, "shape", ())), marks


def _spec_of(x: Any) -> Spec:
    entries = *x.sharding.spec, *[None] * (x.ndim - len(x.sharding.spec))
    return tuple(own if isinstance(own, tuple) else (own,) * (own is not None) for own in entries)


def _spec_in(marks: Any) -> Spec:
    """From a text such as `#sdy.sharding<@mesh, [{}, {"data", "model"}]>`."""
    found = (
        re.search(r"\[(\{.*?\})\]", str(marks["sdy.sharding"])) if "sdy.sharding" in marks else None
    )
    axes = re.findall(r"\{(.*?)\}", found[1]) if found else ()
    return tuple(tuple(re.findall(r'"(.*?)"', axis)) for axis in axes)
