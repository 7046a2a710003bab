"""The ways that the docstrings of `Way`, `Along`, `Carry` and `Piece` give as examples."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive

import jaxcau
from jaxcau import extend
from jaxcau.extend import Along, Carry, Way


def running(piece, state, x):
    sums = state[0] + jnp.cumsum(x)
    return [sums[-1]], [sums]


CASES = {
    "neighbours": (lambda x: x[::2] + x[1::2], Way([Along(0, inner=2)], [0])),
    "tile": (lambda x: jnp.tile(x, 3), Way([0], [Along(0, outer=3)])),
    "carry": (jnp.cumsum, Way([0], [0], running, carry=Carry(lambda x: [jnp.zeros(())]))),
    "positions": (
        lambda x: x + jnp.arange(len(x)),
        Way([0], [0], lambda piece, x: [x + piece.positions]),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_way_is_used_and_equals_the_function(name):
    function, way = CASES[name]
    lengths = []

    def implementation(x):
        lengths.append(len(x))
        return function(x)

    primitive = Primitive(name + "_example")
    primitive.def_abstract_eval(lambda x: x.update(shape=jax.eval_shape(function, x).shape))
    extend.implement(primitive, implementation)
    extend.register_cuts(primitive, lambda x: [way])

    x = jnp.arange(22.0)
    result = jaxcau.chunked(lambda x: primitive.bind(x * 2), chunk_size=4)(x)
    np.testing.assert_array_equal(result, function(x * 2))
    assert len(x) not in lengths
