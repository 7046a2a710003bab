"""Layers with one fault each, of the kinds that authors make."""

import jax
import jax.numpy as jnp
from jax import lax

import jaxcau


class Scaled(jaxcau.Layer):
    """`function(scale * x)`."""

    function: object
    scale: jax.Array

    def _call_and_update(self, x):
        return self.function(self.scale * x), self


@jax.custom_batching.custom_vmap
def center_by_rule(x):
    """Pools over whichever vmap comes first."""
    return x - x


center_by_rule.def_vmap(lambda size, mapped, xs: (xs - xs.mean(0), True))


@jax.custom_vjp
def pooled_by_rule(x):
    """Its rule is right only if the cotangent has already been summed over the batch."""
    return jaxcau.batch_sum(x)


pooled_by_rule.defvjp(lambda x: (jaxcau.batch_sum(x), None), lambda _, g: (g,))


@jax.custom_jvp
def sine_with_a_slip(x):
    return jnp.sin(x)


sine_with_a_slip.defjvp(lambda xs, ts: (jnp.sin(xs[0]), 1.05 * jnp.cos(xs[0]) * ts[0]))


class Unpooled(jaxcau.Layer):
    last: jax.Array = jaxcau.state()

    def _call_and_update(self, x):
        return x, self.replace(last=x)


class HooksDisagree(jaxcau.Layer):
    def _call_and_update(self, x):
        return x, self

    def _call_and_update_batched(self, xs):
        return xs.T, self


class Counter(jaxcau.Layer):
    calls: jax.Array = jaxcau.state(default=0)

    def _call_and_update(self, x):
        return x + self.calls, self.replace(calls=self.calls + 1)


class Total(jaxcau.Layer):
    total: jax.Array = jaxcau.carry()

    def _call_and_update(self, x):
        return self.total + x, self.replace(total=self.total + x)


class Parent(jaxcau.Layer):
    """`use(child, x)` returns the output and the child to keep."""

    use: object
    child: jaxcau.Layer

    def _call_and_update(self, x):
        y, child = self.use(self.child, x)
        return y, self.replace(child=child)


class ForgetsWhenBatched(Parent):
    def _call_and_update_batched(self, xs):
        return jax.vmap(self.child.call)(xs), self


def over_time(child, x):
    child, ys = lax.scan(lambda child, x: child.call_and_update(x)[::-1], child, jnp.stack([x, x]))
    return ys[-1], child
