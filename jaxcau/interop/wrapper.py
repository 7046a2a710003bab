"""The base class of `FromLinen`, `FromNNX` and `FromEquinox`.

A subclass says how to call its module, in `_run`. This class decides what the module is called on.
A module that needs the other examples runs inside `whole_batch`. Any other runs on one example,
which gets a leading axis of size 1 if the module expects a batch.
"""

import abc
import dataclasses
import inspect
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Literal, Self, TypeAlias

import jax

from jaxcau import Layer, static, whole_batch
from jaxcau.aliases import Leaf, PyTree
from jaxcau.interop import sharing
from jaxcau.interop.modes import MODE_FLAGS
from jaxcau.interop.packing import Module, Opaque, is_array, leaf_names, pack

Pools = Literal["always", "training", "never"]

Parts: TypeAlias = Any
"""What a subclass needs to rebuild its module from the arrays, such as a graph and blueprints."""


@dataclasses.dataclass(frozen=True)
class Options:
    """How to call a module. `FromLinen` describes the options."""

    batched: bool
    axis_name: Hashable | None = None
    pools: Pools = "always"
    method: str = "__call__"
    shared: tuple[int | str, ...] = ()
    train_kwargs: Mapping[str, object] = dataclasses.field(default_factory=dict)
    eval_kwargs: Mapping[str, object] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.pools not in ("always", "training", "never"):
            raise ValueError(f"pools is 'always', 'training' or 'never', not {self.pools!r}.")
        if self.batched and self.axis_name is not None:
            raise ValueError(
                "axis_name names the batch of a module that is written for one example. Pass "
                "batched=False with it, or leave it out."
            )


@dataclasses.dataclass(frozen=True)
class Source:
    """The static part of a wrapped module: how to call it, and how to rebuild it."""

    options: Options
    parts: Parts


class Wrapper(Layer):
    """A layer for one example that runs a module on its own, or on the whole batch."""

    source: Opaque = static()

    def _set_source(self, module: Module, options: Options, parts: Parts) -> None:
        name = type(module).__name__
        if not callable(getattr(module, options.method, None)):
            raise TypeError(f"{name} has no method {options.method!r}. Name one with method=.")
        shared = sharing.all_spellings(options.shared, getattr(module, options.method))
        self.source = Opaque(Source(dataclasses.replace(options, shared=shared), parts), name)

    @property
    def _options(self) -> Options:
        return self.source.value.options

    @property
    def _parts(self) -> Parts:
        return self.source.value.parts

    @abc.abstractmethod
    def _run(
        self, args: tuple[PyTree, ...], kwargs: dict[str, PyTree], rng: jax.Array | None
    ) -> tuple[PyTree, Self]:
        """Call the module as its own library would."""

    def _runner(self) -> Callable[..., tuple[PyTree, Self]]:
        """The `_run` for one call. A subclass may give it a cache for that call's traces."""
        return type(self)._run

    def _mode_keywords(self, method: Callable[..., PyTree]) -> dict[str, object]:
        """The keywords that tell `method` the mode."""
        names = MODE_FLAGS.keys() & inspect.signature(method).parameters.keys()
        if "inference" in names:  # Equinox keeps the older name only to warn of it.
            names.discard("deterministic")
        fixed = self._options.train_kwargs if self.training else self._options.eval_kwargs
        return {name: MODE_FLAGS[name] == self.training for name in names} | dict(fixed)

    def _keywords(
        self, method: Callable[..., PyTree], kwargs: Mapping[str, PyTree]
    ) -> dict[str, PyTree]:
        """The keywords of a call, with those for the mode."""
        mode_keywords = self._mode_keywords(method)
        for name in mode_keywords.keys() & kwargs.keys():
            raise TypeError(
                f"{type(self).__name__} sets {name}= from its own mode. Leave it out of the call, "
                "and use train() or eval()."
            )
        return mode_keywords | dict(kwargs)

    def call_and_update(self, /, *args: PyTree, **kwargs: PyTree) -> tuple[PyTree, Self]:
        args, kwargs = sharing.mark(self._options.shared, args, kwargs)
        return super().call_and_update(*args, **kwargs)

    def call(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        return self.call_and_update(*args, **kwargs)[0]

    def __call__(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        args, kwargs = sharing.mark(self._options.shared, args, kwargs)
        return super().__call__(*args, **kwargs)

    def _call_and_update(
        self, *args: PyTree, rng: jax.Array | None = None, **kwargs: PyTree
    ) -> tuple[PyTree, Self]:
        options, run_module = self._options, self._runner()
        # The module's arrays go in flat, so that whole_batch leaves its strings and flags alone.
        inputs, blueprint = pack((args, kwargs))
        leaves, structure = jax.tree.flatten(self)
        unmapped = leaves, {name: inputs.pop(name) for name in self._shared_names(args, kwargs)}

        def run(
            unmapped: PyTree, inputs: dict[str, jax.Array], rng: jax.Array | None
        ) -> tuple[PyTree, dict[int, Leaf]]:
            leaves, shared = unmapped
            arguments = sharing.unmark(*blueprint.fill(inputs | shared))
            output, updated = run_module(structure.unflatten(leaves), *arguments, rng)
            new_leaves = jax.tree.leaves(updated)
            if len(new_leaves) != len(leaves):
                raise ValueError(
                    f"{self.source.label} added to its state, as `sow` does, but a layer keeps "
                    "its structure. Leave that collection out of the variables."
                )
            pairs = enumerate(zip(leaves, new_leaves, strict=True))
            return output, {position: new for position, (old, new) in pairs if new is not old}

        def on_batch(
            unmapped: PyTree, inputs: dict[str, jax.Array], keys: jax.Array | None
        ) -> tuple[PyTree, dict[int, Leaf]]:
            if options.batched:
                # The module draws for all rows at once, so any one key gives each its own noise.
                return run(unmapped, inputs, None if keys is None else keys[0])
            mapped = jax.vmap(run, (None, 0, 0), (0, None), axis_name=options.axis_name)
            return mapped(unmapped, inputs, keys)

        on_batch.__name__ = self.source.label
        if not options.batched and options.axis_name is None:
            output, changes = run(unmapped, inputs, rng)
        elif self._sees_batch:
            output, changes = whole_batch(on_batch, (None, 0, 0), (0, None))(unmapped, inputs, rng)
        elif options.batched:
            output, changes = run(unmapped, jax.tree.map(lambda x: x[None], inputs), rng)
            output = jax.tree.map(self._only_row, output)
        else:
            # The axis is not bound here, so a module that does use it raises.
            output, changes = run(unmapped, inputs, rng)
        return output, structure.unflatten([changes.get(i, leaf) for i, leaf in enumerate(leaves)])

    def _shared_names(self, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]) -> list[str]:
        """The names that `pack` gives to the arrays in the shared arguments."""
        tree, names = (args, kwargs), []
        for name, (path, leaf) in zip(
            leaf_names(tree), jax.tree.leaves_with_path(tree), strict=True
        ):
            position_or_keyword = getattr(path[1], "idx", getattr(path[1], "key", None))
            if position_or_keyword in self._options.shared and is_array(leaf):
                names.append(name)
        return names

    @property
    def _sees_batch(self) -> bool:
        """Whether the module needs the other examples in the present mode."""
        pools = self._options.pools
        return pools == "always" or (pools == "training" and self.training)

    def _only_row(self, leaf: Leaf) -> Leaf:
        if is_array(leaf) and leaf.shape[:1] != (1,):
            raise ValueError(
                f"{self.source.label} returned shape {leaf.shape} for a batch of one, but each "
                "output needs a leading batch axis. If it is written for one example, pass "
                "batched=False."
            )
        return leaf[0] if is_array(leaf) else leaf


def takes(method: Callable[..., PyTree], keyword: str) -> bool:
    return keyword in inspect.signature(method).parameters
