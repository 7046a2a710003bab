"""`Layer`: a frozen dataclass and a pytree, whose calls find their batch."""

import abc
import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp

from jaxcau.aliases import PyTree
from jaxcau.layers import fields, hooks, pytree, trees, updates
from jaxcau.layers.fields import FieldKind
from jaxcau.layers.printing import describe
from jaxcau.layers.pytree import FieldLayout, Layout
from jaxcau.pytrees.statics import is_array, is_number

F = TypeVar("F", bound=Callable[..., PyTree])


class DroppedUpdateWarning(UserWarning):
    """A call lost a change of state or carry, or one made in place to an argument or a module."""


def _placeholder(hook: F) -> F:
    """Mark a hook of the base class, so that `hooks.defines` can tell it from an override."""
    hook.is_placeholder = True  # type: ignore[attr-defined]
    return hook


class _LayerType(abc.ABCMeta):
    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        # Fields can be assigned until the outermost __init__ has returned.
        layer = super().__call__(*args, **kwargs)
        _seal(layer)
        return layer


@dataclass_transform(
    eq_default=False,
    field_specifiers=(fields.state, fields.carry, fields.static, dataclasses.field),
)
class Layer(pytree.Node, metaclass=_LayerType):
    """A stateful function of one example.

    Declare fields as in a dataclass, and define `_call_and_update`. A plain field is a parameter;
    see `state`, `carry` and `static` for the others.

    >>> import jax, jax.numpy as jnp, jaxcau
    >>> class Center(jaxcau.Layer):
    ...     mean: jax.Array = jaxcau.state(default=0.0)
    ...
    ...     def _call_and_update(self, x):
    ...         mean = jaxcau.batch_mean(x)
    ...         return x - mean, self.replace(mean=mean)
    >>> ys, layer = jax.vmap(Center().call_and_update, out_axes=(0, None))(jnp.array([1.0, 3.0]))
    >>> ys.tolist(), float(layer.mean)
    ([-1.0, 1.0], 2.0)
    """

    _has_custom_init: ClassVar[bool] = False

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        for name in inspect.get_annotations(cls):
            if hasattr(Layer, name):
                raise TypeError(
                    f"{cls.__name__} cannot have a field named {name!r}, which would hide "
                    f"Layer.{name}. Choose another name."
                )
            if is_array(default := cls.__dict__.get(name)):
                setattr(cls, name, fields.declare(FieldKind.PARAMETER, default=default))
        cls._has_custom_init = cls._has_custom_init or "__init__" in cls.__dict__
        # With an __init__ of its own, a class may declare its fields in any order.
        has_init = cls._has_custom_init
        dataclasses.dataclass(cls, init=not has_init, kw_only=has_init, repr=False, eq=False)
        pytree.register(cls)

    # Hooks

    @_placeholder
    def _call_and_update(self, *args: PyTree, **kwargs: PyTree) -> tuple[PyTree, Self]:
        """Return `(output, updated layer)` for one example. Name `rng` to get the example's key."""
        raise NotImplementedError

    @_placeholder
    def _call_and_update_batched(self, *args: PyTree, **kwargs: PyTree) -> tuple[PyTree, Self]:
        """Optional: used in place of `_call_and_update` when the call has a batch.

        Every array argument and carry field has one leading batch axis, and `rng` is a batch of
        keys. Return batched outputs and one updated layer.
        """
        raise NotImplementedError

    # Calls

    def call_and_update(self, /, *args: PyTree, **kwargs: PyTree) -> tuple[PyTree, Self]:
        """`(output, updated layer)`. Leaves that the hook left alone are the same objects."""
        output, changes, _ = hooks.call_layer(self, args, kwargs)
        return output, updates.apply(self, changes)

    def call(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        """The output alone."""
        return hooks.call_layer(self, args, kwargs)[0]

    def update(self, /, *args: PyTree, **kwargs: PyTree) -> Self:
        """The updated layer alone."""
        return self.call_and_update(*args, **kwargs)[1]

    def __call__(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        """The output, with a warning if a change of state or carry is lost."""
        output, _, changes_state = hooks.call_layer(self, args, kwargs)
        if changes_state:
            warnings.warn(
                f"Calling {type(self).__name__} like a function drops an update of its state. Use "
                "call_and_update to keep it, call to drop it on purpose, or eval() first.",
                DroppedUpdateWarning,
                stacklevel=2,
            )
        return output

    # Copies

    def replace(self, /, **changes: PyTree) -> Self:
        """A copy with other values in the given fields."""
        cls, old = type(self), self._layout
        values = {field.name: getattr(self, field.name) for field in old.fields}
        for name in changes.keys() - values.keys():
            raise TypeError(f"{cls.__name__} has no field {name!r}. It has: {', '.join(values)}.")
        new = list(old.fields)
        for position, field in enumerate(old.fields):
            if field.name in changes:
                new[position], values[field.name] = _lay_out_replacement(
                    self, field, changes[field.name]
                )
        is_same = all(map(FieldLayout.is_same, new, old.fields))
        copy = object.__new__(cls)
        copy.__dict__.update(values)
        copy.__dict__["_layout"] = old if is_same else Layout(new, old.training, old.frozen)
        return copy

    @property
    def training(self) -> bool:
        """Whether the layer is in training mode. A frozen layer never is."""
        mode = self.__dict__.get("_layout")
        return mode is None or (mode.training and not mode.frozen)

    @property
    def is_frozen(self) -> bool:
        return self._layout.frozen

    def train(self) -> Self:
        """A copy with this layer and all below it in training mode, unless they are frozen."""
        return trees.set_mode(self, training=True)

    def eval(self) -> Self:
        """A copy with this layer and all below it in evaluation mode."""
        return trees.set_mode(self, training=False)

    def freeze(self) -> Self:
        """A copy that stays in evaluation mode, and whose parameters `split` does not count."""
        return trees.set_mode(self, frozen=True)

    def unfreeze(self) -> Self:
        """A copy with this layer and all below it unfrozen, in the mode that was last set."""
        return trees.set_mode(self, frozen=False)

    # Python protocols

    # The package sets this, since `nn.Sequential` is written on top of this class.
    _join_in_chain: ClassVar[Callable[[Callable[..., PyTree], Callable[..., PyTree]], Any]]

    def __rshift__(self, other: Callable[..., PyTree]) -> Any:
        """`nn.Sequential(self, other)`. A `Sequential` on either side is spliced in."""
        return Layer._join_in_chain(self, other)

    def __rrshift__(self, other: Callable[..., PyTree]) -> Any:
        return Layer._join_in_chain(other, self)

    def __setattr__(self, name: str, value: PyTree) -> None:
        if "_layout" in self.__dict__:
            raise dataclasses.FrozenInstanceError(
                f"Cannot assign to {type(self).__name__}.{name}: a layer is immutable. Use "
                f"layer.replace({name}=...), and in a hook return the result."
            )
        object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        raise dataclasses.FrozenInstanceError(
            f"Cannot delete {type(self).__name__}.{name}: a layer is immutable."
        )

    def __repr__(self) -> str:
        return self._description if "_layout" in self.__dict__ else object.__repr__(self)

    @functools.cached_property
    def _description(self) -> str:
        # Cached, because `jax.vmap(layer)` asks for it at every call.
        return describe(self)


def _seal(layer: Any) -> None:
    """Check the fields that `__init__` assigned, and set the layout, which ends assignment."""
    owner, assigned = type(layer).__name__, layer.__dict__
    declared = dataclasses.fields(layer) if dataclasses.is_dataclass(layer) else ()
    for name in assigned.keys() - {field.name for field in declared}:
        raise TypeError(
            f"{owner}.__init__ assigned {name!r}, which is not a field. Declare it in the class "
            f"body with a type: `{name}: ...`."
        )
    field_layouts = []
    for field in declared:
        value = assigned[field.name] if field.name in assigned else _default(owner, field)
        field_layout, assigned[field.name] = pytree.lay_out_field(
            owner, field.name, fields.kind_of(field), value
        )
        field_layouts.append(field_layout)
    assigned["_layout"] = Layout(field_layouts, training=True, frozen=False)


def _default(owner: str, field: dataclasses.Field[Any]) -> PyTree:
    if field.default is not dataclasses.MISSING:
        return field.default
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    raise TypeError(
        f"{owner}.__init__ did not assign the field {field.name!r}, which has no default."
    )


def _lay_out_replacement(
    layer: Layer, field: FieldLayout, value: PyTree
) -> tuple[FieldLayout, PyTree]:
    """The layout and the stored value of a field that `replace` sets."""
    old = getattr(layer, field.name)
    if field.had_leaves and _holds_only_labels(old) and _holds_only_labels(value):
        # A tree of axes or a mask, in which integers and bools stand for the arrays.
        return field, value
    if field.kind in (FieldKind.STATE, FieldKind.CARRY) and is_number(value) and is_array(old):
        value = jnp.asarray(value, jnp.result_type(old.dtype, value))
    return pytree.lay_out_field(type(layer).__name__, field.name, field.kind, value)


def _holds_only_labels(tree: PyTree) -> bool:
    return all(isinstance(leaf, int | str) for leaf in jax.tree.leaves(tree))
