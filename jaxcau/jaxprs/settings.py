"""JAX's `with` settings, such as `enable_x64`, kept for code that is traced later."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax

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
