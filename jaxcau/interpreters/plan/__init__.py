"""From a `Program` to a `Schedule`: the passes over the batch, and what each stores for later.

For `y = h - h.mean(0)` with `h = x @ w` there are two passes. The first adds up `h`. The second
needs `h` again, and either reads it back or computes it from `x`.

Read `stages` first, which finds the passes, and then `storage`, which makes that choice on the
smaller graph that `condensing` builds. `schedule` turns the choice into lists of steps, and
`planner` ties these together. Under a memory limit, `limit` searches for a plan and a chunk size
with the models in `memory` and `speed`. `handing_on` serves the JVP rule, and `report` writes the
text of `explain`, of warnings and of errors.
"""
