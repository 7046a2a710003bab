"""Functions of a weight of shape (4, 4) and of N rows of 4, written with no thought of chunks."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

KEY = jax.random.key(5)


@jax.custom_vjp
def clip(x):
    """The identity, whose cotangent is clipped to [-1, 1]."""
    return x


clip.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1, 1),))


@jax.custom_vjp
def center_gradient(x):
    return x


center_gradient.defvjp(lambda x: (x, None), lambda _, g: (g - g.mean(0),))


def hidden(w, x):
    """Eight times as wide as a row, so that holding it whole shows."""
    return jnp.tanh(x @ (w @ np.kron(np.linspace(-1, 2, 8), np.eye(4)).astype(np.float32)))


def narrow(h):
    return jnp.sin(h).sum(-1)


def norm(h):
    return (h - h.mean(0)) * lax.rsqrt(h.var(0) + 1e-3)


def labels_of(x, count):
    return (jnp.abs(x[:, 0]) * 100).astype(int) % count


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def info_nce(w, x, loss=cross_entropy):
    scores = hidden(w, x)[:, :4] @ hidden(w.T, x * x)[:, :4].T
    labels = jnp.arange(len(x))
    return loss(scores, labels) + loss(scores.T, labels)


def one_hot_loss(logits, labels):
    return -jnp.mean(jnp.sum(jax.nn.log_softmax(logits) * jnp.eye(len(labels)), -1))


def diagonal_loss(logits, _):
    return -jnp.diag(jax.nn.log_softmax(logits)).mean()


def masked_mean(w, x):
    mask = x > -0.5
    return jnp.sum(hidden(w, x)[:, :4] * mask) / jnp.sum(mask)


def clipped_sum(w, x):
    grads = jax.vmap(jax.grad(lambda w, row: narrow(hidden(w, row))), (None, 0))(w, x)
    return (grads / jnp.maximum(1, jnp.sqrt(jnp.sum(grads**2, (1, 2), keepdims=True)))).sum(0)


def layers(w, x, layer, length=3):
    h, extras = lax.scan(layer, hidden(w, x), jnp.linspace(0.5, 1.5, length)[:, None] * w[0, 0])
    return narrow(h), extras


def balanced(h, scale):
    gates = jax.nn.softmax(h * scale)
    return h + gates, jnp.sum(gates.mean(0) * (h > 0).mean(0))


def accumulating(w, x):
    def layer(carry, _):
        h = jnp.sin(carry[0] * w[0, 0])
        return (h, 0.5 * carry[1] + h.mean() + 1, carry[2] * w), carry[2]

    (h, total, power), powers = lax.scan(layer, (hidden(w, x), 2.0, w), length=3)
    return narrow(h) + power[0, 0], total, powers


def recurrent(w, x):
    times = jnp.stack([x, x * x, -x])
    inputs = hidden(w, times.reshape(-1, 4)).reshape(3, len(x), -1)
    return narrow(
        lax.scan(lambda h, u: (jnp.tanh(h + u), None), jnp.zeros_like(inputs[0]), inputs)[0]
    )


def branching(w, x):
    taken = lambda h: (jnp.cos(h), h.sum())
    h, total = lax.cond(w[0, 0] > -100, taken, lambda h: (jnp.ones_like(h), 1.0), hidden(w, x))
    return narrow(h), total


def own_steps(w, x):
    grow = jax.vmap(lambda h: lax.while_loop(lambda h: h @ h < 99, lambda h: 1.5 * h + 0.1, h))
    return narrow(hidden(w, x) * grow(lax.stop_gradient(hidden(w, x))))


def chamfer(w, x):
    distances = jnp.sum((jnp.tanh(x @ w)[:, None] - x[None]) ** 2, -1)
    return distances.min(0).mean() + distances.min(1).mean()


def symmetrised(w, x):
    scores = jnp.tanh(x @ w @ x.T)
    return jnp.sum((scores + scores.T) ** 2, 1) / len(x)


def generator(w, x):
    fake = hidden(w, jax.random.normal(KEY, x.shape))
    return narrow(fake).mean() - narrow(hidden(w, x)).mean()


def solves(w, x):
    matrices = hidden(w, x)[:, :16].reshape(-1, 4, 4) + 5 * jnp.eye(4)
    return jnp.linalg.solve(matrices, x[..., None]).sum((1, 2)) + jnp.linalg.slogdet(matrices)[1]


def two_views(w, x):
    first, second = jnp.split(hidden(w, jnp.concatenate([x, x * x])), 2)
    return narrow(first * second)


def convolved(w, x):
    images = hidden(w, x).reshape(-1, 4, 4, 2)
    h = lax.conv_general_dilated(
        images, w.reshape(2, 2, 2, 2), (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")
    )
    return narrow(lax.reduce_window(h, -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")).sum(
        (1, 2)
    )


def dropped(w, x):
    h = norm(hidden(w, x))
    return narrow(jnp.where(jax.random.bernoulli(KEY, 0.7, h.shape), h, 0))


def least_squares(w, x):
    h = hidden(w, x)[:, :24] / len(x) ** 0.5
    return jax.scipy.sparse.linalg.cg(lambda v: h.T @ (h @ v) + v, h.T @ x[:, 0])[0]


FLAT = {
    "rows alone": lambda w, x: narrow(hidden(w, x)) / len(x),
    "two norms": lambda w, x: narrow(norm(jnp.sin(norm(hidden(w, x))))),
    "norm and dropout": dropped,
    "roll": lambda w, x: narrow(jnp.roll(hidden(w, x), 1, 0) * hidden(w, x)),
    "cumprod": lambda w, x: narrow(jnp.cumprod(1 + hidden(w, x), 0)),
    "checkpointed norm": jax.checkpoint(dropped),
    "masked mean": masked_mean,
    "categorical": lambda w, x: narrow(hidden(w, x)) * jax.random.categorical(KEY, hidden(w, x)),
    "a key for each row": lambda w, x: narrow(
        hidden(w, x)
        * jax.vmap(lambda k: jax.random.normal(k, (32,)))(jax.random.split(KEY, len(x)))
    ),
    "noise that never meets the rows": generator,
    "softmax over the rows": lambda w, x: narrow(len(x) * jax.nn.softmax(hidden(w, x), 0)),
    "maximum over the rows": lambda w, x: hidden(w, x).max(0) + hidden(w, x).argmin(0),
    "top k over the rows": lambda w, x: lax.top_k(hidden(w, x).T, 3)[0],
    "the first row": lambda w, x: narrow(hidden(w, x) - hidden(w, x)[0]),
    "own labels": lambda w, x: hidden(w, x)[jnp.arange(len(x)), labels_of(x, 32)],
    "own labels, with NumPy": lambda w, x: hidden(w, x)[np.arange(len(x)), labels_of(x, 32)],
    "segments": lambda w, x: jax.ops.segment_sum(hidden(w, x), labels_of(x, 3), 3) / len(x),
    "embedding": lambda w, x: narrow(hidden(w, w[labels_of(x, 4)] * x)),
    "cumsum": lambda w, x: narrow(jnp.cumsum(hidden(w, x), 0) / len(x)),
    "scan over the rows": lambda w, x: lax.scan(
        lambda h, u: (jnp.tanh(h / 2 + u), narrow(h)), jnp.zeros(32), hidden(w, x)
    ),
    "lax.map": lambda w, x: lax.map(lambda row: narrow(hidden(w, row)), x),
    "neighbours": lambda w, x: narrow(hidden(w, x[1:]) * hidden(w, x[:-1])),
    "reversed": lambda w, x: narrow(hidden(w, x[::-1]) * hidden(w, x)),
    "the row before": lambda w, x: narrow(hidden(w, x[jnp.arange(len(x)) - 1])),
    "pairs of rows": lambda w, x: narrow(hidden(w, x).reshape(-1, 2, 32).prod(1)),
    "two views": two_views,
    "time-major": recurrent,
    "clipped per-example gradients": clipped_sum,
    "a clipped cotangent": lambda w, x: 9 * narrow(norm(clip(hidden(clip(w), x)))),
    "a cotangent that mixes rows": lambda w, x: narrow(center_gradient(hidden(w, x))),
    "InfoNCE": info_nce,
    "InfoNCE with one-hot labels": lambda w, x: info_nce(w, x, one_hot_loss),
    "InfoNCE with a diagonal": lambda w, x: info_nce(w, x, diagonal_loss),
    "chamfer distance": chamfer,
    "scores and their transpose": symmetrised,
    "attention": lambda w, x: narrow(
        jax.nn.dot_product_attention(*[(x @ w)[:, None]] * 3, is_causal=True)
    ),
    "layers with a mean": lambda w, x: layers(
        w, x, jax.checkpoint(lambda h, s: (jnp.sin(h * s), h.mean())), 200
    ),
    "layers with a balance loss": lambda w, x: layers(w, x, jax.checkpoint(balanced)),
    "layers with norms": lambda w, x: layers(w, x, lambda h, s: (jnp.sin(norm(h) * s), None), 2),
    "a sum in a carry": accumulating,
    "cond": branching,
    "a loop for each row": own_steps,
    "solves": solves,
    "convolution": convolved,
    "Fourier transform": lambda w, x: narrow(jnp.abs(jnp.fft.fft(hidden(w, x) + 2)[:, :9])),
    "searchsorted": lambda w, x: narrow(jnp.interp(hidden(w, x), jnp.linspace(-1, 1, 4), w[0])),
    "conjugate gradients": least_squares,
}
"""Those whose memory is a few numbers for each row, and otherwise follows the chunk."""


def converging(w, x):
    step = lambda h: 2 * h - h.mean(0) + 0.1
    return hidden(w, x) * lax.while_loop(
        lambda h: jnp.mean(h**2) < 9, step, lax.stop_gradient(hidden(w, x))
    )


WHOLE = {
    "sort": lambda w, x: jnp.sort(hidden(w, x), 0) * x[:, :1],
    "median": lambda w, x: hidden(w, x) - jnp.median(hidden(w, x), 0),
    "shuffle": lambda w, x: hidden(w, x)[jax.random.permutation(KEY, len(x))],
    "segment maxima": lambda w, x: jax.ops.segment_max(hidden(w, x), jnp.arange(len(x)) % 3, 3),
    "a long scan of norms": lambda w, x: layers(
        w, x, lambda h, s: (h + s * (h - h.mean(0)) / 9, None), 20
    ),
    "pooling in a cond": lambda w, x: lax.cond(w[0, 0] > -100, norm, jnp.sin, hidden(w, x)),
    "a loop until all converge": converging,
    "poisson": lambda w, x: (
        hidden(w, x) * jax.random.poisson(KEY, 3 + lax.stop_gradient(hidden(w, x)))
    ),
    "rbg": lambda w, x: (
        hidden(w, x) * jax.random.normal(jax.random.key(0, impl="rbg"), (len(x), 32))
    ),
    "Fourier transform over the rows": lambda w, x: jnp.fft.fft(hidden(w, x), axis=0).real,
}
"""Those that must hold something wide for the whole batch."""


def with_gradient(function, argnums=(0, 1)):
    """The gradients of an uneven loss, and the value."""

    def loss(w, x):
        result = function(w, x)
        ys = [y.ravel() for y in jax.tree.leaves(result)]
        return sum(jnp.sum(y * jnp.cos(jnp.arange(len(y)) + 1.0)) for y in ys), result

    return jax.grad(loss, argnums, has_aux=True)
