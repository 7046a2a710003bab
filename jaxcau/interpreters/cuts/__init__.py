"""Turns a graph on whole arrays into a `Program` of steps on chunks.

In go a graph and the axes, if any, that the user has named. An axis that is cut is called *rows*.
Out comes a list of steps, each of which works either on one chunk of rows or on whole arrays:

    def f(x, w):                  h = x @ w       cut along its rows
        h = x @ w                 s = sum(h, 0)   each chunk gives a part; they add up to a total
        return h - h.mean(0)      m = s / N       whole, and small
                                  y = h - m       cut along its rows

Nothing is computed here. `plan` groups the steps into passes over the rows, and `run` runs them.

Read `program` first, which is that list, and then `cutting`, which calls the others in this order:

    axes        finds the axes that the user has not named
    options/    follows an axis through the graph, and picks a way for each equation
    control/    does the same for `scan`, `while` and `cond`, whose ways depend on their bodies
    ties/       finds what computing a value twice would break, such as `v == max(v)`
    building    emits the steps, with `builder` and `sums`. `evaluating` runs them on one chunk.
"""
