"""Equinox and Flax modules as layers, and layers as their modules.

A `From...` class takes a module and gives a layer, which is called with one example. A `To...`
class takes a layer and gives a module:

    layer = FromNNX(nnx.BatchNorm(3, rngs=nnx.Rngs(0)))
    ys, layer = jax.vmap(layer.call_and_update, out_axes=(0, None))(xs)

Read `wrapper` first, then `from_linen`. Each library is imported when one of its wrappers is first
named.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxcau.interop.chunked_nnx import nnx_chunked
    from jaxcau.interop.from_equinox import FromEquinox
    from jaxcau.interop.from_linen import FromLinen
    from jaxcau.interop.from_nnx import FromNNX
    from jaxcau.interop.to_equinox import ToEquinox
    from jaxcau.interop.to_nnx import ToNNX

__all__ = ["FromEquinox", "FromLinen", "FromNNX", "ToEquinox", "ToNNX", "nnx_chunked"]

_HOMES = {
    "FromEquinox": ("from_equinox", "equinox"),
    "FromLinen": ("from_linen", "flax"),
    "FromNNX": ("from_nnx", "flax"),
    "ToEquinox": ("to_equinox", "equinox"),
    "ToNNX": ("to_nnx", "flax"),
    "nnx_chunked": ("chunked_nnx", "flax"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, library = _HOMES[name]
    try:
        importlib.import_module(library)
    except ModuleNotFoundError as error:
        raise ImportError(f"{__name__}.{name} needs {library}: pip install {library}") from error
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
