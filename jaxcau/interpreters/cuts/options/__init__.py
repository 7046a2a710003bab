"""Decides how each equation of a graph is cut.

In go a graph, and an axis of one of its arrays. Out comes, for each equation, the *option* that it
runs under: one of its ways, lined up with the rows. From axis 0 of `x`, in `tanh(x @ w).sum(0)`:

    dot_general   rows of x, all of w   ->  rows
    tanh          rows                  ->  rows
    reduce_sum    rows                  ->  a part of a sum

Read `propagation` first, which finds all the options that an axis gives. `choosing` picks one for
each equation. `demands` makes the exceptions: what runs whole after all, or under two options.
`overlaps` and `edges` serve equations that need neighbouring rows, and `spreading` a mesh.
"""
