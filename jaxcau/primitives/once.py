"""`once_p`: the identity, after which every reader sees the same bits.

    x = once_p.bind(x)

XLA may copy the operations that make a value into each loop that reads it, and round each copy in
its own way. The derivative of a maximum looks for `x == best`, and would then find nothing.

With one reader, XLA may still fuse the value into it. `is_stored=True` forbids that too.
"""

from jax.extend import core

once_p = core.Primitive("once")
once_p.def_abstract_eval(lambda aval, **_: aval)
