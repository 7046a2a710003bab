"""A layer as a pytree: which parts of its fields are leaves, and which are structure.

That is decided when a field is set, and kept in a `Layout`. So a tree with the layer's structure
can hold anything at its leaves: axes, masks, None.
"""

import dataclasses
import operator
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxcau.aliases import Leaf, PyTree, PyTreeDef
from jaxcau.jaxprs.lists import select, substitute
from jaxcau.layers.fields import FieldKind
from jaxcau.pytrees.statics import Reduced, is_array, is_number, picklable, spelling, static_key
from jaxcau.pytrees.structures import HashedKey, KeyedAux


class Node:
    """An object whose attributes a `Layout` describes. `Layer` is the only subclass."""

    _layout: "Layout"

    def __reduce__(self) -> Reduced:
        children, layout = flatten(self)
        return Layout.unflatten, (layout, type(self), children)

    def _upgraded(self) -> Self:
        """Convert a node that was loaded from the first pickle format. Subclasses override this."""
        return self


def is_node(value: object) -> bool:
    return isinstance(value, Node)


@dataclasses.dataclass(frozen=True, eq=False)
class FieldLayout:
    """Which parts of one field are static.

    For the value `(weight, "relu")`, `is_static` is `(False, True)` and `statics` is `("relu",)`.
    The pytree's child is then `(weight, None)`. Pickles hold these attributes by position.
    """

    name: str
    kind: FieldKind
    structure: PyTreeDef = None
    """For a field with any static part: its structure, down to the layers in it."""
    is_static: tuple[bool, ...] = ()
    statics: tuple[object, ...] = ()
    floats: frozenset[str] = frozenset()
    """The paths that held Python floats. They are not trained, even once jit made them arrays."""

    had_leaves: bool = False
    """Whether the field held arrays or floats, and nothing static, when it was set."""

    @property
    def is_constant(self) -> bool:
        """The whole field is one static value, so it is not a child of the pytree."""
        return self.is_static == (True,) and self.structure.num_nodes == 1

    def key(self) -> Hashable:
        statics = tuple(map(static_key, self.statics))
        # A structure raises when it is compared with None.
        structure = (self.structure, spelling(self.structure)) if self.is_static else ()
        return self.name, self.kind, structure, self.is_static, statics, self.floats

    def is_same(self, other: "FieldLayout") -> bool:
        """Whether `other` can replace this layout.

        Equal static values are not enough, because flattening finds them by identity.
        """
        is_identical = not self.is_static or all(map(operator.is_, self.statics, other.statics))
        return self is other or (is_identical and self.key() == other.key())

    def __reduce__(self) -> Reduced:
        named = dataclasses.replace(self, statics=tuple(map(picklable, self.statics)))
        return FieldLayout, tuple(getattr(named, field.name) for field in dataclasses.fields(self))

    def without_statics(self, value: PyTree) -> PyTree:
        return self._swap(value, self.statics, [None] * len(self.statics))

    def with_statics(self, value: PyTree) -> PyTree:
        return self._swap(value, [None] * len(self.statics), self.statics)

    def _swap(self, value: PyTree, olds: Sequence[object], news: Sequence[object]) -> PyTree:
        """`value`, with each of `olds` replaced by its partner in `news` in the static places."""
        # Any other value there came from a `jax.tree.map` that treats None as a leaf, and is kept.
        parts = self.structure.flatten_up_to(value)
        rows = zip(select(parts, self.is_static), olds, news, strict=True)
        swapped = [new if part is old else part for part, old, new in rows]
        return self.structure.unflatten(substitute(parts, self.is_static, swapped))


def lay_out_field(
    owner: str, name: str, kind: FieldKind, value: PyTree
) -> tuple[FieldLayout, PyTree]:
    """Decide the layout of a field. Returns it, and the value to store."""
    if kind in (FieldKind.STATE, FieldKind.CARRY):
        value = jax.tree.map(_number_to_array, value, is_leaf=is_node)
    is_leaf = (lambda _: True) if kind is FieldKind.STATIC else is_node
    with_paths, structure = jax.tree.flatten_with_path(value, is_leaf=is_leaf)
    parts = [part for _, part in with_paths]
    is_static = tuple(kind is FieldKind.STATIC or not _stays_dynamic(part) for part in parts)
    floats = frozenset(
        jax.tree_util.keystr(path)
        for path, part in with_paths
        if kind is FieldKind.PARAMETER and type(part) in (float, complex)
    )
    if not any(is_static):
        return FieldLayout(name, kind, floats=floats, had_leaves=any(map(_is_leaf, parts))), value
    layout = FieldLayout(name, kind, structure, is_static, tuple(select(parts, is_static)), floats)
    try:
        layout.key()
    except TypeError as error:
        raise TypeError(
            f"{owner}.{name} is static, so it must be hashable ({error}). Keep arrays in a field "
            "that is not static(), and use tuples, frozen dataclasses or pytrees for the rest."
        ) from None
    return layout, value


def _number_to_array(value: Leaf) -> Leaf:
    # Not weakly typed, or the first update would change its type.
    return jnp.asarray(value, jnp.result_type(value)) if is_number(value) else value


def _stays_dynamic(part: object) -> bool:
    return is_node(part) or _is_leaf(part)


def _is_leaf(part: object) -> bool:
    return is_array(part) or type(part) in (float, complex)


class Layout(KeyedAux):
    """The auxiliary data of a layer's pytree node. Built once, so that flattening is quick."""

    def __init__(self, fields: Sequence[FieldLayout], training: bool, frozen: bool) -> None:
        self.fields, self.training, self.frozen = tuple(fields), training, frozen
        self.key = HashedKey((tuple(field.key() for field in fields), training, frozen))
        self.children = [field for field in fields if not field.is_constant]
        self._names = [field.name for field in self.children]
        self._keys = list(map(jax.tree_util.GetAttrKey, self._names))
        self._partly_static = [
            (i, field) for i, field in enumerate(self.children) if field.is_static
        ]
        self._constants = {field.name: field.statics[0] for field in fields if field.is_constant}
        self._constants["_layout"] = self
        # attrgetter returns a tuple only for two or more names. `flatten` drops the two extra ones.
        self._read = operator.attrgetter(*self._names, "_layout", "_layout")
        self._modes: dict[tuple[bool, bool], Layout] = {(training, frozen): self}

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self.key == other.key

    def __reduce__(self) -> Reduced:
        return Layout, (self.fields, self.training, self.frozen)

    def __deepcopy__(self, memo: dict[int, object]) -> "Layout":
        return self  # A copy of a function would not equal the original.

    def __repr__(self) -> str:
        def describe(field: FieldLayout) -> str:
            floats = " (Python float)" if field.floats else ""
            statics = "=" + ",".join(map(repr, field.statics)) if field.statics else ""
            return field.name + statics + floats

        mode = ["training" if self.training else "eval"] + ["frozen"] * self.frozen
        return f"({', '.join(map(describe, self.fields))}; {', '.join(mode)})"

    def with_mode(self, training: bool, frozen: bool) -> "Layout":
        if (training, frozen) not in self._modes:
            other = Layout(self.fields, training, frozen)
            other._modes = self._modes
            self._modes[training, frozen] = other
        return self._modes[training, frozen]

    def build(self, cls: type, children: Iterable[PyTree]) -> Node:
        """Load a pickle of the first format, which names this method. Nothing else calls it."""
        return self.unflatten(cls, children)._upgraded()

    def unflatten(self, cls: type, children: Iterable[PyTree]) -> PyTree:
        """An instance of `cls` with these children. It does not run `__init__`."""
        node: Any = object.__new__(cls)
        attributes = node.__dict__
        attributes.update(self._constants)
        attributes.update(zip(self._names, children))  # noqa: B905  (a hot path)
        for _, field in self._partly_static:
            attributes[field.name] = field.with_statics(attributes[field.name])
        return node


def flatten(node: Node) -> tuple[Sequence[PyTree], Layout]:
    """The children of `node`, with None in place of the static parts, and its layout."""
    layout = node._layout
    children: Any = layout._read(node)[:-2]
    if layout._partly_static:
        children = list(children)
        for i, field in layout._partly_static:
            try:
                children[i] = field.without_statics(children[i])
            except ValueError as error:
                raise ValueError(
                    f"{type(node).__name__}.{field.name} was changed in place, and no longer has "
                    f"the structure that it was built with. Use replace({field.name}=...) with a "
                    "new list or dict."
                ) from error
    return children, layout


def register(cls: type[Node]) -> None:
    """Make `cls` a pytree node, whose auxiliary data is its `Layout`."""

    def flatten_with_keys(node: Node) -> tuple[list[tuple[Hashable, PyTree]], Layout]:
        children, layout = flatten(node)
        return list(zip(layout._keys, children, strict=True)), layout

    jax.tree_util.register_pytree_with_keys(
        cls, flatten_with_keys, lambda layout, children: layout.unflatten(cls, children), flatten
    )
