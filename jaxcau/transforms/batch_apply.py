"""`BatchApply`: treating several leading axes as one batch axis."""

import math
from collections.abc import Callable

import jax

from jaxcau.aliases import AxisSpec, PyTree
from jaxcau.layers.leaf_uses import paths_of
from jaxcau.pytrees.axis_specs import flat_axes
from jaxcau.pytrees.statics import check_integer, is_array
from jaxcau.transforms.arguments import check_callable


class BatchApply:
    """Merges the leading axes of the arguments, calls `f`, and splits those of its outputs.

    Arrays with fewer than `num_dims` axes, and leaves that are not arrays, pass untouched. Around
    a vmapped layer, pooling spans all the merged axes:

    >>> import jax, jax.numpy as jnp, jaxcau
    >>> step = jax.vmap(jaxcau.nn.BatchNorm(1).call_and_update, out_axes=(0, None))
    >>> ys, layer = BatchApply(step, out_axes=(0, None))(jnp.arange(6.0).reshape(2, 3, 1))
    >>> ys.shape, round(float(layer.mean[0]), 2)
    ((2, 3, 1), 0.25)

    Args:
        f: A function of arrays with one leading batch axis.
        num_dims: How many leading axes to merge.
        in_axes: A prefix of the positional arguments: 0 for what is merged, and None for what is
            passed whole. Keywords are always merged.
        out_axes: The same for the outputs.
    """

    def __init__(
        self,
        f: Callable[..., PyTree],
        num_dims: int = 2,
        *,
        in_axes: AxisSpec = 0,
        out_axes: AxisSpec = 0,
    ) -> None:
        check_callable("BatchApply", f)
        self.f = f
        self.num_dims: int = check_integer(
            num_dims, "num_dims of BatchApply must be an integer of at least 1"
        )
        self.in_axes = in_axes
        self.out_axes = out_axes

    def __call__(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten((args, kwargs))
        merged = _is_merged(self.in_axes, args, "in_axes")
        merged += [True] * (len(leaves) - len(merged))
        shapes = {
            position: leaf.shape[: self.num_dims]
            for position, leaf in enumerate(leaves)
            if merged[position] and is_array(leaf) and leaf.ndim >= self.num_dims
        }
        leading = self._common_shape(shapes, args, kwargs)
        for position in shapes:
            leaf = leaves[position]
            leaves[position] = leaf.reshape(math.prod(leading), *leaf.shape[self.num_dims :])
        args, kwargs = structure.unflatten(leaves)
        return self._split(self.f(*args, **kwargs), leading)

    def _common_shape(
        self,
        shapes: dict[int, tuple[int, ...]],
        args: tuple[PyTree, ...],
        kwargs: dict[str, PyTree],
    ) -> tuple[int, ...]:
        if not shapes:
            raise ValueError(
                f"BatchApply requires at least one input with ndim >= {self.num_dims} that "
                "in_axes does not mark with None."
            )
        first, *others = shapes
        for other in others:
            if shapes[other] != shapes[first]:
                names = [f"args{path}" for path in paths_of(args)]
                names += [f"kwargs{path}" for path in paths_of(kwargs)]
                raise ValueError(
                    f"BatchApply needs the same leading axes in every array that it merges, but "
                    f"{names[first]} starts with {shapes[first]} and {names[other]} with "
                    f"{shapes[other]}. Mark what is passed whole with None in in_axes."
                )
        return shapes[first]

    def _split(self, outputs: PyTree, leading: tuple[int, ...]) -> PyTree:
        leaves, structure = jax.tree.flatten(outputs)
        size = math.prod(leading)
        for position, is_merged in enumerate(_is_merged(self.out_axes, outputs, "out_axes")):
            leaf = leaves[position]
            if not (is_merged and is_array(leaf)):
                continue
            if leaf.shape[:1] != (size,):
                raise ValueError(
                    f"BatchApply cannot split output{paths_of(outputs)[position]} of shape "
                    f"{leaf.shape} into {leading}: its leading axis must have size {size}. Mark "
                    "what is returned whole, such as an updated layer, with None in out_axes."
                )
            leaves[position] = leaf.reshape(*leading, *leaf.shape[1:])
        return structure.unflatten(leaves)


def _is_merged(spec: AxisSpec, tree: PyTree, name: str) -> list[bool]:
    """Return for each leaf of `tree` whether `spec` gives it 0 rather than None."""
    axes = flat_axes(spec, tree, f"{name} of BatchApply")
    if any(axis not in (0, None) for axis in axes):
        raise ValueError(
            f"{name} of BatchApply holds 0 (leading axes) or None (whole), but is {spec!r}. Move "
            "other axes to the front with jnp.moveaxis."
        )
    return [axis == 0 for axis in axes]
