"""A layer under test, as a pure function of named arrays, and the batch to test it on."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxcau
from jaxcau.aliases import PyTree
from jaxcau.testing import samples
from jaxcau.testing.samples import AnyArray, is_array, is_inexact

Arrays = dict[str, AnyArray]
"""Arrays by the names that a report gives them."""

Call = Callable[[Arrays, Arrays, Arrays], tuple[Arrays, Arrays]]
"""`(parameters, state, inputs) -> (per-example results, shared results)`."""

BATCH_SIZE = 6


class Result(NamedTuple):
    """What one way to batch gives. The checks compare two of these."""

    per_example: Arrays
    """The outputs and the updated carries."""
    shared: Arrays
    """The rest of the updated layer."""
    gradients: Arrays
    """The gradients of the loss with respect to the parameters and the inexact inputs."""


def named_leaves(prefix: str, tree: PyTree) -> Arrays:
    """The leaves of `tree`, by names such as `layer.norm.mean` for the prefix `layer`."""
    pairs = jax.tree.leaves_with_path(tree)
    leaves = {prefix + jax.tree_util.keystr(path): leaf for path, leaf in pairs}
    if len(leaves) < len(pairs):
        raise ValueError(f"Two leaves of {prefix} have the same path, so no report can name them.")
    return leaves


def carry_names(prefix: str, layer: jaxcau.Layer) -> set[str]:
    # `axes` has None, which is not a leaf, everywhere but on the carries.
    return set(named_leaves(prefix, jaxcau.axes(layer)))


def over_batch(call: Call, vmap: Callable[..., Call] = jax.vmap, **options: object) -> Call:
    return vmap(call, (None, None, 0), (0, None), **options)


class Subject:
    """A layer and its arguments, taken apart.

    Attributes:
        params: The trained arrays.
        state: The other arrays that the batch shares.
        batch: The array arguments and the carries, each with a leading axis of `size`.
        weights: The loss is the sum of the outputs and the updated carries, times these.
    """

    def __init__(
        self,
        layer: jaxcau.Layer,
        args: tuple[PyTree, ...],
        kwargs: dict[str, PyTree],
        batched: bool,
        tolerance: float | None,
    ) -> None:
        self.layer, self.rng = layer, kwargs.pop("rng") if "rng" in kwargs else jax.random.key(0)
        self._keywords = list(kwargs)
        # Keyed by their names in a report. A keyword called "args" or "layer" gets an "=" added.
        self._arguments = {"args": args} | {
            f"{name}=" if name in ("args", "layer") else name: tree for name, tree in kwargs.items()
        }
        random = np.random.default_rng(0)

        arrays = {name: x for name, x in named_leaves("layer", layer).items() if is_array(x)}
        carries = carry_names("layer", layer)
        self.params = named_leaves("layer", jaxcau.split(layer)[0])
        self.state = {k: x for k, x in arrays.items() if k not in carries and k not in self.params}

        inputs = self._inputs(with_numbers=not batched)
        self.size = _size_of(inputs) if batched else BATCH_SIZE
        self.batch = {
            name: x if batched else samples.examples_like(random, x, self.size)
            for name, x in inputs.items()
        } | {k: samples.carries_like(random, arrays[k], self.size) for k in sorted(carries)}
        if all(map(samples.is_key, self.batch.values())):
            raise ValueError(
                "check_layer needs an example to make a batch of: check_layer(layer, x). The call "
                "has no array argument, and the layer has no carry."
            )

        try:
            per_example, _ = jax.eval_shape(
                self.call, self.params, self.state, self.example_types()
            )
        except Exception as error:
            error.add_note("check_layer could not call the layer on one example.")
            raise
        self.weights = {
            name: samples.noise(random, jax.ShapeDtypeStruct((self.size, *y.shape), y.dtype))
            for name, y in per_example.items()
            if is_inexact(y)
        }
        floats = filter(is_inexact, jax.tree.leaves((arrays, self.batch, per_example)))
        precision = max((float(jnp.finfo(x.dtype).eps) for x in floats), default=0.0)
        self.tolerance = precision**0.5 if tolerance is None else tolerance

    def _inputs(self, with_numbers: bool) -> Arrays:
        inputs = {}
        for prefix, tree in self._arguments.items():
            for name, leaf in named_leaves(prefix, tree).items():
                if is_array(leaf) or (with_numbers and type(leaf) in (int, float, complex)):
                    inputs[name] = jnp.asarray(leaf)
        return inputs

    def example_types(self, *leading: int) -> Arrays:
        return {
            name: jax.ShapeDtypeStruct((*leading, *rows.shape[1:]), rows.dtype)
            for name, rows in self.batch.items()
        }

    def call(
        self, params: Arrays, state: Arrays, inputs: Arrays, layer: jaxcau.Layer | None = None
    ) -> tuple[Arrays, Arrays]:
        """Call the layer on one example. `layer`, if given, is called in place of `self.layer`."""
        values = params | state | inputs

        def fill(prefix: str, tree: PyTree) -> PyTree:
            leaves = [values.get(name, leaf) for name, leaf in named_leaves(prefix, tree).items()]
            return jax.tree.structure(tree).unflatten(leaves)

        args, *trees = (fill(*item) for item in self._arguments.items())
        kwargs = dict(zip(self._keywords, trees, strict=True))
        filled = fill("layer", self.layer if layer is None else layer)
        output, updated = filled.call_and_update(*args, **kwargs, rng=self.rng)
        per_example = {name: y for name, y in named_leaves("output", output).items() if is_array(y)}
        shared: Arrays = {}
        for name, leaf in named_leaves("layer", updated).items():
            if name in values:
                (per_example if name in inputs else shared)[f"updated {name}"] = leaf
        return per_example, shared

    @functools.cached_property
    def flat(self) -> Callable[..., Result]:
        """The reference for all the other ways to batch: one plain `vmap`."""
        return jax.jit(functools.partial(evaluate, over_batch(self.call)))

    @functools.cached_property
    def expected(self) -> Result:
        return self.flat(self.params, self.state, self.batch, self.weights)


def loss_of(per_example: Arrays, weights: Arrays) -> jax.Array:
    """The weighted sum of the results. Infinite ones, such as masked logits, do not count."""
    terms = (
        jnp.where(jnp.isinf(per_example[name]), 0, per_example[name]) * w
        for name, w in weights.items()
    )
    return sum((jnp.sum(term.real) for term in terms), jnp.asarray(0.0))


def evaluate(call: Call, params: Arrays, state: Arrays, inputs: Arrays, weights: Arrays) -> Result:
    """Run `call`, and differentiate the loss that `weights` define."""

    def loss(varied: Arrays) -> tuple[jax.Array, tuple[Arrays, Arrays]]:
        per_example, shared = call(updated(params, varied), state, updated(inputs, varied))
        return loss_of(per_example, weights), (per_example, shared)

    gradients, (per_example, shared) = jax.grad(loss, has_aux=True)(differentiable(params, inputs))
    return Result(per_example, shared, gradients)


def differentiable(params: Arrays, inputs: Arrays) -> Arrays:
    return params | {name: x for name, x in inputs.items() if is_inexact(x)}


def updated(arrays: Arrays, changes: Arrays) -> Arrays:
    return {name: changes.get(name, x) for name, x in arrays.items()}


def _size_of(inputs: Arrays) -> int:
    sizes = {x.shape[0] if x.ndim else 0 for x in inputs.values()}
    size = min(sizes, default=0)
    if len(sizes) != 1 or size < 4 or size % 2:
        shapes = {name: x.shape for name, x in inputs.items()}
        raise ValueError(
            "With batched=True, every array argument needs the same leading size, even and at "
            f"least 4, but the shapes are {shapes}."
        )
    return size
