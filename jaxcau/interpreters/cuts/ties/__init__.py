"""Keeps a function exact although some of its values are computed twice.

XLA may round two copies of a value differently. That is harmless, unless something that was
selected from one copy meets the other:

    m = v.max(0)       in one pass
    hits = v == m      in the next, from a second copy of `v`: perhaps no hit at all

In go a graph and its options. Out come the values to store, to correct, or to hand to the next
chunk. Read `finding` first, and then `protections`. `extremes` has the correction for a maximum,
and `seams` deals with copies in two chunks that overlap.
"""
