"""A Flax NNX module as a layer."""

import warnings
from collections.abc import Hashable
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx

import jaxcau
from jaxcau.aliases import PyTree
from jaxcau.interop.modes import MODE_FLAGS, hold_in_evaluation, is_partly_training
from jaxcau.interop.packing import (
    Blueprint,
    Module,
    Opaque,
    is_number,
    numbers_as_arrays,
    pack,
)
from jaxcau.interop.wrapper import Options, Source, Wrapper, takes

_Path = tuple[Hashable, ...]
"""The attribute names and indices that lead from a module to one of its parts."""


class FromNNX(Wrapper):
    """An NNX module as a layer, which is called with one example. The module is left unchanged.

    Each `nnx.Param` is a parameter, and every other variable is state. The layer's mode calls the
    module's `train()` or `eval()`. With `rng=`, the module's random streams start from that key;
    without it, they go on from where they were. The options are those of `FromLinen`.
    """

    params: dict[str, jax.Array]
    state: dict[str, jax.Array] = jaxcau.state()
    stream_keys: dict[str, jax.Array] = jaxcau.state()
    stream_counts: dict[str, jax.Array] = jaxcau.state()

    def __init__(self, module: nnx.Module, *, batched: bool = True, **options: Any) -> None:
        if not isinstance(module, nnx.Module):
            raise TypeError(f"FromNNX takes a flax.nnx.Module, not {type(module).__name__}.")
        # A layer holds values. Variables made with ref=True or hijax=True hold mutable cells.
        module = nnx.clone(nnx.with_vars(module, hijax=False, ref=False, allow_duplicates=True))
        if not is_partly_training(_evaluation_flags(module)):
            module.train()
        graph, arrays, blueprints = _take_apart(module)
        self.params, self.stream_keys, self.stream_counts, self.state = arrays
        self._set_source(module, Options(batched, **options), (graph, blueprints))

    def unwrap(self) -> Module:
        """A new module, with the layer's values and in its mode."""
        graph, _ = self._parts
        module = nnx.merge(graph, *self._variable_groups())
        if not self.training:
            module.eval()
        return module

    def _variable_groups(self) -> list[nnx.State]:
        """The module's variables, in the four groups that `_take_apart` makes."""
        _, blueprints = self._parts
        arrays = self.params, self.stream_keys, self.stream_counts, self.state
        pairs = zip(blueprints, arrays, strict=True)
        return [blueprint.fill(values) for blueprint, values in pairs]

    def _upgraded(self) -> Self:
        """Old pickles hold variables that are Python numbers in the blueprints, as static."""
        graph, blueprints = self._parts
        if not any(is_number(value) for blueprint in blueprints for _, value in blueprint.others):
            return self
        (params, _, _, state), blueprints = _pack_groups(self._variable_groups())
        source = Opaque(Source(self._options, (graph, blueprints)), self.source.label)
        return self.replace(params=params, state=state, source=source)

    def _run(
        self, args: tuple[PyTree, ...], kwargs: dict[str, PyTree], rng: jax.Array | None
    ) -> tuple[PyTree, Self]:
        module = self._seeded(rng, (args, kwargs)).unwrap()
        method = getattr(module, self._options.method)
        if self.training and self._mode_keywords(method):
            for _, part in nnx.iter_modules(module):
                if _direct_flags(part) and all(_evaluation_flags(part)):
                    hold_in_evaluation(part)
        kwargs = self._keywords(method, kwargs)
        if rng is not None and takes(method, "rngs") and "rngs" not in kwargs:
            kwargs["rngs"] = nnx.Rngs(jax.random.fold_in(rng, len(self.stream_keys)))
        before = _python_values(module)
        output = method(*args, **kwargs)
        self._warn_of_changes(before, _python_values(module))
        params, _, counts, state = _take_apart(module)[1]
        counts = counts if rng is None else self.stream_counts
        # What the call has sown is not state.
        state = {name: state[name] for name in self.state}
        params = {name: params[name] for name in self.params}
        return output, self.replace(params=params, state=state, stream_counts=counts)

    def _warn_of_changes(self, before: dict[_Path, str], after: dict[_Path, str]) -> None:
        for path, old in before.items():
            if path not in after or after[path] != old:
                warnings.warn(
                    f"{self.source.label} changes {'.'.join(map(str, path))} from {old} when it "
                    "is called, but a layer can update only arrays, so the change is lost. Keep it "
                    "in an nnx.Variable that holds an array from the start.",
                    jaxcau.DroppedUpdateWarning,
                    stacklevel=2,
                )

    def _seeded(self, rng: jax.Array | None, inputs: PyTree) -> Self:
        """Return a copy whose random streams have the keys that this call should draw from."""
        if rng is not None:
            keys = {
                name: _keys_like(self.stream_keys[name], jax.random.fold_in(rng, position))
                for position, name in enumerate(sorted(self.stream_keys))
            }
            counts = jax.tree.map(jnp.zeros_like, self.stream_counts)
            return self.replace(stream_keys=keys, stream_counts=counts)
        if self._options.batched and self._sees_batch:
            return self
        # The module runs once for each example, and each needs noise of its own.
        example = list(pack(inputs)[0].values())
        fold = jax.vmap(lambda key: jaxcau.example_key(key, example), axis_name=jaxcau.INDEPENDENT)
        keys = jax.tree.map(lambda key: fold(key.ravel()).reshape(key.shape), self.stream_keys)
        return self.replace(stream_keys=keys)


def _take_apart(
    module: nnx.Module,
) -> tuple[nnx.GraphDef, tuple[dict[str, jax.Array], ...], tuple[Blueprint, ...]]:
    """The graph, and the arrays and blueprints of the parameters, keys, counts and state."""
    graph, *groups = nnx.split(module, nnx.Param, nnx.RngKey, nnx.RngCount, ...)
    return graph, *_pack_groups(groups)


def _pack_groups(
    groups: list[nnx.State],
) -> tuple[tuple[dict[str, jax.Array], ...], tuple[Blueprint, ...]]:
    # State is not weakly typed, or the first update would change its type.
    groups = [numbers_as_arrays(group, weak=group is groups[0]) for group in groups]
    arrays, blueprints = zip(*(pack(group, suffix=".value") for group in groups), strict=True)
    return arrays, blueprints


def _keys_like(old: jax.Array, key: jax.Array) -> jax.Array:
    """Typed keys derived from `key`, in the shape of `old`."""
    is_typed = jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
    key = key if is_typed else jax.random.wrap_key_data(key)
    return jax.random.split(key, old.shape) if old.shape else key


def _python_values(module: nnx.Module) -> dict[_Path, str]:
    """The attributes and variables that hold a plain Python value, as text, by their paths."""
    values: dict[_Path, str] = {}
    for path, part in nnx.iter_graph(module):
        is_variable = isinstance(part, nnx.Variable)
        value = part.get_raw_value() if is_variable else part
        is_plain = isinstance(value, int | float | str) or (is_variable and value is None)
        if is_plain and path[-1] not in MODE_FLAGS:  # A model may set a part's mode at every call.
            values[path] = repr(value)
    return values


def _direct_flags(part: nnx.Module) -> list[bool]:
    """The mode flags of `part` itself, without those of its children. True means evaluation."""
    flags = [getattr(part, name, None) for name in ("deterministic", "use_running_average")]
    return [flag for flag in flags if isinstance(flag, bool)]


def _evaluation_flags(module: nnx.Module) -> list[bool]:
    return [flag for _, part in nnx.iter_modules(module) for flag in _direct_flags(part)]
