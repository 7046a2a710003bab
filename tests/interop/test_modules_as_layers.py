"""A wrapped Equinox, Linen or NNX module under plain vmap equals the module in its library."""

import copy
import functools
import pickle
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from helpers import assert_close, assert_equal, normal

import jaxcau
from jaxcau.interop import FromEquinox, FromLinen, FromNNX

XS, KEY = normal(0, 6, 3) + 1, jax.random.key(1)
FIRST_KEY = jax.random.fold_in(KEY, 0)


class LinenNet(linen.Module):
    axis_name: str | None = None

    @linen.compact
    def __call__(self, x, train):
        x = linen.Dense(4)(x)
        x = linen.BatchNorm(not train, momentum=0.5, axis_name=self.axis_name)(x)
        return linen.Dropout(0.5, deterministic=not train)(jnp.tanh(x))


class NNXNet(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(3, 4, rngs=rngs)
        self.norm = nnx.BatchNorm(4, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.dropout(jnp.tanh(self.norm(self.linear(x))))


def equinox_net(mode="batch"):
    layers = [
        eqx.nn.Linear(3, 4, key=KEY),
        eqx.nn.BatchNorm(4, "rows", momentum=0.5, mode=mode),
        eqx.nn.Lambda(jnp.tanh),
        eqx.nn.Dropout(0.5),
    ]
    return eqx.nn.make_with_state(eqx.nn.Sequential)(layers)


@functools.cache
def linen_variables():
    return jax.jit(lambda: LinenNet().init(KEY, XS, False))()


LAYERS = {
    "equinox": lambda **options: FromEquinox(*equinox_net(), **options),
    "linen": lambda **options: FromLinen(LinenNet(), linen_variables(), **options),
    "nnx": lambda **options: FromNNX(NNXNet(nnx.Rngs(0)), **options),
}


def score(ys):
    return (jnp.sin(ys) * normal(2, *ys.shape)).sum()


@functools.partial(jax.jit, static_argnames="vmap")
def step(layer, rng=KEY, vmap=jax.vmap):
    """Outputs, the updated layer, and the gradients for the parameters and the inputs."""
    params, rest = jaxcau.split(layer)

    def loss(params, xs):
        call = functools.partial(jaxcau.merge(params, rest).call_and_update, rng=rng)
        ys, updated = vmap(call, out_axes=(0, None))(xs)
        return score(ys), (ys, updated)

    (grads, dxs), (ys, updated) = jax.grad(loss, (0, 1), has_aux=True)(params, XS)
    return ys, updated, jaxcau.merge(grads, rest), dxs


def reference_step(apply, params):
    """The same from `apply(params, xs) -> (ys, state)`."""

    def loss(params, xs):
        ys, state = apply(params, xs)
        return score(ys), (ys, state)

    (grads, dxs), (ys, state) = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(params, XS)
    return ys, state, grads, dxs


def example_keys():
    return jax.vmap(lambda i: jax.random.fold_in(KEY, i))(jnp.arange(len(XS)))


@pytest.mark.parametrize(("mode", "training"), [("batch", True), ("ema", True), ("batch", False)])
def test_equinox(mode, training):
    module, state = equinox_net(mode)
    layer = jaxcau.set_training(FromEquinox(module, state), training)
    params, others = eqx.partition(eqx.nn.inference_mode(module, not training), eqx.is_array)

    def apply(params, xs):
        call = lambda x, key: eqx.combine(params, others)(x, state, key=key)
        return jax.vmap(call, out_axes=(0, None), axis_name="rows")(xs, example_keys())

    ys, updated, grads, dxs = step(layer)
    found = ys, updated.unwrap()[1], eqx.filter(grads.unwrap()[0], eqx.is_array), dxs
    assert_close(found, reference_step(apply, params))


def test_a_stateless_equinox_module_keeps_its_python_floats():
    class Scale(eqx.Module):
        mlp: eqx.nn.MLP
        gain: float

        def __call__(self, x):
            return self.mlp(x) * self.gain if self.gain > 0 else x

    mlp = eqx.nn.MLP(3, 2, 4, 1, key=KEY)
    for gain in (2.0, 3.0):
        layer = FromEquinox(Scale(mlp, gain))
        assert_close(jax.jit(jax.vmap(layer))(XS), gain * jax.jit(jax.vmap(mlp))(XS))
    assert len(jax.tree.leaves(jaxcau.split(layer)[0])) == 4


def test_an_equinox_collective_of_ones_own_pools_in_evaluation_too():
    module = eqx.nn.Lambda(lambda x: x - jax.lax.pmean(x, "rows"))
    layer = FromEquinox(module, axis_name="rows").eval()
    assert_close(jax.jit(jax.vmap(layer))(XS), XS - np.mean(XS, 0))


@pytest.mark.parametrize(
    ("training", "pools"), [(True, "always"), (False, "always"), (False, "training")]
)
def test_linen(training, pools):
    def apply(params, xs):
        variables = linen_variables() | {"params": params}
        rngs = {"dropout": FIRST_KEY}
        return LinenNet().apply(variables, xs, training, rngs=rngs, mutable=["batch_stats"])

    ys, updated, grads, dxs = step(jaxcau.set_training(LAYERS["linen"](pools=pools), training))
    expected = reference_step(apply, linen_variables()["params"])
    assert_close((ys, updated.state, grads.params, dxs), expected)


def test_linen_written_for_one_example_with_an_axis_name():
    module = LinenNet("rows")

    def apply(params, xs):
        variables = linen_variables() | {"params": params}
        call = lambda x, key: module.apply(
            variables, x, True, rngs={"dropout": key}, mutable=["batch_stats"]
        )
        return jax.vmap(call, out_axes=(0, None), axis_name="rows")(xs, example_keys())

    layer = FromLinen(module, linen_variables(), batched=False, axis_name="rows")
    ys, updated, grads, dxs = step(layer)
    expected = reference_step(apply, linen_variables()["params"])
    assert_close((ys, updated.state, grads.params, dxs), expected)


def test_linen_modes_in_attributes_are_set_and_shared_modules_stay_shared():
    def build(flag):
        dense = linen.Dense(3)
        return linen.Sequential([dense, linen.BatchNorm(use_running_average=flag), dense])

    variables = jax.jit(build(True).init)(KEY, XS)
    for given, training in [(True, True), (False, False)]:
        layer = jaxcau.set_training(FromLinen(build(given), variables), training)
        apply = functools.partial(build(not training).apply, mutable=["batch_stats"])
        assert_close(jax.jit(jax.vmap(layer.call))(XS), jax.jit(apply)(variables, XS)[0])


class OddLinen(linen.Module):
    @linen.compact
    def encode(self, x, mask=None, *, learning=True):
        y = linen.BatchNorm(not learning)(x, mask=mask)
        return y + learning * jax.random.normal(self.make_rng("noise"), ())


def test_linen_with_another_method_mode_keyword_stream_and_a_mask():
    variables = jax.jit(functools.partial(OddLinen().init, method="encode"))(KEY, XS)
    options = {"method": "encode", "eval_kwargs": {"learning": False}}
    layer, mask = FromLinen(OddLinen(), variables, **options), np.arange(6)[:, None] < 4
    call = lambda layer: jax.vmap(
        lambda x, mask: layer.call_and_update(x, mask=mask, rng=KEY), out_axes=(0, None)
    )(XS, mask)
    _, updated = jax.jit(call)(layer)
    assert_close(updated.state["batch_stats"]["BatchNorm_0"]["mean"], 0.01 * np.mean(XS[:4], 0))
    assert_close(jax.jit(call)(layer.eval())[0], XS / np.sqrt(1 + 1e-5))
    with pytest.raises(ValueError, match=r"not told the mode.*eval_kwargs"):
        jax.eval_shape(call, FromLinen(OddLinen(), variables, method="encode").eval())


@pytest.mark.parametrize("training", [True, False])
def test_nnx_goes_on_with_its_own_streams(training):
    module = NNXNet(nnx.Rngs(0))
    layer = jaxcau.set_training(FromNNX(module), training)
    module.train() if training else module.eval()
    graph, params, rest = nnx.split(module, nnx.Param, ...)

    def apply(params, xs):
        merged = nnx.merge(graph, params, rest, copy=True)
        return merged(xs), nnx.state(merged, nnx.Any(nnx.BatchStat, nnx.RngCount))

    ys, updated, grads, dxs = step(layer, None)
    state = nnx.state(updated.unwrap(), nnx.Any(nnx.BatchStat, nnx.RngCount))
    found = ys, state, nnx.state(grads.unwrap(), nnx.Param), dxs
    assert_close(found, reference_step(apply, params))


@pytest.mark.parametrize(
    "options", [{}, {"pools": "never"}, {"batched": False}, {"batched": False, "axis_name": "i"}]
)
def test_nnx_dropout_differs_between_rows_calls_and_keys(options):
    layer = FromNNX(nnx.Dropout(0.5, rngs=nnx.Rngs(0)), **options)

    @jax.jit
    def masks(layer, rng):
        call = functools.partial(layer.call_and_update, rng=rng)
        return jax.vmap(call, out_axes=(0, None))(jnp.ones((2, 64)))

    first, later = masks(layer, None)
    keyed, unchanged = masks(layer, KEY)
    rows = np.concatenate([first, masks(later, None)[0], keyed, masks(layer, FIRST_KEY)[0]])
    assert len(np.unique(rows, axis=0)) == 8
    assert_equal((masks(later, KEY)[0], unchanged), (keyed, layer))


def test_a_part_that_was_put_in_evaluation_stays_there_and_a_whole_module_does_not():
    module = NNXNet(nnx.Rngs(0))
    module.norm.eval()
    inner = FromNNX(module).eval().train().unwrap()
    assert inner.norm.use_running_average and not inner.dropout.deterministic
    module.eval()
    assert not FromNNX(module).unwrap().norm.use_running_average and module.dropout.deterministic

    module, state = equinox_net()
    partly = eqx.tree_at(lambda m: m[1].inference, module, True)
    inner = FromEquinox(partly, state).unwrap()[0]
    assert inner[1].inference and not inner[3].inference
    assert not FromEquinox(eqx.nn.inference_mode(module), state).unwrap()[0][1].inference


@pytest.mark.parametrize("library", LAYERS)
def test_roles_and_copies(library):
    layer = LAYERS[library]()
    assert sum(leaf.size for leaf in jax.tree.leaves(jaxcau.split(layer)[0])) == 12 + 4 + 4 + 4
    assert_equal(copy.deepcopy(layer), layer)
    restored = pickle.loads(pickle.dumps(layer))
    assert_equal(restored, layer)
    assert type(restored.unwrap()) is type(layer.unwrap())
    assert_equal(LAYERS[library](), layer)
    # No warning of a dropped update, since there is none.
    assert jax.eval_shape(jax.vmap(layer.eval()), XS).shape == (6, 4)


@pytest.mark.parametrize("library", LAYERS)
def test_evaluation_need_not_see_the_batch(library):
    layer = LAYERS[library](pools="training").eval()
    with jaxcau.strict():
        assert jax.eval_shape(jax.vmap(layer), XS).shape == (6, 4)
        with pytest.raises(ValueError, match="strict"):
            jax.eval_shape(jax.vmap(lambda x: layer.train().call(x, rng=KEY)), XS)


@pytest.mark.parametrize("library", LAYERS)
def test_chunks_change_nothing(library):
    layer = LAYERS[library]()
    ys, updated, grads, dxs = step(layer, vmap=functools.partial(jaxcau.vmap_chunked, chunk_size=4))
    assert_close((ys, updated, grads, dxs), step(layer))


def test_a_module_that_was_said_not_to_pool_but_has_statistics_raises():
    layer = LAYERS["linen"](pools="never")
    with pytest.raises(ValueError, match="came out different for each example"):
        step(layer)


def two_axes():
    return eqx.nn.make_with_state(eqx.nn.BatchNorm)(3, ("rows", "devices"), mode="batch")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: FromEquinox(equinox_net()), TypeError, r"FromEquinox\(module, state\)"),
        (lambda: FromEquinox(equinox_net()[0]), TypeError, "needs an eqx.nn.State"),
        (lambda: FromEquinox(*two_axes()), ValueError, "several axes.*axis_name="),
        (lambda: FromLinen(len, {}), TypeError, "takes a flax.linen.Module"),
        (lambda: FromLinen(LinenNet(), linen_variables()["params"]), TypeError, "all the var"),
        (lambda: FromNNX(LinenNet()), TypeError, "takes a flax.nnx.Module"),
        (lambda: LAYERS["linen"](pools=True), ValueError, "pools is 'always'"),
        (lambda: LAYERS["linen"](axis_name="i"), ValueError, "batched=False"),
        (lambda: LAYERS["linen"](method="encode"), TypeError, "no method 'encode'"),
        (lambda: LAYERS["linen"]().call(XS[0]), ValueError, "Pass rng=key"),
        (lambda: LAYERS["linen"]().call(XS[0], train=False), TypeError, "sets train= from"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.slow
def test_flax_and_equinox_are_optional():
    script = (
        "import sys; sys.modules.update(flax=None, equinox=None); "
        "import jaxcau.interop, jaxcau.testing; jaxcau.interop.FromNNX"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "ImportError: jaxcau.interop.FromNNX needs flax" in result.stderr


@pytest.mark.parametrize("pools", ["always", "never"])
def test_shared_arguments_reach_the_module_whole(pools):
    class Weighted(linen.Module):
        def __call__(self, xs, weights, *, temperature):
            return xs * weights / weights.sum() / temperature

    xs, weights = normal(0, 4, 3), jnp.array([1.0, 2.0, 5.0])
    for spelling in 1, "weights":
        layer = FromLinen(Weighted(), {}, shared=(spelling, "temperature"), pools=pools)
        assert_close(
            jax.vmap(lambda x, f=layer: f(x, weights, temperature=0.5))(xs), xs * weights / 4
        )
        by_name = jax.vmap(lambda x, f=layer: f.call(x, weights=weights, temperature=0.5))
        assert_close(by_name(xs), xs * weights / 4)
    for wrong in "weight", 2, -1:
        with pytest.raises(ValueError, match=r"shared names .* takes \(xs, weights, temperature\)"):
            FromLinen(Weighted(), {}, shared=(wrong,))


def test_a_vmap_over_a_shared_argument_is_not_the_batch():
    class Centered(linen.Module):
        def __call__(self, xs, gain, width):
            return gain * (xs - xs.mean(0))[:, :width]

    layer, gains = FromLinen(Centered(), {}, shared=(1, 2)), jnp.array([1.0, 2.0])
    xs = normal(0, 3, 4)
    ys = jax.vmap(lambda x: jax.vmap(lambda gain: layer(x, gain, 2))(gains))(xs)
    assert_close(ys, (xs - xs.mean(0))[:, None, :2] * gains[:, None])


def test_a_module_that_sows_into_its_state_is_refused():
    class Sowing(linen.Module):
        @linen.compact
        def __call__(self, xs):
            self.sow("losses", "size", xs.sum())
            return linen.Dense(2)(xs)

    xs = jnp.ones((4, 3))
    variables = Sowing().init(jax.random.key(0), xs)
    with pytest.raises(ValueError, match="Leave that collection out"):
        jax.vmap(FromLinen(Sowing(), variables).call)(xs)
    ys = jax.vmap(FromLinen(Sowing(), {"params": variables["params"]}).call)(xs)
    assert_close(ys, Sowing().apply(variables, xs))
