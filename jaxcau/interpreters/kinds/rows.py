"""Converting between one array for each group, and one array in the order of the batch."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcau.interpreters.kinds.graph import Group, Symbol
from jaxcau.jaxprs.mapping import Axis


def take_rows(x: Any, positions: np.ndarray | None) -> Any:
    """Return `x[positions]`, as a slice if they are consecutive. None means all the rows."""
    if positions is None:
        return x
    if len(positions) and np.all(np.diff(positions) == 1):
        return x[positions[0] : positions[-1] + 1]
    return jnp.asarray(x).at[positions].get(mode="promise_in_bounds", unique_indices=True)


def join_rows(pieces: Sequence[Array], positions: Sequence[np.ndarray | None]) -> Any:
    """The inverse of `take_rows` for each of `positions`."""
    if len(pieces) == 1:
        return pieces[0]
    order = np.argsort(np.concatenate(positions))  # type: ignore[arg-type]
    return take_rows(jnp.concatenate(pieces), order)


def as_rows(x: Any, value: Symbol, group: Group) -> Any:
    """The array `x` of `value` with a row for each example of `group`, even if they are alike."""
    return x if value.mapped else Axis(None, group.size).broadcast(x)
