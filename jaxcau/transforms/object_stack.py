"""`ObjectStack`: mapping over objects that need not be alike."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Generic, TypeVar, overload

import jax
import numpy as np

from jaxcau.aliases import AxisSpec, PyTree
from jaxcau.jaxprs.tracing import is_tracer, types_of
from jaxcau.pytrees.axis_specs import flat_axes
from jaxcau.transforms.arguments import Arguments, check_callable, check_size
from jaxcau.transforms.kinds import Kind, Stacked, Statics, join_equal_kinds, stack_by_kind
from jaxcau.transforms.over_kinds import Outcome, combine, map_over_kinds

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class _Arrangement:
    """The static part of a stack. The kinds' structures are not in it, so that modes can be set."""

    statics: tuple[Statics, ...]
    kind_numbers: bytes = dataclasses.field(repr=False)
    """Each object's kind, as int32. Bytes are quick to hash and compare, which jit often does."""
    ranks: tuple[tuple[int, ...], ...] = dataclasses.field(default=(), repr=False)
    """The rank of each array when it was stacked. A higher rank now means added axes."""

    @functools.cached_property
    def positions(self) -> list[np.ndarray]:
        numbers = np.frombuffer(self.kind_numbers, np.int32)
        ends = np.cumsum(np.bincount(numbers, minlength=len(self.statics)))
        return np.split(np.argsort(numbers, kind="stable"), ends)[:-1]


@jax.tree_util.register_pytree_with_keys_class
class ObjectStack(Generic[T]):
    """A sequence of pytrees that may differ in structure, shape and dtype.

    Objects with equal structure, static leaves, shapes and dtypes are one *kind*, whose arrays are
    stacked. Python numbers are data; bools, strings and functions are static. The stack is a
    pytree with one leaf for each array of each kind, and maps with one `vmap` for each kind.

    >>> import jax.numpy as jnp, jaxcau
    >>> stack = jaxcau.ObjectStack(jnp.ones(2), jnp.ones(5), jnp.zeros(2))
    >>> stack.vmap(jnp.sum)().tolist()
    [2.0, 5.0, 0.0]
    """

    def __init__(self, *objects: T) -> None:
        self._set(stack_by_kind(objects))

    def _set(self, stacked: Sequence[Stacked]) -> "ObjectStack[PyTree]":
        numbers = np.zeros(sum(len(group.positions) for group in stacked), np.int32)
        for number, group in enumerate(stacked):
            numbers[group.positions] = number
        self._arrangement = _Arrangement(
            tuple(group.kind.statics for group in stacked), numbers.tobytes(), _ranks(stacked)
        )
        self.kinds = tuple(group.kind.build(group.data, with_statics=False) for group in stacked)
        """For each kind, its stacked arrays, with None in place of its static leaves."""
        return self

    def _stacked(self) -> list[Stacked]:
        stacked = []
        arrangement = self._arrangement
        for statics, tree, positions, ranks in zip(
            arrangement.statics, self.kinds, arrangement.positions, arrangement.ranks, strict=True
        ):
            kind, data = Kind.of(tree, statics)
            for x, rank in zip(data, ranks, strict=True):
                if hasattr(x, "shape"):
                    _check_objects_axis(x.shape, len(positions), rank)
            stacked.append(Stacked(kind, data, positions))
        return stacked

    def _updated(self, stacked: Sequence[Stacked]) -> "ObjectStack[PyTree]":
        """A stack with the same structure, and other arrays of the same types."""
        kinds = tuple(group.kind.build(group.data, with_statics=False) for group in stacked)
        return self.tree_unflatten(self._arrangement, [kinds])

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__.update(state)
        arrangement = self._arrangement
        if not arrangement.ranks:  # Pickles of version 0.1 have none.
            rows = zip(self.kinds, arrangement.statics, arrangement.positions, strict=True)
            stacked = [Stacked(*Kind.of(tree, statics), at) for tree, statics, at in rows]
            self._arrangement = dataclasses.replace(arrangement, ranks=_ranks(stacked))

    # As a pytree

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Hashable, PyTree]], _Arrangement]:
        return [(jax.tree_util.GetAttrKey("kinds"), self.kinds)], self._arrangement

    def tree_flatten(self) -> tuple[list[PyTree], _Arrangement]:
        return [self.kinds], self._arrangement

    @classmethod
    def tree_unflatten(
        cls, arrangement: _Arrangement, children: Iterable[PyTree]
    ) -> "ObjectStack[PyTree]":
        stack = object.__new__(cls)
        stack._arrangement, (stack.kinds,) = arrangement, children
        return stack

    # As a sequence

    @property
    def objects(self) -> tuple[T, ...]:
        """The objects in their original order, with arrays in place of Python numbers."""
        objects: list[PyTree] = [None] * len(self)
        for group in self._stacked():
            columns = [
                list(x) if hasattr(x, "shape") else [x] * len(group.positions) for x in group.data
            ]
            for row, position in enumerate(group.positions):
                objects[position] = group.kind.build(column[row] for column in columns)
        return tuple(objects)

    @property
    def stack(self) -> T | None:
        """One object with stacked arrays if all are alike, and otherwise None."""
        stacked = self._stacked()
        return stacked[0].kind.build(stacked[0].data) if len(stacked) == 1 else None

    def __len__(self) -> int:
        return len(self._arrangement.kind_numbers) // np.dtype(np.int32).itemsize

    def __iter__(self) -> Iterator[T]:
        return iter(self.objects)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> "ObjectStack[T]": ...
    def __getitem__(self, index: int | slice) -> "T | ObjectStack[T]":
        if isinstance(index, slice):
            return ObjectStack(*self.objects[index])
        position, number = self._locate(index)
        group = self._stacked()[number]
        row = int(np.searchsorted(group.positions, position))
        return group.kind.build(x[row] if hasattr(x, "shape") else x for x in group.data)

    def replace(self, index: int, new: T) -> "ObjectStack[T]":
        """A copy with `new` in place of the object at `index`. It may be of any kind.

        If it is of the old object's kind, the stack keeps its structure.

        >>> import jaxcau
        >>> stack = jaxcau.ObjectStack({"mass": 1.0}, {"mass": 2.0}).replace(0, {"radius": 3.0})
        >>> [list(body) for body in stack]
        [['radius'], ['mass']]
        """
        position, number = self._locate(index)
        stacked = self._stacked()
        if not all(hasattr(x, "shape") for group in stacked for x in group.data):
            raise ValueError(
                "This ObjectStack holds None or labels in place of arrays, as a half from "
                "jaxcau.split does. Replace the object in the whole stack, and then split it."
            )
        added = dataclasses.replace(stack_by_kind([new])[0], positions=np.array([position]))
        stacked[number] = stacked[number].without(position)
        # Its own kind comes first, since a change of mode may have made two kinds alike.
        candidates = (
            i for i in (number, *range(len(stacked))) if stacked[i].signature == added.signature
        )
        target = next(candidates, None)
        if target is None:
            stacked.append(added)
        else:
            (stacked[target],) = join_equal_kinds([stacked[target], added])
        if target == number:
            return self._updated(stacked)
        kept = [group for group in stacked if len(group.positions)]
        return object.__new__(ObjectStack)._set(sorted(kept, key=lambda group: group.positions[0]))

    def _locate(self, index: int) -> tuple[int, int]:
        """Return `index` as a non-negative position, and the number of that object's kind."""
        if is_tracer(index):
            raise TypeError(
                "The index into an ObjectStack is traced, but it decides the object's kind. Pass a "
                "Python int: under jit, make it a static argument."
            )
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"Index {index} is out of range for an ObjectStack of {len(self)}.")
        position = operator.index(index) % len(self)
        return position, int(np.frombuffer(self._arrangement.kind_numbers, np.int32)[position])

    def __repr__(self) -> str:
        return f"ObjectStack(objects={len(self)}, kinds={len(self.kinds)})"

    # Mapping

    def vmap(
        self,
        func: Callable[..., PyTree],
        in_axes: AxisSpec = 0,
        out_axes: AxisSpec = 0,
        *,
        axis_name: Hashable | None = None,
        chunk_size: int | None = None,
    ) -> Callable[..., PyTree]:
        """`func(object, *args)` for every object, with the results stacked in the objects' order.

        Pooling, shared layers, keys and collectives over `axis_name` span all the kinds.

        Args:
            in_axes: For the arguments after the object: one value for all, or one for each.
            out_axes: As for `jax.vmap`.
            chunk_size: Objects of one kind at a time, as for `vmap_chunked`.
        """
        run = self._mapper("vmap", func, in_axes, out_axes, axis_name, chunk_size)
        return lambda *args, **kwargs: combine(run(args, kwargs))

    def map(
        self,
        func: Callable[..., PyTree],
        in_axes: AxisSpec = 0,
        out_axes: AxisSpec = 0,
        *,
        axis_name: Hashable | None = None,
        chunk_size: int | None = None,
    ) -> Callable[..., PyTree]:
        """Like `vmap`, for results that differ between kinds. It returns an `ObjectStack` of them.

        `out_axes` may be a tree of 0 and None. Each 0 then gives a stack, and each None a value
        that all objects share: `(0, None)` suits a shared layer's `call_and_update`.
        """
        check_callable("ObjectStack.map", func)
        entries, spec = jax.tree.flatten(out_axes, is_leaf=lambda entry: entry is None)
        if any(entry not in (0, None) for entry in entries):
            raise ValueError(f"out_axes of ObjectStack.map holds 0 or None, but is {out_axes!r}.")

        def in_parts(*args: PyTree, **kwargs: PyTree) -> list[PyTree]:
            result = func(*args, **kwargs)
            flat_axes(out_axes, result, "out_axes")
            return spec.flatten_up_to(result)

        run = self._mapper("map", in_parts, in_axes, entries, axis_name, chunk_size)

        def mapped(*args: PyTree, **kwargs: PyTree) -> PyTree:
            by_entry = zip(*(outcome.children() for outcome in run(args, kwargs)), strict=True)
            return spec.unflatten(
                combine(outcomes) if entry is None else _stack_of(outcomes, self)
                for entry, outcomes in zip(entries, by_entry, strict=True)
            )

        return mapped

    def _mapper(
        self,
        method: str,
        func: Callable[..., PyTree],
        in_axes: AxisSpec,
        out_axes: AxisSpec,
        axis_name: Hashable,
        chunk_size: int | None,
    ) -> Callable[[tuple[PyTree, ...], dict[str, PyTree]], list[Outcome]]:
        check_callable(f"ObjectStack.{method}", func)
        most = check_size("chunk_size", chunk_size)

        def run(args: tuple[PyTree, ...], kwargs: dict[str, PyTree]) -> list[Outcome]:
            if not len(self):
                raise ValueError(
                    "Cannot map over an empty ObjectStack: with no object, the shape of the result "
                    "is unknown. Check len(stack) first."
                )
            axes = in_axes if isinstance(in_axes, tuple | list) else (in_axes,) * len(args)
            arguments = Arguments.of(args, kwargs, axes, len(self), "the number of objects")
            return map_over_kinds(
                func,
                self._stacked(),
                arguments,
                out_axes,
                axis_name,
                most,
                keeps_statics=method == "map",
            )

        return run


def _ranks(stacked: Sequence[Stacked]) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(getattr(x, "ndim", 1) for x in group.data) for group in stacked)


def _check_objects_axis(shape: tuple[int, ...], count: int, rank: int) -> None:
    """Raise unless the `count` objects are on the first axis of an array that had this `rank`."""
    if shape[:1] != (count,):
        raise ValueError(
            f"This ObjectStack has {count} objects of a kind, but one of their stacked arrays has "
            f"shape {shape}. Keep the leading axis when mapping over its leaves, and use a stack "
            "that came from vmap under vmap."
        )
    # vmap, scan and Jacobians put their axes in front, and push the objects' axis back.
    for axis in range(1, len(shape) - rank + 1):
        if shape[axis] == count and math.prod(shape[: axis + 1]) > 1:
            raise ValueError(
                f"An array of this ObjectStack has gained axes, and now has shape {shape}: its "
                f"{count} objects could be on axis 0 or on axis {axis}. Use a stack that came from "
                "vmap under vmap, or return stack.objects from the vmap and stack those. To add "
                "axes to each object, use stack.map."
            )


def _stack_of(outcomes: Sequence[Outcome], given: ObjectStack[PyTree]) -> ObjectStack[PyTree]:
    """Return the results of mapping over `given` as a new stack."""
    pieces = []
    for outcome in outcomes:
        kind, data = Kind.of(outcome.structure.unflatten(outcome.leaves))
        pieces.append(Stacked(kind, data, outcome.positions))
    # An update keeps the stack's structure, even if a change of mode has made two kinds alike.
    is_update = all(
        (new.kind, types_of(new.data)) == (old.kind, types_of(old.data))
        for new, old in zip(pieces, given._stacked(), strict=True)
    )
    if is_update:
        return given._updated(pieces)
    return object.__new__(ObjectStack)._set(join_equal_kinds(pieces))
