"""Which vmap is the batch, and what happens when none can be."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal
from jax import lax

import jaxcau
from jaxcau import BATCH, INDEPENDENT, nn
from layers.small_layers import Apply, BatchedCenter, Center, centered, jitted, over_batch

XS, GRID = normal(0, 4), normal(1, 3, 4)
SCALES = jnp.array([1.0, 2.0, 3.0])
TWO = jnp.float32(2)

each_kind = pytest.mark.parametrize("kind", [Center, BatchedCenter])


def ensemble(kind):
    return kind(SCALES, jnp.zeros(3))


def call(layer, x):
    return layer.call_and_update(x)


@each_kind
@pytest.mark.parametrize("axis_name", [None, "mine", BATCH])
def test_the_only_vmap_is_the_batch(kind, axis_name):
    ys, layer = jitted(lambda xs: over_batch(kind(TWO), xs, axis_name=axis_name), XS)
    assert_close((ys, layer.mean), (2 * centered(XS), XS.mean()))


@each_kind
def test_an_independent_axis_is_a_loop(kind):
    layers = jitted(jax.vmap(kind(TWO).update, axis_name=INDEPENDENT), XS)
    assert_close(layers.mean, XS)


@each_kind
@pytest.mark.parametrize("data_axis", [None, 0])
def test_an_ensemble_outside_the_batch(kind, data_axis):
    data = XS if data_axis is None else GRID
    ys, layers = jitted(jax.vmap(over_batch, (0, data_axis)), ensemble(kind), data)
    data = np.broadcast_to(data, (3, 4))
    assert_close((ys, layers.mean), (SCALES[:, None] * centered(data, 1), data.mean(1)))


@each_kind
@pytest.mark.parametrize("data_axis", [None, 0])
def test_an_ensemble_inside_the_batch(kind, data_axis):
    data = XS if data_axis is None else GRID.T
    members = jax.vmap(call, (0, data_axis))
    ys, layers = jitted(jax.vmap(members, (None, 0), (0, None)), ensemble(kind), data)
    data = np.broadcast_to(data.T, (3, 4)).T
    assert_close((ys, layers.mean), (SCALES * centered(data), data.mean(0)))


@each_kind
def test_of_two_unnamed_axes_the_inner_is_the_batch(kind):
    ys, layers = jitted(jax.vmap(lambda xs: over_batch(kind(TWO), xs)), GRID)
    assert_close((ys, layers.mean), (2 * centered(GRID, 1), GRID.mean(1)))


@each_kind
def test_an_outer_axis_named_batch_joins_in(kind):
    both = jax.vmap(lambda xs: over_batch(kind(TWO), xs), 0, (0, None), BATCH)
    ys, layer = jitted(both, GRID)
    assert_close((ys, layer.mean), (2 * centered(GRID, None), GRID.mean()))


@each_kind
def test_an_inner_independent_axis_is_passed_over(kind):
    both = jax.vmap(jax.vmap(kind(TWO).call_and_update, axis_name=INDEPENDENT), 0, (0, None))
    ys, layers = jitted(both, GRID)
    assert_close((ys, layers.mean), (2 * centered(GRID), GRID.mean(0)))


def test_a_named_batch_may_have_mapped_parameters():
    ys = jitted(jax.vmap(lambda scale, x: Center(scale).call(x), axis_name=BATCH), SCALES, XS[:3])
    assert_close(ys, SCALES * centered(XS[:3]))


@each_kind
def test_a_vmap_over_hyperparameters(kind):
    ys = jitted(jax.vmap(lambda gain: jax.vmap(kind(TWO).call)(gain * XS)), SCALES)
    assert_close(ys, 2 * SCALES[:, None] * centered(XS))


def test_a_vmap_over_keys_alone_is_not_the_batch():
    class Jitter(jaxcau.Layer):
        def _call_and_update(self, x, *, rng):
            return jaxcau.batch_sum(x) + jaxcau.batch_size(x) + 0 * jax.random.normal(rng), self

    keys = jax.random.split(jax.random.key(0), 3)
    samples = lambda x: jax.vmap(lambda key: Jitter().call(x, rng=key))(keys)
    assert_close(jitted(jax.vmap(samples), XS), np.full((4, 3), XS.sum() + 4))


@each_kind
def test_a_hook_that_vmaps_over_tokens_pools_over_sentences_too(kind):
    class Tokens(jaxcau.Layer):
        norm: jaxcau.Layer

        def _call_and_update(self, sentence):
            ys, norm = over_batch(self.norm, sentence)
            return ys, self.replace(norm=norm)

    ys, layer = jitted(over_batch, Tokens(kind(TWO)), GRID)
    assert_close((ys, layer.norm.mean), (2 * centered(GRID, None), GRID.mean()))


def test_inside_a_layer_a_constant_has_the_batch():
    count = lambda x: jaxcau.batch_sum(jnp.ones_like(x))
    assert_close(jitted(jax.vmap(Apply(count)), XS), np.full(4, 4))
    assert_close(jitted(jax.vmap(count), XS), np.ones(4))


def test_an_inner_gradient_step_for_each_task():
    def adapted_loss(model):
        def task(scale, xs):
            loss = lambda scale: jnp.sum(jnp.sin(model(scale, xs) + xs))
            return loss(scale - 0.1 * jax.grad(loss)(scale))

        return jax.value_and_grad(task)

    ours = adapted_loss(lambda scale, xs: jax.vmap(Center(scale).call)(xs))
    plain = jax.jit(adapted_loss(lambda scale, xs: scale * centered(xs)))
    expected = np.transpose([plain(TWO, xs) for xs in GRID])
    assert_close(jitted(jax.vmap(ours, (None, 0)), TWO, GRID), tuple(expected))


@each_kind
def test_layers_built_with_vmap_and_run_with_scan(kind):
    def step(x, layer):
        y, layer = layer.call_and_update(x)
        return jnp.exp(y / 4), layer

    stack = jax.vmap(kind)(SCALES)
    ys, stack = jitted(jax.vmap(lambda x: lax.scan(step, x, stack), 0, (0, None)), XS)
    expected, means = np.asarray(XS), []
    for scale in (1, 2, 3):
        means.append(expected.mean())
        expected = np.exp(scale * centered(expected) / 4)
    assert_close((ys, stack.mean), (expected, np.array(means)))


@pytest.mark.parametrize("take_first", [True, False])
def test_shares_through_branches_whose_calls_are_mapped_differently(take_first):
    def loss(center, constant_center):
        def function(scale, x, flag):
            per_example = lambda: center(scale, jnp.sin(x))
            shared = lambda: x * constant_center(scale, jnp.cos(scale))
            return jnp.sin(lax.cond(flag, per_example, shared))

        shares = jax.grad(function, (0, 1))
        return jax.vmap(shares, (None, 0, None), axis_name="batch")

    ours = lambda scale, x: Apply(lambda x: x + jaxcau.batch_sum(x**2))(scale * x)
    pooled = lambda scale, x: scale * x + lax.psum((scale * x) ** 2, "batch")
    alone = lambda scale, x: scale * x + (scale * x) ** 2
    actual = jitted(loss(ours, ours), TWO / 4, XS, take_first)
    assert_close(actual, jitted(loss(pooled, alone), TWO / 4, XS, take_first))


# Hooks that name the user's axis


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint], ids=["", "jit", "remat"])
def test_a_hook_may_name_the_batch_axis(wrap):
    def mixed(mean):
        return lambda x: jnp.sin(x * lax.axis_index("i") + lax.psum(x**2, "i") * mean(x))

    def run(function):
        return jitted(jax.vmap(jax.value_and_grad(function), axis_name="i"), XS)

    expected = run(mixed(lambda x: lax.pmean(x, "i")))
    assert_close(run(Apply(wrap(mixed(jaxcau.batch_mean)))), expected)
    assert_close(run(Apply(wrap(mixed(lambda x: lax.pmean(x, "i"))))), expected)


def test_a_hook_may_name_an_axis_that_is_not_the_batch():
    layer = Apply(lambda x: lax.psum(x, "tasks") * jaxcau.batch_max(x))
    actual = jitted(jax.vmap(jax.vmap(layer), axis_name="tasks"), GRID)
    assert_close(actual, GRID.sum(0) * GRID.max(1, keepdims=True))


def test_a_hook_may_name_an_axis_on_which_nothing_is_mapped():
    layer = Apply(lambda x: x * lax.axis_index("i"))
    actual = jax.vmap(lambda: layer(TWO), axis_name="i", axis_size=3)()
    assert_close(actual, np.array([0, 2, 4]))


def test_a_hook_may_name_batch_itself():
    layer = Apply(lambda x: lax.pmax(x, BATCH) - jaxcau.batch_min(x))
    assert_close(jitted(jax.vmap(layer, axis_name=BATCH), XS), np.full(4, np.ptp(XS)))


@pytest.mark.parametrize("axis_name", ["i", BATCH])
def test_a_function_of_the_whole_batch_may_name_an_outer_axis(axis_name):
    def whole(xs):
        return jnp.cumsum(xs) * lax.psum(xs, "tasks") + lax.axis_index("tasks")

    def run(function):
        tasks = jax.vmap(function, axis_name="tasks")
        return jitted(lambda: (tasks(GRID), jax.grad(lambda xs: jnp.sin(tasks(xs)).sum())(GRID)))

    ours = jax.vmap(jaxcau.whole_batch(whole), axis_name=axis_name)
    assert_close(run(ours), run(whole))
    assert_close(run(jax.vmap(Apply(jaxcau.whole_batch(whole)))), run(whole))
    assert_close(run(lambda xs: xs * ours(XS)), run(lambda xs: xs * whole(XS)))


def test_a_function_of_the_whole_batch_may_not_name_its_batch():
    with pytest.raises(ValueError, match=r"collective over 'i', which is its batch.*axis 0"):
        jax.vmap(jaxcau.whole_batch(lambda xs: lax.psum(xs, "i")), axis_name="i")(XS)


# Misses

each_mode = pytest.mark.parametrize("run", [lambda f, *xs: f(*xs), jitted], ids=["eager", "jit"])
NAMES_BOTH = r"(?s)(?=.*jaxcau\.BATCH)(?=.*jaxcau\.INDEPENDENT)"


class Forgetful(jaxcau.Layer):
    last: jax.Array = jaxcau.state(default=0.0)

    def _call_and_update(self, x):
        return x, self.replace(last=x)


@each_mode
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["", "inner_jit"])
def test_state_must_stay_shared(run, wrap):
    with pytest.raises(ValueError, match=r"Forgetful\.last went in shared.*Pool.*carry\(\)"):
        run(jax.vmap(wrap(nn.Sequential(Forgetful()).update)), XS)


@each_kind
@each_mode
def test_a_per_example_parameter_leaves_no_batch(kind, run):
    with pytest.raises(ValueError, match=NAMES_BOTH + "Center pools, but has no batch"):
        run(jax.vmap(lambda x: kind(x).call(x)), XS)


def test_a_miss_is_loud_under_grad_too():
    loss = lambda x: Center(x).call(x) ** 2
    with pytest.raises(ValueError, match="has no batch"):
        jitted(jax.vmap(jax.grad(loss)), XS)
    with pytest.raises(ValueError, match="has no batch"):
        jitted(jax.grad(lambda xs: jax.vmap(loss)(xs).sum()), XS)


def test_a_layer_that_does_not_pool_may_have_per_example_parameters():
    assert_close(jitted(jax.vmap(lambda x: Center(x).eval()(x)), XS), XS**2)


def in_cond(function):
    return lambda x: lax.cond(x > 0, function, lambda x: x, x)


def in_while_loop(function):
    return lambda x: lax.while_loop(lambda x: x > 5, function, x)


@pytest.mark.parametrize(
    ("control", "in_hook"), [(in_cond, False), (in_cond, True), (in_while_loop, True)]
)
@pytest.mark.parametrize("axis_name", [None, BATCH])
@pytest.mark.parametrize(
    "pooling",
    [lambda x: nn.BatchNorm(1).call(x[None])[0], jaxcau.batch_mean, BatchedCenter(TWO).call],
    ids=["BatchNorm", "function", "batched_hook"],
)
def test_pooling_under_a_per_example_predicate(pooling, axis_name, in_hook, control):
    function = Apply(control(pooling)) if in_hook else control(pooling)
    with pytest.raises(ValueError, match=NAMES_BOTH + ".*where="):
        jitted(jax.vmap(function, axis_name=axis_name), XS)


def test_a_per_example_while_loop_that_carries_the_layer():
    def loop(x):
        step = lambda carry: carry[1].call_and_update(carry[0])
        return lax.while_loop(lambda carry: carry[0] > 5, step, (x, Center(TWO)))[0]

    with pytest.raises(ValueError, match=NAMES_BOTH + "Center pools, but has no batch"):
        jitted(jax.vmap(loop), XS)


def test_a_per_example_predicate_on_an_independent_axis():
    per_task = lambda xs: lax.cond(xs[0] > 0, jax.vmap(Center(TWO).call), lambda xs: xs, xs)
    grid = GRID.at[:, 0].set(jnp.array([1.0, -1.0, 2.0]))
    expected = np.where(grid[:, :1] > 0, 2 * centered(grid, 1), grid)
    assert_close(jitted(jax.vmap(per_task), grid), expected)


def test_a_scan_that_masks_the_whole_layer():
    def sequence(xs):
        def step(layer, x):
            y, new = layer.call_and_update(x)
            return jax.tree.map(lambda a, b: jnp.where(x > 0, a, b), new, layer), y

        return lax.scan(step, Center(TWO), xs)[1]

    with pytest.raises(ValueError, match=NAMES_BOTH + "Center pools, but has no batch"):
        jitted(jax.vmap(sequence), GRID)


@pytest.mark.parametrize(
    "function",
    [Center(TWO).call, BatchedCenter(TWO).call, jaxcau.batch_max, jaxcau.batch_index],
    ids=["layer", "batched_hook", "batch_max", "batch_index"],
)
def test_strict_wants_the_batch_named(function):
    inner, outer = jax.jit(function), jax.jit(jax.vmap(function))
    expected = outer(XS)
    jax.vmap(inner)(XS)
    with jaxcau.strict():
        for unnamed in jax.vmap(function), jax.vmap(inner), outer:
            with pytest.raises(ValueError, match=NAMES_BOTH + r"Under jaxcau\.strict"):
                unnamed(XS)
        assert_close(jitted(jax.vmap(inner, axis_name=BATCH), XS), expected)
    assert_close(jax.vmap(inner)(XS), expected)


def test_strict_may_be_inside_the_vmap():
    def checked(x):
        with jaxcau.strict():
            return Center(TWO).call(x)

    for function in checked, jax.jit(checked), Apply(checked):
        with pytest.raises(ValueError, match=r"Under jaxcau\.strict"):
            jax.vmap(function)(XS)


def test_strict_allows_what_does_not_pool():
    with jaxcau.strict():
        assert_close(jitted(jax.vmap(Center(TWO).eval()), XS), 2 * XS)
        per_task = jax.vmap(jax.vmap(Center(TWO).call, axis_name=BATCH), axis_name=INDEPENDENT)
        assert_close(jitted(per_task, GRID), 2 * centered(GRID, 1))


def test_a_hook_finds_the_axis_of_a_collective_that_has_no_effect():
    def neighbour(x):
        return jax.lax.ppermute(x, "i", [(0, 1), (1, 2), (2, 0)]) - jaxcau.batch_mean(x)

    assert jax.vmap(nn.Sequential(neighbour), axis_name="i")(jnp.arange(3.0)).tolist() == [1, -1, 0]
