"""A layer as a Flax NNX module."""

import jax
from flax import nnx

import jaxcau
from jaxcau.aliases import PyTree
from jaxcau.interop.modes import has_training_part, in_mode
from jaxcau.interop.packing import Opaque, leaf_names, pack


class LayerState(nnx.Variable):
    """A leaf of a layer that is not trained: state, a carry, or a frozen parameter."""


class ToNNX(nnx.Module):
    """A layer inside an NNX model, called with a whole batch as NNX's own layers are.

    Each trainable array is an `nnx.Param`. All others are `LayerState`, and calls update them in
    place. `model.train()` and `model.eval()` set the mode.

    Args:
        rngs: Its "dropout" stream gives a key to each call that has no `rng=`.
        batched: Map the layer over the leading axis of every array argument and carry field. Turn
            it off in a model that is written for one example and run under `nnx.vmap`.
    """

    def __init__(
        self, layer: jaxcau.Layer, *, rngs: nnx.Rngs | None = None, batched: bool = True
    ) -> None:
        if not isinstance(layer, jaxcau.Layer):
            raise TypeError(f"ToNNX takes a jaxcau.Layer, not {type(layer).__name__}.")
        leaves, structure = jax.tree.flatten(layer)
        self.names = tuple(leaf_names(layer))
        self.structure = Opaque(structure, type(layer).__name__)
        trained = {path for path, _ in jax.tree.leaves_with_path(jaxcau.split(layer)[0])}
        kinds = [
            nnx.Param if path in trained else LayerState
            for path, _ in jax.tree.leaves_with_path(layer)
        ]
        rows = zip(self.names, kinds, leaves, strict=True)
        self.variables = nnx.data({name: kind(leaf) for name, kind, leaf in rows})
        self.rngs = nnx.data(None if rngs is None else rngs["dropout"].fork())
        self.batched = batched
        self.deterministic = self.use_running_average = not has_training_part(layer)

    def set_view(
        self, deterministic: bool | None = None, use_running_average: bool | None = None
    ) -> None:
        """Set the mode, for `nnx.view`."""
        if deterministic is not None:
            self.deterministic = deterministic
        if use_running_average is not None:
            self.use_running_average = use_running_average

    def unwrap(self) -> PyTree:
        """The layer, with the current values and in the current mode."""
        if self.deterministic != self.use_running_average:
            raise ValueError(
                f"{self.structure.label} has one mode, but deterministic={self.deterministic} and "
                f"use_running_average={self.use_running_average}. Set both, as eval() does."
            )
        leaves = [self.variables[name].get_value() for name in self.names]
        return in_mode(self.structure.value.unflatten(leaves), not self.deterministic)

    def __call__(self, *args: PyTree, rng: jax.Array | None = None, **kwargs: PyTree) -> PyTree:
        layer = self.unwrap()
        if rng is None and self.rngs is not None:
            rng = self.rngs()
        keys = {} if rng is None else {"rng": rng}
        inputs, blueprint = pack((args, kwargs))

        def call(layer: jaxcau.Layer, inputs: dict[str, jax.Array]) -> tuple[PyTree, jaxcau.Layer]:
            args, kwargs = blueprint.fill(inputs)
            return layer.call_and_update(*args, **kwargs, **keys)

        axes = jaxcau.axes(layer)
        mapped = jax.vmap(call, (axes, 0), (0, axes), axis_name=jaxcau.BATCH)
        output, updated = (mapped if self.batched else call)(layer, inputs)
        rows = zip(self.names, jax.tree.leaves(layer), jax.tree.leaves(updated), strict=True)
        for name, old, new in rows:
            if new is not old:
                self.variables[name].set_value(new)
        return output
