"""Running a function of one example on objects of several kinds, each kind with its own jaxpr.

    kind A:  h = f(a)  ─┐                     ┌─  y = h - mean
                        ├─  mean over both  ─┤
    kind B:  h = g(b)  ─┘                     └─  y = h - mean

`opening` turns the jaxprs into one `graph` in which the pooling points stand out. `stages` orders
it, and `runner` runs each kind's code between two pooling points under one vmap. Read them in that
order.
"""
