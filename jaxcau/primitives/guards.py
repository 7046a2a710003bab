"""Two identity primitives for a layer's state: it has no gradient, and it stays shared.

State is *shared* if the whole batch has one value of it, so that it is not mapped. Each primitive
takes many arrays at once, so that a large model adds one equation and not one for each leaf.
"""

from collections.abc import Sequence

from jax import Array
from jax.extend import core
from jax.typing import ArrayLike

detach_p = core.Primitive("detach")
"""`detach_p.bind(*values)` is `values`, with zero derivative."""
detach_p.multiple_results = True
detach_p.def_abstract_eval(lambda *avals: avals)

keep_shared_p = core.Primitive("keep_shared")
"""`keep_shared_p.bind(*new, *old, errors=)` is `new`.

On a batch axis it raises `errors[i]` if `new[i]` is mapped and `old[i]` is not.
"""
keep_shared_p.multiple_results = True
keep_shared_p.def_abstract_eval(lambda *avals, errors: avals[: len(errors)])


class Error(str):
    """An error message that stays short in a printed jaxpr."""

    def __repr__(self) -> str:
        return "..."


class BranchError(Error):
    """The message of a guard on a branch tag. Nothing reads that guard's result, so it is not dead
    code, and any outer batch axis may be the one that maps the tag."""


def detach(values: Sequence[Array]) -> list[Array]:
    return list(detach_p.bind(*values)) if values else []


def keep_shared(
    new: Sequence[ArrayLike], old: Sequence[ArrayLike], errors: Sequence[str]
) -> list[Array]:
    return list(keep_shared_p.bind(*new, *old, errors=tuple(map(Error, errors)))) if new else []
