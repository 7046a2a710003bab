"""Noticing when a function changes, in place, the copy of an argument that it was given."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
from jax.tree_util import KeyPath

from jaxcau.aliases import Leaf, PyTree, PyTreeDef
from jaxcau.jaxprs.tracing import is_tracer
from jaxcau.layers.layer import DroppedUpdateWarning
from jaxcau.transforms.tied_weights import check_tied_weights


def changed_in_place(
    f: Callable[..., PyTree], args: Sequence[PyTree], kwargs: Mapping[str, PyTree]
) -> tuple[PyTree, list[tuple[str, PyTree]]]:
    """Call `f` on copies of the arguments, and return its result and the changes that are lost.

    Those are pairs `(path of the first change, argument)`, one for each argument that `f` changed
    and did not return.
    """
    names = [*(f"args[{i}]" for i in range(len(args))), *kwargs]
    copies = [jax.tree.map(lambda leaf: leaf, tree) for tree in (*args, *kwargs.values())]
    before = list(map(_snapshot, copies))
    result = f(*copies[: len(args)], **dict(zip(kwargs, copies[len(args) :], strict=True)))

    def is_argument(part: object) -> bool:
        return any(part is copy for copy in copies)

    returned = set(map(id, jax.tree.leaves(result, is_leaf=is_argument)))
    changes = [
        (name + path, copy)
        for name, copy, old in zip(names, copies, before, strict=True)
        if id(copy) not in returned
        for path in list(_differences(old, copy))[:1]
    ]
    return result, changes


class _Snapshot(NamedTuple):
    leaves: dict[KeyPath, Leaf]
    structure: PyTreeDef | None
    """None if it is another at each flattening, as when a node makes a new function for it."""


def _snapshot(tree: PyTree) -> _Snapshot:
    with_paths, structure = jax.tree.flatten_with_path(tree)
    is_stable = _are_equal(structure, jax.tree.structure(tree))
    return _Snapshot(dict(with_paths), structure if is_stable else None)


def _are_equal(first: PyTreeDef, second: PyTreeDef) -> bool:
    try:
        return first == second
    except ValueError:  # Each has an array of its own.
        return False


def _differences(before: _Snapshot, tree: PyTree) -> Iterator[str]:
    try:
        with_paths, structure = jax.tree.flatten_with_path(tree)
    except ValueError:  # An Equinox `State` refuses to be read once it has handed on its values.
        return
    old, new = before.leaves, dict(with_paths)
    for path in old | new:
        if path not in old or path not in new or old[path] is not new[path]:
            yield jax.tree_util.keystr(path)
    # Something static may have changed too, such as a mode or a counter in Python.
    if before.structure is not None and not _are_equal(before.structure, structure):
        yield ""


def call_watching_arguments(
    f: Callable[..., PyTree],
    given: tuple[Sequence[PyTree], Mapping[str, PyTree]],
    args: Sequence[PyTree],
    kwargs: Mapping[str, PyTree],
) -> PyTree:
    """Call `f` on copies of the arguments that the user has `given`. Raise if that matters."""
    check_tied_weights(f, given, (args, kwargs))
    result, changes = changed_in_place(f, args, kwargs)
    for place, argument in changes:
        raise ValueError(
            f"The function changed {place}, in its {type(argument).__name__}, in place. It works "
            "on a copy, so the change would be lost. For Flax NNX, use "
            "jaxcau.interop.nnx_chunked. Otherwise return the changed argument, or change a copy "
            "of it."
        )
    return result


def call_warning_of_lost_arrays(
    f: Callable[..., PyTree], /, *args: PyTree, **kwargs: PyTree
) -> PyTree:
    """Call `f` under `jax.jit`, and warn if it puts an array in an argument and does not return it.

    A step for `nnx.jit` does, and would run without learning anything.
    """
    named = {f"args[{i}]": x for i, x in enumerate(args)} | kwargs
    objects = {name: x for name, x in named.items() if type(x) not in (dict, list, tuple)}
    before = {name: dict(jax.tree.leaves_with_path(x)) for name, x in objects.items()}
    result = f(*args, **kwargs)
    returned = set(map(id, jax.tree.leaves(result)))
    for name, argument in objects.items():
        with contextlib.suppress(ValueError):  # An Equinox `State` that has handed on its values.
            for path, x in jax.tree.leaves_with_path(argument):
                if is_tracer(x) and x is not before[name].get(path, x) and id(x) not in returned:
                    warnings.warn(
                        f"The function changed {name}{jax.tree_util.keystr(path)} in place. As "
                        "under jax.jit, the change is lost. Return the changed argument.",
                        DroppedUpdateWarning,
                        stacklevel=2,
                    )
                    return result
    return result


def call_warning_of_changes(f: Callable[..., PyTree], /, *args: PyTree, **kwargs: PyTree) -> PyTree:
    """Call `f`, and warn if it changes an argument in place. `jax.vmap` drops such changes too."""
    result, changes = changed_in_place(f, args, kwargs)
    for place, argument in changes:
        if type(argument) not in (dict, list, tuple):  # Those are often used as scratch space.
            warnings.warn(
                f"The mapped function changed {place}, in its {type(argument).__name__}, in place. "
                "It works on a copy, so the change is lost. Return the new state, or write the "
                "step for the whole batch and use jaxcau.interop.nnx_chunked.",
                DroppedUpdateWarning,
                stacklevel=2,
            )
    return result
