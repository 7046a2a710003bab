"""Shared state that a branch or an outer axis has mapped: the errors name the layer and a cure."""

import jax
import numpy as np
import pytest
from jax import lax

import jaxcau
from layers.small_layers import Center

XS = np.float32([1, 2, 6])


class Counter(jaxcau.Layer):
    calls: jax.Array = jaxcau.state(default=0)

    def _call_and_update(self, x):
        return x, self.replace(calls=self.calls + 1)


def count_if_large(counter, x):
    return lax.cond(x > 1, counter.update, lambda _: counter, x)


def test_in_a_hook():
    class Gate(jaxcau.Layer):
        counter: Counter

        def _call_and_update(self, x):
            return x, self.replace(counter=count_if_large(self.counter, x))

    with pytest.raises(ValueError, match=r"Gate.counter.calls went in shared.*update it outside"):
        jax.eval_shape(jax.vmap(Gate(Counter()).update, out_axes=None), XS)


def test_over_objects():
    branch = jaxcau.ObjectStack(*XS).vmap(lambda x: count_if_large(Counter(), x), out_axes=None)
    with pytest.raises(ValueError, match=r"result.calls.*state of Counter.*call it outside"):
        jax.eval_shape(branch)
    inner = jax.vmap(Center(1.0).update, out_axes=None)
    with pytest.raises(ValueError, match=r"result.mean.*state of Center.*axis_name=jaxcau.BATCH"):
        jax.eval_shape(jaxcau.ObjectStack(XS, XS + 1).vmap(inner, out_axes=None))
