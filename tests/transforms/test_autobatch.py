import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, assert_equal, normal

import jaxcau
from jaxcau import autobatch


def by_hand(fn, size):
    def looped(params, X, training, state, rng):
        outputs = []
        for start in range(0, len(jax.tree.leaves(X)[0]), size):
            rows = jax.tree.map(lambda x, start=start: x[start : start + size], X)
            out, state = fn(params, rows, training, state, rng)
            outputs.append(out)
        return jax.tree.map(lambda *ys: jnp.concatenate(ys), *outputs), state

    return looped


def noisy_center(params, X, training, state, rng):
    """Starts from the state None, which becomes a dict."""
    assert training is True
    h = jnp.tanh(X["x"] * params) + X["shift"][:, None]
    old = {"mean": 0.0, "calls": 0} if state is None else state
    new = {"mean": 0.5 * old["mean"] + h.mean(0), "calls": old["calls"] + 1}
    return (h - new["mean"] + jax.random.normal(rng, h.shape), {"none": None}), new


def inputs(count):
    return {"x": normal(0, count, 2), "shift": normal(1, count)}


@pytest.mark.parametrize(("count", "size"), [(3, 2), (4, 2), (6, 2), (7, 2), (3, 1)])
def test_under_jit_values_state_and_gradients_equal_a_loop(count, size):
    def results(batcher):
        def loss(params, X):
            out, state = batcher(noisy_center, size)(params, X, True, None, jax.random.key(0))
            return jnp.sin(out[0]).sum() + state["mean"].sum(), (out, state)

        return jax.grad(loss, (0, 1), has_aux=True)(normal(2, 2), inputs(count))

    assert_close(*jax.jit(lambda: (results(autobatch), results(by_hand)))())


def test_a_layer_as_the_state_is_updated_once_for_each_micro_batch():
    def fn(params, X, training, layer, rng):
        return jax.vmap(layer.call_and_update, out_axes=(0, None))(X)

    xs = np.array([0, 2, 10, 14, 3, 5], np.float32)[:, None]
    ys, layer = jax.jit(autobatch(fn, 2))(None, xs, True, jaxcau.nn.BatchNorm(1), None)
    assert_close(ys[:, 0], np.array([-1, 1] * 3))
    assert_close(layer.mean[0], 0.1 * (0.81 * 1 + 0.9 * 12 + 4))


@pytest.mark.parametrize("size", [None, 3, 4])
def test_a_batch_that_fits_is_one_plain_call(size):
    calls, result = [], (1.0, "state")
    arguments = "params", np.ones(3), False, "old", "key"
    assert autobatch(lambda *args: calls.append(args) or result, size)(*arguments) is result
    assert len(calls) == 1 and all(a is b for a, b in zip(calls[0], arguments, strict=True))


def test_an_untraceable_function_runs_once_for_each_micro_batch():
    seen = []

    def fn(params, X, training, state, rng):
        seen.append((X.tolist(), rng))
        out = np.sqrt(X) if X[0] > 0 else -X
        return {"y": out, "text": X.astype(str), "unit": "m"}, [*state, len(X)]

    X = np.array([0.0, 1.0, 4.0, 9.0, 2.0])
    out, state = autobatch(fn, 2)(params=None, X=X, training=True, state=[], rng="key")
    assert seen == [([0, 1], "key"), ([4, 9], "key"), ([2], "key")]
    assert state == [2, 2, 1] and out["unit"] == "m" and out["y"].dtype == np.float64
    assert_equal((out["y"], out["text"]), (np.array([0, -1, 2, 3, np.sqrt(2)]), X.astype(str)))


def test_python_can_branch_on_values_under_an_eager_grad():
    fn = lambda w, X, training, state, rng: (w * X if (w * X)[0] > 0 else 0 * X, state)
    X = jnp.array([1.0, 2.0, -3.0, 4.0, 5.0, 6.0])
    assert jax.grad(lambda w: autobatch(fn, 2)(w, X, True, None, None)[0].sum())(1.0) == 14


def test_numpy_can_work_on_constants_inside_jit():
    fn = lambda params, X, training, state, rng: (np.sort(X), state)
    sort = lambda: autobatch(fn, 2)(None, np.array([2, 1, 4, 3, 6, 5]), True, None, None)[0]
    assert_equal(jax.jit(sort)(), np.arange(1, 7))


STATES = {
    "steady": (np.float32(0), lambda state, X: state + X.sum()),
    "weak": (0, lambda state, X: state + X.sum()),
    "shape": (np.float32(0), lambda state, X: state + X[0]),
    "none to dict": (None, lambda state, X: {"sum": X.sum() + (state["sum"] if state else 0)}),
    "static": (("new", 0.0), lambda state, X: ("used", state[1] + X.sum())),
}


@pytest.mark.parametrize("remainder", [0, 1])
@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize("kind", STATES)
def test_the_program_does_not_grow_with_the_number_of_micro_batches(kind, is_constant, remainder):
    initial, update = STATES[kind]

    def measure(count):
        calls, X = [], np.ones((2 * count + remainder, 3), np.float32)

        def fn(params, X, training, state, rng):
            calls.append(1)
            return jnp.sin(X), update(state, jnp.asarray(X))

        f = lambda traced: autobatch(fn, 2)(None, X if is_constant else traced, True, initial, 0)[0]
        return len(jax.make_jaxpr(f)(X).eqns), len(calls)

    assert measure(5) == measure(200)
    assert measure(5)[1] <= 2 + remainder


def test_a_state_that_never_settles_is_still_right():
    fn = lambda params, X, training, state, rng: (X, jnp.append(state, X.sum()))
    _, state = jax.jit(autobatch(fn, 2))(None, np.arange(7.0), True, np.zeros(0), None)
    assert_close(state, np.array([1, 5, 9, 6]))


def test_side_effects_under_jit_run_once_for_each_micro_batch():
    seen = []

    def fn(params, X, training, state, rng):
        jax.debug.callback(lambda x: seen.append(int(x)), X[0], ordered=True)
        return X, X[0]

    jax.jit(autobatch(fn, 2))(None, np.arange(9), True, None, None)
    jax.effects_barrier()
    assert seen == [0, 2, 4, 6, 8]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.parametrize(
    ("fn", "error", "message"),
    [
        (lambda X, state: (X if state is None else [X], 1), ValueError, "same structure.*2 on"),
        (lambda X, state: (X if len(X) == 2 else {"a": X}, 1), ValueError, "structure.*6 on"),
        (lambda X, state: (X[:, None] * X, 1), ValueError, r"rows \[\(2,\)\].*rows \[\(1,\)\]"),
        (lambda X, state: ({"loss": X.sum()}, 1), ValueError, r"out\['loss'\] has shape \(\)"),
        (lambda X, state: X, TypeError, r"must return \(out, state\)"),
    ],
)
def test_bad_outputs(wrap, fn, error, message):
    batched = autobatch(lambda params, X, training, state, rng: fn(X, state), 2)
    with pytest.raises(error, match=message):
        wrap(batched)(None, np.ones(7), True, None, None)


@pytest.mark.parametrize(
    ("X", "message"),
    [
        ({"a": np.ones(16), "b": np.ones(17)}, r"X\['a'\] has 16 and X\['b'\] has 17"),
        ((np.ones(1), np.ones(2)), "same leading size"),
        ((np.ones(4), 0.5), r"X\[1\] is 0.5, which has none"),
        ({}, "at least one array"),
    ],
)
def test_bad_batches(X, message):
    with pytest.raises(ValueError, match=message):
        autobatch(noisy_center, 2)(None, X, True, None, None)


@pytest.mark.parametrize(
    ("size", "error"), [(0, ValueError), (-1, ValueError), (2.5, TypeError), (True, TypeError)]
)
def test_bad_sizes(size, error):
    with pytest.raises(error, match="max_batch_size must be a positive integer"):
        autobatch(noisy_center, size)


def test_a_function_that_reuses_its_output_buffer():
    buffer = np.zeros(2)

    def double(params, X, training, state, rng):
        return np.multiply(X, 2, out=buffer), state

    assert autobatch(double, 2)(None, np.arange(4.0), True, None, None)[0].tolist() == [0, 2, 4, 6]
