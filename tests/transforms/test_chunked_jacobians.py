"""The chunked Jacobians equal JAX's, in the memory of one chunk."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal, shaped, temporary_bytes
from jax import lax

import jaxcau

MIB = 2**20
NAMES = ["jacfwd", "jacrev", "hessian"]
X = normal(0, 3)


def in_chunks(name, **options):
    return functools.partial(getattr(jaxcau, f"{name}_chunked"), **(options or {"chunk_size": 2}))


def assert_same(actual, expected):
    assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, expected)
    assert_close(actual, expected)


@pytest.mark.parametrize(
    ("name", "options"),
    [("jacfwd", {}), ("jacrev", {"memory_limit": "1MiB", "chunk_size": 4}), ("hessian", {})],
)
def test_pytrees_of_mixed_dtypes(name, options):
    def f(tree, label, scale, *, power):
        w, half = tree["w"], tree["half"]
        y = w**power * scale + half * w[0, 1]
        return y.sum() if name == "hessian" else [y, {label: 2 * half}], {"aux": w.sum()}

    def run(jacobian):
        derivative = jacobian(f, (-1, 0), has_aux=True)
        tree = {"w": normal(1, 2, 3), "half": np.float16(0.5)}
        return jax.jit(lambda tree, scale: derivative(tree, "h", scale, power=3))(tree, 1.5)

    assert_same(run(in_chunks(name, **options)), run(getattr(jax, name)))


@pytest.mark.parametrize("name", NAMES)
def test_holomorphic(name):
    z = np.array([1 + 2j, 0.5j, -1], np.complex64)
    diagonal = np.diag(3 * z**2)
    if name == "hessian":
        diagonal = np.eye(3)[:, :, None] * np.diag(6 * z)
    assert_close(jax.jit(in_chunks(name)(lambda z: z**3, holomorphic=True))(z), diagonal)


def test_an_integer_input_gets_integer_zeros():
    jacobian = jaxcau.jacrev_chunked(lambda x, n: x * n, (0, 1), allow_int=True, chunk_size=2)
    expected = 2 * np.eye(3, dtype=np.float32), np.zeros(3, np.int32)
    assert_same(jax.jit(jacobian)(X, np.int32(2)), expected)


@pytest.mark.parametrize("options", [{"chunk_size": 2}, {"chunk_size": None}])
def test_python_may_branch_on_values_outside_jit(options):
    jacobian = jaxcau.jacfwd_chunked(lambda x: x * x if x[0] > 0 else x, **options)
    assert_close(jacobian(np.array([1, 2, 3], np.float32)), np.diag([2, 4, 6]))


def test_a_custom_rule_sees_each_whole_cotangent():
    normalised = jax.custom_vjp(lambda x: x)
    normalised.defvjp(lambda x: (x, None), lambda _, g: (g / jnp.linalg.norm(g),))
    matrix = np.asarray(normal(1, 5, 3))
    jacobian = jax.jit(in_chunks("jacrev")(lambda x: matrix @ normalised(x)))(X)
    assert_close(jacobian, matrix / np.linalg.norm(matrix, axis=1, keepdims=True))


@pytest.mark.parametrize("name", ["jacfwd", "jacrev"])
def test_under_vmap_and_grad(name):
    def run(jacobian):
        def loss(xs):
            blocks = jax.vmap(jacobian(lambda a, b: (a * a * b, b**3), (0, 1)))(xs, xs[:, 0])
            return sum((block**2).sum() for block in jax.tree.leaves(blocks))

        return jax.jit(jax.value_and_grad(loss))(normal(1, 2, 3))

    assert_close(run(in_chunks(name)), run(getattr(jax, name)))


class Centre(jaxcau.Layer):
    def _call_and_update(self, x):
        return (x - jaxcau.batch_mean(x)) ** 3, self


@pytest.mark.parametrize("name", NAMES)
def test_pooling_is_over_the_inner_vmap_and_not_the_directions(name):
    expected = jax.jit(getattr(jax, name)(lambda xs: (xs - xs.mean()) ** 3))(X)
    assert_close(jax.jit(in_chunks(name)(jax.vmap(Centre())))(X), expected)


def test_a_rule_that_pools_its_tangents_does_not_pool_the_directions():
    total = jax.custom_jvp(lambda x: x)
    total.defjvp(lambda xs, ts: (xs[0], jaxcau.batch_sum(ts[0])))
    assert_close(jax.jit(in_chunks("jacfwd")(total))(X), np.eye(3))


@pytest.mark.parametrize(
    ("name", "options"),
    [("jacfwd", {"chunk_size": 1}), ("jacrev", {"memory_limit": "1MiB", "chunk_size": 1})],
)
def test_the_function_runs_once(name, options):
    traces, steps = [], []

    def step(carry, x):
        jax.debug.callback(steps.append, x)
        return carry * x, carry

    def f(xs):
        traces.append(None)
        return lax.scan(step, xs[0], xs)[1]

    jax.block_until_ready(jax.jit(in_chunks(name, **options)(f))(X))
    jax.effects_barrier()
    assert (len(traces), len(steps)) == (1, 3)


def residuals(w, data):
    return jnp.tanh(data @ w)


@pytest.mark.parametrize("options", [{"chunk_size": 64}, {"memory_limit": "8MiB"}])
def test_many_outputs_take_little_memory(options):
    args = shaped(20), shaped(20_480, 20)
    assert temporary_bytes(jax.jacrev(residuals), *args) > 1000 * MIB
    assert temporary_bytes(jaxcau.jacrev_chunked(residuals, **options), *args) < 8 * MIB


@pytest.mark.parametrize("name", ["jacfwd", "jacrev"])
@pytest.mark.parametrize("leaves", [1, 2])
def test_neither_the_identity_nor_a_second_jacobian_is_held(name, leaves):
    """Each has at least 16 MiB, and a chunk of whole rows of a leaf would have 8."""
    jacobian = in_chunks(name, chunk_size=4)(lambda xs: [x * x.sum() for x in xs])
    assert temporary_bytes(jacobian, [shaped(2, 1024)] * leaves) < MIB


def test_a_hessian_of_many_outputs_holds_no_identity():
    hessian = jaxcau.hessian_chunked(residuals, chunk_size=2)
    assert temporary_bytes(hessian, shaped(4), shaped(4096, 4)) < MIB


def test_the_limit_covers_the_function_itself():
    jacobian = jaxcau.jacfwd_chunked(
        lambda x, data: x * jnp.sort(jnp.outer(data, data), None)[7], memory_limit="1MiB"
    )
    with pytest.raises(ValueError, match="No plan fits memory_limit=1048576"):
        temporary_bytes(jacobian, shaped(3), shaped(1024))


@pytest.mark.parametrize(
    ("name", "f", "x", "options"),
    [
        ("jacfwd", abs, 1, {}),
        ("jacfwd", abs, 1j, {}),
        ("jacfwd", abs, 1j, {"holomorphic": True}),
        ("jacrev", abs, 1, {}),
        ("jacrev", abs, "text", {}),
        ("jacrev", abs, 1.0, {"holomorphic": True}),
        ("jacrev", abs, 1.0, {"argnums": 1}),
        ("jacrev", lambda x: (x, x * 1j), 1.0, {}),
        ("hessian", lambda x: x > 0, 1.0, {}),
    ],
)
def test_bad_arguments_give_the_errors_of_jax(name, f, x, options):
    with pytest.raises((TypeError, ValueError)) as expected:
        jax.eval_shape(lambda: getattr(jax, name)(f, **options)(x))
    with pytest.raises(expected.type, match=re.escape(str(expected.value))):
        jax.eval_shape(lambda: in_chunks(name)(f, **options)(x))


@pytest.mark.parametrize("name", NAMES)
def test_bad_options(name):
    with pytest.raises(TypeError, match=f"{name}_chunked takes a function, not int"):
        in_chunks(name)(3)
    with pytest.raises(ValueError, match="chunk_size must be None or an integer"):
        in_chunks(name, chunk_size=0)(abs)
    with pytest.raises(TypeError, match=r"must return \(output, aux\).*Return a pair"):
        jax.eval_shape(in_chunks(name)(abs, has_aux=True), X)
