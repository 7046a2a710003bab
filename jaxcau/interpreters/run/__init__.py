"""From a `Plan` to arrays.

For `h - h.mean(0)` the schedule has two passes, so this makes two loops with a division between
them. The first carries the sum, and the second writes the rows of the result.

Start with `runner`, which goes through the passes and the steps between them. `chunk_work` is what
one pass does to one chunk, through `windowed` if rows need their neighbours, and `loops` puts that
in a compiled loop.
"""
