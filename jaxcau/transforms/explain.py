"""`explain`: what each call pools over, and what each chunked map does."""

import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
from jax import Array
from jax.extend import core

from jaxcau.aliases import PyTree
from jaxcau.interpreters.fit.lowering import describe_chunked
from jaxcau.jaxprs.compat import Jaxpr
from jaxcau.jaxprs.lists import select, substitute
from jaxcau.jaxprs.mapping import Size
from jaxcau.jaxprs.surroundings import Surroundings
from jaxcau.jaxprs.tracing import all_equations, inner_jaxprs, is_tracer, pruned, trace, types_of
from jaxcau.primitives.axes import BATCH, Label
from jaxcau.primitives.call import layer_cau_p
from jaxcau.primitives.chunked import chunked_p
from jaxcau.primitives.probe import call_path, probe_p
from jaxcau.pytrees.skeleton import Skeleton
from jaxcau.pytrees.statics import is_array
from jaxcau.rules import missing_batch
from jaxcau.transforms.jit import Jitted, report_of


class Report(str):
    """Text that shows as itself at a prompt."""

    def __repr__(self) -> str:
        return str(self)


def explain(f: Callable[..., PyTree], /, *args: PyTree, **kwargs: PyTree) -> Report:
    """Trace `f(*args, **kwargs)` without running it, and report on its layers and chunked maps.

    Arrays may be given as `jax.ShapeDtypeStruct`. A call that would raise when run raises here.

    >>> import jax, jax.numpy as jnp, jaxcau
    >>> tasks = jax.vmap(jax.vmap(jaxcau.nn.BatchNorm(3).call), axis_name="task")
    >>> jaxcau.explain(tasks, jnp.ones((2, 8, 3)))
    BatchNorm: pools over 8 examples; axes: 'task' 2 (independent), unnamed 8 (batch)
    """
    if isinstance(f, Jitted):
        return Report(report_of(f, args, kwargs))
    data, skeleton = Skeleton.of((args, kwargs))
    traced = list(map(is_array, data))

    def flat_function(*arrays: Array) -> list[Array]:
        full_args, full_kwargs = skeleton.fill(substitute(data, traced, arrays))
        return list(filter(is_tracer, jax.tree.leaves(f(*full_args, **full_kwargs))))

    with call_path(()):
        jaxpr, _ = trace(flat_function, types_of(select(data, traced)), "explain")

    around = Surroundings.of_arguments(select(data, traced))
    lines = [describe_chunked(around, **eqn.params) for eqn in _outermost_chunked(pruned(jaxpr))]
    probes: dict[Hashable, dict[str, Any]] = {}
    for eqn in all_equations(jaxpr):
        if eqn.primitive is layer_cau_p:
            missing_batch.check_has_batch(
                eqn.params["name"], eqn.params["body"], eqn.params["met_ambiguous_axis"]
            )
        elif eqn.primitive is probe_p:
            probes.setdefault((eqn.params["serial"], eqn.params["axes"]), eqn.params)

    axes_by_path = {}
    for probe in probes.values():
        path, axes = probe["path"], probe["axes"]
        axes_by_path[path] = axes
        # A pooling function that only inherits its layer's axes tells nothing new.
        if not (path[-1].startswith("batch_") and axes_by_path.get(path[:-1]) == axes):
            text = path[-1] if probe["pools"] is None else _describe(path[-1], probe["pools"], axes)
            lines += ["  " * (len(path) - 1) + line for line in text.splitlines()]
    return Report("\n".join(lines) or "No layer calls, pooling or chunked maps.")


def _outermost_chunked(jaxpr: Jaxpr) -> Iterator[core.JaxprEqn]:
    for eqn in jaxpr.eqns:
        if eqn.primitive is chunked_p:
            yield eqn
        else:
            for inner in inner_jaxprs(eqn):
                yield from _outermost_chunked(inner)


def _describe(name: str, pools: bool, axes: tuple[tuple[Label, Size], ...]) -> str:
    count = math.prod(size for label, size in axes if label.role is BATCH)
    summary = f"pools over {count} example{'s' * (count != 1)}" if pools else "does not pool"
    described = ", ".join(_describe_axis(label, size) for label, size in axes)
    return f"{name}: {summary}; axes: {described or 'none'}"


def _describe_axis(label: Label, size: Size) -> str:
    is_unnamed = label.user_name is None or type(label.user_name) is object
    role = "batch" if label.role is BATCH else "independent"
    return f"{'unnamed' if is_unnamed else repr(label.user_name)} {size} ({role})"
