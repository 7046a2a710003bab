"""A pickle names modules and classes. This keeps those of earlier releases loadable."""

import importlib
import sys
import types

_MOVED: dict[str, tuple[str, dict[str, str]]] = {
    # The old module: the new one, and the names in it that have changed.
    "fields": ("layers.fields", {"Kind": "FieldKind"}),
    "interpreters.cuts.chunks": ("interpreters.ways.chunks", {}),
    "interpreters.cuts.families": ("interpreters.ways.families", {}),
    "interpreters.cuts.families.foreign": ("interpreters.ways.families.foreign", {}),
    "interpreters.cuts.ways": ("interpreters.ways.way", {}),
    "interpreters.plan.report": ("interpreters.fit.reports.whole_arrays", {}),
    "keys": ("pooling.keys", {}),
    "layer": ("layers.layer", {}),
    "layout": ("layers.pytree", {}),
    "trees": ("layers.trees", {}),
    "whole_batches": ("pooling.whole_batch", {}),
}


def register_old_modules() -> None:
    for old, (new, renamed) in _MOVED.items():
        names = vars(importlib.import_module(f"jaxcau.{new}"))
        module = sys.modules[f"jaxcau.{old}"] = types.ModuleType(f"jaxcau.{old}")
        vars(module).update({name: x for name, x in names.items() if not name.startswith("__")})
        vars(module).update({before: names[now] for before, now in renamed.items()})
