"""Functions of rows that need their neighbours, and random chains of them."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

KEY = jax.random.key(1)


def conv(h, taps=3, stride=1, padding="SAME", dilation=1, spread=1, groups=1):
    """Along the rows of `h`. The kernel depends on `h`'s width alone, and on a weight outside."""
    width = h.shape[1]
    kernel = (
        jnp.cos(jnp.arange(taps * width * width // groups, dtype=h.dtype)) / (taps * width) ** 0.5
    )
    kernel = conv.scale * kernel.reshape(taps, width // groups, width)
    numbers = "NWC", "WIO", "NWC"
    return lax.conv_general_dilated(
        h[None], kernel, (stride,), padding, (spread,), (dilation,), numbers, groups
    )[0]


def max_pool(h, width=3, stride=2, padding="SAME"):
    return lax.reduce_window(h, -np.inf, lax.max, (width, 1), (stride, 1), padding)


def padded(mode):
    return lambda h: jnp.pad(h, [(3, 2), (0, 0)], mode)


def normalised(h):
    return (h - h.mean(0)) * lax.rsqrt(h.var(0) + 0.1)


def in_groups(h):
    groups = h.reshape(len(h), 2, -1)
    groups = groups - groups.mean((0, 2), keepdims=True)
    return (groups * lax.rsqrt(groups.var((0, 2), keepdims=True) + 0.1)).reshape(h.shape)


def uneven_split(h):
    first, second = jnp.split(h, [len(h) // 3])
    return jnp.concatenate([jnp.sin(second), first**2])


def interleaved(h):
    return lax.associative_scan(lambda a, b: (a[0] * b[0], b[0] * a[1] + b[1]), (h / 2, h))[1]


MOVES = {
    "diff": lambda h: jnp.diff(h, axis=0),
    "gradient": lambda h: jnp.gradient(h, axis=0),
    "product of neighbours": lambda h: h[1:] * h[:-1],
    "roll": lambda h: jnp.roll(h, 1, 0) * jnp.roll(h, -2, 0),
    "far roll": lambda h: jnp.roll(h, len(h) // 3, 0) * h,
    "stride": lambda h: h[::2],
    "mirror": lambda h: h[::-1] * h,
    "zero pad": padded("constant"),
    "edge pad": padded("edge"),
    "reflect pad": padded("reflect"),
    "wrap pad": padded("wrap"),
    "append": lambda h: jnp.append(h, h[:2] * 2, 0),
    "uneven split": uneven_split,
    "interior update": lambda h: h.at[1:-1].set(h[2:] - h[:-2]),
    "same": conv,
    "valid": lambda h: conv(h, 4, padding="VALID"),
    "causal": lambda h: conv(h, padding=[(4, 0)], dilation=2),
    "strided": lambda h: conv(h, 5, stride=2),
    "grouped": lambda h: conv(h, groups=2),
    "transposed": lambda h: conv(h, 4, padding=[(2, 2)], spread=2),
    "overlapping pooling": max_pool,
    "average pooling": lambda h: lax.reduce_window(h, 0.0, lax.add, (4, 1), (1, 1), "VALID") / 4,
    "nearest": lambda h: jax.image.resize(h, (2 * len(h), h.shape[1]), "nearest"),
    "repeat": lambda h: h.repeat(3, 0),
}
BETWEEN = {
    "batch norm": normalised,
    "group norm": in_groups,
    "dropout": lambda h: h * jax.random.bernoulli(KEY, 0.8, h.shape),
    "cumsum": lambda h: jnp.cumsum(h, 0) / len(h),
    "positions": lambda h: h + jnp.sin(jnp.arange(len(h)))[:, None],
    "largest": lambda h: h - h.max(0),
    "a loop": lambda h: lax.scan(lambda c, _: (jnp.sin(c) + h, None), h, length=2)[0],
    "merged": lambda h: (
        jnp.sin(jnp.stack([h, 2 * h]).reshape(2 * len(h), -1)).reshape(2, *h.shape).sum(0)
    ),
}


def with_gradient(*layers):
    """The layers, after a wide one and with their gradients in the rows and in two weights."""

    def loss(weights, x):
        h, conv.scale = jnp.tanh(x @ weights[0]), weights[1]
        for layer in layers:
            h = jnp.tanh(layer(h))
        del conv.scale
        return jnp.sum(h**2), h.sum(1)

    return jax.value_and_grad(loss, (0, 1), has_aux=True)


def random_chain(seed):
    """The names of some layers, a number of rows, and a chunk size."""
    rng = np.random.default_rng(seed)
    draw = lambda: str(rng.choice(list(MOVES if rng.random() < 0.75 else BETWEEN)))
    names = [draw() for _ in range(rng.integers(2, 5))]
    return names, 4 * int(rng.integers(24, 60)) + int(rng.integers(4)), int(rng.integers(1, 30))
