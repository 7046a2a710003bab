"""Layers, pooling and the primitives, under plain `jax.vmap`."""
