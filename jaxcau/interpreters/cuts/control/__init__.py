"""Cuts control flow, whose options depend on what its bodies do.

In go a `scan`, `while` or `cond`, and the cuts around and inside it. Out comes an option with which
each chunk runs the whole loop by itself, or a rewrite after which there may be one:

    scan(lambda h, w: tanh(h @ w))       an option: no row needs another
    scan(lambda h, w: h - h.mean(0))     none: each step waits for all the chunks

Read `through` first. `bodies` builds what one chunk runs of a body, and `fission` splits a loop.
"""
