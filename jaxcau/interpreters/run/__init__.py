"""From a `Schedule` to arrays.

`chunk_work` is what one pass does to one chunk. `loops` puts that in a compiled loop, and `runner`
goes through the passes and the steps between them. Start with `lowering`.
"""
