"""BatchNorm on small inputs with known answers, and against Flax."""

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, assert_equal, normal
from jax import lax

import jaxcau
from jaxcau import nn
from layers.small_layers import jitted, over_batch

ROWS = jnp.array([[0.0], [0.0], [10.0], [10.0]])


def assert_one_step_on_rows(ys, layer):
    assert_close(ys, np.array([[-1], [-1], [1], [1]]))
    assert_close((layer.mean, layer.var), (np.array([0.5]), np.array([3.4])))


def with_mask(layer, xs, mask):
    call = lambda x, is_real: layer.call_and_update(x, mask=is_real)
    return jax.vmap(call, out_axes=(0, None))(xs, mask)


@pytest.mark.parametrize("in_axes", [0, 1, -1])
def test_known_values(in_axes):
    assert_one_step_on_rows(
        *over_batch(nn.BatchNorm(1), jnp.moveaxis(ROWS, 0, in_axes), in_axes=in_axes)
    )


def test_with_a_second_unmapped_argument():
    assert_one_step_on_rows(*jitted(lambda: over_batch(nn.BatchNorm(1), ROWS, mask=jnp.bool(True))))


def test_two_calls_are_two_updates():
    twice = jax.vmap(lambda x: nn.BatchNorm(1).update(x).update(x), out_axes=None)
    assert_close(jitted(twice, ROWS).mean, np.array([0.95]))


def test_one_update_under_checkpoint_and_grad():
    def loss(layer):
        ys, layer = jax.checkpoint(over_batch)(layer, ROWS)
        return jnp.sum(ys**2), (ys, layer)

    grads, result = jitted(jax.grad(loss, has_aux=True), nn.BatchNorm(1))
    assert_one_step_on_rows(*result)
    assert_close(grads.scale, np.array([8]))


def test_masked_nans_reach_neither_values_nor_gradients():
    xs, mask = jnp.array([1, 2, 3, 4, 5] + [np.nan] * 5)[:, None], np.arange(10) < 5

    def loss(layer, xs):
        ys, layer = with_mask(layer, xs, mask)
        return jnp.sum(jnp.sin(ys[:5] + 1)), layer

    def plain_loss(scale, xs):
        ys = scale * (xs[:5] - xs[:5].mean()) / jnp.sqrt(xs[:5].var() + 1e-5)
        return jnp.sum(jnp.sin(ys + 1))

    gradient = jax.grad(loss, (0, 1), has_aux=True)
    (d_layer, d_xs), layer = jitted(gradient, nn.BatchNorm(1, momentum=0), xs)
    assert_close((layer.mean, layer.var), (np.array([3]), np.array([2])))
    assert_close((d_layer.scale, d_xs), jitted(jax.grad(plain_loss, (0, 1)), jnp.ones(1), xs))


@pytest.mark.parametrize(
    "mask", [[False] * 4, [True] + [False] * 3, []], ids=["none", "one", "N=0"]
)
def test_too_few_values_use_the_running_statistics(mask):
    old, xs = nn.BatchNorm(1).replace(mean=jnp.array([2.0])), ROWS[: len(mask)]

    def loss(layer):
        ys, layer = with_mask(layer, xs, np.array(mask, bool))
        return ys.sum(), (ys, layer)

    grads, (ys, new) = jitted(jax.grad(loss, has_aux=True), old)
    assert_equal(new, old)
    assert_close((ys, grads.scale), (xs - 2, (xs - 2).sum(0)), allow_zero=not mask)


def test_a_mean_that_dwarfs_the_spread():
    xs = 10_000 + normal(0, 512, 2)
    _, layer = jitted(over_batch, nn.BatchNorm(2, momentum=0), xs)
    assert_close(layer.var, np.asarray(xs, np.float64).var(0), rtol=1e-3)


def test_bfloat16_for_many_steps():
    batches = (100 + normal(0, 500, 16, 2)).astype(jnp.bfloat16)
    step = lambda layer, xs: over_batch(layer, xs)[::-1]
    layer, ys = jitted(lambda: lax.scan(step, nn.BatchNorm(2), batches))
    assert (ys.dtype, layer.mean.dtype, layer.var.dtype) == (jnp.bfloat16, jnp.float32, jnp.float32)
    truth = np.zeros(2)
    for mean in np.asarray(batches, np.float64).mean(1):
        truth = 0.9 * truth + 0.1 * mean
    assert_close(layer.mean, truth)


def test_training_outputs_do_not_depend_on_momentum():
    xs = normal(0, 4, 2)
    slow, fast = (jitted(over_batch, nn.BatchNorm(2, momentum=m), xs)[0] for m in (0.99, 0.5))
    assert_equal(slow, fast)


def test_per_example_gradients_in_evaluation_mode():
    layer = nn.BatchNorm(2).replace(mean=normal(0, 2), var=jnp.array([2.0, 3.0])).eval()
    gradient = jax.grad(lambda scale, x: jnp.sum(jnp.sin(layer.replace(scale=scale)(x))))
    plain = jax.jit(
        jax.grad(lambda s, x: jnp.sum(jnp.sin(s * (x - layer.mean) / jnp.sqrt(layer.var + 1e-5))))
    )
    per_example, xs = jax.jit(jax.vmap(gradient, (None, 0))), normal(1, 3, 2)
    rows = per_example(layer.scale, xs)
    assert_close(rows, np.stack([plain(layer.scale, x) for x in xs]))
    assert_equal(per_example(layer.scale, xs.at[0].set(9.0))[1:], rows[1:])


def test_options():
    xs = normal(0, 5, 2)
    layer = nn.BatchNorm(2, momentum=0, eps=0.5, unbiased=True, use_scale=False, use_bias=False)
    ys, layer = jitted(over_batch, layer, xs)
    xs = np.asarray(xs)
    assert_close((ys, layer.var), ((xs - xs.mean(0)) / np.sqrt(xs.var(0) + 0.5), xs.var(0, ddof=1)))
    assert jax.tree.leaves(jaxcau.split(layer)[0]) == []


def test_complex_inputs():
    xs = np.asarray(normal(0, 5, 2) + 1j * normal(1, 5, 2))
    ys, _ = jitted(over_batch, nn.BatchNorm(2, dtype=complex), xs)
    assert_close(ys, (xs - xs.mean(0)) / np.sqrt(xs.var(0) + 1e-5))
    with pytest.raises(TypeError, match=r"BatchNorm got a complex input.*complex dtype"):
        nn.BatchNorm(2).call(xs[0])


@pytest.mark.parametrize("masked", [False, True])
def test_agrees_with_flax_over_several_steps(masked):
    batches = 2 + 3 * normal(0, 4, 5, 3, 2)
    mask = np.asarray(normal(1, 5, 3) > -0.5) | (not masked)
    module = flax.linen.BatchNorm(momentum=0.9)
    loss_of = lambda ys: jnp.sum(jnp.sin(ys + 1) * mask[..., None])
    descend = lambda params, grads: jax.tree.map(lambda p, g: p - 0.05 * g, params, grads)

    @jax.jit
    def flax_step(variables, xs):
        def loss(params):
            options = {"mask": mask[..., None], "mutable": "batch_stats"}
            ys, stats = module.apply({**variables, "params": params}, xs, False, **options)
            return loss_of(ys), (ys, stats)

        grads, (ys, stats) = jax.grad(loss, has_aux=True)(variables["params"])
        return {**stats, "params": descend(variables["params"], grads)}, ys

    @jax.jit
    def step(layer, xs):
        params, rest = jaxcau.split(layer)

        def loss(params):
            layer = jaxcau.merge(params, rest)
            ys, layer = with_mask(layer, xs, mask) if masked else over_batch(layer, xs)
            return loss_of(ys), (ys, layer)

        grads, (ys, layer) = jax.grad(loss, has_aux=True)(params)
        return jaxcau.merge(descend(params, grads), layer), ys

    layer, variables = nn.BatchNorm(2), module.init(jax.random.key(0), batches[0], True)
    for xs in batches:
        (layer, ys), (variables, expected) = step(layer, xs), flax_step(variables, xs)
        assert_close(ys, expected)
        assert_close({"mean": layer.mean, "var": layer.var}, variables["batch_stats"])
        assert_close({"scale": layer.scale, "bias": layer.bias}, variables["params"])
    assert_close(jitted(jax.vmap(layer.eval()), xs), module.apply(variables, xs, True))
