"""A Flax Linen module as a layer."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

import flax
import jax
from flax import linen

import jaxcau
from jaxcau.aliases import Leaf, PyTree
from jaxcau.interop.linen_streams import find_streams, keys_for
from jaxcau.interop.modes import MODE_FLAGS, is_partly_training
from jaxcau.interop.packing import Module, is_number, numbers_as_arrays
from jaxcau.interop.wrapper import Options, Wrapper


class FromLinen(Wrapper):
    """A Linen module and its variables as a layer, which is called with one example.

    The collection `params` holds the parameters. All others are state, mutable in training. The
    layer's mode sets the keywords and attributes that are named `train`, `training`, `is_training`,
    `deterministic`, `use_running_average` or `inference`. `rng=` feeds every random stream.

    Args:
        batched: The module takes and returns arrays with a leading batch axis.
        axis_name: With `batched=False`, the name by which its collectives know the batch.
        pools: When it needs the other examples: "always", "training" or "never". When it does
            not, it runs on each example alone, so that chunking saves memory.
        method: The name of the method to call.
        shared: Positions and keywords of the arguments that the batch shares. All other arrays
            and numbers reach a batched module with a leading batch axis.
        train_kwargs: Keywords that are passed as they are in training mode.
        eval_kwargs: The same for evaluation mode.
    """

    params: dict[str, PyTree]
    state: dict[str, PyTree] = jaxcau.state()

    def __init__(
        self,
        module: linen.Module,
        variables: Mapping[str, PyTree],
        *,
        batched: bool = True,
        **options: Any,
    ) -> None:
        if not isinstance(module, linen.Module):
            raise TypeError(f"FromLinen takes a flax.linen.Module, not {type(module).__name__}.")
        if not isinstance(variables, Mapping) or _looks_like_params(variables):
            raise TypeError(
                "FromLinen takes all the variables, as module.init returns them: "
                "{'params': ..., 'batch_stats': ...}."
            )
        collections = flax.core.unfreeze(dict(variables))
        self.params = numbers_as_arrays(collections.pop("params", {}))
        self.state = collections
        self._set_source(module, Options(batched, **options), module)

    def unwrap(self) -> tuple[linen.Module, dict[str, PyTree]]:
        """`(module, variables)`, with the layer's values and in its mode."""
        module, flags = self._parts, []
        _map_mode_attributes(module, lambda name, flag: flags.append(flag == MODE_FLAGS[name]))
        if flags and not (self.training and is_partly_training(flags)):
            module = _map_mode_attributes(module, lambda name, _: MODE_FLAGS[name] == self.training)
        params = {"params": self.params} if self.params else {}
        return module, flax.core.unfreeze(params | self.state)

    def _upgraded(self) -> Self:
        """Old pickles hold parameters that are Python numbers as they were given."""
        if not any(map(is_number, jax.tree.leaves(self.params))):
            return self
        return self.replace(params=numbers_as_arrays(self.params))

    def _runner(self) -> Callable[..., tuple[PyTree, Self]]:
        return functools.partial(type(self)._run, found=[])

    def _run(
        self,
        args: tuple[PyTree, ...],
        kwargs: dict[str, PyTree],
        rng: jax.Array | None,
        found: list[frozenset[str]] | None = None,
    ) -> tuple[PyTree, Self]:
        """`found` keeps the names of the module's streams, from the first trace to the next."""
        module, variables = self.unwrap()
        method = self._options.method
        kwargs = self._keywords(getattr(module, method), kwargs)
        for name in _mode_attributes(module):
            kwargs.pop(name, None)  # Linen refuses a flag that it is given twice.
        mutable = list(self.state) if self.training else []

        def apply(rngs: dict[str, jax.Array] | None) -> PyTree:
            return module.apply(
                variables, *args, **kwargs, rngs=rngs, mutable=mutable, method=method
            )

        found = [] if found is None else found
        try:
            if rng is not None and not found:
                found.append(find_streams(apply, rng))
            output, updates = apply(None if rng is None else keys_for(found[0], rng))
        except flax.errors.InvalidRngError as error:
            if rng is not None:  # A lifted transformation in the module did not pass it on.
                raise
            raise ValueError(
                f"{self.source.label} draws random numbers. Pass rng=key to the call, or switch "
                "to eval()."
            ) from error
        except flax.errors.ModifyScopeVariableError as error:
            if self.training:
                raise
            raise ValueError(
                f"{self.source.label} updates its state in evaluation mode, so it was not told the "
                "mode. Give its keyword for that in train_kwargs= and eval_kwargs=."
            ) from error
        return output, self.replace(state=self.state | flax.core.unfreeze(updates))


def _looks_like_params(variables: Mapping[str, PyTree]) -> bool:
    """Whether these are the contents of a collection, named after layers and their weights."""
    return "params" not in variables and any(
        not isinstance(value, Mapping) or "kernel" in value for value in variables.values()
    )


def _mode_attributes(module: linen.Module) -> list[str]:
    names = [field.name for field in dataclasses.fields(module) if field.name in MODE_FLAGS]
    return [name for name in names if isinstance(getattr(module, name), bool)]


def _map_mode_attributes(tree: Module, f: Callable[[str, bool], Any]) -> Module:
    """`tree`, with `f(name, flag)` for each mode attribute of the modules in it, at any depth."""

    def visit(module: Leaf) -> Leaf:
        if not isinstance(module, linen.Module):
            return module
        changes = {name: f(name, getattr(module, name)) for name in _mode_attributes(module)}
        for field in dataclasses.fields(module):
            value = None if field.name == "parent" else getattr(module, field.name)
            if any(isinstance(part, linen.Module) for part in jax.tree.leaves(value)):
                changes[field.name] = jax.tree.map(visit_once, value)
        return module.clone(**changes) if changes else module

    # A module that appears twice shares its variables, and must stay one object.
    visited: dict[int, Leaf] = {}

    def visit_once(module: Leaf) -> Leaf:
        if id(module) not in visited:
            visited[id(module)] = visit(module)
        return visited[id(module)]

    return visit(tree)
