"""A layer as an Equinox module."""

from typing import Any

import equinox as eqx
import jax

import jaxcau
from jaxcau.aliases import PyTree, PyTreeDef
from jaxcau.interop.modes import has_training_part, in_mode


class ToEquinox(eqx.nn.StatefulLayer):
    """A layer inside an Equinox model, called as Equinox's own layers are.

    Only the trainable arrays are leaves of the module. All others live in the model's
    `eqx.nn.State`, so build the model with `eqx.nn.make_with_state`. A layer that has any is called
    as `output, state = module(x, state, key=key)`, and one that has none as `module(x, key=key)`.
    """

    params: PyTree
    index: eqx.nn.StateIndex | None
    inference: bool
    rest_structure: PyTreeDef = eqx.field(static=True)

    def __init__(self, layer: jaxcau.Layer) -> None:
        if not isinstance(layer, jaxcau.Layer):
            raise TypeError(f"ToEquinox takes a jaxcau.Layer, not {type(layer).__name__}.")
        self.params, rest = jaxcau.split(layer)
        leaves, self.rest_structure = jax.tree.flatten(rest)
        self.index = eqx.nn.StateIndex(leaves) if leaves else None
        self.inference = not has_training_part(layer)

    def is_stateful(self) -> bool:
        return self.index is not None

    def unwrap(self, state: eqx.nn.State | None = None) -> PyTree:
        """The layer, with the current values and in the current mode."""
        leaves = []
        if self.index is not None:
            if state is None:
                raise TypeError(
                    f"{type(self.params).__name__} has state, so ToEquinox needs the model's "
                    "eqx.nn.State: output, state = module(x, state). Build the model with "
                    "eqx.nn.make_with_state."
                )
            leaves = state.get(self.index)
        layer = jaxcau.merge(self.params, self.rest_structure.unflatten(leaves))
        return in_mode(layer, not self.inference)

    def __call__(
        self, *args: PyTree, state: Any = None, key: jax.Array | None = None, **kwargs: PyTree
    ) -> PyTree:
        """The output, and the new state if one was given, by keyword or as the last argument."""
        if state is None and args and isinstance(args[-1], eqx.nn.State):
            args, state = args[:-1], args[-1]
        layer = self.unwrap(state)
        keys = {} if key is None else {"rng": key}
        output, updated = layer.call_and_update(*args, **kwargs, **keys)
        params, rest = jaxcau.split(updated)
        pairs = zip(jax.tree.leaves(params), jax.tree.leaves(self.params), strict=True)
        if any(new is not old for new, old in pairs):
            raise ValueError(
                f"{type(layer).__name__} changes a parameter when it is called, which an Equinox "
                "module cannot do. Declare that field jaxcau.state()."
            )
        if self.index is not None:
            state = state.set(self.index, jax.tree.leaves(rest))
        return output if state is None else (output, state)
