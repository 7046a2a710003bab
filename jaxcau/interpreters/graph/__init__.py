"""A jaxpr as a flat graph, and what it costs to run that whole.

In goes a jaxpr. Out comes a `Graph` in which every call is opened, so that `jit(sin)(x) + 1` is two
nodes, a `sin` and an `add`. Only control flow keeps graphs inside it.

Read `nodes` first, and then `flattening`. `costs` estimates the work of a node, and `memory` is the
model of temporary bytes that every plan is judged by. `slots` relates control flow to its bodies.
`writes` finds the updates that XLA must not fuse.
"""
