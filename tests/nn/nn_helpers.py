"""What the tests of the ready layers share."""

import jax
import jax.numpy as jnp
import numpy as np
from helpers import normal

import jaxcau

# Drawing with the default generator takes far longer to compile.
KEY = jax.random.key(0, impl="rbg")


def build(cls, *args, **kwargs):
    """A layer with random parameters, so that a forgotten bias or scale shows. Compiles nothing.

    State and carries are zero.
    """
    shapes = jax.eval_shape(lambda: cls(*args, **kwargs))
    params, rest = jaxcau.split(jax.tree.map(lambda s: np.zeros(s.shape, s.dtype), shapes))
    leaves, structure = jax.tree.flatten(params)
    drawn = [
        (np.asarray(normal(100 + i, *x.shape)) / 2).astype(x.dtype) for i, x in enumerate(leaves)
    ]
    return jax.tree.map(jnp.asarray, jaxcau.merge(structure.unflatten(drawn), rest))


@jax.jit
def run_batch(layer, *args, **kwargs):
    """`(outputs, layer)` for a batch, with each argument mapped and the layer shared."""
    return jax.vmap(layer.call_and_update, out_axes=(0, None))(*args, **kwargs)


def run_on_devices(layer, *args, **kwargs):
    """As `run_batch`, with the batch split over the mesh axis "devices"."""
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "devices")
    split, whole = jax.P("devices"), jax.P()
    run = jax.shard_map(
        lambda layer, args, kwargs: run_batch(layer, *args, **kwargs),
        mesh=mesh,
        in_specs=(whole, split, split),
        out_specs=(split, whole),
    )
    return jax.jit(run)(layer, args, kwargs)


def with_gradients(function, *args):
    """The result, and the gradients of a number that depends on all of it."""

    def loss(*args):
        result = function(*args)
        return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(result)), result

    grads, result = jax.jit(jax.grad(loss, range(len(args)), has_aux=True))(*args)
    return result, grads


def padded(values, mask):
    """`values` with NaN where `mask`, which describes its leading axes, is false."""
    values = np.array(values)
    values[~np.asarray(mask)] = np.nan
    return values
