"""Under jit, shard_map and pmap, a sharded batch gives the answer of one device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close
from meshes import (
    AXIS_TYPES,
    MASKS,
    XS,
    W,
    example,
    expected_step,
    is_sharded_like,
    make_mesh,
    place,
    training_step,
)
from pooling_cases import CASES, KEY, normalise, with_gradients

import jaxcau

EXPECTED = expected_step()
AXES = (None, 0, 0), (0, None)
P = jax.P


@pytest.mark.parametrize("axis_type", AXIS_TYPES)
@pytest.mark.parametrize("sizes", [{"data": 4}, {"data": 2, "model": 2}], ids=str)
def test_jit_needs_no_change_to_the_model(axis_type, sizes):
    mesh = make_mesh(axis_type, **sizes)
    w = place(mesh, W, None, "model" if "model" in sizes else None)
    step = jax.jit(training_step(jax.vmap(example, *AXES)))
    with jax.set_mesh(mesh):
        actual = step(w, *place(mesh, (XS, MASKS), "data"))
    assert_close(actual, EXPECTED)
    assert actual[1][0].sharding.spec[0] == "data"


def test_arrays_on_an_explicit_mesh_that_is_not_active():
    ys = jax.jit(jax.vmap(jaxcau.nn.BatchNorm(3).call))(place(make_mesh(), XS, "data"))
    assert_close(ys, normalise(XS))


@pytest.mark.parametrize(
    "name", ["max and min with ties", "size and index", "whole batch", "batched hook", "in scan"]
)
def test_other_pooling_on_an_explicit_mesh(name):
    case, mesh, w = CASES[name], make_mesh(), W[:, :3] / 2
    expected = with_gradients(case.batch)(w, XS)
    with jax.set_mesh(mesh):
        mapped = with_gradients(jax.vmap(case.example, (None, 0)))
        assert_close(mapped(place(mesh, w), place(mesh, XS, "data")), expected, atol=1e-4)


def test_a_derivative_of_auto_axes_in_a_layer_under_an_explicit_vmap():
    part = jax.sharding.auto_axes(lambda x: x * jnp.sin(x), out_sharding=P())
    gradient, mesh = jax.grad(lambda x: jaxcau.nn.Sequential(part)(x).sum()), make_mesh()
    with jax.set_mesh(mesh):
        actual = jax.jit(jax.vmap(gradient))(place(mesh, XS, "data"))
    assert_close(actual, np.sin(XS) + XS * np.cos(XS))


def test_spmd_axis_name():
    def constrained(w, x, mask):
        return example(w, jaxcau.nn.Sequential(constrain)(x), mask)

    def constrain(x):
        return jax.lax.with_sharding_constraint(x, P(None))

    mesh = make_mesh("Auto")
    with jax.set_mesh(mesh):
        mapped = jax.vmap(constrained, *AXES, spmd_axis_name="data")
        actual = jax.jit(training_step(mapped))(W, XS, MASKS)
    assert_close(actual, EXPECTED)
    assert is_sharded_like(actual[1][0], mesh, "data")


def on_shard(vmap=jax.vmap, **options):
    def per_example(w, x, mask):
        # A key that is mapped already is used as it is.
        return example(w, x, mask, jaxcau.example_key(KEY, x, axis_name="data"), "data")

    return vmap(per_example, *AXES, **options)


@pytest.mark.parametrize("local", [on_shard(), on_shard(jaxcau.vmap_chunked, chunk_size=2)])
def test_shard_map_returns_replicated_state(local):
    mesh = make_mesh()
    specs = {"in_specs": (P(), P("data"), P("data")), "out_specs": (P("data"), P())}
    step = jax.jit(training_step(jax.shard_map(local, mesh=mesh, **specs)))
    with jax.set_mesh(mesh):
        assert_close(step(W, *place(mesh, (XS, MASKS), "data")), EXPECTED)


def test_pmap():
    def batched(w, xs, masks):
        mapped = jax.pmap(on_shard(), "data", in_axes=(None, 0, 0))
        ys, state = mapped(w, xs.reshape(4, 5, 3), masks.reshape(4, 5))
        return ys.reshape(20, 4), jax.tree.map(lambda x: x[3], state)

    assert_close(training_step(batched)(W, XS, MASKS), EXPECTED)


def test_shards_are_weighted_by_their_counts():
    def pool(x, mask):
        options = {"where": mask, "axis_name": "data"}
        functions = jaxcau.batch_mean, jaxcau.batch_sum, jaxcau.batch_max, jaxcau.batch_min
        size = jaxcau.batch_size(x, axis_name="data")
        return jaxcau.batch_moments(x, **options), *(f(x, **options) for f in functions), size

    xs = np.full(12, np.nan, np.float32)
    xs[:3], xs[7] = 0, 4
    mesh = make_mesh("Auto")
    pooled = jax.shard_map(
        jax.vmap(pool, out_axes=None), mesh=mesh, in_specs=P("data"), out_specs=P()
    )
    assert_close(jax.jit(pooled)(xs, ~np.isnan(xs)), ((1, 3), 1, 4, 4, 0, 12))


def test_the_gradient_of_a_maximum_is_shared_by_ties_on_all_devices():
    largest = jax.vmap(lambda x: jaxcau.batch_max(x, axis_name="data"), out_axes=None)
    pooled = jax.shard_map(largest, mesh=make_mesh("Auto"), in_specs=P("data"), out_specs=P())
    xs = jnp.array([5.0, 5, 0, 1, 5, 2, 3, 4])
    assert_close(jax.jit(jax.grad(pooled))(xs), (xs == 5) / 3)


def test_state_without_an_axis_name_is_not_taken_for_replicated():
    local = jax.vmap(lambda x, mask: example(W, x, mask)[1], out_axes=None)
    pooled = jax.shard_map(local, mesh=make_mesh("Auto"), in_specs=P("data"), out_specs=P())
    with pytest.raises(ValueError, match="replicat"):
        jax.jit(pooled)(XS, MASKS)
