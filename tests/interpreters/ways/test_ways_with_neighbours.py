"""A way that needs neighbouring rows equals the primitive, for any geometry and any chunk size."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_equal
from jax import lax
from test_every_way_equals_the_primitive import cut_one_node

from jaxcau.interpreters.cuts.options.propagation import length_of
from jaxcau.interpreters.graph.flattening import flatten
from jaxcau.interpreters.ways.families import ways_of
from jaxcau.primitives.shards import Shards


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.length = self(24, 50)

    def __call__(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def array(self, *shape, edges=np.nan):
        """Small integers, so that sums are exact and maxima tie. An end row may hold NaN."""
        x = self.rng.integers(-3, 4, shape).astype(np.float32)
        if edges and self(0, 2):
            x[-self(0, 1), 0] = edges
        return x


def slices(draw):
    bounds = draw(1, 9), draw.length - draw(0, 9), draw(1, 3)
    return "slice", lambda x: lax.slice_in_dim(x, *bounds), [draw.array(draw.length, 2)]


def pads(draw):
    config = [(draw(-4, 9), draw(1, 9), draw(0, 2)), (0, 0, 0)]
    return "pad", lambda x: lax.pad(x, 7.0, config), [draw.array(draw.length, 2)]


def reversals(draw):
    return "rev", jnp.flip, [draw.array(draw.length, 2)]


def joins(draw):
    arrays = [draw.array(draw(1, 30), 2) for _ in range(draw(2, 4))]
    return "concatenate", lambda *xs: jnp.concatenate(xs), [*arrays, draw.array(9, 2)]


def updates(draw):
    start, size, kind = draw(0, 4), draw.length - 5, draw(0, 3)
    name, function = [
        ("scatter", lambda x, y: x.at[start : start + size].set(y)),
        ("scatter-add", lambda x, y: x.at[start : start + size].add(y)),
        ("dynamic_update_slice", lambda x, y: lax.dynamic_update_slice(x, y, (start, 0))),
        ("dynamic_slice", lambda x, y: lax.dynamic_slice(x, (start, 0), y.shape)),
    ][kind]
    return name, function, [draw.array(draw.length, 2), draw.array(size, 2)]


def resizings(draw):
    old, new = (12 * n for n in draw.rng.choice([1, 2, 3, 4], 2, replace=False).tolist())
    resize = lambda x: jax.image.resize(x, (new, 2), "nearest")
    if draw(0, 1):
        return "gather", resize, [draw.array(old, 2)]
    pull_back = lambda g: jax.vjp(resize, jnp.ones((old, 2)))[1](g)[0]
    return "scatter-add", pull_back, [draw.array(new, 2)]


def convolutions(draw, part=None):
    options = {
        "window_strides": (draw(1, 3),),
        "padding": [(draw(-1, 4), draw(-1, 4))],
        "lhs_dilation": (draw(1, 3),),
        "rhs_dilation": (draw(1, 2),),
        "feature_group_count": draw(1, 2),
        "dimension_numbers": lax.ConvDimensionNumbers((1, 2, 0), (2, 1, 0), (1, 2, 0)),
    }
    convolve = functools.partial(lax.conv_general_dilated, **options)
    x = draw.array(draw.length, 2, 2 * options["feature_group_count"])
    w = draw.array(draw(2, 4), 2, 2, edges=None)
    if part is None:
        return "conv_general_dilated", convolve, [x, w]
    # XLA itself leaves open whether a NaN times the padding counts.
    g = draw.array(*jax.eval_shape(convolve, x, w).shape, edges=None if part else np.nan)
    return "conv_general_dilated", lambda x, w, g: jax.vjp(convolve, x, w)[1](g)[part], [x, w, g]


def poolings(draw):
    name, first, combine = [
        ("reduce_window_max", -np.inf, lax.max),
        ("reduce_window_min", np.inf, lax.min),
        ("reduce_window_sum", 0.0, lax.add),
        ("reduce_window", 1.0, lax.mul),
    ][draw(0, 3)]
    geometry = (draw(2, 4), 1), (draw(1, 3), 1), [(draw(1, 3), draw(0, 3)), (0, 0)]
    geometry += (draw(1, 2), 1), (draw(1, 2), 1)
    return (
        name,
        lambda x: lax.reduce_window(x, first, combine, *geometry),
        [draw.array(draw.length, 2)],
    )


def derivatives_of_maxima(draw):
    width = draw(2, 4)
    geometry = (width, 1), (draw(1, 5), 1), [(draw(1, width - 1), draw(0, width - 1)), (0, 0)]
    first, combine = [(-np.inf, lax.max), (np.inf, lax.min)][draw(0, 1)]
    pool = lambda x: lax.reduce_window(x, first, combine, *geometry)
    x = draw.array(draw.length, 2, edges=first)
    if draw(0, 2):
        g = draw.array(*jax.eval_shape(pool, x).shape)
        return "select_and_scatter_add", lambda x, g: jax.vjp(pool, x)[1](g)[0], [x, g]
    x = draw.rng.permutation(x.size).reshape(x.shape).astype(np.float32)
    return (
        "select_and_gather_add",
        lambda x, t: jax.jvp(pool, (x,), (t,))[1],
        [x, draw.array(*x.shape)],
    )


FAMILIES = {
    "slice": slices,
    "pad": pads,
    "reverse": reversals,
    "join": joins,
    "update": updates,
    "resize": resizings,
    "convolution": convolutions,
    "its input's gradient": functools.partial(convolutions, part=0),
    "its kernel's gradient": functools.partial(convolutions, part=1),
    "pooling": poolings,
    "its derivative": derivatives_of_maxima,
}


@pytest.mark.parametrize("family", FAMILIES)
def test_random_geometries(family, seeds=range(6)):
    for seed in seeds:
        draw = Draw(seed)
        name, function, args = FAMILIES[family](draw)
        graph = flatten(jax.make_jaxpr(function)(*args))
        node = next(node for node in reversed(graph.nodes) if node.name == name)
        way = next(way for way in ways_of(node) if way.nears)
        inner = math.lcm(*(near.stride.denominator for near in way.nears if near))
        length = length_of(node, way)
        # The axis may end before or after the rows do.
        rows = length // inner + (draw(-1, 1) if length >= 12 * inner else 0)
        run = cut_one_node(graph, node, way, (1, rows, inner, draw(1, 5)), Shards())
        actual, expected = jax.jit(lambda *xs, run=run, f=function: (run(xs)[0], f(*xs)))(*args)
        assert_equal(actual, expected)
