"""`chunked` cuts each shard where it lies, and the devices meet once in each pass."""

import functools

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from function_cases import FLAT, KEY, with_gradient
from helpers import assert_close, assert_equal, normal, temporary_bytes
from jax import lax
from meshes import AXIS_TYPES, collectives, is_sharded_like, make_mesh, place

import jaxcau


class Network(linen.Module):
    @linen.compact
    def __call__(self, images):
        h = linen.BatchNorm(use_running_average=False)(
            linen.Conv(4, (3, 3), use_bias=False)(images)
        )
        # Flax's Dropout does not work under Explicit axes, with or without chunks.
        return jnp.tanh(h) * jax.random.bernoulli(self.make_rng("dropout"), 0.7, h.shape)


IMAGES, W = normal(0, 44, 5, 5, 2), normal(0, 4, 4) / 2
VARIABLES = jax.jit(Network().init)(KEY, IMAGES)


def step(variables, images):
    def loss(params):
        h, statistics = Network().apply(
            variables | {"params": params}, images, rngs={"dropout": KEY}, mutable="batch_stats"
        )
        return jnp.mean((h - 0.5) ** 3), (statistics, h == 0)

    return jax.value_and_grad(loss, has_aux=True)(variables["params"])


def chunked(f, axis_type="Explicit", **options):
    options = {"chunk_size": 3, "axis_0_is_sharded": axis_type == "Auto" or None} | options
    return jax.jit(jaxcau.chunked(f, (None, 0), **options))


@functools.cache
def expected():
    return jax.jit(step)(VARIABLES, IMAGES)


@pytest.mark.parametrize("axis_type", AXIS_TYPES)
def test_the_step_is_that_of_one_device_and_nothing_is_gathered(axis_type):
    mesh = make_mesh(axis_type)
    args = place(mesh, VARIABLES), place(mesh, IMAGES, "data")
    with jax.set_mesh(mesh):
        compiled = chunked(step, axis_type).lower(*args).compile()
        actual = (_, (_, dropped)), _ = compiled(*args)
        passes = jaxcau.explain(chunked(step, axis_type), *args).count("\n  pass ")
    assert_close(actual, expected())
    assert_equal(dropped, expected()[0][1][1])
    assert is_sharded_like(dropped, mesh, "data")
    assert [own[:2] for own in collectives(compiled)] == [(False, "all-reduce")] * passes


@pytest.mark.parametrize("axis_type", AXIS_TYPES)
@pytest.mark.parametrize("axis", ["data", "model"])
def test_sharded_parameters(axis_type, axis):
    """Over "data" they are gathered before each pass. Over "model" they stay as they are, and a
    chunk sends only what the function itself reduces along that axis: here its loss."""

    def split_kernel_step(kernel, images):
        whole = (
            jax.reshard(kernel, jax.P()) if (axis_type, axis) == ("Explicit", "data") else kernel
        )
        h = images @ whole[0, 0]
        return jnp.mean(jnp.tanh(h - h.mean((0, 1, 2))) ** 2)

    mesh, kernel = (
        make_mesh(axis_type, data=2, model=2),
        VARIABLES["params"]["Conv_0"]["kernel"],
    )
    args, f = (
        (place(mesh, kernel, None, None, None, axis), place(mesh, IMAGES, "data")),
        jax.value_and_grad(split_kernel_step),
    )
    with jax.set_mesh(mesh):
        compiled = chunked(f, axis_type).lower(*args).compile()
        assert_close(compiled(*args), jax.jit(f)(*args))
    in_loops = [own.size for own in collectives(compiled) if own.is_in_loop]
    assert in_loops == ([1] if axis == "model" else [])


@pytest.mark.parametrize("name", ["InfoNCE", "top k over the rows", "attention", "reversed"])
def test_rows_that_need_other_rows_gather_only_what_is_narrow(name):
    f, x, mesh = with_gradient(FLAT[name], 0), normal(1, 256, 4), make_mesh("Auto")
    args = place(mesh, W), place(mesh, x, "data")
    with jax.set_mesh(mesh):
        compiled = chunked(f, "Auto", chunk_size=16).lower(*args).compile()
        actual = compiled(*args)
    assert_close(actual, jax.jit(f)(W, x), rtol=1e-3, atol=1e-3)
    assert not any(own.is_in_loop or own.size > x.size for own in collectives(compiled))


def test_inside_shard_map():
    def loss(w, x, mean):
        h = jnp.tanh(x @ w)
        h = h - mean(h)
        return mean(jnp.sin(h / jnp.sqrt(mean(h * h)))).sum(), h

    gradient, mesh, x = jax.value_and_grad(loss, has_aux=True), make_mesh(), normal(1, 44, 4)
    local = functools.partial(gradient, mean=lambda h: lax.pmean(h.mean(0), "data"))
    specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": ((jax.P(), jax.P("data")), jax.P())}
    args = place(mesh, W), place(mesh, x, "data")
    compiled = jax.jit(jax.shard_map(chunked(local), mesh=mesh, **specs)).lower(*args).compile()
    assert_close(compiled(*args), gradient(W, x, lambda h: h.mean(0)))
    assert {own[:2] for own in collectives(compiled)} == {(False, "all-reduce")}


@pytest.mark.parametrize("axis_type", AXIS_TYPES)
@pytest.mark.slow
def test_memory_on_each_device_follows_the_chunk_and_keeps_a_limit(axis_type):
    def memory(count, **options):
        x = jax.ShapeDtypeStruct((count, 4), np.float32, sharding=jax.P("data"))
        gradient = jax.grad(lambda w, x: FLAT["norm and dropout"](w, x).sum())
        return temporary_bytes(chunked(gradient, axis_type, recompute=True, **options), W, x)

    with jax.set_mesh(make_mesh(axis_type)):
        small = memory(4096, chunk_size=128)
        assert memory(409_600, chunk_size=128) < 1.5 * small
        assert memory(409_600, chunk_size=None, memory_limit=small) <= small


@pytest.mark.parametrize("name", ["segments", "layers with a mean"])
def test_a_part_of_the_function_under_auto_axes(name):
    """JAX's own `.at[].add(out_sharding=)` is such a part in some versions."""
    f, x, mesh = with_gradient(FLAT[name], 0), normal(1, 16, 4), make_mesh()
    reference = jax.jit(f)(W, x)
    with jax.set_mesh(mesh):
        cut = chunked(jax.sharding.auto_axes(f, out_sharding=jax.P()), chunk_size=2)
        assert_close(cut(place(mesh, W), place(mesh, x, "data")), reference, rtol=1e-3, atol=1e-3)


def test_rows_are_stacked_with_what_is_the_same_on_every_device():
    def f(w, xs):
        return jnp.stack([jnp.sin(xs @ w), jnp.ones_like(xs)], 1) ** 2

    xs, mesh = normal(0, 20, 4), make_mesh()
    with jax.set_mesh(mesh):
        actual = chunked(f)(W, place(mesh, xs, "data"))
    assert_close(actual, f(W, xs))


@pytest.mark.parametrize(
    "f",
    [
        lambda a, x: lax.scan(lambda h, row: (jnp.sin(a * row + h), None), x[:, 0], x.T)[0].sum(),
        lambda a, x: lax.cond(jnp.sum(x**2) > 0, lambda: jnp.sin(a * x).sum(), lambda: 0.0),
    ],
    ids=["scan", "cond"],
)
def test_the_gradient_of_a_python_number_inside_control_flow(f):
    def g(x):
        return jax.grad(f)(2.0, x)

    mesh, x = make_mesh(), normal(0, 40, 5)
    with jax.set_mesh(mesh):
        actual = jax.jit(jaxcau.chunked(g, chunk_size=3))(place(mesh, x, "data"))
    assert_close(actual, jax.jit(g)(x))


def test_an_embedding_in_a_chunk_that_is_cut_again():
    def f(table, ids):
        return jax.grad(lambda t: jnp.sin(t.at[ids].get(out_sharding=jax.P("data"))).sum())(table)

    mesh, table = make_mesh(), normal(0, 101, 32)
    ids = np.random.default_rng(0).integers(0, 101, (8, 4096))
    args = place(mesh, table), place(mesh, ids, "data")
    with jax.set_mesh(mesh):
        in_chunks = chunked(f, chunk_size=1, memory_limit=200_000)
        assert "cuts each chunk again" in jaxcau.explain(in_chunks, *args)
        actual = in_chunks(*args)
    assert_close(actual, np.cos(table) * np.bincount(ids.ravel())[:, None].astype(np.float32))


@pytest.mark.parametrize("axis_type", AXIS_TYPES)
@pytest.mark.parametrize(
    "mix", [lambda h: lax.top_k(h, 3)[0], lambda h: jnp.abs(jnp.fft.fft(h))], ids=["top_k", "fft"]
)
def test_a_chunk_that_is_cut_again_stays_on_its_device(mix, axis_type):
    f = lambda w, xs: mix(jnp.tanh(xs @ w)).mean()
    mesh, w, xs = make_mesh(axis_type), normal(0, 4, 64), normal(1, 8, 4096, 4)
    args = place(mesh, w), place(mesh, xs, "data")
    with jax.set_mesh(mesh):
        cut = chunked(f, (None, 0), chunk_size=1, memory_limit=400_000, axis_0_is_sharded=True)
        assert "cuts each chunk again" in jaxcau.explain(cut, *args)
        compiled = jax.jit(cut).lower(*args).compile()
    assert {own.name for own in collectives(compiled)} == {"all-reduce"}
    assert_close(compiled(*args), jax.jit(f)(w, xs))
