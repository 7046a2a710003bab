"""These tests compile for H100s that are only described: `scripts/run accelerator test`."""

import jax

# What they check is the work of XLA's optimisations.
jax.config.update("jax_disable_most_optimizations", False)
