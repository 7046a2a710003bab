"""GRUCell and LSTMCell, with time inside or outside the batch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from helpers import assert_close, normal
from nn_helpers import KEY, build, padded, with_gradients

import jaxcau
from jaxcau import nn

pytestmark = pytest.mark.parametrize("cls", [nn.GRUCell, nn.LSTMCell])
XS = normal(0, 3, 5, 2)  # Examples, steps, features.


def started(cls):
    """A cell whose carries are not zero, so that their gradients mean something."""
    seeds = iter([1, 2])
    return jaxcau.map_carry(lambda c: normal(next(seeds), *c.shape), build(cls, 2, 4, key=KEY))


def flax_outputs(cell, xs):
    is_gru = isinstance(cell, nn.GRUCell)
    gates, params = "rzn" if is_gru else "ifgo", {}
    parts = (
        jnp.split(p, len(gates), -1) for p in (cell.input_weight, cell.hidden_weight, cell.bias)
    )
    for gate, from_input, from_hidden, bias in zip(gates, *parts, strict=True):
        params |= {f"i{gate}": {"kernel": from_input}, f"h{gate}": {"kernel": from_hidden}}
        params[f"i{gate}" if is_gru else f"h{gate}"]["bias"] = bias
    if is_gru:
        params["hn"]["bias"] = cell.hidden_bias
    module, carry = (
        (linen.GRUCell(4), cell.hidden) if is_gru else (linen.LSTMCell(4), (cell.cell, cell.hidden))
    )
    carry = jax.tree.map(lambda c: jnp.tile(c, (len(xs), 1)), carry)
    _, ys = jax.lax.scan(
        lambda c, x: module.apply({"params": params}, c, x), carry, xs.swapaxes(0, 1)
    )
    return ys.swapaxes(0, 1)


def unroll(cell, x, mask=None):
    step = lambda cell, inputs: cell.call_and_update(inputs[0], mask=inputs[1])[::-1]
    return jax.lax.scan(step, cell, (x, mask))[1]


def time_inside(cell, xs):
    return jax.vmap(unroll, (None, 0))(cell, xs)


def time_outside(cell, xs):
    axes, cell = jaxcau.axes(cell), jaxcau.map_carry(lambda c: jnp.tile(c, (len(xs), 1)), cell)
    step = jax.vmap(lambda cell, x: cell.call_and_update(x)[::-1], (axes, 0), (axes, 0))
    return jax.lax.scan(step, cell, xs.swapaxes(0, 1))[1].swapaxes(0, 1)


def test_values_and_gradients(cls):
    cell = started(cls)
    expected = with_gradients(flax_outputs, cell, XS)
    assert_close(with_gradients(time_inside, cell, XS), expected)
    assert_close(with_gradients(time_outside, cell, XS), expected)


def test_a_masked_step_is_skipped(cls):
    cell, mask = started(cls), np.array([1, 0, 0, 1, 1], bool)
    assert_close(
        with_gradients(lambda c, x: unroll(c, x, mask)[mask], cell, padded(XS[0], mask)),
        with_gradients(lambda c, x: flax_outputs(c, x[mask][None])[0], cell, XS[0]),
    )


def test_each_gate_starts_orthogonal(cls):
    cell = jax.jit(lambda: cls(2, 4, key=KEY, dtype=jnp.bfloat16))()
    assert {leaf.dtype for leaf in jax.tree.leaves(cell)} == {jnp.dtype(jnp.bfloat16)}
    for block in np.asarray(cell.hidden_weight, np.float32).reshape(4, -1, 4).swapaxes(0, 1):
        assert_close(block.T @ block, np.eye(4), atol=1e-2)
    assert jax.eval_shape(unroll, cell, XS[0]).dtype == jnp.bfloat16


def test_bad_input(cls):
    cell, x = started(cls), np.ones(2, np.float32)
    with pytest.raises(ValueError, match="Use scan over time and vmap over a batch"):
        cell.call(XS)
    with pytest.raises(ValueError, match=r"in_axes=jaxcau.axes\(layer\)"):
        jaxcau.map_carry(lambda _: np.zeros((3, 4)), cell).call(x)
    with pytest.raises(ValueError, match="one flag for the step"):
        cell.call(x, mask=np.ones(2, bool))
    with pytest.raises(ValueError, match="expects 2 features"):
        cell.call(x[:1])
