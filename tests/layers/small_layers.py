"""Small layers for the core tests, and their counterparts in plain JAX."""

import jax
import jax.numpy as jnp
from jax import lax

import jaxcau


def jitted(function, *args):
    """`function(*args)` as one compiled program, which is quicker than many small ones."""
    return jax.jit(function)(*args)


def over_batch(layer, *args, in_axes=0, axis_name=None, **kwargs):
    """`(outputs, updated layer)` for a batch of `args`. The keywords are shared."""
    call = lambda *example: layer.call_and_update(*example, **kwargs)
    return jax.vmap(call, in_axes, (0, None), axis_name)(*args)


class Center(jaxcau.Layer):
    """`scale * (x - batch mean)`. Remembers the last mean."""

    scale: jax.Array
    mean: jax.Array = jaxcau.state(default=0.0)

    def _call_and_update(self, x):
        if not self.training:
            return self.scale * (x - self.mean), self
        mean = jaxcau.batch_mean(x)
        return self.scale * (x - mean), self.replace(mean=mean)


class BatchedCenter(jaxcau.Layer):
    """`Center` in training mode, written for the whole batch."""

    scale: jax.Array
    mean: jax.Array = jaxcau.state(default=0.0)

    def _call_and_update_batched(self, xs):
        mean = xs.mean(0)
        return self.scale * (xs - mean), self.replace(mean=mean)


def centered(xs, axis=0):
    return xs - xs.mean(axis, keepdims=True)


class Apply(jaxcau.Layer):
    """A layer whose hook is `function`."""

    function: object

    def _call_and_update(self, *args):
        return self.function(*args), self


class Noise(jaxcau.Layer):
    """Returns the key that its hook is given."""

    def _call_and_update(self, x, *, rng):
        return rng, self


# One computation, `(w, x) -> (y, state)` with vectors of two, in each way that it can be written.
# Only half the mean is taken off: a function that ignores a shift has trivial derivatives.


def _squash(h, mean, var):
    return (h - 0.5 * mean) * lax.rsqrt(var + 1)


def with_pmean(w, x):
    h = jnp.sin(w * x)
    mean = lax.pmean(h, "batch")
    return w * _squash(h, mean, lax.pmean((h - mean) ** 2, "batch")), lax.stop_gradient(mean)


def on_whole_batch(w, xs):
    hs = jnp.sin(w * xs)
    return w * _squash(hs, hs.mean(0), hs.var(0)), lax.stop_gradient(hs.mean(0))


class _Pooling(jaxcau.Layer):
    mean: jax.Array = jaxcau.state()

    def _call_and_update(self, h):
        mean, var = jaxcau.batch_moments(h)
        return _squash(h, mean, var), self.replace(mean=mean)


class _BatchedHook(jaxcau.Layer):
    mean: jax.Array = jaxcau.state()

    def _call_and_update_batched(self, hs):
        return _squash(hs, hs.mean(0), hs.var(0)), self.replace(mean=hs.mean(0))


class _WholeBatch(jaxcau.Layer):
    mean: jax.Array = jaxcau.state()

    def _call_and_update(self, h):
        squash = lambda hs: (_squash(hs, hs.mean(0), hs.var(0)), hs.mean(0))
        y, mean = jaxcau.whole_batch(squash, out_axes=(0, None))(h)
        return y, self.replace(mean=mean)


class _Network(jaxcau.Layer):
    w: jax.Array
    norm: jaxcau.Layer

    def _call_and_update(self, x):
        y, norm = self.norm.call_and_update(jnp.sin(self.w * x))
        return self.w * y, self.replace(norm=norm)


def _through(norm_class):
    def function(w, x):
        y, network = _Network(w, norm_class(jnp.zeros(2))).call_and_update(x)
        return y, network.norm.mean

    return function


WAYS = {
    "pooling": _through(_Pooling),
    "batched_hook": _through(_BatchedHook),
    "whole_batch": _through(_WholeBatch),
}
