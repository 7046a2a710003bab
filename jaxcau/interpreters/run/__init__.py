"""From a `Schedule` to arrays.

`chunk_work` is what one pass does to one chunk. `loops` puts that in a compiled loop, and `host`
in a Python loop over data that the device never holds whole. Start with `lowering`.
"""
