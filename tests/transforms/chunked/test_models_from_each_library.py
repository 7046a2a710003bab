"""One added line is enough, for a training step in any library."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from function_cases import KEY
from helpers import assert_close, assert_equal, normal, shaped, temporary_bytes

import jaxcau
from jaxcau import nn
from jaxcau.interop import nnx_chunked

X, WIDTH = normal(0, 10, 4), 32


@pytest.mark.parametrize("chunk_size", [2, 3])
def test_flax_batch_norm_makes_one_update(chunk_size):
    norm, rows = linen.BatchNorm(False, momentum=0.9), np.float32([[0], [0], [10], [10]])
    apply = lambda rows: norm.apply(norm.init(KEY, rows), rows, mutable="batch_stats")
    ys, state = jaxcau.chunked(apply, chunk_size=chunk_size)(rows)
    assert_close(
        (ys[:, 0], state["batch_stats"]),
        (np.r_[-1, -1, 1, 1], {"mean": np.r_[0.5], "var": np.r_[3.4]}),
    )


def with_linen():
    layers = [
        linen.Dense(WIDTH),
        linen.BatchNorm(False),
        linen.gelu,
        linen.Dropout(0.3, deterministic=False),
    ]
    model = linen.Sequential([*layers, linen.Dense(1)])
    variables = jax.jit(model.init)(KEY, X)

    def apply(params, x):
        own = variables | {"params": params}
        return model.apply(own, x, rngs={"dropout": KEY}, mutable="batch_stats")

    return variables["params"], apply


class Network(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first, self.last = (
            nnx.Linear(4, WIDTH, use_bias=False, rngs=rngs),
            nnx.Linear(WIDTH, 1, rngs=rngs),
        )
        self.norm, self.dropout = nnx.BatchNorm(WIDTH, rngs=rngs), nnx.Dropout(0.3, rngs=rngs)

    def __call__(self, x):
        return self.last(self.dropout(nnx.gelu(self.norm(self.first(x)))))


def with_nnx():
    graph, params, rest = nnx.split(Network(), nnx.Param, ...)

    def apply(params, x):
        model = nnx.merge(graph, params, rest, copy=True)
        return model(x), nnx.state(model, nnx.BatchStat)

    return params, apply


def with_equinox():
    def build():
        norm = eqx.nn.BatchNorm(WIDTH, "batch", mode="batch")
        first, last = eqx.nn.Linear(4, WIDTH, key=KEY), eqx.nn.Linear(WIDTH, 1, key=KEY)
        return eqx.nn.Sequential(
            [first, norm, eqx.nn.Lambda(jax.nn.gelu), eqx.nn.Dropout(0.3), last]
        )

    model, state = eqx.nn.make_with_state(build)()
    params, rest = eqx.partition(model, eqx.is_inexact_array)

    def apply(params, x):
        one = lambda x, key: eqx.combine(params, rest)(x, jax.tree.map(jnp.copy, state), key=key)
        return jax.vmap(one, out_axes=(0, None), axis_name="batch")(
            x, jax.random.split(KEY, len(x))
        )

    return params, apply


def with_jaxcau():
    first, last = nn.Linear(4, WIDTH, key=KEY), nn.Linear(WIDTH, 1, key=KEY)
    params, rest = jaxcau.split(
        nn.Sequential(first, nn.BatchNorm(WIDTH), jax.nn.gelu, nn.Dropout(0.3), last)
    )

    def apply(params, x):
        one = lambda x: jaxcau.merge(params, rest).call_and_update(x, rng=KEY)
        ys, model = jax.vmap(one, out_axes=(0, None))(x)
        return ys, (model[1].mean, model[1].var)

    return params, apply


@pytest.mark.parametrize("build", [with_linen, with_nnx, with_equinox, with_jaxcau])
def test_a_step_is_the_same_and_its_memory_is_flat(build):
    params, apply = build()

    def loss(params, x):
        ys, state = apply(params, x)
        return jnp.mean((ys - x[:, :1]) ** 2), state

    step = jax.value_and_grad(loss, has_aux=True)
    chunked = lambda size: jaxcau.chunked(step, (None, 0), chunk_size=size)
    assert_close(jax.jit(chunked(5))(params, X), jax.jit(step)(params, X))
    # The plan stores each row's one output, and none of its 32 hidden values.
    assert temporary_bytes(chunked(16), params, shaped(2**18, 4)) < 2**18 * 4 + 2**16


def test_a_layer_inside_finds_the_batch_of_a_vmap_outside():
    tasks = normal(1, 3, 10, 4)
    inside = jaxcau.chunked(lambda x: x - jaxcau.batch_mean(x), chunk_size=3)
    assert_close(jax.vmap(inside)(tasks), tasks - tasks.mean(0))
    gradient = jax.vmap(jax.grad(lambda x: jnp.sum(inside(x) ** 2)))(tasks)
    assert_close(gradient, 2 * (tasks - tasks.mean(0)))


def nnx_step(model, optimizer, x):
    loss, grads = nnx.value_and_grad(lambda model: jnp.mean((model(x) - x[:, :1]) ** 2))(model)
    optimizer.update(model, grads)
    return loss


def train(step):
    model = Network()
    optimizer = nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)
    losses = [step(model, optimizer, X + i) for i in range(3)]
    return losses, nnx.state((model, optimizer))


@pytest.mark.parametrize("outside", [lambda f: f, nnx.jit])
def test_nnx_chunked_hands_changes_back_as_nnx_jit_does(outside):
    actual = train(outside(nnx_chunked(nnx_step, (None, None, 0), chunk_size=5)))
    assert_close(actual, train(nnx.jit(nnx_step)))


def test_nnx_chunked_finds_the_axis():
    def step(norm, x):
        h = norm(x)
        return jax.nn.logsumexp(h @ h.T, 1).mean()

    def outcome(wrap):
        norm = nnx.BatchNorm(4, momentum=0.5, rngs=nnx.Rngs(0))
        return wrap(step)(norm, normal(0, 1001, 4) + 1), nnx.state(norm)

    fitted = lambda f: nnx_chunked(f, "auto", memory_limit="256KiB")  # h @ h.T has 4 MB.
    assert_close(outcome(fitted), outcome(nnx.jit))


def test_chunked_refuses_to_lose_them():
    with pytest.raises(ValueError, match=r"changed args\[0\].*Network.*nnx_chunked"):
        train(jaxcau.chunked(nnx_step, (None, None, 0), chunk_size=5))


def test_nnx_chunked_keeps_new_attributes_and_shared_objects():
    def f(model, x, *, norm):
        model.seen = nnx.Intermediate(norm(model.first(x)).max(0))
        return model.norm

    def outcome(wrap):
        model = Network()
        assert wrap(f)(model, X, norm=model.norm) is model.norm
        return nnx.state(model)

    assert_close(outcome(lambda f: nnx_chunked(f, (None, 0), chunk_size=3)), outcome(nnx.jit))


def test_nnx_chunked_refuses_other_changes_and_is_left_usable():
    model = Network()
    before = jax.tree.map(jnp.copy, nnx.state(model))
    with pytest.raises(ValueError, match=r"changed args\[1\]\['x'\] in place"):
        nnx_chunked(lambda m, batch: batch.update(x=m(batch["x"])), (None, 0), chunk_size=3)(
            model, {"x": X}
        )
    assert_equal(nnx.state(model), before)
    assert_close(nnx_chunked(Network.__call__, (None, 0), chunk_size=3)(model, X), Network()(X))


@pytest.mark.parametrize("wrap", [lambda f: f, nnx.jit])
def test_nnx_chunked_updates_variables_that_are_refs(wrap):
    with nnx.var_defaults(ref=True):
        norm = nnx.BatchNorm(4, momentum=0.5, rngs=nnx.Rngs(0))

    @wrap
    @nnx_chunked(in_axes=(None, 0), chunk_size=4)
    def step(norm, x):
        return norm(x)

    assert_close(step(norm, X), (X - X.mean(0)) / np.sqrt(X.var(0) + 1e-5))
    assert_close(norm.mean[...], X.mean(0) / 2)


class Tied(nnx.Module):
    def __init__(self):
        self.first = self.second = nnx.Param(jnp.float32(2))
        self.dropout, self.calls = nnx.Dropout(0.5), 0

    def __call__(self, x):
        return jnp.mean(self.first[...] * x * self.second[...])


@pytest.mark.parametrize("tool", [jaxcau.chunked, jaxcau.streamed])
def test_tied_weights_can_be_read_but_their_gradient_needs_nnx_chunked(tool):
    wrap = nnx.jit if tool is jaxcau.chunked else lambda f: f
    gradient = lambda model, x: jax.tree.leaves(nnx.grad(Tied.__call__)(model, x))[0]
    assert_close(wrap(tool(Tied.__call__, (None, 0), chunk_size=4))(Tied(), X), 4 * X.mean())
    with pytest.raises(ValueError, match=r"one Param in two places.*nnx_chunked"):
        wrap(tool(gradient, (None, 0), chunk_size=4))(Tied(), X)
    assert_close(nnx_chunked(gradient, (None, 0), chunk_size=4)(Tied(), X), 4 * X.mean())


@pytest.mark.parametrize("tool", [jaxcau.chunked, jaxcau.streamed])
@pytest.mark.parametrize("change", [lambda m: setattr(m, "calls", m.calls + 1), nnx.Module.eval])
def test_a_change_of_something_static_is_not_lost(tool, change):
    def f(model, x):
        change(model)
        return x.sum()

    with pytest.raises(ValueError, match=r"changed args\[0\], in its Tied.*nnx_chunked"):
        tool(f, (None, 0), chunk_size=4)(Tied(), X)
    nnx_chunked(f, (None, 0), chunk_size=4)(model := Tied(), X)
    assert model.calls == 1 or model.dropout.deterministic
