"""What a `Layer` is, and how its hook runs.

In goes a class with fields and a hook for one example. Out comes a pytree, each call of which is
one equation of `layer_cau_p`:

    layer.call_and_update(x)  ->  hooks runs the hook  ->  updates finds the leaves that it changed

Read `layer` first, then `hooks`. `pytree` decides which parts of a field are leaves.
"""
