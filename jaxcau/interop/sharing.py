"""Arguments of a wrapped module that the whole batch shares."""

import inspect
from collections.abc import Callable

from jaxcau import Layer
from jaxcau.aliases import PyTree


class Shared(Layer):
    """Holds a shared argument as a parameter, so that a vmap over it is not taken for the batch."""

    value: PyTree


def all_spellings(shared: object, method: Callable[..., PyTree]) -> tuple[int | str, ...]:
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
    shared: tuple[int | str, ...], args: tuple[PyTree, ...], kwargs: dict[str, PyTree]
) -> tuple[tuple[PyTree, ...], dict[str, PyTree]]:
    """Wrap each argument whose position or keyword is in `shared`."""

    def marked(key: int | str, value: PyTree) -> PyTree:
        return Shared(value) if key in shared and not isinstance(value, Shared) else value

    return (
        tuple(marked(position, value) for position, value in enumerate(args)),
        {name: marked(name, value) for name, value in kwargs.items()},
    )


def unmark(
    args: tuple[PyTree, ...], kwargs: dict[str, PyTree]
) -> tuple[tuple[PyTree, ...], dict[str, PyTree]]:
    """The inverse of `mark`."""

    def plain(value: PyTree) -> PyTree:
        return value.value if isinstance(value, Shared) else value

    return tuple(map(plain, args)), {name: plain(value) for name, value in kwargs.items()}
