"""Turns a graph on whole arrays into a `Program` of steps on chunks.

In go a graph and the axes, if any, that the user has named. An axis that is cut is called *rows*.
Out comes a list of steps, each of which works either on one chunk of rows or on whole arrays:

    def f(x, w):                  h = x @ w       cut along its rows
        h = x @ w                 s = sum(h, 0)   each chunk gives a part; they add up to a total
        return h - h.mean(0)      m = s / N       whole, and small
                                  y = h - m       cut along its rows

Nothing is computed here. `plan` groups the steps into passes over the batch, and `run` runs them.

Four words recur. A *way* is an axis along which a primitive can be computed piece by piece. A *cut*
says where the rows lie in one array. An *option* is a way of one equation that lines up with the
rows. A *step* is an equation under the option that was chosen for it.

Read `cutting` first, which calls the others. In the order of the work:

    axes            finds the axes that the user has not named
    propagation     follows one axis, and finds the cuts and options that it gives
    control_flow    adds the options of `scan`, `while` and `cond`, with `bodies` and `fission`
    choosing        picks one option for each equation
    demands         makes the exceptions: what runs whole after all, or under two options
    edges           serves that with the few rows that a `roll` takes from the far end
    overlaps        decides which neighbouring rows a chunk computes, and which it reads back
    ties            finds what recomputation would break, such as `v == max(v)`
    protections     decides what to store or correct for those
    seams           finds the choices on which overlapping chunks must agree
    building        emits the steps of a `program.Program`, which `evaluating` can run
"""
