"""Each device cuts its own shard into chunks."""

import contextlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal
from meshes import (
    AXIS_TYPES,
    MASKS,
    XS,
    W,
    collectives,
    example,
    expected_step,
    is_sharded_like,
    make_mesh,
    place,
    training_step,
)
from pooling_cases import CASES, with_gradients

import jaxcau
from jaxcau import apply_chunked, vmap_chunked

EXPECTED = expected_step()
FLAGS = {"Auto": True, "Explicit": None}


def chunked_step(flag, chunk_size=2):
    options = {"chunk_size": chunk_size, "axis_0_is_sharded": flag}
    return training_step(vmap_chunked(example, (None, 0, 0), (0, None), **options))


@pytest.mark.parametrize("axis_type", AXIS_TYPES)
def test_the_step_equals_one_device_and_reduces_once_for_each_stage(axis_type):
    mesh = make_mesh(axis_type)
    args = place(mesh, W), *place(mesh, (XS, MASKS), "data")
    with jax.set_mesh(mesh):
        compiled = jax.jit(chunked_step(FLAGS[axis_type])).lower(*args).compile()
        actual = compiled(*args)
    assert_close(actual, EXPECTED)
    (_, input_grads), (ys, _) = actual
    assert is_sharded_like(ys, mesh, "data")
    assert is_sharded_like(input_grads, mesh, "data")
    assert {own[:2] for own in collectives(compiled)} == {(False, "all-reduce")}


@pytest.mark.parametrize("axis_type", AXIS_TYPES)
def test_parameters_on_a_second_mesh_axis(axis_type):
    mesh = make_mesh(axis_type, data=2, model=2)
    with jax.set_mesh(mesh):
        step = jax.jit(chunked_step(FLAGS[axis_type], 4))
        actual = step(place(mesh, W, None, "model"), *place(mesh, (XS, MASKS), "data"))
    assert_close(actual, EXPECTED)


@pytest.mark.parametrize("axis_type", AXIS_TYPES)
@pytest.mark.parametrize("flag", [None, True])
def test_eager_calls_use_the_mesh_of_the_arrays(axis_type, flag):
    mesh = make_mesh(axis_type)
    center = vmap_chunked(lambda x: x - jaxcau.batch_mean(x), chunk_size=2, axis_0_is_sharded=flag)
    ys = center(place(mesh, XS, "data"))
    assert_close(ys, XS - XS.mean(0))
    assert is_sharded_like(ys, mesh, "data")


@pytest.mark.parametrize("name", ["max and min with ties", "whole batch", "in scan", "all_gather"])
def test_other_pooling_on_an_explicit_mesh(name):
    case, mesh, w = CASES[name], make_mesh(), W[:, :3] / 2
    expected = with_gradients(case.batch)(w, XS[:8])
    chunked = vmap_chunked(case.example, (None, 0), chunk_size=1, axis_name=case.axis_name)
    with jax.set_mesh(mesh):
        actual = with_gradients(chunked)(place(mesh, w), place(mesh, XS[:8], "data"))
    assert_close(actual, expected, atol=1e-4)


@pytest.mark.parametrize("axis_type", AXIS_TYPES)
def test_apply_chunked_does_not_multiply_the_gradient_by_the_devices(axis_type):
    def dense(w, xs):
        return jnp.tanh(xs @ w)

    mesh = make_mesh(axis_type)
    chunked = apply_chunked(dense, (None, 0), chunk_size=2, axis_0_is_sharded=True)
    expected = with_gradients(dense)(W, XS)
    with jax.set_mesh(mesh):
        actual = with_gradients(chunked)(place(mesh, W), place(mesh, XS, "data"))
    assert_close(actual, expected)
    assert is_sharded_like(actual[1], mesh, "data")


@pytest.mark.parametrize("chunk_size", [2, 10])
@pytest.mark.parametrize("transform", [vmap_chunked, apply_chunked])
def test_another_sharded_axis_keeps_its_sharding(transform, chunk_size):
    mesh, xs = make_mesh(data=2), normal(0, 5, 2, 4)
    with jax.set_mesh(mesh):
        ys = jax.jit(transform(jnp.sin, chunk_size=chunk_size))(place(mesh, xs, None, "data"))
    assert_close(ys, np.sin(xs))
    assert is_sharded_like(ys, mesh, None, "data")


def test_memory_on_each_device_follows_the_chunk():
    def memory(count, chunk_size):
        def narrow(w, xs):
            def one(x):
                return jnp.sum(CASES["mean"].example(w, x) ** 2)

            return vmap_chunked(one, chunk_size=chunk_size)(xs).sum()

        xs = jax.ShapeDtypeStruct((count, 64), np.float32, sharding=jax.P("data"))
        compiled = jax.jit(jax.grad(narrow)).lower(jnp.ones((64, 64)), xs).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    with jax.set_mesh(make_mesh()):
        assert memory(40_964, 256) < 1.5 * memory(4100, 256) < memory(40_964, 2048)


@pytest.mark.parametrize("transform", [vmap_chunked, apply_chunked])
@pytest.mark.parametrize(
    ("has_mesh", "flag", "message"),
    [
        (True, True, "A batch of 6 does not divide among the 4 devices"),
        (False, True, "no mesh for the 4 devices"),
        (True, "model", r"names \('model',\), but the mesh has"),
    ],
)
def test_errors(transform, has_mesh, flag, message):
    context = jax.set_mesh(make_mesh("Auto")) if has_mesh else contextlib.nullcontext()
    with context, pytest.raises(ValueError, match=message):
        transform(jnp.sin, chunk_size=1, axis_0_is_sharded=flag)(np.ones(6))


@pytest.mark.slow
def test_on_one_device_the_flag_changes_nothing():
    program = """
import jax, jaxcau, numpy as np
jax.config.update("jax_num_cpu_devices", 1)
for transform in jaxcau.vmap_chunked, jaxcau.apply_chunked:
    maps = [transform(jax.numpy.sin, chunk_size=2, axis_0_is_sharded=f) for f in (True, False)]
    print(len({str(jax.make_jaxpr(f)(np.ones(5))) for f in maps}))
"""
    assert subprocess.check_output([sys.executable, "-c", program]).split() == [b"1", b"1"]


@pytest.mark.parametrize("transform", [vmap_chunked, apply_chunked])
def test_numpy_rows_under_an_explicit_mesh(transform):
    xs = np.asarray(XS)
    with jax.set_mesh(make_mesh()):
        assert_close(transform(jnp.sin, chunk_size=3)(xs), np.sin(xs))


@pytest.mark.parametrize("transform", [vmap_chunked, apply_chunked])
def test_the_gradient_of_a_replicated_batch_that_the_flag_spreads(transform):
    chunked = transform(jnp.sin, chunk_size=2, axis_0_is_sharded=True)
    mesh = make_mesh()
    with jax.set_mesh(mesh):
        assert_close(jax.grad(lambda xs: chunked(xs).sum())(place(mesh, XS)), np.cos(XS))


@pytest.mark.parametrize("size", [4, 8, 3])
def test_autobatch_on_an_explicit_mesh(size):
    def center(params, X, training, state, rng):
        return X - X.mean(0), state + 1

    pieces = np.split(np.asarray(XS), range(size, 20, size))
    expected = np.concatenate([piece - piece.mean(0) for piece in pieces]), len(pieces)
    run, mesh = lambda X: jaxcau.autobatch(center, size)(None, X, True, 0, None), make_mesh()
    with jax.set_mesh(mesh):
        for f in run, jax.jit(run):
            actual = f(place(mesh, XS, "data"))
            assert_close(actual, expected)
            assert is_sharded_like(actual[0], mesh, "data")


@pytest.mark.parametrize("axis_type", AXIS_TYPES)
@pytest.mark.parametrize("transform", [vmap_chunked, apply_chunked])
def test_an_eager_call_spreads_a_batch_that_is_on_one_device(transform, axis_type):
    mesh = make_mesh(axis_type)
    with jax.set_mesh(mesh):
        ys = transform(jnp.sin, chunk_size=2, axis_0_is_sharded=True)(XS)
    assert_close(ys, np.sin(XS))
    assert is_sharded_like(ys, mesh, "data")
