"""JAX's `with` settings, such as `enable_x64`, kept for code that is traced later."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax

from jaxcau.jaxprs.compat import Jaxpr
from jaxcau.jaxprs.tracing import all_equations

# Every setting that JAX exports, so that those of a later version are kept too.
_SWITCHES = [value for value in vars(jax).values() if isinstance(value, type(jax.enable_x64))]


@dataclasses.dataclass(frozen=True)
class Settings:
    """The values that JAX's settings had at one moment. `restored()` applies them again."""

    values: tuple[Any, ...]

    @classmethod
    def now(cls) -> "Settings":
        return cls(tuple(switch.value for switch in _SWITCHES))

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for switch, value in zip(_SWITCHES, self.values, strict=True):
                if switch.value != value:
                    stack.enter_context(switch(value))
            yield


@contextlib.contextmanager
def for_rewriting(jaxpr: Jaxpr) -> Iterator[None]:
    """The settings under which to turn `jaxpr` into loops.

    A part of it may have been traced under `enable_x64`. Without that, `jax.numpy` would round the
    totals and slices of that part to 32 bits.

    JAX's strict settings are for the user's code, which has passed them. The loops broadcast
    positions against rows, use a key once in each chunk, and start a maximum from minus infinity.
    """
    avals = (var.aval for eqn in all_equations(jaxpr) for var in eqn.outvars)
    dtypes = {aval.dtype for aval in avals if isinstance(aval, jax.core.ShapedArray)}
    is_wide = any(str(dtype) in ("float64", "int64", "uint64", "complex128") for dtype in dtypes)
    with (
        jax.enable_x64(is_wide or jax.enable_x64.value),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.debug_key_reuse(False),
        jax.debug_infs(False),
        jax.transfer_guard("allow"),
    ):
        yield
