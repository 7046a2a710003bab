"""The rules of the primitives, one module for each transformation. Importing registers them."""

from jaxcau.rules import batching, chunked, dce, jvp, lowering, rowwise, transpose

__all__ = ["batching", "chunked", "dce", "jvp", "lowering", "rowwise", "transpose"]
