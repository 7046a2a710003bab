"""Every difference between the supported JAX versions."""

import inspect
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import mlir

# Two classes in JAX 0.10, one from 0.11. Drop the alias with 0.10.
Jaxpr = core.ClosedJaxpr

HIJAX = "call_hi_primitive"
"""How the names of JAX's high-level primitives begin. They hide the operations in them."""


# JAX does not export these classes, so they are known by their names, or by a part of them.
AXIS_EFFECT = "NamedAxisEffect"
DEBUG_EFFECT = "Debug"
_HIJAX_NAMES = {
    "RematTraced": "remat2",
    "CustomVJPTraced": "custom_vjp_call",
    "CustomJVPTraced": "custom_jvp_call",
}


def operation_name(eqn: core.JaxprEqn) -> str:
    """The primitive's name, the same with `jax_remat3` and its kin on or off."""
    return _HIJAX_NAMES.get(type(eqn.params.get("_prim")).__name__, eqn.primitive.name)


def parameters(eqn: core.JaxprEqn) -> dict[str, Any]:
    """The parameters of `eqn`, or of the high-level operation that it stands for.

    Such an operation holds its code as a jaxpr, or as the result of `jit(f).trace`.
    """
    if not eqn.primitive.name.startswith(HIJAX):
        return eqn.params
    params = eqn.params["_prim"].params
    return {k: p.jaxpr if isinstance(p, jax.stages.Traced) else p for k, p in params.items()}


def close(jaxpr: Any) -> Jaxpr:
    """A jaxpr in either form, as a closed one."""
    return jaxpr if hasattr(jaxpr, "consts") else Jaxpr(jaxpr, ())


def bare(jaxpr: Any) -> core.Jaxpr:
    """The variables and equations of a jaxpr in either form."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, core.Jaxpr | Jaxpr)


def holds_jaxprs(param: Any) -> bool:
    return any(map(is_jaxpr, param if isinstance(param, tuple) else (param,)))


_CALLEES = {
    "jit": "jaxpr",
    "composite": "jaxpr",
    "call": "call_jaxpr",
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "linear_call": "callee",
    "remat_opt": "fwd_jaxpr",
}


def callee_of(eqn: core.JaxprEqn) -> tuple[Any, list[bool]] | None:
    """If `eqn` computes no more than one jaxpr: that jaxpr, and which operands it takes."""
    name, params = eqn.primitive.name, eqn.params
    taken = [True] * len(eqn.invars)
    if name in _CALLEES:
        return params[_CALLEES[name]], taken
    if name == "custom_linear_solve":
        # The constants of matvec, vecmat, solve and transpose_solve come before the right side.
        lengths = enumerate(params["const_lengths"])
        constants = [part == 2 for part, length in lengths for _ in range(length)]
        return params["jaxprs"].solve, constants + taken[len(constants) :]
    if params.get("branches_platforms") == (("mosaic",), None):  # The first is for Pallas alone.
        return params["branches"][1], [False, *taken[1:]]
    return None


def operands_behind_barrier(checkpoint: core.JaxprEqn) -> list[bool]:
    """Which operands a `jax.checkpoint` hides from XLA, so that its recomputation stays."""
    flags, count = checkpoint.params["prevent_cse"], len(checkpoint.invars)
    flags = flags if isinstance(flags, tuple) else (flags,) * count
    return [checkpoint.params["differentiated"] and flag for flag in flags]


def uses_refs(effects: Any) -> bool:
    return any(hasattr(effect, "input") or "Mutable" in type(effect).__name__ for effect in effects)


def is_callback_wrapper(function: Callable[..., Any]) -> bool:
    """Whether this is what `jax.debug.callback` puts around the user's function."""
    return function.__name__ == "_flat_callback" and function.__module__.startswith("jax.")


def is_library_call(eqn: core.JaxprEqn) -> bool:
    """Whether `eqn` calls a function that is written in JAX itself."""
    callee = callee_of(eqn)
    filename = (callee and bare(callee[0]).debug_info.func_filename) or ""
    return pathlib.Path(jax.__file__).parent in pathlib.Path(filename).parents


def constants_as_inputs(jaxpr: core.Jaxpr) -> Jaxpr:
    """Close a freshly traced jaxpr. JAX 0.11 has moved the constants already."""
    if jaxpr.constvars:
        jaxpr = jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
    return close(jaxpr)


def with_equations(jaxpr: Any, eqns: Sequence[core.JaxprEqn], effects: Any) -> Any:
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
    """Lower `primitive` by tracing `implementation`."""
    options: dict[str, Any] = {"platform": platform}
    # From JAX 0.12, `jax_partitioning` asks each primitive for this rule.
    if "shard_map_collective_rule" in inspect.signature(mlir.register_lowering).parameters:
        options["shard_map_collective_rule"] = lambda *_, **__: None
    rule = mlir.lower_fun(implementation, multiple_results=primitive.multiple_results)
    mlir.register_lowering(primitive, rule, **options)
    # A primitive whose jaxpr holds hijax operations is expanded through this hook instead.
    primitive.to_lojax = implementation  # type: ignore[method-assign]
