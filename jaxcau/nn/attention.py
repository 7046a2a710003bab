"""Multi-head attention, with a cache for decoding."""

from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxcau import Layer, carry, static
from jaxcau.nn import checks
from jaxcau.nn.dropout import Dropout
from jaxcau.nn.indexing import set_rows
from jaxcau.nn.initial_values import Initializer
from jaxcau.nn.linear import Linear


class MultiHeadAttention(Layer):
    """`softmax(q kᵀ / sqrt(head_features)) v` in each head, for `x` of shape `(tokens, features)`.

    A call is `(x, context=None, *, mask=None, context_mask=None, attention_mask=None)`. Keys and
    values come from `context`, or else from `x`. `mask` and `context_mask` are true for the real
    tokens of each; the rest may be NaN. `attention_mask`, of shape `(queries, keys)` or
    `(heads, queries, keys)`, is true where a query may look. A query with nowhere to look gets zero
    from every head.

    With a cache, a call continues the sequence of the calls before it, and `x` may also be a single
    token of shape `(features,)`. Masked tokens take no room. A token that does not fit gives NaN,
    since traced code cannot raise. A cache of zeros is empty.

    Args:
        head_features: The size of each head, by default `features // num_heads`.
        context_features: The last axis of `context`, by default `features`.
        causal: Whether a token sees only itself and those before it.
        cache_size: The number of tokens that each example can cache; see `with_cache`.
        dropout: The rate at which attention weights are dropped in training.
        weight_init, bias_init: As for `Linear`, for each of the four projections.
    """

    query: Linear
    key: Linear
    value: Linear
    output: Linear
    dropout: Dropout
    cached_keys: jax.Array | None = carry()
    cached_values: jax.Array | None = carry()
    cache_length: jax.Array | None = carry()
    num_heads: int = static()
    causal: bool = static()

    def __init__(
        self,
        features: int,
        num_heads: int,
        *,
        key: jax.Array,
        head_features: int | None = None,
        context_features: int | None = None,
        causal: bool = False,
        cache_size: int | None = None,
        dropout: float = 0.0,
        use_bias: bool = True,
        weight_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        dtype: Any = float,
    ) -> None:
        checks.positive(self, "features", features)
        self.num_heads, self.causal = checks.positive(self, "num_heads", num_heads), causal
        if head_features is None:
            head_features, remainder = divmod(features, num_heads)
            if remainder:
                raise ValueError(
                    f"features of MultiHeadAttention is {features}, which num_heads={num_heads} "
                    "does not divide. Choose other sizes, or give head_features."
                )
        inner = num_heads * checks.positive(self, "head_features", head_features)
        source = features if context_features is None else context_features
        checks.positive(self, "context_features", source)
        shapes = (features, inner), (source, inner), (source, inner), (inner, features)
        self.query, self.key, self.value, self.output = (
            Linear(
                *shape,
                key=subkey,
                use_bias=use_bias,
                weight_init=weight_init,
                bias_init=bias_init,
                dtype=dtype,
            )
            for shape, subkey in zip(shapes, jax.random.split(key, 4), strict=True)
        )
        self.dropout = Dropout(checks.fraction(self, "dropout", dropout))
        self.cached_keys, self.cached_values, self.cache_length = self._empty_cache(cache_size)

    def with_cache(self, size: int | None) -> Self:
        """A copy with an empty cache of `size` tokens for one example, or for None without one."""
        keys, values, length = self._empty_cache(size)
        return self.replace(cached_keys=keys, cached_values=values, cache_length=length)

    def _empty_cache(self, size: int | None) -> tuple[Any, Any, Any]:
        if size is None:
            return None, None, None
        if not self.causal:
            raise ValueError(
                "MultiHeadAttention needs causal=True to have a cache: a token cannot see those "
                "of later calls."
            )
        *stack, _, inner = self.key.weight.shape  # Layers built with vmap have leading axes.
        shape = (*stack, checks.positive(self, "cache_size", size), inner)
        dtype = self.key.weight.dtype
        return jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), jnp.zeros(stack, jnp.int32)

    @checks.mixes_dtypes
    def _call_and_update(
        self,
        x: jax.Array,
        context: jax.Array | None = None,
        *,
        mask: Any = None,
        context_mask: Any = None,
        attention_mask: Any = None,
        rng: jax.Array | None = None,
    ) -> tuple[jax.Array, Self]:
        if context is None and context_mask is not None:
            raise TypeError("MultiHeadAttention got context_mask without context. Use mask for x.")
        if context is not None and self.causal:
            raise TypeError("MultiHeadAttention is causal, so it takes no context.")
        if self.cache_length is not None:
            if attention_mask is not None:
                raise TypeError(
                    "MultiHeadAttention takes no attention_mask while it has a cache. Use mask "
                    "for padding, or with_cache(None)."
                )
            return self._continue(x, mask, rng)

        x, is_real = self._tokens("input", x, mask, self.query)
        if context is None:
            context = x
        else:
            context, is_real = self._tokens("context", context, context_mask, self.key)
        visible = is_real[None, None]
        if self.causal:
            visible &= jnp.tri(len(x), dtype=bool)[None]
        if attention_mask is not None:
            visible &= self._per_head(attention_mask, len(x), len(context))
        return self._attend(x, self.key(context), self.value(context), visible, rng), self

    def _continue(self, x: jax.Array, mask: Any, rng: Any) -> tuple[jax.Array, Self]:
        keys, values, length = self.cached_keys, self.cached_values, self.cache_length
        assert keys is not None and values is not None and length is not None
        if length.ndim:
            raise ValueError(
                f"MultiHeadAttention has caches for a batch of shape {length.shape}, but a call is "
                "for one example. Map over the layer too, with in_axes=jaxcau.axes(layer)."
            )
        tokens, is_real = self._tokens("input", x[None] if x.ndim == 1 else x, mask, self.query)
        size = len(keys)
        lengths = length + jnp.cumsum(is_real, dtype=length.dtype)  # After each token.
        slots = jnp.where(is_real, lengths - 1, size)
        keys = set_rows(keys, slots, self.key(tokens))
        values = set_rows(values, slots, self.value(tokens))
        visible = jnp.arange(size)[None] < lengths[:, None]
        y = self._attend(tokens, keys, values, visible[None], rng)
        y = jnp.where((is_real & (lengths > size))[:, None], jnp.nan, y)
        length += is_real.sum(dtype=length.dtype)
        layer = self.replace(cached_keys=keys, cached_values=values, cache_length=length)
        return y[0] if x.ndim == 1 else y, layer

    def _attend(
        self, x: jax.Array, keys: jax.Array, values: jax.Array, visible: jax.Array, rng: Any
    ) -> jax.Array:
        inner = keys.shape[-1]
        head_features = inner // self.num_heads
        q, k, v = (
            part.reshape(len(part), self.num_heads, head_features)
            for part in (self.query(x), keys, values)
        )
        wide = jnp.result_type(q, k, jnp.float32)
        scores = jnp.einsum("qhd,khd->hqk", q, k, preferred_element_type=wide) * head_features**-0.5
        # A finite floor, so that a query with nowhere to look makes no NaN.
        weights = jax.nn.softmax(jnp.where(visible, scores, jnp.finfo(wide).min))
        weights = self.dropout(jnp.where(visible, weights, 0), rng=rng)
        heads = jnp.einsum("hqk,khd->qhd", weights.astype(jnp.result_type(q, v)), v)
        return self.output(heads.reshape(len(x), inner))

    def _tokens(
        self, name: str, x: jax.Array, mask: Any, reader: Linear
    ) -> tuple[jax.Array, jax.Array]:
        """`x` with finite padding, and whether each token is real."""
        features = reader.weight.shape[-2]
        if x.ndim != 2 or x.shape[1] != features:
            raise ValueError(
                f"MultiHeadAttention takes one sequence of shape (tokens, {features}), but its "
                f"{name} has shape {x.shape}. Map over a batch with vmap."
            )
        if mask is None:
            return x, jnp.ones(len(x), bool)
        if jnp.ndim(mask) > 1:
            raise ValueError(
                f"MultiHeadAttention takes one flag for each token of its {name}, but the mask has "
                f"shape {jnp.shape(mask)}. Use attention_mask for pairs of queries and keys."
            )
        mask = checks.mask_for(self, mask, x)
        return jnp.where(mask | jnp.isfinite(x), x, 0), jnp.broadcast_to(mask[:, 0], len(x))

    def _per_head(self, mask: Any, queries: int, keys: int) -> jax.Array:
        mask = jnp.asarray(mask)
        if mask.dtype != jnp.bool_:
            raise TypeError(
                f"attention_mask of MultiHeadAttention must be boolean, but has dtype {mask.dtype}."
            )
        shapes = (queries, keys), (self.num_heads, queries, keys)
        if mask.shape not in shapes:
            raise ValueError(
                f"attention_mask of MultiHeadAttention must have shape {shapes[0]} or {shapes[1]}, "
                f"but has shape {mask.shape}."
            )
        return mask[None] if mask.ndim == 2 else mask
