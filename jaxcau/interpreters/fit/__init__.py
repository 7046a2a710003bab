"""Fits a function into a memory limit. Only this package calls all the others.

In go a graph and the room that it may take. Out comes a `Plan`, which may hold further plans. For
attention over a very long sequence:

    one pass along the queries, of which each chunk is still too large, and so is cut again:
        three passes along the keys: for the maximum, for the sum, and for the result

Read `fitting` and `one_cutting` first, which are that recursion, and trust the model of memory.
`context`, `comparing`, `sizing` and `variants` serve them. `limit` checks their proposals with the
compiler, through `trials` and `donation`, and then the `last_resorts`. `lowering` is where
`chunked_p` enters, `streaming` where `streamed` does, and `real_program` where `jit` does.
`handing_on` serves the JVP rule.
`reports` writes the text of `explain`, of the warnings, and of the error when nothing fits.
"""
