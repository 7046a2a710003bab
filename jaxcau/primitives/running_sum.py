"""`running_sum_p`: the sum of the examples up to this one.

    sums = running_sum_p.bind(x, axes=, reverse=, spans=)

is a cumulative sum over `axes`, the batch axes that it has met so far, in row-major order. Like
`pool_p`, it stays in the jaxpr after each, because another may follow. `spans` is as for `pool_p`.
"""

from jax.extend import core

from jaxcau.jaxprs.shardings import on_active_mesh

running_sum_p = core.Primitive("running_sum")
running_sum_p.def_abstract_eval(lambda x, **_: on_active_mesh(x))
