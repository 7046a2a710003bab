"""The same networks in hand-batched JAX, Flax NNX and Equinox.

A network is a function of its input and of two callbacks that apply a weight and a norm by name,
so that each library supplies only its own layers. Each `*_step` returns `(step, model)`, where
`step(model, xs)` gives the loss, the updated state and the gradient, which `summarise` makes
comparable.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from benchmarks.models import KEY, loss_of

Apply = Callable[[str, jax.Array], jax.Array]
Step = tuple[Callable[..., Any], Any]


class Network(NamedTuple):
    forward: Callable[[jax.Array, Apply, Apply, Callable[..., jax.Array]], jax.Array]
    weights: Mapping[str, jax.Array]
    """Convolution kernels, and matrices, which also get a bias."""
    strides: Mapping[str, int]
    normalised: list[str]
    """The weights whose output has a norm."""


def resnet_like(model: Any) -> Network:
    convs = {"stem": model.conv1}
    blocks = [*model.layer1, *model.layer2, *model.layer3, *model.layer4]
    for number, block in enumerate(blocks):
        convs |= {f"{number}a": block.conv1, f"{number}b": block.conv2}
        convs |= {f"{number}skip": conv for conv in block.downsample.layers[:1]}

    def forward(x: jax.Array, weight: Apply, norm: Apply, pool: Any) -> jax.Array:
        def unit(name: str, x: jax.Array) -> jax.Array:
            return norm(name, weight(name, x)) if name in convs else x

        x = jax.nn.relu(unit("stem", x))
        for i in range(len(blocks)):
            x = jax.nn.relu(unit(f"{i}b", jax.nn.relu(unit(f"{i}a", x))) + unit(f"{i}skip", x))
        return weight("fc", pool(x))

    weights = {name: conv.weight for name, conv in convs.items()} | {"fc": model.fc.weight}
    return Network(forward, weights, {name: c.stride[0] for name, c in convs.items()}, list(convs))


def mlp_like(model: Any) -> Network:
    matrices = [layer.weight for layer in model if hasattr(layer, "weight")]
    names = list(map(str, range(len(matrices))))

    def forward(x: jax.Array, weight: Apply, *_: Any) -> jax.Array:
        for name in names[:-1]:
            x = jnp.tanh(weight(name, x))
        return weight(names[-1], x)

    return Network(forward, dict(zip(names, matrices, strict=True)), {}, [])


def summarise(result: Any) -> tuple[jax.Array, jax.Array]:
    """The loss and the gradient's norm, which do not depend on a library's layout."""
    (loss, _), grads = result
    return loss, jnp.sqrt(sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(grads)))


def hand_batched_step(network: Network) -> Step:
    widths = {name: w.shape[-1] for name, w in network.weights.items()}
    params = {
        "weight": dict(network.weights),
        "bias": {name: jnp.zeros(width) for name, width in widths.items()},
        "scale": {name: jnp.ones(widths[name]) for name in network.normalised},
    }
    state = {name: (jnp.zeros(widths[name]), jnp.ones(widths[name])) for name in network.normalised}

    def loss(params: Any, state: Any, xs: jax.Array) -> Any:
        new_state = {}

        def weight(name: str, x: jax.Array) -> jax.Array:
            w = params["weight"][name]
            if w.ndim == 2:
                return x @ w + params["bias"][name]
            strides, padding = (network.strides[name],) * 2, [(len(w) // 2,) * 2] * 2
            layout = "NHWC", "HWIO", "NHWC"
            return lax.conv_general_dilated(x, w, strides, padding, dimension_numbers=layout)

        def norm(name: str, x: jax.Array) -> jax.Array:
            mean, var = moments = x.mean((0, 1, 2)), x.var((0, 1, 2))
            pairs = zip(state[name], moments, strict=True)
            new_state[name] = tuple(0.9 * old + 0.1 * new for old, new in pairs)
            gain = lax.rsqrt(var + 1e-5) * params["scale"][name]
            return (x - mean) * gain + params["bias"][name]

        return loss_of(network.forward(xs, weight, norm, lambda x: x.mean((1, 2)))), new_state

    return lambda model, xs: jax.value_and_grad(loss, has_aux=True)(*model, xs), (params, state)


class NNXNetwork(nnx.Module):
    def __init__(self, network: Network) -> None:
        rngs = nnx.Rngs(0)

        def layer(name: str, w: jax.Array) -> nnx.Module:
            options: dict[str, Any] = {"kernel_init": lambda *_: w, "rngs": rngs}
            if w.ndim == 2:
                return nnx.Linear(*w.shape, **options)
            options |= {"padding": len(w) // 2, "use_bias": False}
            return nnx.Conv(*w.shape[2:], w.shape[:2], network.strides[name], **options)

        def norm(name: str) -> nnx.Module:
            width = network.weights[name].shape[-1]
            return nnx.BatchNorm(width, momentum=0.9, use_fast_variance=False, rngs=rngs)

        self.forward = network.forward
        self.weights = nnx.Dict({name: layer(name, w) for name, w in network.weights.items()})
        self.norms = nnx.Dict({name: norm(name) for name in network.normalised})

    def __call__(self, xs: jax.Array) -> jax.Array:
        return self.forward(
            xs,
            lambda name, x: self.weights[name](x),
            lambda name, x: self.norms[name](x),
            lambda x: x.mean((1, 2)),
        )


def nnx_step(network: Network) -> Step:
    graph, *model = nnx.split(NNXNetwork(network), nnx.Param, ...)

    def loss(params: Any, state: Any, xs: jax.Array) -> Any:
        module = nnx.merge(graph, params, state, copy=True)
        return loss_of(module(xs)), nnx.state(module, nnx.BatchStat)

    return lambda model, xs: jax.value_and_grad(loss, has_aux=True)(*model, xs), model


class EquinoxNetwork(eqx.Module):
    weights: dict[str, Any]
    norms: dict[str, Any]
    forward: Any = eqx.field(static=True)

    def __init__(self, network: Network) -> None:
        def layer(name: str, w: jax.Array) -> eqx.Module:
            if w.ndim == 2:
                linear = eqx.nn.Linear(*w.shape, key=KEY)
                return eqx.tree_at(lambda m: (m.weight, m.bias), linear, (w.T, 0 * linear.bias))
            sizes = *w.shape[2:], len(w), network.strides[name], len(w) // 2
            conv = eqx.nn.Conv2d(*sizes, use_bias=False, key=KEY)
            return eqx.tree_at(lambda m: m.weight, conv, w.transpose(3, 2, 0, 1))

        self.forward = network.forward
        self.weights = {name: layer(name, w) for name, w in network.weights.items()}
        self.norms = {
            name: eqx.nn.BatchNorm(network.weights[name].shape[-1], "batch", mode="batch")
            for name in network.normalised
        }

    def __call__(self, x: jax.Array, state: Any) -> Any:
        def norm(name: str, x: jax.Array) -> jax.Array:
            nonlocal state
            x, state = self.norms[name](x, state)
            return x

        x = jnp.moveaxis(x, -1, 0)  # Equinox has its features first.
        y = self.forward(x, lambda name, x: self.weights[name](x), norm, lambda x: x.mean((1, 2)))
        return y, state


def equinox_step(network: Network) -> Step:
    module, state = eqx.nn.make_with_state(EquinoxNetwork)(network)
    arrays, static = eqx.partition(module, eqx.is_array)

    def loss(arrays: Any, state: Any, xs: jax.Array) -> Any:
        ys, state = jax.vmap(eqx.combine(arrays, static), (0, None), (0, None), "batch")(xs, state)
        return loss_of(ys), state

    return lambda model, xs: jax.value_and_grad(loss, has_aux=True)(*model, xs), (arrays, state)
