"""Pooling and collectives are found inside solvers and custom derivatives, on every JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close
from jax import lax

import jaxcau
from layers.small_layers import Apply, centered

XS = np.float32([1, 2, 6])


def in_root(f):
    return lambda x: lax.custom_root(lambda y: y - x, x, lambda _, y: f(y), lambda _, y: y)


def in_linear_solve(f):
    return lambda x: lax.custom_linear_solve(lambda y: y, x, lambda _, y: f(y), symmetric=True)


def in_custom_vjp(f):
    wrapped = jax.custom_vjp(f)
    wrapped.defvjp(lambda x: (f(x), None), lambda _, cotangent: (cotangent,))
    return wrapped


WRAPPERS = pytest.mark.parametrize("inside", [in_root, in_linear_solve, in_custom_vjp])


def center(x):
    return x - jaxcau.batch_mean(x)


class Scaled(jaxcau.Layer):
    weight: jax.Array
    function: object

    def _call_and_update(self, x):
        return self.function(self.weight * x), self


@WRAPPERS
def test_a_layer_that_pools_in_there_is_known_to_pool(inside):
    layer = Scaled(XS[0], inside(center))
    assert "Scaled: pools over 3 examples" in jaxcau.explain(jax.vmap(layer), XS)
    with pytest.raises(ValueError, match="Scaled pools, but has no batch"):
        jax.jit(jax.vmap(lambda x: layer.replace(weight=x)(x))).lower(XS)
    with pytest.raises(ValueError, match="Scaled pools inside a cond"):
        jax.eval_shape(jax.vmap(lambda x: lax.cond(x > 1, layer, jnp.abs, x)), XS)


@WRAPPERS
def test_a_per_example_loop_that_pools_in_there_raises(inside):
    grow = lambda x: lax.while_loop(lambda y: y < 3, lambda y: y + jaxcau.batch_sum(y), x)
    total = lambda xs: jax.vmap(Apply(inside(grow)))(xs).sum()
    for function in total, jax.grad(total):
        with pytest.raises(ValueError, match="Apply pools inside a cond or while_loop"):
            jax.eval_shape(function, XS)


@WRAPPERS
def test_a_shared_branch_that_pools_in_there_runs_and_keeps_its_rule(inside):
    layer = Apply(inside(lambda x: lax.cond(jaxcau.batch_max(x) > 0, center, lambda x: x, x)))
    value, grads = jax.jit(jax.value_and_grad(lambda xs: jax.vmap(layer)(xs)[0]))(XS)
    first = np.eye(3)[0]  # The rule of a linear solve calls the solver, and the others do not.
    assert_close((value, grads), (-2, centered(first) if inside is in_linear_solve else first))


def operator(y):
    return y + lax.pmean(y, "i")


def inverse(_, y):
    return y - lax.pmean(y, "i") / 2


@pytest.mark.parametrize(
    "solve",
    [
        lambda x: lax.custom_linear_solve(operator, x, inverse, symmetric=True),
        lambda x: lax.custom_root(
            lambda y: operator(y) - x, x, lambda f, y: y - inverse(f, f(y)), inverse
        ),
    ],
    ids=["custom_linear_solve", "custom_root"],
)
def test_a_layer_that_pools_may_have_a_collective_in_a_solver(solve):
    layer = Apply(lambda x: solve(x) + jaxcau.batch_sum(x))
    first = jax.jit(lambda xs: jax.vmap(layer, axis_name="i")(xs)[0])
    row = np.linalg.inv(np.eye(3) + 1 / 3)[0] + 1
    assert_close(jax.jit(jax.value_and_grad(first))(XS), (row @ XS, row))


def test_and_in_conjugate_gradients():
    solve = lambda x: jax.scipy.sparse.linalg.cg(operator, x[None], maxiter=1)[0][0]
    layer = Apply(lambda x: solve(x) + jaxcau.batch_sum(x))
    both = jax.jit(jax.vmap(lambda x: (layer(x), solve(x)), axis_name="i"))(XS)
    assert_close(both[0], both[1] + 9)
