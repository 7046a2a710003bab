"""Checks for the author of a layer. Written with the public API alone."""

from jaxcau.testing.checking import CHECKS, LayerCheckError, check_layer

__all__ = ["CHECKS", "LayerCheckError", "check_layer"]
