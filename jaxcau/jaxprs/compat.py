"""Everything that differs between the supported JAX versions, or that JAX does not export.

What JAX does not export is recognised by its name or by an attribute. If JAX renamed it, the match
would fail in silence, so `tests/jaxprs/test_jax_internals.py` checks these against real traces.
"""

import functools
import inspect
import pathlib
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
from jax import Array
from jax.extend import core
from jax.interpreters import mlir

from jaxcau.jaxprs import known
from jaxcau.jaxprs.surroundings import Surroundings

# Two classes in JAX 0.10, one from 0.11. Drop the alias with 0.10.
Jaxpr = core.ClosedJaxpr

AnyJaxpr: TypeAlias = Any
"""A `core.Jaxpr` or a `core.ClosedJaxpr`. `bare` and `close` convert it to one or the other."""

Effect: TypeAlias = Any
"""One of JAX's effects. The subclasses, whose attributes are read here, are not exported."""

Effects: TypeAlias = Any
"""The set of effects of a jaxpr or of an equation."""

# The names of primitives, as `operation_name` gives them.
JIT = "jit"
COND = "cond"
WHILE = "while"
SCAN = "scan"
SHARD_MAP = "shard_map"
CHECKPOINT = "remat2"
CUSTOM_JVP = "custom_jvp_call"
CUSTOM_VJP = "custom_vjp_call"
CUSTOM_DERIVATIVES = (CUSTOM_JVP, CUSTOM_VJP)
CALLBACKS = ("debug_print", "debug_callback", "io_callback")

CPU_LACKS_MIXED_PRODUCTS = jax.__version_info__ < (0, 11)
"""Whether XLA runs bfloat16 × bfloat16 -> float32 on a CPU for some shapes only."""

HIJAX = "call_hi_primitive"
"""The prefix of the names of JAX's high-level ("hijax") primitives.

Such a primitive holds a Python object, which JAX expands into ordinary operations before lowering.
"""


# JAX does not export these classes, so they are known by their names, or by a part of them.
AXIS_EFFECT = "NamedAxisEffect"
DEBUG_EFFECT = "Debug"
_HIJAX_NAMES = {
    "RematTraced": CHECKPOINT,
    "CustomVJPTraced": CUSTOM_VJP,
    "CustomJVPTraced": CUSTOM_JVP,
}


def is_hijax(eqn: core.JaxprEqn) -> bool:
    return known.name_of(eqn).startswith(HIJAX)


def expand_hijax(eqn: core.JaxprEqn, operands: Sequence[Array]) -> list[Array]:
    """Apply the ordinary operations that a high-level equation stands for."""
    with eqn.ctx.manager:
        return list(eqn.primitive.to_lojax(*operands, **eqn.params))


def primal_jaxpr(eqn: core.JaxprEqn) -> AnyJaxpr:
    """The function that a `custom_jvp` or `custom_vjp` equation calls, without its rules."""
    return eqn.params["_prim"].traced.jaxpr if is_hijax(eqn) else eqn.params["call_jaxpr"]


def operation_name(eqn: core.JaxprEqn) -> str:
    """The name of the equation's primitive, as `known.name_of` gives it.

    Flags such as `jax_remat3` turn checkpoints and custom derivatives into high-level primitives.
    Those get the name that they have with the flag off.
    """
    operation = type(eqn.params["_prim"]) if is_hijax(eqn) else None
    if operation and operation.__module__.startswith("jax."):
        return _HIJAX_NAMES.get(operation.__name__, known.name_of(eqn))
    return known.name_of(eqn)


def parameters(eqn: core.JaxprEqn) -> dict[str, Any]:
    """The parameters of `eqn`, or of the high-level operation that it stands for.

    Such an operation holds its code as a jaxpr, or as the result of `jit(f).trace`.
    """
    if not is_hijax(eqn):
        return eqn.params
    params = eqn.params["_prim"].params
    return {k: p.jaxpr if isinstance(p, jax.stages.Traced) else p for k, p in params.items()}


def close(jaxpr: AnyJaxpr) -> Jaxpr:
    """`jaxpr` as a closed jaxpr, whether it is open or closed already."""
    return jaxpr if hasattr(jaxpr, "consts") else Jaxpr(jaxpr, ())


def bare(jaxpr: AnyJaxpr) -> core.Jaxpr:
    """`jaxpr` as an open jaxpr: its variables and equations, without the values of constants."""
    return jaxpr.jaxpr if hasattr(jaxpr, "jaxpr") else jaxpr


def consts_of(jaxpr: AnyJaxpr) -> Sequence[Array]:
    """The values of the constants of a closed jaxpr. An open one has none."""
    return getattr(jaxpr, "consts", ())


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, core.Jaxpr | Jaxpr)


def holds_jaxprs(param: Any) -> bool:
    """Whether an equation's parameter is a jaxpr, or a tuple with a jaxpr in it."""
    return any(map(is_jaxpr, param if isinstance(param, tuple) else (param,)))


# The primitives that only call a jaxpr, each with the parameter that holds it.
_CALLEES = {
    "jit": "jaxpr",
    "composite": "call_jaxpr",
    "call": "call_jaxpr",
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "linear_call": "callee",
    "remat_opt": "fwd_jaxpr",
}


def callee_of(
    eqn: core.JaxprEqn, platform: str | None = None
) -> tuple[AnyJaxpr, list[bool]] | None:
    """If evaluating `eqn` amounts to calling one jaxpr, return it and which operands it takes.

    Give the `platform` if it is certain.
    """
    name, params = known.rule_name(eqn), eqn.params
    taken = [True] * len(eqn.invars)
    if name in _CALLEES:
        return params.get(_CALLEES[name]) or params["jaxpr"], taken  # As in JAX 0.10's composite.
    if name == "custom_linear_solve":
        # The constants of matvec, vecmat, solve and transpose_solve come before the right side.
        lengths = enumerate(params["const_lengths"])
        constants = [part == 2 for part, length in lengths for _ in range(length)]
        return params["jaxprs"].solve, constants + taken[len(constants) :]
    if name == COND and (platforms := params.get("branches_platforms")):
        is_for_pallas = platforms == (("mosaic",), None)
        for branch, names in zip(params["branches"], platforms, strict=True):
            if (platform or is_for_pallas) and (names is None or platform in names):
                return branch, [False, *taken[1:]]
    return None


def operands_behind_barrier(checkpoint: core.JaxprEqn) -> list[bool]:
    """Which operands a `jax.checkpoint` hides from XLA, so that its recomputation stays."""
    flags, count = checkpoint.params["prevent_cse"], len(checkpoint.invars)
    flags = flags if isinstance(flags, tuple) else (flags,) * count
    return [checkpoint.params["differentiated"] and flag for flag in flags]


def is_axis_effect(effect: Effect) -> bool:
    """Whether `effect` records a collective. If so, `effect.name` is the name of the axis."""
    return type(effect).__name__ == AXIS_EFFECT


def is_debug_effect(effect: Effect) -> bool:
    """Whether `effect` is that of `jax.debug.print` or `jax.debug.callback`."""
    return DEBUG_EFFECT in type(effect).__name__


def is_input_effect(effect: Effect) -> bool:
    """Whether `effect` is a read or a write of a `jax.Ref` that is an input of the jaxpr."""
    return hasattr(effect, "input")


def with_input_replaced(effect: Effect, replacements: dict[core.Var, Any]) -> Effect:
    """If `effect` is on an input, the same effect on its replacement. Otherwise `effect`."""
    return effect.replace(replacements[effect.input]) if is_input_effect(effect) else effect


def uses_refs(effects: Effects) -> bool:
    """Whether code with these effects is given a `jax.Ref`, or makes one."""
    return any(is_input_effect(effect) or "Mutable" in type(effect).__name__ for effect in effects)


def is_callback_wrapper(function: Callable[..., Any]) -> bool:
    """Whether this is what `jax.debug.callback` puts around the user's function."""
    return function.__name__ == "_flat_callback" and function.__module__.startswith("jax.")


def trace_of(value: Any) -> Any:
    """The trace that a tracer belongs to. None for anything else."""
    return value._trace if isinstance(value, jax.core.Tracer) else None


def is_library_call(eqn: core.JaxprEqn) -> bool:
    """Whether `eqn` calls a function that is written in JAX itself."""
    callee = callee_of(eqn)
    filename = (callee and bare(callee[0]).debug_info.func_filename) or ""
    return pathlib.Path(jax.__file__).parent in pathlib.Path(filename).parents


def constants_as_inputs(jaxpr: core.Jaxpr) -> Jaxpr:
    """Close a freshly traced jaxpr by making its constants its leading inputs.

    From JAX 0.11, tracing has done that already.
    """
    if jaxpr.constvars:
        jaxpr = jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
    return close(jaxpr)


def with_equations(jaxpr: AnyJaxpr, eqns: Sequence[core.JaxprEqn], effects: Effects) -> AnyJaxpr:
    """A copy of `jaxpr` with other equations, open or closed as `jaxpr` is."""
    copy = bare(jaxpr).replace(eqns=list(eqns), effects=effects)
    return copy if bare(jaxpr) is jaxpr else Jaxpr(copy, jaxpr.consts)


def scan_counts(eqn: core.JaxprEqn) -> tuple[int, int]:
    """The numbers of constants and of carries. Drop the first branch with JAX 0.10."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carry)


def dce_rule(rule: Callable[[list[bool], core.JaxprEqn], Any]) -> Callable[..., Any]:
    """Adapt a `(used_outputs, eqn)` rule. JAX 0.12 passes the live inputs between the two."""
    return lambda used_outputs, *rest: rule(used_outputs, rest[-1])


def register_lowering(
    primitive: core.Primitive, implementation: Callable[..., Any], platform: str | None = None
) -> None:
    """Lower `primitive` by tracing `implementation`.

    If it has a parameter named `around`, that gets the `Surroundings`.
    """
    looks_around = "around" in inspect.signature(implementation).parameters

    def rule(context: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
        function = implementation
        if looks_around:
            function = functools.partial(implementation, around=Surroundings.of_rule(context))
        return mlir.lower_fun(function, primitive.multiple_results)(context, *operands, **params)

    options: dict[str, Any] = {"platform": platform}
    # From JAX 0.12, `jax_partitioning` asks each primitive for this rule.
    if "shard_map_collective_rule" in inspect.signature(mlir.register_lowering).parameters:
        options["shard_map_collective_rule"] = lambda *_, **__: None
    mlir.register_lowering(primitive, rule, **options)
    # A primitive whose jaxpr holds hijax operations is expanded through this hook instead.
    primitive.to_lojax = implementation  # type: ignore[method-assign]
