"""Four host devices, and one small model beside its whole-batch twin."""

import math
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from helpers import normal
from jax.sharding import AxisType
from pooling_cases import KEY, example_keys, normalise

from jaxcau import nn

AXIS_TYPES = {"Auto": AxisType.Auto, "Explicit": AxisType.Explicit}
W, XS, MASKS = normal(0, 3, 4), normal(1, 20, 3), np.arange(20) % 7 > 2


def make_mesh(axis_type="Explicit", **sizes):
    sizes = sizes or {"data": 4}
    types = (AXIS_TYPES[axis_type],) * len(sizes)
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), types)


def place(mesh, tree, *spec):
    return jax.device_put(tree, jax.NamedSharding(mesh, jax.P(*spec)))


def example(w, x, mask, key=KEY, axis_name=None):
    """The output, and the new running statistics."""
    h = nn.Dropout(0.25)(x @ w, rng=key)
    y, norm = nn.BatchNorm(4, axis_name=axis_name).call_and_update(h, mask=mask)
    return jnp.tanh(y), (norm.mean, norm.var)


def on_one_device(w, xs, masks):
    keep = jax.vmap(lambda key: jax.random.bernoulli(key, 0.75, (4,)))(example_keys(KEY, len(xs)))
    hs, where = jnp.where(keep, xs @ w / 0.75, 0), masks[:, None]
    state = 0.1 * hs.mean(0, where=where), 0.9 + 0.1 * hs.var(0, where=where)
    return jnp.tanh(normalise(hs, where)), state


def training_step(batched):
    """`((gradients of w and xs), (outputs, state))`."""

    def loss(w, xs, masks):
        ys, state = batched(w, xs, masks)
        return jnp.sum(ys**3), (ys, state)

    return jax.grad(loss, (0, 1), has_aux=True)


def expected_step():
    return jax.jit(training_step(on_one_device))(W, XS, MASKS)


def is_sharded_like(x, mesh, *spec):
    return x.sharding.is_equivalent_to(jax.NamedSharding(mesh, jax.P(*spec)), x.ndim)


class Collective(NamedTuple):
    is_in_loop: bool
    name: str
    size: int


def collectives(compiled):
    is_entry, found = False, []
    for line in compiled.as_text().splitlines():
        is_entry = line.startswith("ENTRY") or (is_entry and line != "}")
        if match := re.search(r"= (.*) (all-[a-z-]+|collective-permute|reduce-scatter)\(", line):
            shapes = (re.findall(r"\d+", own) for own in re.findall(r"\[(.*?)\]", match[1]))
            size = max(math.prod(map(int, shape)) for shape in shapes)
            found.append(Collective(not is_entry, match[2], size))
    return found
