"""Layers in a chain."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax

from jaxcau import Layer


class Sequential(Layer):
    """Applies layers and plain functions in order.

    A keyword of the call, such as `mask=`, goes to each layer whose hook takes it. Layer `i` gets
    `fold_in(rng, i)` as its key. `a >> b >> c` is `Sequential(a, b, c)`.
    """

    layers: tuple[Callable[..., Any], ...]

    def __init__(self, *layers: Callable[..., Any]) -> None:
        for position, layer in enumerate(layers):
            if not callable(layer) or isinstance(layer, type):
                raise TypeError(
                    f"Sequential takes layers and functions, but argument {position} is {layer!r}. "
                    "Build each layer first, and unpack a list: Sequential(*layers)."
                )
        self.layers = layers

    def __len__(self) -> int:
        return len(self.layers)

    def __iter__(self) -> Iterator[Callable[..., Any]]:
        return iter(self.layers)

    def __getitem__(self, index: Any) -> Any:
        """One layer, or for a slice a `Sequential` in the same mode."""
        chosen = self.layers[index]
        return self.replace(layers=chosen) if isinstance(index, slice) else chosen

    def _call_and_update(
        self, x: Any, *, rng: jax.Array | None = None, **kwargs: Any
    ) -> tuple[Any, Self]:
        for keyword in kwargs:
            if not _takes(self, keyword):
                raise TypeError(f"No layer in this Sequential takes the keyword {keyword!r}.")
        layers = list(self.layers)
        for position, layer in enumerate(self.layers):
            if not isinstance(layer, Layer):
                x = layer(x)
                continue
            passed = {name: value for name, value in kwargs.items() if _takes(layer, name)}
            if rng is not None and _takes(layer, "rng"):
                passed["rng"] = jax.random.fold_in(rng, position)
            x, layers[position] = layer.call_and_update(x, **passed)
        return x, self.replace(layers=type(self.layers)(layers))


def chain(first: Any, second: Any) -> Sequential:
    """`first >> second`. A chain on either side gives its members."""
    members: list[Any] = []
    for side, part in ("left", first), ("right", second):
        if not callable(part) or isinstance(part, type):
            raise TypeError(
                f">> joins layers and functions, but on its {side} is {part!r}. Build each layer "
                "first, and call the chain on its input: (a >> b)(x)."
            )
        # A subclass may do more than chain, and a frozen chain also freezes its functions' arrays.
        if type(part) is Sequential and not part.is_frozen:
            members += part.layers
        else:
            members.append(part)
    return Sequential(*members)


def _takes(layer: Any, keyword: str) -> bool:
    if not isinstance(layer, Layer):
        return False
    cls = type(layer)
    if isinstance(layer, Sequential) and cls._call_and_update is Sequential._call_and_update:
        return any(_takes(inner, keyword) for inner in layer.layers)
    names = "_call_and_update", "_call_and_update_batched"
    hooks = [getattr(cls, name) for name in names if getattr(cls, name) is not getattr(Layer, name)]
    parameters = [p for hook in hooks for p in inspect.signature(hook).parameters.values()]
    return any(p.name == keyword or p.kind is p.VAR_KEYWORD for p in parameters)
