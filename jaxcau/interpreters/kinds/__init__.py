"""Running a function of one example on objects of several kinds, each kind with its own jaxpr.

    kind A:  h = f(a)  ─┐                     ┌─  y = h - mean
                        ├─  mean over both  ─┤
    kind B:  h = g(b)  ─┘                     └─  y = h - mean

In go one jaxpr for each kind, traced for one example, and the stacked arrays of each kind. Out come
the results that one vmap over all the objects would give. The examples of one kind are a *group*.
A *pooling point* is an operation that reads other examples, like the mean above.

Read `graph` first: it defines the program. `opening` builds one from the jaxprs, `stages` orders
it, and `runner` runs each group's code between two pooling points under one vmap.
"""
