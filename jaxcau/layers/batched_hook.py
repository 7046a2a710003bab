"""Running `_call_and_update_batched` as a function of the whole batch.

The batch size is not known while a layer is traced for one example, but the types of the call's
results must be. So the hook is traced ahead of time: for one example to get those types, and for a
batch of two to see which leaves it changes. The Python function is then bound as a primitive, and
is traced again once the batch is known.
"""

from collections.abc import Callable, Sequence

import jax

from jaxcau.aliases import PyTree
from jaxcau.jaxprs.lists import select, split_at
from jaxcau.jaxprs.tracing import Aval, run, types_of
from jaxcau.layers.leaf_uses import SHARED, Use, paths_of, uses_of
from jaxcau.layers.updates import Changes
from jaxcau.pooling.binding import bind_batch_function, output_type_of_one
from jaxcau.pooling.early_traces import ClosureError, EarlyTrace, trace_at_size
from jaxcau.pytrees.skeleton import Skeleton

HOOK = "_call_and_update"
BATCHED_HOOK = "_call_and_update_batched"

Invoke = Callable[..., tuple[PyTree, Changes]]
"""`(name of a hook, layer, args, keywords, keys) -> (output, changes)`."""


class _FlatHook:
    """A hook on flat operands. It returns the output's arrays, and then all the layer's leaves."""

    def __init__(self, invoke: Invoke, hook: str, arguments: Skeleton) -> None:
        self.invoke, self.hook, self.arguments = invoke, hook, arguments
        self.result: Skeleton
        self.changed: set[int] = set()

    def __call__(self, *operands: jax.Array) -> list[jax.Array]:
        tree = self.arguments.fill(operands)
        output, changes = self.invoke(self.hook, *tree)
        outputs, self.result = Skeleton.of(output)
        self.changed = set(changes)
        return [
            *outputs,
            *(changes.get(i, leaf) for i, leaf in enumerate(jax.tree.leaves(tree[0]))),
        ]


def run_batched_hook(
    invoke: Invoke, tree: tuple[PyTree, ...], *, has_plain_hook: bool
) -> tuple[PyTree, Changes]:
    """Call the layer `tree[0]`, whose batched hook runs once the batch is known."""
    layer = tree[0]
    name = f"{type(layer).__name__}.{BATCHED_HOOK}"
    operands, arguments = Skeleton.of(tree)
    avals, uses, paths = types_of(operands), uses_of(layer), paths_of(layer)
    batched = [use not in SHARED for use in select(uses_of(tree), arguments.is_data)]

    # One example's types come from the plain hook, or else from a batch of one.
    on_one = _FlatHook(invoke, HOOK if has_plain_hook else BATCHED_HOOK, arguments)
    first_batched = [flag and not has_plain_hook for flag in batched]
    jaxpr, captured = trace_at_size(name, on_one, avals, first_batched, 1)
    num_outputs = sum(on_one.result.is_data)
    per_example = [True] * num_outputs + [use is Use.CARRY for use in uses]
    out_avals = [
        output_type_of_one(name, aval, 1, flag and not has_plain_hook)
        for aval, flag in zip(jaxpr.out_avals, per_example, strict=True)
    ]

    on_two = _FlatHook(invoke, BATCHED_HOOK, arguments)
    early_trace = _try_batch_of_two(name, on_two, avals, batched)
    changed = on_one.changed | on_two.changed
    if early_trace is None:  # Without that trace, assume that all state and carries change.
        changed |= {i for i, use in enumerate(uses) if use in (Use.STATE, Use.CARRY)}
    returned = [True] * num_outputs + [i in changed for i in range(len(uses))]

    def on_batch(*batch: jax.Array) -> list[jax.Array]:
        hook = _FlatHook(invoke, BATCHED_HOOK, arguments)
        results = hook(*batch)
        if hook.result != on_one.result:
            raise ValueError(
                f"{name} returned {hook.result.structure}, but for one example the layer returns "
                f"{on_one.result.structure}. The outputs must differ only in their leading axis."
            )
        for position in hook.changed - changed:
            raise ValueError(
                f"{name} updates the field {paths[position]} at some batch sizes only. Update it "
                "at all of them."
            )
        return select(results, returned)

    results = bind_batch_function(
        name,
        on_batch,
        operands,
        per_example_in=batched,
        per_example_out=select(per_example, returned),
        out_avals=select(out_avals, returned),
        effects=jaxpr.effects | (set() if early_trace is None else early_trace.jaxpr.effects),
        early_trace=early_trace,
        advice="Each output must have the batch size, and then the shape of one example's output.",
        unbatched=(lambda *xs: select(run(jaxpr, *captured, *xs), returned))
        if has_plain_hook
        else None,
    )
    outputs, leaves = split_at(results, num_outputs)
    return on_one.result.fill(outputs), dict(zip(sorted(changed), leaves, strict=True))


def _try_batch_of_two(
    name: str, hook: _FlatHook, avals: Sequence[Aval], batched: Sequence[bool]
) -> EarlyTrace | None:
    """A trace that shows which leaves the hook changes. It need not work at this size."""
    try:
        return EarlyTrace.of(name, hook, avals, batched, 2)
    except ClosureError:
        raise
    except Exception:  # A real fault shows again when the hook runs on its batch.
        return None
