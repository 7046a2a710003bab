"""Running a layer's hook inside its call."""

import functools
import inspect
from collections.abc import Callable

import jax

from jaxcau import calls
from jaxcau.aliases import PyTree
from jaxcau.layers import pytree, updates
from jaxcau.layers.batched_hook import BATCHED_HOOK, HOOK, run_batched_hook
from jaxcau.layers.leaf_uses import SHARED, Use, uses_of
from jaxcau.layers.updates import Changes
from jaxcau.pooling.keys import check_key
from jaxcau.primitives.index import key_for_example
from jaxcau.pytrees.statics import is_key


def call_layer(
    layer: pytree.Node, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]
) -> tuple[PyTree, Changes, bool]:
    """Bind one `layer_cau_p` equation whose body runs the layer's hook.

    Returns the output, the changed leaves, and whether any of those is state or carry.
    """
    cls = type(layer)
    hooks = tuple(getattr(cls, name) for name in (HOOK, BATCHED_HOOK) if defines(cls, name))
    if not hooks:
        raise NotImplementedError(
            f"{cls.__name__} cannot be called: define {HOOK}(self, ...), returning (output, layer)."
        )
    has_rng = "rng" in kwargs
    rng = kwargs.pop("rng", None)
    if rng is not None:
        check_key(rng, f"rng of {cls.__name__}")
    keys = {"rng": rng} if has_rng and any(takes(hook, "rng") for hook in hooks) else {}
    # A dict forgets the order of the keywords when it is flattened, and a hook may rely on it.
    tree = layer, args, tuple(kwargs.items()), keys

    def holds_no_layers() -> bool:
        parts = jax.tree.leaves((pytree.flatten(layer)[0], tree[1:]), is_leaf=pytree.is_node)
        return not any(map(pytree.is_node, parts))

    (output, stateful, changes), origins = calls.call_with_origins(
        cls.__name__, _run_hooks, tree, _tagging, identity=hooks, is_innermost=holds_no_layers
    )
    # An origin is the position of the input that an output merely repeats. The layer's leaves come
    # first in `tree`, so a leaf whose origin is its own position has not changed after all.
    pairs = zip(sorted(changes), origins[len(origins) - len(changes) :], strict=True)
    changes = {position: changes[position] for position, origin in pairs if origin != position}
    return output, changes, not stateful.isdisjoint(changes)


def defines(cls: type, hook: str) -> bool:
    return not getattr(getattr(cls, hook), "is_placeholder", False)


@functools.lru_cache(maxsize=1024)
def _signature(hook: Callable[..., PyTree]) -> inspect.Signature:
    return inspect.signature(hook)


def takes(hook: Callable[..., PyTree], keyword: str) -> bool:
    parameters = _signature(hook).parameters
    return keyword in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _tagging(tree: tuple[PyTree, ...]) -> calls.Tagging:
    """Which leaves count as inputs, and which as the layer, when a vmap is tested for the batch.

    Arguments and carries are inputs, unless they are keys. `rng=` counts as neither.
    """
    *data, keys = tree
    pairs = zip(jax.tree.leaves(data), uses_of(data), strict=True)
    flags = [(use not in SHARED and not is_key(leaf), use in SHARED) for leaf, use in pairs]
    flags += [(False, False)] * len(jax.tree.leaves(keys))
    return calls.Tagging([is_input for is_input, _ in flags], [shared for _, shared in flags])


def _run_hooks(*tree: PyTree) -> tuple[PyTree, frozenset[int], Changes]:
    """The body of the equation. `tree` is `(layer, args, keywords, keys)`.

    Returns the output, the positions of the changed leaves that are state or carry, and the
    changes.
    """
    leaves, structure = jax.tree.flatten(tree)
    uses = uses_of(tree)
    layer, args, keywords, keys = structure.unflatten(updates.detach_state(leaves, uses))
    tree = layer, args, keywords, jax.tree.map(key_for_example, keys)
    cls = type(layer)
    if defines(cls, BATCHED_HOOK):
        output, changes = run_batched_hook(_invoke, tree, has_plain_hook=defines(cls, HOOK))
    else:
        output, changes = _invoke(HOOK, *tree)
    stateful = frozenset(i for i in changes if uses[i] in (Use.STATE, Use.CARRY))
    return output, stateful, updates.guard(layer, changes)


def _invoke(
    name: str,
    layer: pytree.Node,
    args: tuple[PyTree, ...],
    keywords: tuple[tuple[str, PyTree], ...],
    keys: dict[str, jax.Array | None],
) -> tuple[PyTree, Changes]:
    """Call the hook `name` as plain Python, and check what it returns."""
    hook = getattr(type(layer), name)
    kwargs = dict(keywords) | (keys if takes(hook, "rng") else {})
    try:
        _signature(hook).bind(layer, *args, **kwargs)
    except TypeError as error:
        expected = ", ".join(list(_signature(hook).parameters)[1:])
        raise TypeError(
            f"{type(layer).__name__} was called wrongly: {error}. Its {name} takes ({expected})."
        ) from None
    # The hook gets a copy, so that a list or dict that it changes in place counts as an update.
    leaves, structure = jax.tree.flatten(layer)
    result = hook(structure.unflatten(leaves), *args, **kwargs)
    output, changes = updates.unpack(layer, name, result)
    return output, updates.keep_types(layer, name, changes)
