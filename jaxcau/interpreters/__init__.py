"""Running a function of one example on a batch that no single vmap holds.

`opening` turns the function's jaxpr into a `graph` in which the pooling points stand out. `stages`
orders it into passes, `planner` and `memory` choose what those store, and `runner` runs them:
with one vmap for each kind of object, or chunk by chunk through the `loop` primitive.
"""
