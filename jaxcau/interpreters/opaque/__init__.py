"""Code that has no rule for cutting it, but whose rows are known to be independent.

`chunked` runs a callback or a foreign primitive on whole arrays. `vmap_chunked` and `apply_chunked`
know more, and keep that in the jaxpr: they put such code in a `rowwise_p`. They do so for as little
as they can, since all else is exact without their word. Read `marking` first.
"""
