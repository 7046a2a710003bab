"""From a `Program` to a `Schedule`: the passes over the rows, and what each stores for later.

For `y = h - h.mean(0)` with `h = x @ w` there are two passes. The first adds up `h`. The second
needs `h` again, and either reads it back or computes it from `x`.

Read `stages` first, which finds the passes, and then `storage`, which makes that choice on the
smaller graph that `condensing` builds. `narrow` makes it where there is no limit. `schedule` turns
the choice into lists of steps, and `planner` ties these together. `windows` finds the neighbouring
rows that each step must run on, and `preparing` the work on weights that each chunk repeats.
`footprint` and `speed` say what a schedule costs. With the sizes of its chunks, and the plans
inside it, it is a `Plan`: see `plans`.
"""
