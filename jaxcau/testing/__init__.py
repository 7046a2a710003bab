"""Checks for the author of a layer.

In go a layer and the arguments of a call for one example. Out comes the outcome of each check, or a
`LayerCheckError` that says where two ways to batch disagree:

    check_layer(jaxcau.nn.BatchNorm(2), jnp.ones(2))  # {"batch": "passed", ...}

Read `checking` first, then `subject` and `laws`. This package uses the public API alone.
"""

from jaxcau.testing.checking import CHECKS, LayerCheckError, check_layer

__all__ = ["CHECKS", "LayerCheckError", "check_layer"]
