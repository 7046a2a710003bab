"""Declaring what each field of a layer is."""

import dataclasses
import enum
from typing import Any

_METADATA_KEY = "jaxcau"


class FieldKind(enum.Enum):
    PARAMETER = enum.auto()
    STATE = enum.auto()
    CARRY = enum.auto()
    STATIC = enum.auto()


def state(**options: Any) -> Any:
    """A field that the batch shares and calls update. No gradient flows in or out of it.

    Takes the options of `dataclasses.field`. Python numbers in it become arrays.
    """
    return declare(FieldKind.STATE, **options)


def carry(**options: Any) -> Any:
    """A field that each example has for itself, such as a hidden vector or a cache.

    It is differentiated, and counts as an input. Takes the options of `dataclasses.field`.
    """
    return declare(FieldKind.CARRY, **options)


def static(**options: Any) -> Any:
    """A hashable field that is part of the layer's structure, and is never traced.

    Takes the options of `dataclasses.field`.
    """
    return declare(FieldKind.STATIC, **options)


def declare(kind: FieldKind, **options: Any) -> Any:
    if hasattr(options.get("default"), "shape"):
        # dataclasses take an array for a mutable default and refuse it.
        default = options.pop("default")
        options["default_factory"] = lambda: default
    metadata = {**(options.pop("metadata", None) or {}), _METADATA_KEY: kind}
    return dataclasses.field(metadata=metadata, **options)


def kind_of(field: dataclasses.Field[Any]) -> FieldKind:
    return field.metadata.get(_METADATA_KEY, FieldKind.PARAMETER)
