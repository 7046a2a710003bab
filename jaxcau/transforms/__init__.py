"""Other ways to batch: in chunks, in micro-batches, over merged axes and over unlike objects.

Each transformation takes a function and returns a function. It checks the arguments, traces the
function, and hands the jaxpr to a primitive or an interpreter. For example, `chunked(f,
chunk_size=2)(xs)` traces `f(xs)` and binds `chunked_p` with that jaxpr.

Read `chunked` first: `vmap_chunked`, `apply_chunked`, `streamed` and `jacobians` build on it.
`object_stack` builds on `kinds` and `over_kinds`. `autobatch` and `batch_apply` stand alone.
"""
