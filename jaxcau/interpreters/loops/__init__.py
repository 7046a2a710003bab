"""Rewrites of a graph that undo what a loop fixes, so that more of it can be cut.

Differentiation decides what a `scan` stacks before jaxcau sees it, and moves what does not change
out of the loop. In goes a graph, and the size above which a value is a burden. Out comes a graph
that computes the same, with a line for `explain`, or None if there is nothing to do:

    lookups     `table[t]`, where `t` counts the steps, becomes a scan over `table`
    rerunning   a scan that reads what another has stacked computes it again from the carries
    sinking     a large value that a loop only reads is computed inside it
    chains      an unrolled chain keeps a few of its values, and computes the others again

All but the first add work, so `fit` chooses among them by cost. Read `copying` first, which says
what may be computed twice. Checkpoints along the steps need no rewrite: they are the states that
the way of a `scan` leaves for each chunk, when it is cut along its steps.
"""
