"""Tools for any jaxpr. They know nothing of layers or batches.

Python functions of flat arrays go in, and jaxprs come out, to be inspected, edited and run again:

    jaxpr, captured = tracing.trace(lambda x: [x * weights], [jax.typeof(x)], "scale")
    (y,) = tracing.run(jaxpr, *captured, x)

Read `tracing` first, and then `mapping`, which has the `vmap` that batching rules use. `rewriting`
edits equations, `replaying` evaluates them one at a time, and `fingerprint` compares two jaxprs.
`known` says which primitives the rules were written for, and `traits` what they are like.
`compat` holds what depends on JAX's version or on names that JAX does not export.
"""
