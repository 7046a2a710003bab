"""What a `Layer` is, and how its hook runs.

In goes a class with fields and a hook for one example. Out comes a pytree, each call of which is
one equation of `layer_cau_p`:

    y, layer = layer.call_and_update(x)

The hook is the method `_call_and_update`, which a subclass writes. `hooks` traces it as the body of
the equation, and `updates` finds the leaves that it changed.

Read `layer` first, then `hooks`. `pytree` decides which parts of a field are leaves.
"""
