"""An identity that rounds in another way in each loop that computes it, as XLA may."""

import itertools

import jax
from jax.interpreters import batching

from jaxcau import extend


@jax.custom_jvp
def drifting(x):
    return drifting_p.bind(x)


drifting.defjvp(lambda xs, dxs: (drifting(*xs), dxs[0]))
drifting_p, traces = jax.extend.core.Primitive("drifting"), itertools.count()
drifting_p.def_abstract_eval(lambda x: x)
batching.defvectorized(drifting_p)
extend.implement(drifting_p, lambda x: x)
extend.register_cuts(
    drifting_p,
    lambda x: [
        extend.Way([axis], [axis], lambda _, x: [x * (1 + (next(traces) * 3 % 7 - 3) * 3e-7)])
        for axis in range(x.ndim)
    ],
)
