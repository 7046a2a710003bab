"""Tools for any pytree. They know nothing of layers or batches.

JAX traces arrays, and everything else must be static. `statics` tells the two apart, and `skeleton`
separates them: `Skeleton.of({"w": array, "act": jnp.tanh})` gives `[array]` and the rest. Read
those two first. `structures` makes cache keys, and `axis_specs` reads `in_axes` and `out_axes`.
"""
