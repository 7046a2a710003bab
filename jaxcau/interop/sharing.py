"""Arguments of a wrapped module that the whole batch shares."""

import inspect
from collections.abc import Callable
from typing import Any

from jaxcau import Layer


class Shared(Layer):
    """Wraps a shared argument. In a layer it is a parameter, so a vmap over it is not the batch."""

    value: Any


def all_spellings(shared: Any, method: Callable[..., Any]) -> tuple[int | str, ...]:
    """The positions and the keywords by which a call may pass the `shared` arguments."""
    if not (isinstance(shared, tuple) and {*map(type, shared)} <= {int, str}):
        raise TypeError(f"shared is a tuple of positions and keywords, not {shared!r}.")
    if not shared:
        return ()
    parameters = inspect.signature(method).parameters
    kinds = {parameter.kind for parameter in parameters.values()}
    by_position = [name for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    spellings = list(shared)
    for entry in shared:
        if isinstance(entry, int):
            spellings += by_position[entry : entry + 1]
            is_accepted = entry < len(by_position) or inspect.Parameter.VAR_POSITIONAL in kinds
            is_accepted &= entry >= 0
        else:
            spellings += [i for i, name in enumerate(by_position) if name == entry]
            is_accepted = entry in parameters or inspect.Parameter.VAR_KEYWORD in kinds
        if not is_accepted:
            raise ValueError(
                f"shared names {entry!r}, but the module takes ({', '.join(parameters)}). Give one "
                "of those names, or its position from 0."
            )
    return tuple(spellings)


def mark(
    shared: tuple[int | str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, Any]:
    """Wrap each argument whose position or keyword is in `shared`."""

    def marked(key: int | str, value: Any) -> Any:
        return Shared(value) if key in shared and not isinstance(value, Shared) else value

    return (
        tuple(marked(position, value) for position, value in enumerate(args)),
        {name: marked(name, value) for name, value in kwargs.items()},
    )


def unmark(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """The inverse of `mark`."""

    def plain(value: Any) -> Any:
        return value.value if isinstance(value, Shared) else value

    return tuple(map(plain, args)), {name: plain(value) for name, value in kwargs.items()}
