"""The jaxcau models that several suites use, and their training step."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import jaxcau
from examples.resnet import ResNet18
from jaxcau import nn

KEY = jax.random.key(0)


def mlp(sizes: Sequence[int], *, norm: bool = False) -> nn.Sequential:
    layers: list[Any] = []
    for number, (before, after) in enumerate(itertools.pairwise(sizes)):
        layers.append(nn.Linear(before, after, key=jax.random.fold_in(KEY, number)))
        if number < len(sizes) - 2:
            layers += [nn.BatchNorm(after), jnp.tanh] if norm else [jnp.tanh]
    return nn.Sequential(*layers)


def resnet(width: int = 64) -> ResNet18:
    return ResNet18(10, key=KEY, small_images=True, width=width)


def loss_of(outputs: jax.Array) -> jax.Array:
    return jnp.mean((outputs - 1) ** 2)


def training_step(**chunking: Any) -> Callable[..., Any]:
    """`((loss, updated model), gradient)`, under `jax.vmap` unless there are chunking options."""
    vmap = jaxcau.vmap_chunked if chunking else jax.vmap

    def loss(params: Any, rest: Any, xs: jax.Array) -> Any:
        call = jaxcau.merge(params, rest).call_and_update
        ys, model = vmap(call, out_axes=(0, None), **chunking)(xs)
        return loss_of(ys), rest_of(model)

    return lambda model, xs: jax.value_and_grad(loss, has_aux=True)(*jaxcau.split(model), xs)


def rest_of(model: Any) -> Any:
    return jaxcau.split(model)[1]
