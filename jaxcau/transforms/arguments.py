"""Checking the arguments of a map, and tracing its function for one example."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core

from jaxcau.aliases import AxisSpec, Leaf, PyTree, PyTreeDef
from jaxcau.jaxprs import compat
from jaxcau.jaxprs.compat import Jaxpr
from jaxcau.jaxprs.lists import select, substitute
from jaxcau.jaxprs.mapping import Size
from jaxcau.jaxprs.tracing import Aval
from jaxcau.pytrees.axis_specs import flat_axes
from jaxcau.pytrees.skeleton import Skeleton
from jaxcau.pytrees.statics import check_integer, is_array, is_number
from jaxcau.rules import closures, missing_batch


def check_size(name: str, value: object, *, least: int = 1) -> int | None:
    """Check an optional size, such as `chunk_size`. Any bad value is a `ValueError`."""
    if value is None:
        return None
    requirement = f"{name} must be None or an integer of at least {least}"
    return check_integer(value, requirement, least=least, wrong_type=ValueError)


def check_callable(caller: str, f: object) -> None:
    if not callable(f):
        raise TypeError(f"{caller} takes a function, not {type(f).__name__}.")


def check_sharded_flag(flag: object) -> None:
    if not (flag is None or isinstance(flag, bool | str | tuple)):
        raise TypeError(
            f"axis_0_is_sharded must be True, False, None or mesh axis names, but is {flag!r}."
        )


@dataclasses.dataclass(frozen=True)
class Arguments:
    """A function's arguments, flattened, with the axis to map in each leaf that has one."""

    leaves: list[Leaf]
    structure: PyTreeDef
    axes: list[int | None]
    size: Size
    """The length of the mapped axes. None if nothing is mapped and no size was given."""

    @classmethod
    def of(
        cls,
        args: tuple[PyTree, ...],
        kwargs: Mapping[str, PyTree],
        in_axes: AxisSpec,
        size: Size = None,
        size_name: str = "axis_size",
        *,
        sizes_may_differ: bool = False,
    ) -> "Arguments":
        """Flatten the arguments, and check that the mapped axes have one size.

        Keywords are mapped on axis 0, as by `jax.vmap`. `size_name` names `size` in errors. If
        the `sizes_may_differ`, the largest is taken.
        """
        with_paths, structure = jax.tree.flatten_with_path((args, kwargs))
        specs = flat_axes(in_axes, args, "in_axes")
        specs += [0] * (len(with_paths) - len(specs))
        sizes = {} if size is None else {size: size_name}
        axes: list[int | None] = []
        for (path, leaf), axis in zip(with_paths, specs, strict=True):
            if axis is not None:
                name = ("args", "kwargs")[path[0].idx] + jax.tree_util.keystr(path[1:])
                if not (is_array(leaf) and -leaf.ndim <= axis < leaf.ndim):
                    found = f"has shape {leaf.shape}" if is_array(leaf) else f"is {leaf!r}"
                    raise ValueError(
                        f"in_axes asks for axis {axis} of {name}, which {found}. Give None for "
                        "what is not mapped."
                    )
                axis %= leaf.ndim
                sizes.setdefault(leaf.shape[axis], f"axis {axis} of {name}")
            axes.append(axis)
        if sizes_may_differ and all(isinstance(length, int) for length in sizes):
            sizes = dict.fromkeys(sorted(sizes)[-1:], "")
        if len(sizes) > 1:
            found = ", but ".join(f"{where} is {length}" for length, where in sizes.items())
            raise ValueError(f"The mapped axes must have one size: {found}.")
        return cls([leaf for _, leaf in with_paths], structure, axes, next(iter(sizes), None))

    @classmethod
    def all_arrays(cls, args: tuple[PyTree, ...], kwargs: Mapping[str, PyTree]) -> "Arguments":
        """Flatten the arguments, and count each array as mapped along its first axis."""
        leaves, structure = jax.tree.flatten((args, kwargs))
        axes = [0 if is_array(leaf) and leaf.ndim else None for leaf in leaves]
        return cls(leaves, structure, axes, None)

    @property
    def is_mapped(self) -> list[bool]:
        return [axis is not None for axis in self.axes]

    @property
    def mapped(self) -> list[Array]:
        return select(self.leaves, self.is_mapped)

    @property
    def mapped_axes(self) -> list[int]:
        return [axis for axis in self.axes if axis is not None]

    def rows(self) -> list[Array]:
        """The mapped leaves, with their axis first."""
        pairs = zip(self.mapped, self.mapped_axes, strict=True)
        return [jnp.moveaxis(x, axis, 0) if axis else x for x, axis in pairs]

    def with_mapped(self, values: Sequence[Array]) -> tuple[PyTree, PyTree]:
        """`(args, kwargs)`, with `values` in place of the mapped leaves."""
        return self.structure.unflatten(substitute(self.leaves, self.is_mapped, values))


@dataclasses.dataclass(frozen=True)
class Example:
    """A function traced for one example."""

    jaxpr: Jaxpr
    """`(*captured, *mapped leaves) -> the traced leaves of the result`."""
    captured: list[Array]
    result: Skeleton
    """The result, without the leaves that the jaxpr returns."""
    axes: list[int | None]
    """The axis that `out_axes` gives to each leaf of the result."""


def trace_example(
    function: Callable[..., PyTree],
    avals: Sequence[Aval],
    out_axes: AxisSpec,
    axis_name: Hashable,
    size: int,
    *,
    keeps_statics: bool = False,
) -> Example:
    """Trace `function` for one example, with `axis_name` bound at the whole batch's size.

    With `keeps_statics`, a result such as a string or a bool stays static even where `out_axes`
    gives it an axis.
    """
    found: list[Any] = []

    def flat_function(*xs: Array) -> list[Array]:
        result = function(*xs)
        leaves, structure = jax.tree.flatten(result)
        axes = flat_axes(out_axes, result, "out_axes")
        traced = []
        for leaf, axis in zip(leaves, axes, strict=True):
            is_value = is_array(leaf) or (
                is_number(leaf) and not (keeps_statics and isinstance(leaf, bool))
            )
            if axis is not None and not (is_value or keeps_statics):
                raise TypeError(
                    f"out_axes asks for axis {axis} of {leaf!r}, which is not an array."
                )
            if axis is not None and is_value and not -jnp.ndim(leaf) - 1 <= axis <= jnp.ndim(leaf):
                raise ValueError(
                    f"out_axes asks for axis {axis}, but one example's result has shape "
                    f"{jnp.shape(leaf)}."
                )
            traced.append(isinstance(leaf, jax.core.Tracer) or (is_value and axis is not None))
        outputs, skeleton = Skeleton.from_leaves(structure, leaves, traced)
        found[:] = skeleton, axes
        closures.end_of_function()
        return outputs

    axis_env = [] if axis_name is None else [(axis_name, size)]
    closed = jax.make_jaxpr(flat_function, axis_env=axis_env)(*avals)
    missing_batch.guard_outer_branch("The mapped function", closed)
    return Example(compat.constants_as_inputs(compat.bare(closed)), list(closed.consts), *found)


def example_type(x: Array, axis: int = 0) -> Aval:
    """Return the type of one example of the batch `x`, which is that of `x` without `axis`."""
    return core.mapped_aval(x.shape[axis], axis, jax.typeof(x))


def also_a_decorator(transform: Callable[..., Any]) -> Callable[..., Any]:
    """Let `transform(f, **options)` also be written as `@transform(**options)`."""

    @functools.wraps(transform)
    def wrapped(*args: Any, **options: Any) -> Any:
        if args or "f" in options:
            return transform(*args, **options)
        return functools.partial(transform, **options)

    return wrapped
