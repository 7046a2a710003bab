"""Spectral normalisation of another layer's weight."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxcau import Layer, state, static
from jaxcau.nn import checks
from jaxcau.nn.sequential import _takes

_INITIAL_STEPS = 15


class SpectralNorm(Layer):
    """Calls `layer` with one weight divided by its largest singular value.

    The weight counts as a matrix whose columns are its last axis. Each call estimates the singular
    value by `steps` power iterations from the vector `u`, and in training keeps the new `u`. The
    stored weight stays as it is, and the updates of `layer` are kept.

    Args:
        field: The name of the weight in `layer`.
    """

    layer: Layer
    u: jax.Array = state()
    field: str = static()
    steps: int = static()

    @checks.mixes_dtypes
    def __init__(
        self, layer: Layer, *, key: jax.Array, field: str = "weight", steps: int = 1
    ) -> None:
        if not isinstance(layer, Layer):
            raise TypeError(f"SpectralNorm wraps a Layer, but got {layer!r}.")
        if getattr(getattr(layer, field, None), "ndim", 0) < 2:
            raise ValueError(
                f"SpectralNorm needs a weight with two or more axes, but {type(layer).__name__} "
                f"has none named {field!r}. Name one with field=."
            )
        self.layer, self.field = layer, field
        self.steps = checks.positive(self, "steps", steps)
        matrix = _as_matrix(getattr(layer, field))
        start = jax.random.normal(key, matrix.shape[1:], matrix.dtype)
        # From a random vector, the first calls would underestimate the singular value.
        self.u, _ = _iterate(matrix, start / jnp.linalg.norm(start), _INITIAL_STEPS)

    @checks.mixes_dtypes
    def _call_and_update(self, *args: Any, **kwargs: Any) -> tuple[Any, Self]:
        checks.shared_state(self, self.u, 1)
        weight = getattr(self.layer, self.field)
        matrix = _as_matrix(weight)
        u, v = _iterate(lax.stop_gradient(matrix), self.u.astype(matrix.dtype), self.steps)
        sigma = jnp.vdot(v, matrix @ u).real
        scaled = (weight / jnp.where(sigma == 0, 1, sigma)).astype(weight.dtype)
        if not _takes(self.layer, "mask"):
            kwargs.pop("mask", None)  # Sequential cannot see whether the wrapped layer wants it.
        y, layer = self.layer.replace(**{self.field: scaled}).call_and_update(*args, **kwargs)
        updated = self.replace(layer=layer.replace(**{self.field: weight}))
        return y, updated.replace(u=u.astype(self.u.dtype)) if self.training else updated


def _as_matrix(weight: jax.Array) -> jax.Array:
    return jnp.asarray(weight, jnp.result_type(weight, jnp.float32)).reshape(-1, weight.shape[-1])


def _iterate(matrix: jax.Array, u: jax.Array, steps: int) -> tuple[jax.Array, jax.Array]:
    """Estimates of the first right and left singular vectors."""

    def step(u: jax.Array) -> tuple[jax.Array, jax.Array]:
        v = _unit(matrix @ u, otherwise=0)
        # A zero weight must not erase `u`, which could never recover.
        return _unit(matrix.conj().T @ v, otherwise=u), v

    return step(u) if steps == 1 else lax.fori_loop(1, steps, lambda _, uv: step(uv[0]), step(u))


def _unit(vector: jax.Array, otherwise: Any) -> jax.Array:
    norm = jnp.linalg.norm(vector)
    return jnp.where(norm == 0, otherwise, vector / jnp.where(norm == 0, 1, norm))
