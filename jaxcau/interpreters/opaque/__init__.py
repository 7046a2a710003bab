"""Code that has no rule for cutting it, but whose rows are known to be independent.

A jaxpr goes in, and comes out with such code wrapped in `rowwise_p`, which can run on any chunk.
For example, `chunked` must give a `pure_callback` whole arrays, since it might mix the rows. Under
`vmap_chunked` it was written for one example, so it can take a chunk at a time. As little as
possible is wrapped, because the other equations are cut exactly without that promise.

Read `marking` first, which serves `vmap_chunked`. `retracing` serves `apply_chunked`, and `trust`
decides for both which equations are opaque.
"""
