"""Equations from inside `auto_axes` or `explicit_axes`, whose mesh has other axis types.

JAX refuses to mix values of two such meshes in one operation. A loop over chunks would mix them,
since it moves totals and slices between equations. So these equations are bound again on the active
mesh, with replicated types. On a chunk, which lies on one device, that loses nothing.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.extend import core

from jaxcau.jaxprs import compat, known
from jaxcau.jaxprs.control_flow import BODIES, with_other_bodies
from jaxcau.jaxprs.lists import select, substitute
from jaxcau.jaxprs.tracing import source_of


def is_on_another_mesh(eqn: core.JaxprEqn) -> bool:
    active = jax.sharding.get_abstract_mesh()
    if active.empty:
        return False
    if known.name_of(eqn) == "reshard" and eqn.params["dst_sharding"].mesh.empty:
        return True  # The transpose of resharding what had no mesh. JAX cannot vmap it over one.
    with eqn.ctx.manager:
        mesh = jax.sharding.get_abstract_mesh()
    is_alike = (mesh.axis_names, mesh.manual_axes) == (active.axis_names, active.manual_axes)
    return is_alike and mesh.axis_types != active.axis_types


def bind_on_active_mesh(eqn: core.JaxprEqn, *operands: Array) -> list[Array]:
    replicated = jax.NamedSharding(jax.sharding.get_abstract_mesh(), jax.P())

    def replicate(x: Array) -> Array:
        sharding = jax.typeof(x).sharding
        is_so = sharding.mesh.empty or (sharding.mesh == replicated.mesh and not any(sharding.spec))
        return x if is_so else jax.reshard(x, replicated)

    name, xs = known.rule_name(eqn), list(map(replicate, operands))
    if name in ("reshard", "sharding_constraint"):
        return xs
    if name == "remat2":
        guarded = compat.operands_behind_barrier(eqn)
        behind = lax.optimization_barrier(select(xs, guarded))
        return _run(eqn.params["jaxpr"], substitute(xs, guarded, behind))
    if callee := compat.callee_of(eqn):
        return _run(callee[0], select(xs, callee[1]))
    params = {
        key: replicated if isinstance(value, jax.NamedSharding) else value
        for key, value in eqn.params.items()
    }
    with source_of(eqn):
        if name in BODIES:
            return with_other_bodies(eqn, lambda i, ys: _run(BODIES[name](params)[i], ys), xs)
        result = eqn.primitive.bind(*xs, **eqn.primitive.get_bind_params(params))
    return list(result) if eqn.primitive.multiple_results else [result]


def _run(jaxpr: compat.AnyJaxpr, arguments: Sequence[Array]) -> list[Array]:
    bare = compat.bare(jaxpr)
    inputs = [*getattr(jaxpr, "consts", ()), *arguments]
    values = dict(zip([*bare.constvars, *bare.invars], inputs, strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for eqn in bare.eqns:
        results = bind_on_active_mesh(eqn, *map(read, eqn.invars))
        values.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, bare.outvars))
