"""Keeping convolutions fast inside a loop on the CPU.

XLA's fast CPU kernels take one order of axes, NHWC by HWIO. It transposes other convolutions, such
as those of a gradient, into that order only outside loops. Inside, they run several times slower.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array, lax
from jax.extend import core

from jaxcau.jaxprs import compat
from jaxcau.jaxprs.compat import Jaxpr
from jaxcau.jaxprs.rewriting import rewrite
from jaxcau.jaxprs.shardings import spec_of
from jaxcau.jaxprs.tracing import equations_in
from jaxcau.primitives.convolution import conv_in_loop_p


def with_fast_convolutions(jaxpr: Jaxpr) -> Jaxpr:
    def mark(eqn: core.JaxprEqn) -> list[core.JaxprEqn]:
        return [eqn.replace(primitive=conv_in_loop_p) if _is_slow(eqn) else eqn]

    return rewrite(jaxpr, mark, concerns=lambda eqn: any(map(_is_slow, equations_in(eqn))))


def _fast_order(rank: int) -> lax.ConvDimensionNumbers:
    image = (0, rank - 1, *range(1, rank - 1))
    return lax.ConvDimensionNumbers(image, (rank - 1, rank - 2, *range(rank - 2)), image)


def _is_slow(eqn: core.JaxprEqn) -> bool:
    if eqn.primitive is not lax.conv_general_dilated_p:
        return False
    order = eqn.params["dimension_numbers"]
    is_sharded = any(any(spec_of(atom.aval)) for atom in (*eqn.invars, *eqn.outvars))
    return order != _fast_order(len(order.lhs_spec)) and not is_sharded


def _in_fast_order(lhs: Array, rhs: Array, **params: Any) -> Array:
    def move(x: Array, old: Sequence[int], new: Sequence[int]) -> Array:
        return lax.transpose(x, np.take(old, np.argsort(new)).tolist())

    given, fast = params["dimension_numbers"], _fast_order(lhs.ndim)
    lhs, rhs = move(lhs, given.lhs_spec, fast.lhs_spec), move(rhs, given.rhs_spec, fast.rhs_spec)
    out = lax.conv_general_dilated_p.bind(lhs, rhs, **params | {"dimension_numbers": fast})
    return move(out, fast.out_spec, given.out_spec)


conv_in_loop_p.def_impl(lax.conv_general_dilated_p.bind)
compat.register_lowering(conv_in_loop_p, lax.conv_general_dilated_p.bind)
compat.register_lowering(conv_in_loop_p, _in_fast_order, platform="cpu")
