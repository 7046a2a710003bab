"""How other libraries' modules are told their mode, and how a layer follows theirs."""

import functools
import inspect
from typing import Any

import jax

import jaxcau
from jaxcau.aliases import PyTree
from jaxcau.interop.packing import Module

MODE_FLAGS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
    "inference": False,
}
"""The usual names for a module's mode, and the value that each has in training."""

_PART_FLAGS = MODE_FLAGS | {"update_stats": True}  # The flag of NNX's SpectralNorm.


def is_partly_training(flags: list[bool]) -> bool:
    """Whether some parts train and others do not, which means the user set them on purpose."""
    return any(flags) and not all(flags)


def has_training_part(layer: jaxcau.Layer) -> bool:
    """Whether any layer in it trains. A frozen model may have been given a new head."""
    parts = jax.tree.leaves(layer, lambda x: x is not layer and isinstance(x, jaxcau.Layer))
    children = [part for part in parts if isinstance(part, jaxcau.Layer)]
    return layer.training or any(map(has_training_part, children))


def in_mode(layer: jaxcau.Layer, training: bool) -> jaxcau.Layer:
    """`layer` in the given mode. For training, one that already trains in part is left alone."""
    is_switched = has_training_part(layer) != training
    return jaxcau.set_training(layer, training) if is_switched else layer


def hold_in_evaluation(part: Module) -> None:
    """Make `part`, which must be a copy, stay in evaluation whatever mode its call is given.

    In Equinox and NNX a keyword overrides the attribute, and models hand theirs to every part.
    """
    if callable(part):
        object.__setattr__(part, "__class__", _held_class(type(part)))  # type: ignore[arg-type]


@functools.cache
def _held_class(cls: Any) -> Any:
    """A subclass whose `__call__` replaces each mode argument by its value for evaluation."""
    signature = inspect.signature(cls.__call__)
    if _PART_FLAGS.keys().isdisjoint(signature.parameters):
        return cls

    @functools.wraps(cls.__call__)
    def call(*args: PyTree, **kwargs: PyTree) -> PyTree:
        bound = signature.bind(*args, **kwargs)
        for name, value in list(bound.arguments.items()):
            if name in _PART_FLAGS and value is not None:
                bound.arguments[name] = not _PART_FLAGS[name]
        return cls.__call__(*bound.args, **bound.kwargs)

    return type(cls)(cls.__name__, (cls,), {"__call__": call, "__module__": cls.__module__})
