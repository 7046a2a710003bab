"""Vector quantisation with moving-average codes."""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxcau import Layer, state, static, whole_batch
from jaxcau.nn import checks, initial_values
from jaxcau.nn.indexing import look_up, sum_rows
from jaxcau.nn.initial_values import Initializer


class VectorQuantizer(Layer):
    """Replaces each vector on the last axis by the nearest code. Gradients pass straight through.

    In training, each code then moves to the moving average of the vectors that chose it. For `n`
    such vectors in the batch, with sum `s`:

        counts' = momentum counts + (1 - momentum) n
        codes' = (momentum counts codes + (1 - momentum) s) / counts'

    `counts` starts at zero and `codes` standard normal. A code that nothing chooses stays where it
    is. The commitment loss is `mean((x - stop_gradient(y)) ** 2)`. A call takes `mask=`, true for
    real data, which describes the axes of `x` before the last; what it leaves out may be NaN.

    Args:
        axis_name: Mesh axes to pool over as well, inside `shard_map` or `pmap`.
        codes_init: Other initial codes: a function of `(key, shape, dtype)`.
        dtype: Of the codes, which are at least float32.
    """

    codes: jax.Array = state()
    counts: jax.Array = state()
    momentum: float = static()
    axis_name: Any = static()

    @checks.mixes_dtypes
    def __init__(
        self,
        num_codes: int,
        features: int,
        *,
        key: jax.Array,
        momentum: float = 0.99,
        axis_name: Any = None,
        codes_init: Initializer | None = None,
        dtype: Any = float,
    ) -> None:
        shape = (
            checks.positive(self, "num_codes", num_codes),
            checks.positive(self, "features", features),
        )
        dtype = jnp.result_type(jnp.result_type(dtype), jnp.float32)
        init = jax.random.normal if codes_init is None else codes_init
        self.codes = initial_values.weight(self, "codes_init", init, key, shape, dtype)
        self.counts = jnp.zeros(num_codes, dtype)
        self.momentum = checks.fraction(self, "momentum", momentum)
        self.axis_name = axis_name

    def encode(self, x: jax.Array) -> jax.Array:
        """The index of the code nearest to each vector, or -1 for a vector that is not finite."""
        checks.features(self, x, self.codes.shape[-1])
        if jnp.iscomplexobj(x):
            raise TypeError("VectorQuantizer takes real values. Join x.real and x.imag.")
        # |x - c|² = |x|² - 2 x·c + |c|² needs no array of differences, but cancels badly far from
        # the origin. So the origin moves to the middle of the codes in use.
        origin = jnp.average(self.codes, 0, self.counts + 1e-20, keepdims=True)
        codes, vectors = self.codes - origin, x.reshape(-1, x.shape[-1]) - origin
        products = jnp.matmul(vectors, codes.T, precision=lax.Precision.HIGHEST)
        nearest = jnp.argmin(jnp.sum(codes * codes, 1)[None] - 2 * products, axis=1)
        return jnp.where(jnp.isfinite(x).all(-1), nearest.reshape(x.shape[:-1]), -1)

    def decode(self, indices: jax.Array) -> jax.Array:
        """The code for each index, or NaN for an index out of range."""
        return look_up(self, self.codes, indices)

    @checks.mixes_dtypes
    def _call_and_update(self, x: jax.Array, *, mask: Any = None) -> tuple[jax.Array, Self]:
        checks.shared_state(self, self.codes, 2)
        x = x.astype(jnp.result_type(x, float)) if jnp.issubdtype(x.dtype, jnp.integer) else x
        if mask is not None:
            if jnp.ndim(mask) >= x.ndim:
                raise ValueError(
                    f"mask of VectorQuantizer has one flag for each vector, but has shape "
                    f"{jnp.shape(mask)} for an input of shape {x.shape}."
                )
            mask = checks.mask_for(self, mask, x)
            x = jnp.where(mask | jnp.isfinite(x), x, 0)
        constant = lax.stop_gradient(x)
        indices = self.encode(constant)
        chosen = self.decode(indices)
        y = chosen.astype(x.dtype) + (x - constant)
        if not self.training:
            return y, self
        indices = indices if mask is None else jnp.where(mask[..., 0], indices, -1)
        return y, self._move_codes(indices, (constant - chosen).astype(self.codes.dtype))

    def _move_codes(self, indices: jax.Array, offsets: jax.Array) -> Self:
        # With batch_sum, each example would first need a table as large as the codebook.
        tally = functools.partial(_tally, len(self.codes))
        totals = whole_batch(tally, out_axes=None)(indices, offsets)
        hits, pull = totals if self.axis_name is None else lax.psum(totals, self.axis_name)
        counts = self.momentum * self.counts + (1 - self.momentum) * hits.astype(pull.dtype)
        step = (1 - self.momentum) / jnp.where(counts > 0, counts, 1)
        return self.replace(
            codes=self.codes + step[:, None] * pull,
            counts=jnp.where(hits.any(), counts, self.counts),
        )


def _tally(num_codes: int, indices: jax.Array, offsets: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For each code, how many vectors chose it and the sum of their offsets. -1 is left out."""
    hits = sum_rows(num_codes, indices, jnp.ones_like(indices))
    return hits, sum_rows(num_codes, indices, offsets)
