"""Equations from inside `auto_axes` or `explicit_axes`, whose mesh has other axis types.

JAX refuses to mix values of two such meshes in one operation. A loop over chunks would mix them,
since it moves totals and slices between equations. So these equations are bound again on the active
mesh, with replicated types. On a chunk, which lies on one device, that loses nothing.
"""

import jax
from jax import Array
from jax.extend import core

from jaxcau.jaxprs import known
from jaxcau.jaxprs.replaying import through_bodies
from jaxcau.jaxprs.tracing import source_of


def is_on_another_mesh(eqn: core.JaxprEqn) -> bool:
    active = jax.sharding.get_abstract_mesh()
    if active.empty:
        return False
    shardings = (value for value in eqn.params.values() if isinstance(value, jax.NamedSharding))
    if active.explicit_axes and any(sharding.mesh.empty for sharding in shardings):
        return True  # The transpose of casting what had no mesh. JAX cannot vmap it over one.
    with eqn.ctx.manager:
        mesh = jax.sharding.get_abstract_mesh()
    is_alike = (mesh.axis_names, mesh.manual_axes) == (active.axis_names, active.manual_axes)
    return is_alike and mesh.axis_types != active.axis_types


def bind_on_active_mesh(eqn: core.JaxprEqn, *operands: Array) -> list[Array]:
    active = jax.sharding.get_abstract_mesh()
    replicated = jax.NamedSharding(active, jax.P())

    def replicate(x: Array) -> Array:
        sharding = jax.typeof(x).sharding
        is_so = sharding.mesh.empty or (sharding.mesh == replicated.mesh and not any(sharding.spec))
        return x if is_so else jax.reshard(x, replicated)

    name, xs = known.rule_name(eqn), list(map(replicate, operands))
    if name in ("reshard", "sharding_constraint"):
        return xs
    params = {
        key: replicated if isinstance(value, jax.NamedSharding) else value
        for key, value in eqn.params.items()
    }
    with source_of(eqn), eqn.ctx.manager, jax.sharding.use_abstract_mesh(active):
        results = through_bodies(eqn, lambda inner, ys: bind_on_active_mesh(inner, *ys), xs)
        if results is not None:
            return results
        result = eqn.primitive.bind(*xs, **eqn.primitive.get_bind_params(params))
    return list(result) if eqn.primitive.multiple_results else [result]
