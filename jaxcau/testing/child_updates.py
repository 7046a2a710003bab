"""Finding the updates of child layers that a hook drops.

Every layer is replaced by a stand-in, an instance of a subclass that applies `checkpoint_name` to
each leaf that a call changes. The outer call is then traced, and its dead code removed. A name that
disappears marks an update that went nowhere.
"""

import dataclasses
import functools
import itertools
import traceback
from collections.abc import Callable, Iterator

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core
from jax.interpreters import partial_eval as pe

from jaxcau import Layer
from jaxcau.aliases import PyTree, PyTreeDef
from jaxcau.testing.comparing import NotApplicable, Violation
from jaxcau.testing.samples import is_array
from jaxcau.testing.subject import Subject, carry_names, named_leaves, over_batch

_HOOKS = "_call_and_update", "_call_and_update_batched"

# A user context is part of every cache key, so traces with names stay apart from those without.
_is_marking = jax.make_user_context(False)


def has_batched_hook(cls: type[Layer]) -> bool:
    return cls._call_and_update_batched is not Layer._call_and_update_batched


def _flatten_to_children(layer: Layer) -> tuple[list[PyTree], PyTreeDef]:
    return jax.tree.flatten(layer, lambda part: part is not layer and isinstance(part, Layer))


def layers_in(layer: Layer) -> Iterator[Layer]:
    """`layer`, and all the layers below it."""
    yield layer
    for part in _flatten_to_children(layer)[0]:
        if isinstance(part, Layer):
            yield from layers_in(part)


def check_child_updates(subject: Subject) -> None:
    """A hook must hand on the updates of the layers that it calls."""
    _, *below = layers = list(layers_in(subject.layer))
    if not below:
        raise NotApplicable
    watcher = _Watcher()
    call = functools.partial(subject.call, layer=watcher.stand_in(subject.layer))
    watcher.inspect(call, subject.params, subject.state, subject.example_types())
    if any(has_batched_hook(type(layer)) for layer in layers):
        batch = subject.example_types(subject.size)
        jax.jit(over_batch(call)).lower(subject.params, subject.state, batch)
    if watcher.dropped:
        lines = [
            f"{site} drops an update of {', '.join(dict.fromkeys(u.field for u in updates))}."
            for site, updates in itertools.groupby(watcher.dropped, lambda update: update.site)
        ]
        advice = "Call each child by call_and_update, and return the result in self.replace(...)."
        raise Violation("\n".join([*dict.fromkeys(lines), advice]))


@dataclasses.dataclass(frozen=True)
class _Update:
    field: str
    site: str
    is_carry: bool


class _Watcher:
    """Makes the stand-ins, and collects in `dropped` the updates that went nowhere."""

    def __init__(self) -> None:
        self.dropped: list[_Update] = []
        self._updates: dict[str, _Update] = {}
        # Cached, so that layers with equal pytree structures have stand-ins with equal ones.
        self._class_for = functools.cache(self._watching_class)

    def stand_in(self, layer: Layer) -> Layer:
        parts, structure = _flatten_to_children(layer)
        parts = [self.stand_in(part) if isinstance(part, Layer) else part for part in parts]
        copy = object.__new__(self._class_for(type(layer)))
        vars(copy).update(vars(structure.unflatten(parts)))
        return copy

    def inspect(self, call: Callable[..., tuple[PyTree, PyTree]], *args: PyTree) -> None:
        """Note the dropped updates of a `call` that returns `(output, what it keeps)`.

        State must reach what is kept. A carry need only be used: a hook may run a cell over a
        sequence, and have no need for the last memory.
        """

        def arrays(*args: PyTree) -> list[list[jax.Array]]:
            return [list(filter(is_array, jax.tree.leaves(part))) for part in call(*args)]

        with _is_marking(True):
            traced, (outputs, kept) = jax.make_jaxpr(arrays, return_shape=True)(*args)
        jaxpr = traced.jaxpr
        reaching, used = (
            set(_names_in(jaxpr, [flag] * len(outputs) + [True] * len(kept)))
            for flag in (False, True)
        )
        for name in _names_in(jaxpr):
            update = self._updates.get(name)
            if update and name not in (used if update.is_carry else reaching):
                self.dropped.append(update)

    def _watching_class(self, cls: type[Layer]) -> type[Layer]:
        def call_and_update(
            layer: Layer, /, *args: PyTree, **kwargs: PyTree
        ) -> tuple[PyTree, Layer]:
            output, new = cls.call_and_update(layer, *args, **kwargs)
            return output, self._mark_changes(layer, new)

        def call(layer: Layer, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
            return call_and_update(layer, *args, **kwargs)[0]

        @functools.wraps(cls._call_and_update_batched)
        def batched_hook(layer: Layer, /, *args: PyTree, **kwargs: PyTree) -> tuple[PyTree, Layer]:
            # It stays a Python function until the batch is known, so no outer jaxpr shows it.
            self.inspect(lambda: cls._call_and_update_batched(layer, *args, **kwargs))
            with _is_marking(False):  # Each trace of a batched hook must equal the last.
                return cls._call_and_update_batched(layer, *args, **kwargs)

        methods: dict[str, Callable[..., PyTree]] = {"call_and_update": call_and_update}
        for name in "call", "__call__":
            if getattr(cls, name) is getattr(Layer, name):
                methods[name] = call
        if has_batched_hook(cls):
            methods["_call_and_update_batched"] = batched_hook
        return type(cls.__name__, (cls,), methods)

    def _mark_changes(self, old: Layer, new: Layer) -> Layer:
        owner, site = type(old).__name__, _calling_hook()
        if site is None or not _is_marking.value:
            return new
        leaves, carries = named_leaves(owner, new), carry_names(owner, new)
        for field, before in named_leaves(owner, old).items():
            if leaves[field] is not before:
                name = f"update {len(self._updates)} of {field}"
                self._updates[name] = _Update(field, site, field in carries)
                leaves[field] = checkpoint_name(leaves[field], name)
        return jax.tree.structure(new).unflatten(leaves.values())


def _calling_hook() -> str | None:
    """The name and the current line of the innermost hook on the Python stack."""
    for frame, line in traceback.walk_stack(None):
        if (code := frame.f_code).co_name in _HOOKS:
            return f"{code.co_qualname} ({code.co_filename}, line {line})"
    return None


def _names_in(jaxpr: core.Jaxpr, used_outputs: list[bool] | None = None) -> Iterator[str]:
    """The names in `jaxpr`, at any depth. With `used_outputs`, only those that these depend on."""
    if used_outputs is None:
        yield from _walk(jaxpr, is_pruned=False)
    else:
        yield from _walk(pe.dce_jaxpr(jaxpr, used_outputs)[0], is_pruned=True)


def _walk(jaxpr: core.Jaxpr, is_pruned: bool) -> Iterator[str]:
    read = {id(var) for eqn in jaxpr.eqns for var in eqn.invars} | set(map(id, jaxpr.outvars))
    for eqn in jaxpr.eqns:
        operation = eqn.params.get("_prim")
        if eqn.primitive is core.primitives.name_p:
            yield eqn.params["name"]
        elif operation is not None and type(operation).__name__ == "CheckpointName":
            yield operation.name  # With jax_remat3.
        elif operation is not None:
            # JAX does not remove dead code inside a hijax operation, so that is done here.
            bodies = _bodies_of(operation.params)
            for body in bodies:
                used = [id(var) in read for var in eqn.outvars]
                if len(bodies) > 1 or len(used) != len(body.outvars):
                    used = [True] * len(body.outvars)  # Its outputs are not the operation's.
                yield from _names_in(body, used if is_pruned else None)
        for inner in core.jaxprs_in_params(eqn.params):
            yield from _walk(inner, is_pruned)


def _bodies_of(params: dict[str, object]) -> list[core.Jaxpr]:
    """A hijax operation holds its code as jaxprs, or as results of `jit(f).trace`."""
    opened = {k: p.jaxpr if isinstance(p, jax.stages.Traced) else p for k, p in params.items()}
    return list(core.jaxprs_in_params(opened))
